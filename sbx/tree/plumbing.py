"""Running git in one repository, and reading and adding its objects."""

import hashlib
import os
import re
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from typing import IO

from sbx.tree.git_dirs import common_dir, is_partial
from sbx.tree.git_values import GitError, lines

# A pack with so many objects is kept whole, as by a fetch.
_UNPACK_LIMIT = 100


class Plumbing:
    def __init__(self, work_tree: str, git_dir: str, command: Sequence[str], env: Mapping[str, str]) -> None:
        """`command` starts a git that runs no hook."""
        self.work_tree, self.git_dir, self.common = work_tree, git_dir, common_dir(git_dir)
        self.command = list(command)
        self.env = {**env, "GIT_DIR": git_dir, "GIT_WORK_TREE": work_tree}
        self._format = ""

    def attempt(
        self, *args: str, input: bytes | IO[bytes] = b"", stdout: IO[bytes] | None = None, index: str = ""
    ) -> subprocess.CompletedProcess[bytes]:
        is_bytes = isinstance(input, bytes)
        try:
            return subprocess.run(
                [*self.command, *args],
                cwd=self.work_tree,
                env=self.env | ({"GIT_INDEX_FILE": index} if index else {}),
                input=input if isinstance(input, bytes) else None,
                stdin=None if is_bytes else input,  # type: ignore[arg-type]
                stdout=stdout or subprocess.PIPE,
                stderr=subprocess.PIPE,
            )
        except OSError as error:
            raise GitError(error.strerror) from None

    def git(
        self, *args: str, input: bytes | IO[bytes] = b"", stdout: IO[bytes] | None = None, index: str = ""
    ) -> str:
        done = self.attempt(*args, input=input, stdout=stdout, index=index)
        if done.returncode:
            raise failure(done.stderr)
        return os.fsdecode(done.stdout or b"")

    @property
    def format(self) -> str:
        """The name of its hash function."""
        self._format = self._format or self.git("rev-parse", "--show-object-format").strip()
        return self._format

    def id_of(self, kind: str, content: bytes) -> str:
        return hashlib.new(self.format, b"%s %d\0%s" % (kind.encode(), len(content), content)).hexdigest()

    def existing(self, ids: Iterable[str], kind: str = "") -> set[str]:
        asked = lines(ids)
        said = self.git("cat-file", "--batch-check=%(objectname) %(objecttype)", input=asked) if asked else ""
        found = (line.split() for line in said.splitlines())
        return {name for name, what in found if what != "missing" and kind in ("", what)}

    def is_whole(self, tips: Iterable[str], known: Iterable[str] = (), *how: str) -> bool:
        """Whether git has all that `tips` reach and `known` do not, apart from what a remote has promised."""
        asked, walks = lines([*tips, *(f"^{each}" for each in known)]), [["--objects"]]
        if is_partial(self.common):  # since git 2.45, --missing lets even a tip be absent
            walks = [[], ["--objects", "--missing=allow-promisor"]]
        return not any(
            self.attempt("rev-list", "--quiet", *each, "--stdin", *how, input=asked).returncode
            for each in walks
        )

    def is_ancestor(self, older: str, newer: str) -> bool:
        return older == newer or not self.attempt("merge-base", "--is-ancestor", older, newer).returncode

    def pack(
        self, wanted: Iterable[str], known: Iterable[str], shallow: Iterable[str], file: IO[bytes]
    ) -> None:
        """The objects that `wanted` reach and `known` do not. The receiver's history ends at `shallow`."""
        missing = ["--missing=allow-any"] if is_partial(self.common) else []
        how = ("-q", "--revs", "--stdout", "--delta-base-offset", *missing)
        asked = [*(f"--shallow {each}" for each in shallow), *wanted, *(f"^{each}" for each in known)]
        self.git("-c", "pack.useSparse=false", "pack-objects", *how, input=lines(asked), stdout=file)

    def unpack(self, pack: IO[bytes], promised: bool = False) -> None:
        """The pack is not checked here."""
        count = int.from_bytes(os.pread(pack.fileno(), 4, 8), "big")
        os.lseek(pack.fileno(), 0, os.SEEK_SET)
        if promised or count >= _UNPACK_LIMIT:
            self.git("index-pack", "--stdin", *["--promisor"] * promised, input=pack)
        elif count:
            self.git("unpack-objects", "-q", input=pack)


def failure(said: bytes) -> GitError:
    text = said.decode(errors="replace")
    reason = re.search(r"^(?:fatal|error): (.+)", text, re.MULTILINE)
    return GitError((reason[1] if reason else text.strip() or "git failed")[:300])
