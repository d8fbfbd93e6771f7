"""Entries, as the real ssh reads them."""

import shlex
import subprocess

import pytest

from sbx.ports.step import PortStep
from sbx.ssh import config as ssh_config
from tests.support.cli import REPOSITORY
from tests.support.inline import cli, stopped_sandbox

GENEROUS = """Host *
    RemoteForward 7001 127.0.0.1:7002
    RemoteForward /tmp/gpg /tmp/own-gpg
    LocalForward 7003 127.0.0.1:7004
    DynamicForward 7005
    ForwardAgent yes
    ForwardX11 yes
    Tunnel yes
    PermitLocalCommand yes
    LocalCommand true
    SetEnv TOKEN=made-up-value
    ControlMaster auto
    ControlPath ~/shared-%C
"""


@pytest.fixture(autouse=True)
def this_checkout(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY))


def ssh(config, *words):
    return subprocess.run(["ssh", "-F", config, *words], input="", capture_output=True, text=True)


def settings(config, *words):
    said = ssh(config, "-G", *words)
    assert said.returncode == 0, said.stderr
    return dict(line.split(" ", 1) for line in said.stdout.splitlines())


@pytest.fixture
def config(folders):
    path = folders.home / ".ssh" / "config"
    path.parent.mkdir()
    path.write_text("Host *\n    ForwardAgent yes\n    ForwardX11 yes\n")
    return path


def test_the_agent_is_not_forwarded_whatever_the_user_s_own_entries_say(config):
    before = config.read_text()
    stopped_sandbox()
    cli("ssh-config", "--install")
    cli("ssh-config", "--install")
    assert config.read_text() == f'Include "{ssh_config.key_folder()}/config"\n\n{before}'
    found = settings(config, "shop.sbx")
    assert (found["forwardagent"], found["forwardx11"], found["identityagent"]) == ("no", "no", "none")
    assert (found["user"], found["identityfile"]) == ("agent", str(ssh_config.client_key()))
    assert settings(config, "elsewhere.test")["forwardagent"] == "yes"


def test_what_the_user_gives_every_host_is_not_given_to_a_sandbox(config):
    stopped_sandbox()
    config.write_text(GENEROUS)
    cli("ssh-config", "--install")
    found = settings(config, "shop.sbx")
    assert not {"remoteforward", "localforward", "dynamicforward", "controlpath"} & set(found)
    assert (found["tunnel"], found["permitlocalcommand"]) == ("false", "no")
    assert "TOKEN" not in found["setenv"]
    assert "remoteforward" in settings(config, "elsewhere.test")


def test_ssh_keeps_the_command_lines_forwards_if_the_config_adds_none(config):
    stopped_sandbox()
    cli("ssh-config", "--install")
    found = settings(config, "-D", "7005", "shop.sbx", "-L7003:localhost:80", "ls", "-l")
    assert (found["dynamicforward"], found["localforward"]) == ("7005", "7003 [localhost]:80")


def test_a_connection_is_refused_if_the_entry_does_not_overrule_the_rest(config, monkeypatch):
    monkeypatch.setenv("PAY_KEY", "made-up-value")
    stopped_sandbox()
    entry = cli("ssh-config").out
    # As the last release printed it, and pasted below the user's own.
    config.write_text(f"{GENEROUS}SendEnv LANG PAY_* ABSENT\n{entry[entry.index('Host ') :]}")
    said = ssh(config, "-o", "ControlPath=none", "shop.sbx", "true")
    assert said.returncode == 255 and "made-up-value" not in said.stderr
    assert (
        "would give the sandbox LocalForward, RemoteForward, DynamicForward, ForwardAgent, ForwardX11, "
        "Tunnel, LocalCommand, SetEnv TOKEN, SendEnv PAY_KEY\n" in said.stderr
    )


def test_installed_entries_follow_creation_and_removal(config):
    cli("ssh-config", "--install")
    sandbox = stopped_sandbox("later")
    PortStep().listed(sandbox)
    assert settings(config, "later.sbx")["proxycommand"].endswith("ssh-proxy later")
    ssh_config.host_key(sandbox)
    PortStep().removed(sandbox)
    assert "proxycommand" not in settings(config, "later.sbx")
    assert not ssh_config.known_hosts("later").exists()


def test_odd_folder_names_stay_text(config, folders, monkeypatch):
    data = folders.top / "it's 100% $(odd)"
    monkeypatch.setenv("XDG_DATA_HOME", str(data))
    stopped_sandbox()
    config.write_text(cli("ssh-config").out)
    found = settings(config, "shop.sbx")
    assert f"XDG_DATA_HOME={data}" in shlex.split(found["proxycommand"].replace("%%", "%"))
    assert found["userknownhostsfile"] == f"{data}/sbx/ssh/shop.known_hosts"


def test_each_sandbox_has_a_host_key_of_its_own(folders):
    one, two = stopped_sandbox("one"), stopped_sandbox("two")
    assert ssh_config.host_key(one) == ssh_config.host_key(one) != ssh_config.host_key(two)
