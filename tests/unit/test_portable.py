"""A Python that was built for old systems, as conda's are, lacks the functions of newer system calls."""

import os
import re
import signal
import subprocess

from sbx.base.process import Process, memory_file
from tests.support.cli import REPOSITORY

NEWER = r"\b(os|signal)\.(pidfd_\w+|memfd_create|copy_file_range|getrandom)"


def test_a_process_is_ended_without_them(monkeypatch):
    monkeypatch.delattr(os, "pidfd_open", raising=False)
    monkeypatch.delattr(signal, "pidfd_send_signal", raising=False)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        process = Process.of(child.pid)
        assert process._replace(birth="an earlier one").end() and process.alive()
        assert process.end(signal.SIGTERM)
    assert child.returncode == -signal.SIGTERM
    assert process.end()


def test_a_file_in_memory_reaches_no_program_unasked(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with open(memory_file("key"), "w+b", buffering=0) as file:
        file.write(b"key")
        assert os.pread(file.fileno(), 9, 0) == b"key" and not os.get_inheritable(file.fileno())


def test_only_the_guest_calls_them():
    sources = [
        path for path in (REPOSITORY / "sbx").rglob("*.py") if REPOSITORY / "sbx/guest" not in path.parents
    ]
    assert [path for path in sources if re.search(rf"{NEWER}\(", path.read_text())] == []
