"""The errors that users see: a line of cause, a line of remedy, and a code for programs.

Codes are part of the public API. An error may later get a narrower class and code than `failed`.
"""

import errno
from typing import Any, ClassVar


class SbxError(Exception):
    code: ClassVar[str] = "failed"

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint


class UsageError(SbxError):
    """The arguments are wrong, or do not go together."""

    code = "usage"


class NotFoundError(SbxError):
    """There is no sandbox, snapshot, image, secret or server of that name."""

    code = "not_found"


class AlreadyExistsError(SbxError):
    code = "already_exists"


class NotRunningError(SbxError):
    code = "not_running"


class UnreachableError(SbxError):
    """There is no connection to the other machine. A call that was under way may have taken effect."""

    code = "unreachable"


class DiskFullError(SbxError):
    """The host's disk, not the guest's."""

    code = "disk_full"


class ConfirmationNeededError(SbxError):
    """The message is a question for the user. If they agree, call again with `confirmed=error.answer`.

    That confirms only what the question was about, which may have changed meanwhile. True confirms anything.
    """

    code = "confirmation_needed"

    def __init__(self, message: str, hint: str = "", answer: Any = True) -> None:
        super().__init__(message, hint)
        self.answer = answer


class UnsavedWorkError(SbxError):
    code = "unsaved_work"


class CannotSyncError(SbxError):
    """The project cannot be synced. A mount or a clone may work, and that choice is the user's."""

    code = "cannot_sync"


class SetupError(SbxError):
    """A `setup` command or the container's build failed. Both depend on the project's files."""

    code = "setup_failed"


class NoKeyError(SbxError):
    """The agent has no key and no login, and could sign in. `agent` is known only on the same machine."""

    code = "no_key"
    agent: str | None = None


class ConflictError(SbxError):
    """The call did all that it could without a merge. `result` is what it would have returned."""

    code = "conflict"

    def __init__(self, message: str, hint: str, result: Any = None) -> None:
        super().__init__(message, hint)
        self.result = result


class OutputLimitError(SbxError):
    """A program printed more than the caller allowed, and was killed. `output` is what fitted."""

    code = "output_limit"

    def __init__(self, message: str, hint: str, output: bytes = b"") -> None:
        super().__init__(message, hint)
        self.output = output


def from_code(code: str, message: str, hint: str, answer: Any = None) -> SbxError:
    """Rebuild an error that another process reported."""
    if code == ConfirmationNeededError.code:
        return ConfirmationNeededError(message, hint, answer)
    # These two are of no use without what they carry.
    kinds = set(SbxError.__subclasses__()) - {ConflictError, OutputLimitError}
    return next((kind for kind in kinds if vars(kind).get("code") == code), SbxError)(message, hint)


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
    return DiskFullError(
        f"the disk is full{detail}", "free some space; `sbx df` and `sbx prune --purge` help"
    )
