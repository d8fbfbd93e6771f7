"""Tab, typed into real shells."""

import os
import shlex

import pexpect
import pytest

from sbx.vm import snapshots
from tests.support.inline import cli, stopped_sandbox

# Each shell gets a key that prints the line being edited between two marks, and clears it.
SHELLS = {
    "bash": (
        "bash --norc --noprofile",
        ". $XDG_DATA_HOME/bash-completion/completions/sbx; "
        """show() { echo "<""<$READLINE_LINE>>"; READLINE_LINE=; }; bind -x '"\\C-o": show'""",
    ),
    "zsh": (
        "zsh -f",
        "fpath=($XDG_DATA_HOME/zsh/site-functions $fpath); autoload compinit; compinit -uD; "
        """show() { echo "<""<$BUFFER>>"; BUFFER=; }; zle -N show; bindkey '^O' show""",
    ),
    "fish": (
        "fish --private -C 'set fish_autosuggestion_enabled 0'",
        """bind \\co 'printf "<%s%s>>\\n" "<" (commandline); commandline ""'""",
    ),
}
TYPED = {
    "sbx ssh-c": "sbx ssh-config",
    "sbx port unp": "sbx port unpublish",
    "sbx policy allow --allow-pri": "sbx policy allow --allow-private-ip",
    "sbx run --workspace cl": "sbx run --workspace clone",
    "sbx exec --name=ba": "sbx exec --name=backend",
    "sbx -n backend secret grant pay": "sbx -n backend secret grant payments",
    "sbx run --mcp no": "sbx run --mcp notes",
    "sbx resume -n backend gre": "sbx resume -n backend green-tests",
    "sbx help ssh-c": "sbx help ssh-config",
    "sbx snapshot -n ba": "sbx snapshot -n backend",
    "sbx image import arch": "sbx image import archive.sbx-image",
}


@pytest.fixture
def names(folders):
    folder = snapshots.folder_of(stopped_sandbox("backend"), "1")
    folder.mkdir(parents=True)
    snapshots.Snapshot(id="1", label="green-tests", created=0, layers=[], disk=0).write(folder)
    cli("secret", "set", "payments", "--host", "pay.test", "--command", "echo made-up-value")
    cli("mcp", "add", "notes", "--url", "https://notes.test/mcp")
    (folders.project / "archive.sbx-image").touch()


@pytest.mark.parametrize("shell", SHELLS)
def test_tab_completes_commands_flags_and_names(folders, names, shell):
    program = folders.home / "sbx"
    program.write_text(f'#!/bin/sh\nexec {shlex.join(folders.command)} "$@"\n')
    program.chmod(0o700)
    # Without this folder, fish starts to read every man page in the background.
    (folders.top / "data/fish/generated_completions").mkdir(parents=True)
    (folders.top / "cache/fish/generated_completions").mkdir(parents=True)
    cli("completion", shell, "--install")
    command, set_up = SHELLS[shell]
    env = os.environ | {
        "PATH": f"{folders.home}:/usr/bin:/bin",
        "TERM": "dumb" if shell == "fish" else "xterm",
    }
    with pexpect.spawn(command, env=env, encoding="utf-8", timeout=120, dimensions=(24, 400)) as terminal:
        terminal.delaybeforesend = None
        terminal.sendline(f"{set_up}; printf 'is%s\\n' ready")
        terminal.expect("isready")
        terminal.expect(r"[#$%>] ")
        for typed, completed in TYPED.items():
            terminal.send(f"{typed}\t\x0f")
            terminal.expect("<<(.*?)>>")
            assert terminal.match[1].strip() == completed


def test_a_name_that_a_shell_would_obey_is_never_offered(folders, monkeypatch):
    monkeypatch.setattr(
        "sbx.mcp.operations.server_names", lambda: ["fine", "$(id)", "a b", "x;y\n", "\x1b[2J"]
    )
    assert cli("__complete", "mcp", "grant", "").out == "fine\n"


def test_the_completion_of_docker_s_sbx_is_left_alone(folders):
    folder = folders.top / "data/bash-completion/completions"
    folder.mkdir(parents=True)
    (folder / "sbx").write_text("theirs")
    assert "belongs to another sbx" in cli("completion", "bash", "--install").err
    assert (folder / "sbx").read_text() == "theirs"
    assert (folder / "sbx-vm").read_text() == cli("completion", "bash").out
