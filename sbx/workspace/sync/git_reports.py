"""What a guest reports about a repository, and what it stores for the host. Both are checked before use."""

import contextlib
import json
import re

import msgspec

from sbx.tree.git_values import HEAD, Entries, State
from sbx.tree.wire import WireError, checked_path
from sbx.workspace.sync import git_settings

_NAME = r"refs/(?!.*(?:\.\.|//|@\{))[^\x00-\x20\x7f~^:?*\[\\]{1,1000}"
_MAX_REFS = 200_000


class Agreed(msgspec.Struct):
    """What both sides last had. The guest stores it, and gains nothing by changing it."""

    refs: dict[str, str] = {}
    staged: Entries = {}
    # The guest's stashes, each with whether sbx put it among the host's.
    stashes: dict[str, bool] = {}
    # The branches that the guest made, while they have no upstream.
    made: list[str] = []
    # The identities of both repositories. The guest's is empty while it is in doubt.
    host: str = ""
    guest: str = ""
    # What the guest was last given.
    settings: git_settings.Settings = {}
    files: str = ""
    left_out: list[str] = []
    sparse: str = ""
    shallow: list[str] = []

    def encoded(self) -> str:
        return json.dumps(msgspec.to_builtins(self))

    @classmethod
    def decoded(cls, text: str, length: int) -> "Agreed":
        with contextlib.suppress(ValueError, RecursionError, WireError):
            found = msgspec.convert(json.loads(text), cls)
            check(
                State(
                    {HEAD: "ref: refs/heads/none", **found.refs},
                    found.staged,
                    stashes=dict.fromkeys(found.stashes, ""),
                ),
                length,
            )
            return found
        return cls()


class GuestRepository(msgspec.Struct):
    state: State
    identity: str
    format: str


def check(state: State, length: int) -> None:
    """Its names and ids go into git's commands. `length` is that of an id."""
    one_id = f"[0-9a-f]{{{length}}}"
    name, value = re.compile(f"HEAD|{_NAME}"), re.compile(f"{one_id}|ref: {_NAME}")
    entry = re.compile(f"|(?:100644|100755|120000|160000) {one_id}")
    is_sound = (
        HEAD in state.refs
        and len(state.refs) <= _MAX_REFS
        and all(name.fullmatch(key) and value.fullmatch(each) for key, each in state.refs.items())
        and all(checked_path(path) and entry.fullmatch(each) for path, each in state.staged.items())
        and all(re.fullmatch(one_id, each) for each in (*state.stashes, *state.shallow))
    )
    if not is_sound:
        raise WireError("its description of a repository cannot be read")
