"""The log of unexpected errors."""

import time
import traceback

from sbx.base import paths
from sbx.base.errors import SbxError
from sbx.version import __version__


def report_bug(error: BaseException) -> SbxError:
    """Log an unexpected error with its traceback, and return what to tell the user."""
    bug = f"unexpected {type(error).__name__}: {error}"
    try:
        path = paths.log_dir() / "errors.log"
        with path.open("a") as log:
            log.write(f"{time.ctime()} sbx {__version__}\n{''.join(traceback.format_exception(error))}\n")
    except (OSError, SbxError):
        return SbxError(bug, "this is a bug in sbx; please report it")
    return SbxError(bug, f"this is a bug in sbx; please report it with the end of {path}")
