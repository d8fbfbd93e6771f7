"""What was decided at a sandbox's last boot. It holds until the next one, across suspends too."""

from typing import ClassVar

from sbx.state.files import SandboxDocument


class Booted(SandboxDocument, kw_only=True):
    NAME: ClassVar[str] = "booted.json"

    # By the name of each setting that is read at boot, its value then. Empty if sbx does not know.
    settings: dict[str, bool | list[str]] = {}
    # The host paths of the dependency folders that the guest has its own of.
    dependencies: list[str] = []
