"""Entries, as the real ssh reads them."""

import shlex
import subprocess

import pytest

from sbx.provision.steps.ports import PortStep
from sbx.ssh import keys
from tests.support.inline import cli, stopped_sandbox


def settings(config, host):
    said = subprocess.run(["ssh", "-G", "-F", config, host], capture_output=True, text=True, check=True)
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
    assert config.read_text() == f'Include "{keys.folder()}/config"\n\n{before}'
    found = settings(config, "shop.sbx")
    assert (found["forwardagent"], found["forwardx11"], found["identityagent"]) == ("no", "no", "none")
    assert (found["user"], found["identityfile"]) == ("agent", str(keys.client_key()))
    assert settings(config, "elsewhere.test")["forwardagent"] == "yes"


def test_installed_entries_follow_creation_and_removal(config):
    cli("ssh-config", "--install")
    sandbox = stopped_sandbox("later")
    PortStep().listed(sandbox)
    assert settings(config, "later.sbx")["proxycommand"].endswith("ssh-proxy later")
    keys.host_key(sandbox)
    PortStep().removed(sandbox)
    assert "proxycommand" not in settings(config, "later.sbx")
    assert not keys.known_hosts("later").exists()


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
    assert keys.host_key(one) == keys.host_key(one) != keys.host_key(two)
