"""How large a sandbox may be, and how long it may run."""

import os

from msgspec.structs import replace

from sbx import events
from sbx.audit.log import note
from sbx.config.options import Options
from sbx.config.units import show_size
from sbx.errors import ConfirmationNeededError, SbxError, UsageError
from sbx.provision import power
from sbx.state import store
from sbx.state.sandbox import SandboxRecord
from sbx.vm.calls import stop_machine
from sbx.vm.status import state_of

_MAX_CPUS = 128
_MIN_MEMORY = 512 << 20
_MIN_DISK, _MAX_DISK = 4 << 30, 8 << 40


def _host_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")


def set_defaults(sandbox: SandboxRecord) -> None:
    """Half the host, up to 4 CPUs and 4G."""
    sandbox.cpus = min(4, max(1, len(os.sched_getaffinity(0)) // 2))
    sandbox.memory = min(4 << 30, max(1, _host_memory() >> 31) << 30)


def set_limits(sandbox: SandboxRecord, options: Options) -> None:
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


def resized(sandbox: SandboxRecord, options: Options) -> SandboxRecord:
    set_limits(copy := replace(sandbox), options)
    return copy


def resize(sandbox: SandboxRecord, options: Options, confirmed: bool) -> None:
    with store.changing(sandbox) as sandbox:
        wanted, state = resized(sandbox, options), state_of(sandbox)
        if wanted.disk < sandbox.disk:
            raise SbxError(
                f"a disk cannot shrink, and this one has {show_size(sandbox.disk)}",
                "it takes only the space in use",
            )
        restart = (wanted.cpus, wanted.memory) != (sandbox.cpus, sandbox.memory) and state != "stopped"
        if restart:
            if not confirmed and power.has_programs(sandbox):
                raise ConfirmationNeededError(f'Restart "{sandbox.name}"? Its running programs will end.')
            events.notice(f'Restarting "{sandbox.name}" with its new size')
            stop_machine(sandbox)
        with store.editing(sandbox) as sandbox:
            set_limits(sandbox, options)
        note(sandbox, "lifecycle", event="resize", cpus=wanted.cpus, memory=wanted.memory, disk=wanted.disk)
    if restart or state == "running":  # that also tells a running one of its larger disk
        power.start(sandbox)


def _within(what: str, size: int, least: int, most: int) -> int:
    if not least <= size <= most:
        raise UsageError(
            f"a sandbox cannot have {show_size(size)} of {what}",
            f"give it from {show_size(least)} to {show_size(most)}",
        )
    return size >> 21 << 21  # whole huge pages
