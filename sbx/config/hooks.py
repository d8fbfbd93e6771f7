"""The [hooks] table of the user's settings."""

from sbx.config.reader import BadValueError, Section
from sbx.config.units import Duration


class HookSettings(Section):
    # For each program in the hooks folder.
    timeout: Duration = Duration(30)
    # For each command in the guest.
    setup_timeout: Duration = Duration(30 * 60)
    start_timeout: Duration = Duration(120)

    def __post_init__(self) -> None:
        for key in self.__struct_fields__:
            if getattr(self, key) <= 0:
                raise BadValueError((key,), f"hooks.{key} must be more than zero", 'write it like "30s"')
