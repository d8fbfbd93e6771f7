"""The one error that users see: a line of cause and a line of remedy."""

import errno


class SbxError(Exception):
    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint


class UsageError(SbxError):
    """The command line itself is wrong."""


def explain(error: BaseException) -> SbxError | None:
    """The user's view of an error, or None for what can only be a bug in sbx."""
    if isinstance(error, SbxError):
        return error
    if not isinstance(error, OSError) or error.errno is None:
        return None
    where = f": {error.filename}" if error.filename else ""
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return disk_full(where)
    if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
        return SbxError(f"{error.strerror}{where}", "check its owner and permissions")
    return SbxError(f"{error.strerror}{where}", "`sbx doctor` checks this host")


def disk_full(detail: str = "") -> SbxError:
    return SbxError(f"the disk is full{detail}", "free some space; `sbx df` and `sbx prune` help")
