"""A project with an sbx.toml and hooks, from its first run on."""

import json
from types import SimpleNamespace

import pytest

from tests.support.cli import wait_for
from tests.support.upstream import Internet

FILE = """\
allow = "granted.test"
env = { STAGE = "test" }
packages = "tree"
setup = 'echo "$STAGE $PWD" >> ~/setups'
start = ["echo started >> ~/starts", "sleep 7777 &"]
"""


@pytest.fixture(scope="module")
def world(module_sbx):
    sbx = module_sbx
    hooks = sbx.config_dir / "hooks"
    hooks.mkdir()
    for event in ("before-start", "after-stop", "on-denial", "on-approval-request"):
        (hooks / event).write_text("#!/bin/sh\ncat >>~/events\n[ ! -e ~/veto ] || { cat ~/veto; exit 1; }\n")
        (hooks / event).chmod(0o700)
    with Internet(sbx.top / "internet") as internet:
        servers = {name: internet.serve(f"{name}.test") for name in ("granted", "planted", "held")}
        sbx.configure(internet.config())
        (sbx.project / "sbx.toml").write_text(FILE)
        sbx("trust", "--yes")
        creation = sbx("create")
        yield SimpleNamespace(
            sbx=sbx, servers=servers, creation=creation, ran=sbx.sh("cat ~/setups ~/starts")
        )


def reaches(sbx, name):
    return sbx.attempt(f"curl -fsS https://{name}.test/").returncode == 0


def events(sbx, kind):
    lines = (sbx.home / "events").read_text().splitlines(keepends=True)
    return [event for line in lines if line.endswith("\n") and (event := json.loads(line))["event"] == kind]


def test_a_new_sandbox_gets_its_packages_set_up_and_start_commands(world):
    sbx = world.sbx
    assert "Installing tree" in world.creation.stderr
    assert sbx.sh("tree --version").startswith("tree v")
    assert world.ran == f"test {sbx.project}\nstarted"
    assert sbx.sh("pgrep -xfc 'sleep 7777'") == "1"
    assert reaches(sbx, "granted")


def test_the_project_s_environment_is_on_the_path_of_commands_and_login_shells(world):
    sbx = world.sbx
    sbx.sh("uv venv -q; ln -s /bin/echo .venv/bin/pytest")
    assert sbx("exec", "pytest", "ran").stdout == "ran\n"
    assert sbx.sh("bash -lc 'command -v python'") == f"{sbx.project}/.venv/bin/python"
    assert 'there is no program "pytest"' in sbx("exec", "-u", "root", "pytest", check=False).stderr


def test_a_file_that_the_guest_changed_gains_nothing_until_it_is_trusted_again(world):
    sbx = world.sbx
    sbx.sh("sed -i s/granted/planted/ sbx.toml")
    assert "sbx.toml has changed" in sbx("run", "--", "true").stderr
    assert (reaches(sbx, "granted"), reaches(sbx, "planted")) == (True, False)
    assert (
        sbx(
            "run", "--rm", "--workspace", "none", "--", "curl", "-fs", "https://planted.test/", check=False
        ).returncode
        == 22
    )
    assert world.servers["planted"].requests == []

    assert "+ lets the sandbox reach planted.test" in sbx("trust", "--yes").stdout
    assert (reaches(sbx, "granted"), reaches(sbx, "planted")) == (False, True)
    (sbx.project / "sbx.toml").write_text(FILE)
    sbx("trust", "--yes")


def test_hooks_hear_of_denials_and_of_requests_that_wait(world):
    sbx = world.sbx
    sbx.attempt("curl -s 'https://refused.test/$(id)'")
    [denial] = wait_for(lambda: [each for each in events(sbx, "on-denial") if each["host"] == "refused.test"])
    assert (denial["port"], denial["sandbox"]["name"]) == (443, "shop")

    sbx("policy", "allow", "held.test", "--ask")
    with sbx.popen("exec", "--", "curl", "-fso", "/dev/null", "https://held.test/") as held:
        [request] = wait_for(lambda: events(sbx, "on-approval-request"))
        sbx("approve", "-n", request["sandbox"]["name"], request["id"], "--once")
        assert held.wait(120) == 0


@pytest.mark.slow
def test_a_hook_vetoes_a_start_and_a_boot_repeats_start_but_not_setup(world):
    sbx = world.sbx
    sbx("suspend")
    assert sbx.sh("cat ~/starts") == "started"
    stops = len(events(sbx, "after-stop"))
    sbx("stop")
    wait_for(lambda: len(events(sbx, "after-stop")) > stops)

    (sbx.home / "veto").write_text("not on a Friday")
    refused = sbx.attempt("true")
    (sbx.home / "veto").unlink()
    assert refused.returncode == 125
    assert "the before-start hook refused the start: not on a Friday" in refused.stderr
    assert sbx.json("ls")[0]["state"] == "stopped"

    assert sbx.sh("cat ~/setups ~/starts") == f"test {sbx.project}\nstarted\nstarted"


def test_set_up_that_fails_is_shown_and_keeps_the_sandbox(sbx):
    sbx.configure(
        "setup = \"printf 'it \\\\033]0;x\\\\007broke\\\\n'; curl -s https://mirror.test/; exit 3\"\n"
    )
    done = sbx("create", "--workspace", "none", check=False)
    assert done.returncode == 1
    assert "  | it \\x1b]0;x\\x07broke\n" in done.stderr
    assert "ended with status 3" in done.stderr
    assert "Blocked 1 request:" in done.stderr and "sbx policy allow mirror.test" in done.stderr
    assert [each["state"] for each in sbx.json("ls")] == ["running"]


@pytest.mark.slow
def test_a_saved_set_up_is_used_only_while_it_fits_and_holds_nothing_private(sbx):
    def made(*flags):
        said = sbx("create", *flags).stderr
        mark = sbx.sh("cat ~/mark")
        sbx("rm", "--force", "--purge")
        return mark, said

    sbx.init_repository()
    setup = "cat /proc/sys/kernel/random/uuid >~/mark; touch first.lock built-$((1 + 1)); sh use-key.sh"
    (sbx.project / "sbx.toml").write_text(f'setup = "{setup}"\npreset = "locked"\nallow = "api.example.test"')
    (sbx.project / "use-key.sh").touch()
    sbx("trust", "--yes")
    first, _ = made()
    assert made()[0] == first
    assert "it can read variables from outside sbx.toml" in made("-e", "TOKEN=real")[1]
    (sbx.project / "built-2").unlink()
    second, _ = made()
    assert second != first and (sbx.project / "built-2").exists()
    with Internet(sbx.top / "internet") as internet:
        internet.serve("api.example.test")
        sbx.configure(internet.config())
        sbx(
            "secret",
            "set",
            "api",
            "--host",
            "api.example.test",
            "--var",
            "KEY",
            input="made-up-key-0123456789",
        )
        (sbx.project / "use-key.sh").write_text('curl -s -H "Authorization: $KEY" https://api.example.test')
        third, said = made("--secret", "api")
    assert third != second and "not saved for the next sandbox: it used a secret" in said
    assert len(list(sbx.set_ups().glob("[!.]*"))) == 1
