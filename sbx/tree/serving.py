"""The guest's side of a sync, as a program of its own so that hashing never holds up the guest agent.

It stores what was agreed, on the same disk as the files. So a rollback takes both back together, and the
host sees a guest that is behind, not one that undid work.
"""

import contextlib
import fcntl
import json
import os
import select
import stat
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

from sbx.tree import ignoring, nofollow, versions
from sbx.tree.git_values import GitError
from sbx.tree.guest_git import GuestGit
from sbx.tree.inotify import Watches
from sbx.tree.places import Places
from sbx.tree.replica import Replica, rebase
from sbx.tree.versions import HeldError
from sbx.tree.wire import PROTOCOL, Wire
from sbx.tree.writing import Folder

# In format 1 the files of each .git were synced like any others, and folders had no permissions.
_FORMAT = 2


class Server:
    def __init__(self, wire: Wire, top: str, state: Path, user: int, scope: dict[str, Any]) -> None:
        self._wire, self._index = wire, state / "index.json"
        # What was agreed about repositories since the last save. It outlasts a kill, but not a crash.
        self._recent = state / "repositories.json"
        folder = self._folder = Folder(top, str(state), scope["tag"], user, scope["max_size"], in_place=True)
        stored = self._load() if scope["keeps_base"] else {}
        folder.known = stored.get("known", {})
        # By folder, what was agreed about each repository. Only the host reads it.
        self._agreed: dict[str, str] = stored.get("repositories", {})
        if scope["after_crash"] or not stored:
            self._recent.unlink(missing_ok=True)
        with contextlib.suppress(FileNotFoundError, ValueError):
            self._agreed = json.loads(self._recent.read_bytes())
        self._included = ignoring.Rules(scope["include"])
        # Tracked paths that the rules would ignore, and the folders above them.
        self._tracked: set[str] = set()
        self._above: set[str] = set()
        self._places = Places(folder, scope["own_names"], scope["ignore"], self._tracked)
        self._replica = Replica(folder, stored.get("base", {}), Watches(), self._places, self._sees)
        self._replica.identities = stored.get("identities", {})
        self._git = GuestGit(self._replica, scope["tag"])
        self._tag, self._unsaved = scope["tag"], False
        # The child that saves in the background, and the pipe on which it awaits the host's word.
        self._saver: tuple[int, BinaryIO] | None = None
        if "tag" in stored and stored["tag"] == scope.get("inherits_from"):
            self._disown()

    def _disown(self) -> None:
        """This disk is a saved set-up of another folder. Nothing of that one's may pass for the guest's work.

        Its files count as agreed, so the host replaces or deletes them. Its repositories go, and the host
        seeds new ones. The index then has this sandbox's tag, so it happens once, also after a rollback.
        """
        replica = self._replica
        changed = {path: each for path, each in replica.changes().items() if path in replica.base}
        replica.agree({path: each for path, each in changed.items() if not versions.is_held(each)})
        replica.reported.clear()
        replica.look_again(trees=[""])
        self._git.disown({"", *self._agreed})
        self._places.repositories.clear()
        self._places.forget()
        self._agreed = {}
        self._recent.unlink(missing_ok=True)
        self._write_index(lambda: True)

    def _load(self) -> dict[str, Any]:
        """Without an index nothing is known to be agreed, and so nothing gets deleted or replaced."""
        with contextlib.suppress(FileNotFoundError, ValueError):
            stored: dict[str, Any] = json.loads(self._index.read_bytes())
            if stored["format"] == 1:
                for table in ("base", "known"):
                    stored[table] = {k: v for k, v in stored[table].items() if not versions.in_git_dir(k)}
            if stored["format"] <= _FORMAT and stored["top"] == os.fstat(self._folder.root).st_ino:
                return stored
        return {}

    def _sees(self, path: str, found: os.stat_result) -> bool:
        """It only saves reading what would not cross.

        The host decides, also when something stops crossing.
        """
        is_folder = stat.S_ISDIR(found.st_mode)
        return self._is_here(path, found) and (
            path in self._replica.base
            or not self._places.is_ignored(path, is_folder)
            or path in self._tracked
            or (is_folder and path in self._above)
            or self._included.includes(path, is_folder)
        )

    def _is_here(self, path: str, found: os.stat_result) -> bool:
        if self._places.in_worktree(path, stat.S_ISDIR(found.st_mode)):
            raise HeldError("")
        return True

    def serve(self) -> None:
        wire, replica, announced = self._wire, self._replica, True
        try:
            wire.send(True)  # one with another protocol hangs up instead
            wire.send_table(replica.base)
            wire.send(self._agreed)
            while True:
                if not announced and replica.is_dirty:
                    wire.announce()
                    announced = True
                sources = [wire.connection.fileno(), *([] if announced else [replica.watches.handle])]
                if sources[0] in select.select(sources, [], [])[0]:
                    request, *args = wire.receive()
                    announced = request == "begin" or (announced and request != "changes")
                    self._answer(request, *args)
        except (EOFError, OSError):
            self._save()
        finally:
            replica.watches.close()
            self._folder.close()

    def _answer(self, request: str, *args: Any) -> None:
        wire, replica = self._wire, self._replica
        self._unsaved |= request in ("write", "agree", "forget", "move", "agree-repository")
        match request:
            case "begin":
                replica.drain()
                wire.send(sorted(replica.changed_repositories))
                replica.changed_repositories.clear()
            case "rescan":
                replica.look_again(trees=[""])
            case "moves":
                wire.send(replica.moves())
            case "changes":
                wire.send_table(replica.changes(wire.receive_table(), self._is_here))
                known = self._places.repositories
                wire.send([each for each in known if self._folder.stat(os.path.join(each, ".git"))])
            case "read":
                for item in replica.read(wire.receive_table()):
                    wire.send_item(item)
                wire.send(None)
            case "write":
                wire.send_table(replica.write(wire.receive_items(self._folder, trusting=True)))
            case "move":
                wire.send(self._move(*args))
            case "agree":
                replica.agree(wire.receive_table())
            case "forget":
                replica.forget(wire.receive_table())
            case "track":
                self._track(wire.receive_table())
            case "agree-repository":
                self._agreed[args[0]] = args[1]
                self._agreed = {path: text for path, text in self._agreed.items() if text}
                with contextlib.suppress(OSError):
                    nofollow.write(str(self._recent.resolve()), json.dumps(self._agreed).encode())
            case "git":
                self._call_git(*args)
            case "save":
                wire.send(self._save())
            case "draft":
                self._draft()
            case "commit" if self._saver and not self._saver[1].closed:
                with contextlib.suppress(OSError):
                    self._saver[1].write(b"!")
        self._folder.leave()

    def _move(self, old: str, new: str, version: str | None) -> bool:
        """Without a version, it is a folder that has been moved here already."""
        try:
            if version:
                self._folder.move(old, new, version)
        except (OSError, HeldError):
            return False
        if version is None or versions.is_folder(version):
            self._replica.moved(old, new)
            rebase(old, new, self._agreed)
        else:
            self._replica.agree({old: versions.ABSENT, new: version})
        return True

    def _track(self, paths: dict[str, str]) -> None:
        for path, is_tracked in paths.items():
            (self._tracked.add if is_tracked else self._tracked.discard)(path)
        before, self._above = self._above, {up for path in self._tracked for up in nofollow.parents(path)}
        self._places.forget()
        self._replica.look_again(trees=[*paths, *(before ^ self._above) - self._replica.base.keys()])

    def _call_git(self, name: str, args: dict[str, Any]) -> None:
        with tempfile.TemporaryFile(dir=self._folder.spool) as file:
            self._wire.receive_with_file(file)
            try:
                result, has_file = self._git.call(name, args, file)
                answer = [result, None]
            except (GitError, HeldError, OSError, ValueError) as error:
                answer, has_file = [None, str(getattr(error, "strerror", None) or error)], False
            self._wire.send_with_file(answer, file if has_file else None)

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
                self._recent.unlink(missing_ok=True)
                self._unsaved = False
        return not self._unsaved

    def _write_index(self, host_has_flushed: Callable[[], bool]) -> None:
        """The files go to disk first: the index must never be ahead of them."""
        folder, draft = self._folder, self._index.with_suffix(".draft")
        stored = {"format": _FORMAT, "top": os.fstat(folder.root).st_ino, "tag": self._tag}
        tables = {"base": self._replica.base, "known": folder.known, "identities": self._replica.identities}
        draft.write_text(json.dumps({**stored, **tables, "repositories": self._agreed}))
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
        with wire.connection, contextlib.suppress(EOFError):
            if (scope := wire.receive())["protocol"] == PROTOCOL:
                Server(wire, top, state, int(user), scope).serve()


if __name__ == "__main__":
    main(*sys.argv[1:])
