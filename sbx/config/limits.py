"""The [limits] table of the user's settings."""

from sbx.config.reader import Section
from sbx.config.units import Duration, Size


class LimitSettings(Section):
    boot_timeout: Duration = Duration(300)
    # Zero turns it off.
    idle_suspend: Duration = Duration(30 * 60)
    # A VM pauses when a disk that it writes to has less than this left.
    host_reserve: Size = Size(1 << 30)
    # What a sandbox's unit may use besides the guest's RAM: for QEMU, the proxy, hooks and MCP servers.
    helper_memory: Size = Size(3 << 30)
