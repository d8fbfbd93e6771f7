"""Hiding and write-protecting host paths in a running jail, in every shared folder that shows them."""

import contextlib
import json
import os
import subprocess
import threading
from collections.abc import Iterable, Iterator, Sequence

from sbx import namespaces
from sbx.errors import SbxError
from sbx.process import Process, failure
from sbx.state.sandbox import Mount
from sbx.tree.nofollow import below

HINT = "guarding shared folders needs Linux 5.12; --clone shares none"

_Command = tuple[str, int, str]


class PathMasks:
    """Without a file server no guest is running, and every method does nothing."""

    def __init__(self, server: Process | None, folders: Sequence[Mount]) -> None:
        self.live = server is not None
        self._folders = folders
        self._lock = threading.Lock()
        self._mounter = server and subprocess.Popen(
            namespaces.helper("sbx.workspace.mounter", server.pid, "serve"),
            cwd="/",
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )

    def hide(self, paths: Iterable[str]) -> set[str]:
        """Returns those that were readable until now."""
        return self._apply("hide", paths)

    def protect(self, paths: Iterable[str]) -> set[str]:
        """Returns those that were writable until now."""
        return self._apply("protect", paths)

    def pin(self, paths: Iterable[str]) -> None:
        self._apply("pin", paths)

    def show(self, paths: Iterable[str]) -> None:
        self._send([("show", number, inside) for number, inside in self._views(paths)])

    def close(self) -> None:
        if self._mounter:
            self._mounter.kill()
            with contextlib.suppress(BrokenPipeError):
                self._mounter.communicate()

    def _views(self, paths: Iterable[str]) -> Iterator[tuple[int, str]]:
        for path in sorted(paths):
            for number, folder in enumerate(self._folders):
                if (inside := below(path, folder.host)) is not None:
                    yield number, inside

    def _apply(self, action: str, paths: Iterable[str]) -> set[str]:
        """Parents are pinned too, or the guest could rename one and put its own file at the masked path."""
        commands: list[_Command] = []
        pins: set[_Command] = set()
        for number, inside in self._views(paths):
            if action != "pin":
                commands.append((action, number, inside))
                inside = os.path.dirname(inside)
            while inside and not self._folders[number].read_only:
                pins.add(("pin", number, inside))
                inside = os.path.dirname(inside)
        return self._send(commands + sorted(pins))

    def _send(self, commands: list[_Command]) -> set[str]:
        if not commands or not (mounter := self._mounter):
            return set()
        assert mounter.stdin and mounter.stdout and mounter.stderr
        with self._lock:
            with contextlib.suppress(BrokenPipeError):
                mounter.stdin.write(json.dumps(commands).encode() + b"\n")
                mounter.stdin.flush()
            if not (answer := mounter.stdout.readline()):
                raise failure("joining the file server's jail", mounter.stderr.read(), HINT)
        masked = set()
        for action, number, inside, problem in json.loads(answer):
            path = os.path.normpath(os.path.join(self._folders[number].host, inside))
            if problem:
                raise SbxError(f"cannot {action} {path} in the share: {problem}", HINT)
            masked.add(path)
        return masked


class JailMasks(PathMasks):
    """The masks that MCP servers' jails get as they start. One is lost when its file is replaced."""

    def __init__(self) -> None:
        super().__init__(None, [])
        self.live = True
        self._inodes: dict[tuple[str, str], int] = {}

    def _apply(self, action: str, paths: Iterable[str]) -> set[str]:
        unmasked = set()
        for path in paths:
            with contextlib.suppress(OSError):
                inode, before = os.lstat(path).st_ino, self._inodes.get((action, path))
                self._inodes[action, path] = inode
                unmasked |= {path} if inode != before else set()
        return unmasked
