import os
import pwd

import sbx
from sbx.base import paths
from sbx.verify import report
from sbx.verify.report import Diagnosis, StepResult
from tests.support.inline import cli


def test_the_report_has_the_facts_and_names_nobody(folders, monkeypatch):
    monkeypatch.setenv("PATH", f"/srv/tax-return/.venv/bin:{os.environ['PATH']}")
    monkeypatch.setenv("XDG_DATA_HOME", str(folders.top / "ann's,data"))
    user, machine = pwd.getpwuid(os.geteuid()).pw_name, os.uname().nodename
    quoted = str(paths.data_dir()).replace(",", ",,").replace("'", "'\\''")
    log = (
        "2027-01-04 10:00:00.000+0000: starting up libvirt version: 11.3.0, hostname: laptop.corp.test\n"
        f"PATH=/opt/diary/bin \\\nUSER={user} \\\n-kernel '{quoted}/vmlinuz' \\\n-msg timestamp=on\n"
        "KVM internal error\x1b[2J\nRAX=0000000000000000 RBX=0000000000000001\n"
    )
    detail = f"{user} on {machine} ran /srv/tax-return/.venv/bin/qemu in {folders.project}"
    text = report.write_up(
        [Diagnosis("settings", "failed", 'key = "sk-made-up"'), Diagnosis("libvirt", "ok", "11.3")],
        [StepResult("resume", "failed", 1.5, detail, ["through http://bob:hunter2@proxy.test"], [log])],
    )
    private = ("sk-made-up", "hunter2", "bob", "laptop", "diary", "tax-return", "shop", "ann'", "\x1b")
    assert [word for word in (*private, folders.top.name) if word in text] == []
    assert "failed   resume        <user> on <host> ran <path>/qemu in <here> (1.5 s)\n" in text
    for kept in ("failed   settings\n", "11.3\n", "'<data>/vmlinuz'", "KVM internal error", "RAX=", "\ncpu "):
        assert kept in text


def test_a_host_that_can_start_nothing_still_gets_a_report(folders):
    folders.configure('accel = "hunter2"')
    done = cli("doctor", "--full", status=1)
    path = paths.log_dir() / "doctor-report.txt"
    assert str(path) in done.err
    assert "failed   settings\n" in path.read_text() and "hunter2" not in path.read_text()
    found = sbx.Client().doctor()
    assert not found.ok and "accelerator  unknown" in found.text
    cli("doctor", "--full", "--quick", status=2)
