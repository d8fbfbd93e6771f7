"""Signed copies of pulled commits, made by the user's own git with the user's own settings."""

import os
import re
from collections.abc import Sequence

from sbx import process
from sbx.errors import SbxError
from sbx.workspace import git
from sbx.workspace.record import writable_folders
from sbx.workspace.sources import HostRepository

_PERSON = re.compile(rb"(?m)^(author|committer) (.*?) ?<(.*)> ([0-9]+ [+-][0-9]{4})$")
_HINT = "the work is pulled, unsigned; `git commit -S` must work in this repository"


def signed_copy(source: HostRepository, tip: str, known: Sequence[str | None]) -> str:
    """Of `tip` and its history since `known`. Authors and times stay, and the user is the committer."""
    real, copies = source.real, source.record.signed
    kept = set(source.existing(copies.values()))
    listed = real(
        "rev-list",
        "--reverse",
        "--topo-order",
        "--parents",
        "--stdin",
        input=git.revision_range([tip], known),
    )
    env = os.environ | {"GIT_DIR": real.git_dir, "PATH": process.clean_path(writable_folders())}
    made: dict[str, str] = {}
    for commit, *parents in map(str.split, listed.decode().splitlines()):
        if copies.get(commit) not in kept:
            head, _, message = real("cat-file", "commit", commit).partition(b"\n\n")
            people = {role: list(map(os.fsdecode, rest)) for role, *rest in _PERSON.findall(head)}
            if len(people) < 2:
                raise SbxError(f"commit {commit} names no valid author", "the work is pulled, unsigned")
            names = ("GIT_AUTHOR_NAME", "GIT_AUTHOR_EMAIL", "GIT_AUTHOR_DATE", "GIT_COMMITTER_DATE")
            who = dict(zip(names, [*people[b"author"], people[b"committer"][2]], strict=True))
            words = [word for each in parents for word in ("-p", made.get(each, each))]
            argv = ["git", "commit-tree", "-S", *words, f"{commit}^{{tree}}"]
            copies[commit] = (
                process.run(argv, hint=_HINT, env=env | who, input=message).stdout.decode().strip()
            )
        made[commit] = copies[commit]
    return made.get(tip, tip)
