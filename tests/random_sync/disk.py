"""A disk that loses some of what was written since its last flush."""

import contextlib
import os
import time
from pathlib import Path

from tests.random_sync.hands import paths_below


class Disk:
    def __init__(self, *folders):
        self._folders = folders

    def _files(self):
        for path in sorted(path for folder in self._folders for path in paths_below(str(folder))):
            with contextlib.suppress(OSError):
                if not os.path.islink(path):
                    yield Path(path), os.lstat(path), Path(path).read_bytes()

    def flushed(self):
        """Call it after the flush. It errs towards keeping what was written meanwhile."""
        self._time, files = time.time(), list(self._files())
        self._contents = {path: content for path, _, content in files}
        self._safe = {(about.st_ino, content) for _, about, content in files}

    def lose_writes(self, random):
        """Yields what it did."""
        share = random.choice([0.1, 0.4, 1])
        for path, about, content in list(self._files()):
            is_new = about.st_ctime > self._time and (about.st_ino, content) not in self._safe
            if is_new and random.random() < share:
                fate = random.choice(["lost", "emptied", "reverted" if path in self._contents else "lost"])
                if fate == "lost":
                    path.unlink()
                else:
                    path.chmod(0o600)  # git's objects are read-only
                    path.write_bytes(self._contents[path] if fate == "reverted" else b"")
                    path.chmod(about.st_mode)
                yield fate, path
