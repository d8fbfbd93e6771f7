"""The guest's side of a sync, as a program of its own so that hashing never holds up the guest agent.

It stores what was agreed, on the same disk as the files. So a rollback takes both back together, and the
host sees a guest that is behind, not one that undid work.
"""

import contextlib
import fcntl
import json
import os
import select
import sys
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from sbx.tree.inotify import Watches
from sbx.tree.reading import Scope
from sbx.tree.replica import Replica
from sbx.tree.wire import Wire
from sbx.tree.writing import Folder

_FORMAT = 1


class Server:
    def __init__(self, wire: Wire, top: str, state: Path, user: int) -> None:
        self._wire, self._index = wire, state / "index.json"
        self._folder = Folder(top, Scope(*wire.receive()), str(state), user, in_place=True)
        base = {}
        # Without an index nothing is known to be agreed, and so nothing gets deleted or replaced.
        with contextlib.suppress(FileNotFoundError, ValueError):
            stored = json.loads(self._index.read_bytes())
            if stored["format"] == _FORMAT and stored["top"] == os.fstat(self._folder.root).st_ino:
                base, self._folder.known = stored["base"], stored["known"]
        self._replica = Replica(self._folder, base, Watches())
        self._unsaved = False
        # The child that saves in the background, and the pipe on which it awaits the host's word.
        self._saver: tuple[int, BinaryIO] | None = None

    def serve(self) -> None:
        wire, replica, announced = self._wire, self._replica, True
        try:
            wire.send_table(replica.base)
            while True:
                if not announced and replica.is_dirty:
                    wire.announce()
                    announced = True
                sources = [wire.connection.fileno(), *[replica.watches.handle] * (not announced)]
                if sources[0] in select.select(sources, [], [])[0]:
                    request = wire.receive()
                    announced &= request != "changes"
                    self._answer(request)
        except (EOFError, OSError):
            self._save()
        finally:
            replica.watches.close()
            self._folder.close()

    def _answer(self, request: str) -> None:
        wire, replica = self._wire, self._replica
        self._unsaved |= request in ("write", "agree")
        match request:
            case "changes":
                wire.send_table(replica.changes(wire.receive_table()))
            case "read":
                for item in replica.read(wire.receive_table()):
                    wire.send_item(item)
                wire.send(None)
            case "write":
                wire.send_table(replica.write(wire.receive_items(self._folder, trusting=True)))
            case "agree":
                replica.agree(wire.receive_table())
            case "save":
                wire.send(self._save())
            case "draft":
                self._draft()
            case "commit" if self._saver and not self._saver[1].closed:
                with contextlib.suppress(OSError):
                    self._saver[1].write(b"!")

    def _draft(self) -> None:
        """Rounds go on meanwhile: a child has the index as it is now, and takes seconds for a large one."""
        if not self._end_saver(os.WNOHANG):
            return
        reading, writing = os.pipe()
        if (child := os.fork()) == 0:
            try:
                for handle in (writing, self._wire.connection.fileno()):
                    os.close(handle)
                os.nice(19)
                self._write_index(lambda: bool(os.read(reading, 1)))
            finally:
                os._exit(0)
        os.close(reading)
        self._saver = child, os.fdopen(writing, "wb", buffering=0)

    def _end_saver(self, options: int = 0) -> bool:
        if self._saver:
            child, pipe = self._saver
            pipe.close()
            if not os.waitpid(child, options)[0]:
                return False
        self._saver = None
        return True

    def _save(self) -> bool:
        self._end_saver()
        if self._unsaved:
            with contextlib.suppress(OSError):
                self._write_index(lambda: True)
                self._unsaved = False
        return not self._unsaved

    def _write_index(self, host_has_flushed: Callable[[], bool]) -> None:
        """The files go to disk first: the index must never be ahead of them."""
        folder, draft = self._folder, self._index.with_suffix(".draft")
        stored = {"format": _FORMAT, "top": os.fstat(folder.root).st_ino}
        draft.write_text(json.dumps(stored | {"base": self._replica.base, "known": folder.known}))
        folder.flush()
        if host_has_flushed():
            draft.replace(self._index)
            folder.flush()


def main(top: str, user: str) -> None:
    """The connection is standard input."""
    state = Path(f"{top}.sync")
    state.mkdir(mode=0o700, exist_ok=True)
    with (state / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # the previous one may still be saving
        wire = Wire(os.dup(0))
        with wire.connection:
            Server(wire, top, state, int(user)).serve()


if __name__ == "__main__":
    main(*sys.argv[1:])
