"""A terminal session through the real CLI, into a real guest."""

import hashlib
import os
import shlex
import signal
import threading
from pathlib import Path

import pexpect
import pytest

from tests.support.cli import heed_signals, wait_for
from tests.support.screen import Window

DETACH = "\x1c"
MODES_ON = r"\e[?1049h\e[?1000h\e[?2004h\e[?25l\e[>1u"
MODES_OFF = "\x1b[?25h\x1b[?1000l\x1b[?2004l\x1b[<1u\x1b[?1049l"


@pytest.fixture(scope="module")
def guest(module_sbx):
    module_sbx("create", "--workspace", "none")
    return module_sbx


@pytest.fixture(autouse=True)
def _end_what_is_left(guest):
    yield
    guest.attempt("kill -9 $(cat /tmp/program) && rm /tmp/program")
    for left in guest.json("ps"):
        with Window(guest.terminal("attach", left["id"])) as window:
            window.finish()


def program(script):
    return "run", "--", "bash", "-c", f"echo $$ > /tmp/program; {script}"


def test_a_shell_has_size_resize_colours_and_ctrl_c(guest):
    with Window(guest.terminal("run", "shell", dimensions=(30, 100))) as window:
        window.wait(r"\$$")
        window.child.send("stty size; shopt login_shell; tput setaf 1; echo r''ed; tput sgr0\r")
        window.wait(r"^30 100\nlogin_shell\s+on\nred$")
        assert window.screen.buffer[window.text.splitlines().index("red")][0].fg == "red"
        window.resize(40, 120)
        window.child.send("until [ $(tput cols) = 120 ]; do :; done; sh -c 'stty size; exec sleep 999'\r")
        window.wait("^40 120$")
        window.child.send("\x03")
        window.wait(r"\^C\n.*\$$")
        window.child.send("exit\r")
        assert window.finish() == 130


def test_a_large_paste_arrives_whole_though_it_holds_the_detach_key(guest):
    paste = (
        "\x1b[200~" + "".join(f"line {number} \u00e9{DETACH}\x03\r" for number in range(40000)) + "\x1b[201~"
    )
    data = paste.encode()
    script = f"stty raw -echo; echo ready; sleep 2; head -c {len(data)} | sha256sum"
    with Window(guest.terminal(*program(script), dimensions=(24, 120))) as window:
        window.wait("ready")
        threading.Thread(target=os.write, args=(window.child.child_fd, data), daemon=True).start()
        window.wait(hashlib.sha256(data).hexdigest())
        assert window.finish() == 0


def test_the_clipboard_is_out_of_reach_unless_allowed(guest):
    script = program(r"printf 'a\e]52;c;aGk=\ab'")
    with Window(guest.terminal(*script)) as window:
        assert window.finish() == 0
        assert "ab" in window.raw
    guest.configure('[terminal]\nclipboard = "write"')
    with Window(guest.terminal(*script)) as window:
        assert window.finish() == 0
        assert "a\x1b]52;c;aGk=\x07b" in window.raw


def test_attach_brings_back_the_screen_and_its_modes(guest):
    flood = r"yes $'\e[Hfiller' | head -c 700000"
    script = rf"printf '{MODES_ON}'; {flood}; printf '\e[2J\e[5;10Hdrawn once\a'; read line; echo got $line"
    first = guest.terminal(*program(script))
    first.expect_exact("drawn once")
    first.send("\x1b[92;5u")
    first.expect_exact(MODES_OFF)
    first.expect_exact("sbx attach")
    assert first.wait() == 0
    with Window(guest.terminal("attach")) as window:
        window.wait("^ {9}drawn once")
        assert all(mode in window.raw for mode in ("\x1b[?1049h", "\x1b[?2004h", "\x1b[>1u"))
        assert "\a" not in window.raw
        window.child.send("this\r")
        window.wait("got this")
        assert window.finish() == 0


@pytest.mark.parametrize("way_out", ["exit", "detach", "terminated", "hung up", "sandbox stopped"])
def test_the_terminal_is_restored_on_every_way_out(guest, way_out):
    command = shlex.join([*guest.command, *program(f"printf '{MODES_ON}ready'; read")])
    around = f'before=$(stty -g); {command}; [ "$(stty -g)" = "$before" ] && echo as it was'
    child = pexpect.spawn(
        "bash", ["-c", around], cwd=guest.project, env=guest.env, encoding="utf-8", preexec_fn=heed_signals
    )
    with Window(child) as window:
        window.wait("ready")
        cli = int(Path(f"/proc/{child.pid}/task/{child.pid}/children").read_text())
        {
            "exit": lambda: child.send("\r"),
            "detach": lambda: child.send(DETACH),
            "terminated": lambda: os.kill(cli, signal.SIGTERM),
            "hung up": lambda: os.kill(cli, signal.SIGHUP),
            "sandbox stopped": lambda: guest("stop", "--force"),
        }[way_out]()
        window.wait("as it was")
        assert MODES_OFF in window.raw
    if way_out == "sandbox stopped":
        guest("rm", "--force")
        guest("create", "--workspace", "none")


def test_closing_the_window_leaves_the_program_running(guest):
    with Window(guest.terminal(*program("echo ready; read line; echo got $line"))) as window:
        window.wait("ready")
        window.child.ptyproc.fileobj.close()
        wait_for(lambda: not window.child.isalive())
    with Window(guest.terminal("attach")) as window:
        window.wait("ready")
        window.child.send("this\r")
        window.wait("got this")
        assert window.finish() == 0
