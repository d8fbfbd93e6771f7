"""The container in which a sandbox runs its programs, if it has one."""

from typing import Annotated, ClassVar, Literal

import msgspec

from sbx.state.files import SandboxDocument
from sbx.state.sandbox import SandboxRecord

Kind = Literal["devcontainer", "image", "dockerfile", "archive"]


class Source(msgspec.Struct, frozen=True):
    kind: Kind
    # An image's name, an archive's path on the host, or a path from the top of the project.
    name: str


class Report(msgspec.Struct):
    """What the guest says of the container that it built."""

    folder: Annotated[str, msgspec.Meta(pattern=r"\A/[^\x00-\x1f\x7f]*\Z", max_length=4096)]
    ports: Annotated[list[Annotated[int, msgspec.Meta(gt=0, lt=65536)]], msgspec.Meta(max_length=200)] = []


class Container(SandboxDocument, kw_only=True):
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
