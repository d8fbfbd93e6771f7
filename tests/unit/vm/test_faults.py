"""What is said about a machine that stops by itself. tests/tools/test_qemu_faults.py has the real QEMU."""

import asyncio
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from sbx.base import paths
from sbx.base.errors import DiskFullError
from sbx.supervisor.vm import Vm
from sbx.vm import domain, status
from tests.support.qemu import KVM_REPORT

START = """\
2027-01-04 10:00:00.000+0000: starting up libvirt version: 11.3.0
LC_ALL=C \\
/cache/emulator \\
-msg timestamp=on
2027-01-04 10:00:00.001+0000: Domain id=1 is tainted: custom-argv
2027-01-04T10:00:00.100000Z qemu-system-x86_64: warning: host doesn't support requested feature
"""
END = "2027-01-04 10:00:09.000+0000: shutting down, reason=crashed\n"
PANIC = b"old news\r\n[ 1.0] Kernel panic - not syncing: no init\x1b[2J\r\n[ 1.1] Call Trace:\r\n"


@pytest.fixture
def run_dir(folders):
    made = paths.private(paths.runtime_dir() / "one")
    status.qemu_log(made).parent.mkdir(parents=True)
    status.qemu_log(made).write_text(START + KVM_REPORT)
    return made


@pytest.mark.parametrize(
    ("condition", "log", "console", "told"),
    [
        (
            "internal-error",
            KVM_REPORT,
            b"old news",
            "QEMU stopped with an internal error; QEMU said: KVM internal error. Suberror: 1 | "
            "extra data[0]: 0x0000000000000001 | emulation failure",
        ),
        (status.GONE, END, b"old news", "QEMU was killed, or failed"),
        (
            status.GONE,
            f"qemu: assertion\n{END}",
            b"",
            "QEMU was killed, or failed; QEMU said: qemu: assertion",
        ),
        ("guest-reset", END, PANIC, "the guest's kernel panicked: no init\\x1b[2J"),
        ("guest-shutdown", END, b"old news", "the guest powered off"),
        ("newfangled", "", b"", 'QEMU stopped in the state "newfangled"'),
    ],
)
def test_the_cause_is_named_and_the_log_is_kept(run_dir, condition, log, console, told):
    status.qemu_log(run_dir).write_text(START + log)
    message = status.error_for(condition, run_dir, console).message
    cause, _, path = message.partition("; QEMU's log is kept as ")
    kept = Path(path).read_text()
    assert cause == f"its machine ended: {told}"
    assert kept.startswith(START + log) and ("old news" in kept) == bool(console) and "\x1b" not in kept


def test_only_the_newest_logs_are_kept(run_dir):
    for number in range(30):
        (status.kept_logs_dir() / f"10000000000{number:02}-old.log").touch()
    assert status.keep_log(run_dir).exists()
    assert len(list(status.kept_logs_dir().iterdir())) == 20


@pytest.mark.parametrize(
    ("condition", "kind", "told"),
    [("internal-error", status.MachineError, "KVM internal error"), ("io-error", DiskFullError, "is full")],
)
def test_a_stop_ends_the_wait_for_the_guest(run_dir, condition, kind, told):
    async def boot():
        vm, loop = Vm(run_dir), asyncio.get_running_loop()
        vm.accept = vm.on_fault = lambda *_: None
        vm.hypervisor = SimpleNamespace(
            launched=True, condition=lambda: condition, resume=lambda: loop.call_soon_threadsafe(vm._on_stop)
        )
        for name in ("data", "sync", "console"):
            await loop.create_unix_server(asyncio.Protocol, domain.socket_path(run_dir, name))
        vm._watch()
        async with vm.explaining():
            await vm.run(timeout=None)

    with pytest.raises(kind, match=re.escape(told)):
        asyncio.run(boot())
