"""The [files] table of the user's settings."""

from sbx.config.reader import BadValueError, Section
from sbx.config.units import Size


class FileSettings(Section):
    # Names of folders, such as node_modules, that a mounted workspace keeps on the guest's disk.
    guest_only: list[str] = []
    # Globs of files that are named like secrets and may be seen all the same.
    show: list[str] = []
    # Whether edits on the host reach file watchers in the guest.
    events: bool = True
    # The most that one `cp` or `pull` accepts from a guest.
    max_transfer: Size = Size(10 << 30)

    def __post_init__(self) -> None:
        self.guest_only = [name.removeprefix("./").rstrip("/") for name in self.guest_only]
        for position, name in enumerate(self.guest_only):
            if name in ("", ".", "..", ".git") or any(sign in name for sign in "/\\*?[\0\n"):
                raise BadValueError(
                    ("guest_only", position),
                    f"{name!r} cannot be kept on the guest's disk",
                    'give the plain name of a folder, like "node_modules"; it counts at any depth',
                )
