"""What the host's clients say, and what a guest is then told."""

import configparser
import shutil
import sys
import tomllib
from pathlib import Path

import pytest

from sbx.policy import package_clients
from sbx.policy.package_clients import ClientSettings, without_credentials

DEFAULTS = {
    "pip": ["https://index.public.test/simple", "https://files.public.test/"],
    "npm": ["https://npm.public.test/"],
    "apt": ["http://apt.public.test/debian", "http://apt.public.test/security"],
}


def hosts(found):
    return {rule.host for rule in found.rules("preset:packages")}


@pytest.fixture
def host(folders, monkeypatch):
    for key in list(folders.env):
        if key.upper().startswith(("PIP_", "NPM_CONFIG_")):
            monkeypatch.delenv(key)
    return folders


@pytest.mark.parametrize(
    ("text", "clean"),
    [
        ("https://me:p%40ss@m.test:8443/simple/?token=x#y", "https://m.test:8443/simple/"),
        ("https://me:pa/ss@m.test/simple", ""),
        ("https://me:pa#ss@m.test/simple", ""),
        ('https://m.test/"x', ""),
        ("file:///srv/wheels", ""),
    ],
)
def test_credentials_and_oddities_are_stripped(text, clean):
    assert without_credentials(text) == clean


def test_the_real_clients_are_asked_and_the_project_has_no_say(host):
    (host.home / ".npmrc").write_text(
        "registry=https://me:hunter2@npm.corp.test/all/\n@acme:registry=https://acme.corp.test/\n"
        "//acme.corp.test/:_authToken=hunter2\n"
    )
    (host.top / "config/pip").mkdir()
    (host.top / "config/pip/pip.conf").write_text(
        "[global]\nindex-url = https://me:hunter2@pip.corp.test/s\n"
    )
    (host.project / ".npmrc").write_text("registry=https://planted.test/\n")
    answers = package_clients.ask_clients([host.project], list)
    assert (answers.pip_index, answers.npm) == ("https://pip.corp.test/s", "https://npm.corp.test/all/")
    assert answers.npm_scopes == {"@acme": "https://acme.corp.test/"}
    assert not any("hunter2" in path.read_text() for path in (host.top / "cache").rglob("*.json"))


def test_pips_settings_count_on_a_host_that_has_pip_only_in_virtual_environments(host, monkeypatch):
    monkeypatch.setenv("PATH", str(host.home))
    (host.top / "config/pip").mkdir()
    (host.top / "config/pip/pip.conf").write_text("[global]\nindex-url = https://pip.corp.test/s\n")
    assert package_clients.ask_clients([Path(sys.prefix).resolve()], list).pip_index == ""
    shutil.rmtree(host.top / "cache")
    assert package_clients.ask_clients([], list).pip_index == "https://pip.corp.test/s"


def fake_go(folder, proxy):
    folder.mkdir(exist_ok=True)
    (folder / "go").write_text(f"""#!/bin/sh\necho >>"$0.ran"\necho '{{"GOPROXY": "{proxy},direct"}}'\n""")
    (folder / "go").chmod(0o755)
    return folder


def test_a_client_in_a_workspace_is_never_run_and_answers_are_kept(host, monkeypatch):
    planted, own = fake_go(host.project / "bin", "planted.test"), fake_go(host.top / "bin", "go.corp.test")
    monkeypatch.setenv("PATH", f"{planted}:{own}")
    for _ in range(2):
        assert package_clients.ask_clients([host.project], list).go_proxy == ["https://go.corp.test"]
    assert ((planted / "go.ran").exists(), (own / "go.ran").read_text()) == (False, "\n")
    monkeypatch.setenv("PIP_INDEX_URL", "https://new.corp.test/")
    assert package_clients.ask_clients([host.project], list).pip_index == "https://new.corp.test/"


def test_cargos_mirror_reaches_the_guest(tmp_path):
    (tmp_path / "config.toml").write_text(
        '[source.built-in]\nreplace-with = "corp"\n[source.corp]\nregistry = "sparse+https://c.corp.test/i/"\n'
    )
    (tmp_path / "registry/index/c.corp.test-12ab").mkdir(parents=True)
    (tmp_path / "registry/index/c.corp.test-12ab/config.json").write_text(
        '{"dl": "https://dl.corp.test/{crate}"}'
    )
    package_clients.read_cargo(tmp_path, answers := ClientSettings())
    found = package_clients.choose(answers, {}, "trixie")
    assert hosts(found) == {"c.corp.test", "dl.corp.test"}
    assert tomllib.loads(found.files["/.cargo/config.toml"])["source"] == {
        "built-in": {"replace-with": "host"},
        "host": {"registry": "sparse+https://c.corp.test/i/"},
    }


def test_without_settings_the_images_defaults_hold_and_the_guest_is_left_alone():
    found = package_clients.choose(ClientSettings(apt=DEFAULTS["apt"]), DEFAULTS, "trixie")
    assert hosts(found) == {f"{name}.public.test" for name in ("index", "files", "npm", "apt")}
    assert (found.files, found.environment, found.warnings) == ({}, {}, [])


def test_the_guest_uses_the_mirrors_and_its_containers_keep_the_defaults():
    answers = ClientSettings(
        pip_index="http://pip.corp.test/s",
        npm="https://npm.corp.test/",
        apt=["http://apt.corp.test/d", ""],
        go_proxy=["https://go.corp.test"],
    )
    found = package_clients.choose(answers, DEFAULTS, "trixie")
    assert hosts(found) >= {"index.public.test", "npm.public.test"}
    assert {f"{name}.corp.test" for name in ("pip", "npm", "apt", "go")} <= hosts(found)
    pip = configparser.ConfigParser()
    pip.read_string(found.files["/etc/xdg/pip/pip.conf"])
    assert dict(pip["global"]) == {"index-url": "http://pip.corp.test/s", "trusted-host": "pip.corp.test"}
    assert tomllib.loads(found.files["/etc/uv/uv.toml"]) == {
        "index": [{"url": "http://pip.corp.test/s", "default": True}]
    }
    assert "\nregistry=https://npm.corp.test/\n" in found.files["/etc/npmrc"]
    assert "\ndeb http://apt.corp.test/d trixie main\n" in found.files["/etc/apt/sources.list"]
    assert found.environment == {"GOPROXY": "https://go.corp.test,direct"}

    later = package_clients.reset_stale_files(
        found, package_clients.choose(ClientSettings(), DEFAULTS, "trixie"), DEFAULTS
    )
    assert later.files["/etc/npmrc"] == ""
    assert "apt.public.test/security trixie-security" in later.files["/etc/apt/sources.list"]


@pytest.mark.parametrize("place", ["localhost:4873", "127.0.0.1", "169.254.169.254", "host.sbx.internal:80"])
def test_a_mirror_on_the_host_itself_is_reported_and_not_allowed(place):
    found = package_clients.choose(ClientSettings(npm=f"http://{place}/"), {"npm": DEFAULTS["npm"]}, "trixie")
    assert hosts(found) == {"npm.public.test"}
    assert "cannot reach" in found.warnings[0]
