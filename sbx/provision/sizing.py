"""How large a sandbox may be, and how long it may run."""

import os

from sbx.config.options import Options
from sbx.config.units import show_size
from sbx.errors import UsageError
from sbx.state.sandbox import SandboxRecord

_MAX_CPUS = 128
_MIN_MEMORY = 512 << 20
_MIN_DISK, _MAX_DISK = 4 << 30, 8 << 40


def _host_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")


def set_defaults(sandbox: SandboxRecord) -> None:
    """Half the host, up to 4 CPUs and 4G."""
    sandbox.cpus = min(4, max(1, len(os.sched_getaffinity(0)) // 2))
    sandbox.memory = min(4 << 30, max(1, _host_memory() >> 31) << 30)


def resize(sandbox: SandboxRecord, options: Options) -> None:
    """Take over the limits that `options` name."""
    if options.cpus is not None:
        if not 1 <= options.cpus <= _MAX_CPUS:
            raise UsageError(f"a sandbox cannot have {options.cpus} CPUs", f"give it from 1 to {_MAX_CPUS}")
        sandbox.cpus = options.cpus
    if options.memory is not None:
        sandbox.memory = _within("memory", options.memory, _MIN_MEMORY, _host_memory())
    if options.disk is not None:
        sandbox.disk = _within("disk", options.disk, _MIN_DISK, _MAX_DISK)
    if options.max_lifetime is not None:
        sandbox.max_lifetime = float(options.max_lifetime) or None


def _within(what: str, size: int, least: int, most: int) -> int:
    if not least <= size <= most:
        raise UsageError(
            f"a sandbox cannot have {show_size(size)} of {what}",
            f"give it from {show_size(least)} to {show_size(most)}",
        )
    return size >> 21 << 21  # whole huge pages
