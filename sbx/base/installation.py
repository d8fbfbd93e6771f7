"""The files that come with sbx, and its log of bugs."""

import time
import traceback
from pathlib import Path

from sbx.base import paths
from sbx.base.errors import SbxError
from sbx.version import __version__


def man_pages() -> Path:
    return paths.shipped("man")


def completion_scripts() -> Path:
    return paths.shipped("completions")


def find_program(name: str) -> str | None:
    """On PATH, but never relative to the current folder, which a guest may be able to write."""
    import shutil

    from sbx.base.process import clean_path

    return shutil.which(name, path=clean_path())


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
