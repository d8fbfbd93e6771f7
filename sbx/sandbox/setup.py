"""What is stored about a guest's set-up: its hooks, its container, and the settings of its last boot."""

from typing import Annotated, ClassVar, Literal

import msgspec

from sbx.base.files import SandboxDocument
from sbx.sandbox.client import on_supervisor
from sbx.sandbox.record import SandboxRecord

# Runs "$1" with the user's profile, up to its first failure. In the login shell itself, `exit` would run
# ~/.bash_logout, whose failure would replace the command's status.
RUN_COMMAND = """bash -lc 'exec bash -ec "$0"' "$1\""""

Kind = Literal["devcontainer", "image", "dockerfile", "archive"]


class GuestHooks(SandboxDocument, kw_only=True):
    """The commands that a sandbox runs in its guest: `setup` once, `start` at each boot."""

    NAME: ClassVar[str] = "hooks.json"

    packages: list[str] = []
    setup: list[str] = []
    start: list[str] = []
    installed: list[str] = []
    done: list[str] = []
    # False until the first set-up is over. Before that, the start commands would find nothing to start.
    ready: bool = False


class Booted(SandboxDocument, kw_only=True):
    """What was decided at the last boot. It holds until the next one, across suspends too."""

    NAME: ClassVar[str] = "booted.json"

    # By the name of each setting that is read at boot, its value then. Empty if sbx does not know.
    settings: dict[str, bool | list[str]] = {}
    # The host paths of the dependency folders that the guest has its own of.
    dependencies: list[str] = []


class Source(msgspec.Struct, frozen=True):
    kind: Kind
    # An image's name, an archive's path on the host, or a path from the top of the project.
    name: str


class Report(msgspec.Struct):
    """What the guest says of the container that it built."""

    folder: Annotated[str, msgspec.Meta(pattern=r"\A/[^\x00-\x1f\x7f]*\Z", max_length=4096)]
    ports: Annotated[list[Annotated[int, msgspec.Meta(gt=0, lt=65536)]], msgspec.Meta(max_length=200)] = []


class Container(SandboxDocument, kw_only=True):
    """The container in which a sandbox runs its programs, if it has one."""

    NAME: ClassVar[str] = "container.json"

    source: Source | None = None
    # None until it is built.
    built: Report | None = None
    # The digest of the files that it was built from.
    inputs: str = ""


def workspace_folder(sandbox: SandboxRecord) -> str:
    """Where its programs see the project."""
    built = Container.of(sandbox).built
    return built.folder if built else sandbox.guest_root


@on_supervisor("start-hooks")
def run_start_hooks(sandbox: SandboxRecord) -> list[str]:
    """Describes each command that failed."""
