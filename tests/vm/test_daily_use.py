"""A teammate's first run, a server in the background, and a project that moves."""

import subprocess

import pytest

from tests.support.cli import wait_for
from tests.support.machines import listed

SERVER = r"""trap 'echo reloaded' HUP; setsid sleep 7777 &
printf '\e[32mready\e[0m\n'; while :; do sleep 1; done"""


def first_run(sbx):
    """Its set-up fails, is mended in a shell, and goes on."""
    sbx.env["TZ"] = "Asia/Tokyo"
    sbx.init_repository()
    (sbx.project / ".venv").mkdir()
    (sbx.project / ".venv/host").write_text("the host's")
    (sbx.project / "package.json").write_text("{}")
    (sbx.project / "sbx.toml").write_text(
        """guest_only = "build"
        setup = [
            "mkdir -p {.venv,node_modules,build}; rm -f .venv/*; touch {.venv,node_modules,build}/guest",
            "test -e ~/fixed",
        ]"""
    )
    first = sbx.terminal("run", "--", "true")
    first.expect("runs in the guest, once")
    first.expect_exact("Trust this file? [y/N]")
    first.sendline("y")
    first.expect("set-up failed")
    first.expect("is kept, so you can `sbx shell shop`")
    first.close()
    sbx("shell", "shop", input="touch ~/fixed")
    sbx.second_run = sbx("run", "shop", "--", "true")
    return sbx


@pytest.fixture(scope="module")
def shop(module_sbx):
    return first_run(module_sbx)


def test_a_failed_setup_can_be_looked_into_and_goes_on(shop):
    assert "Running test -e" in shop.second_run.stderr


def test_dependency_folders_are_the_guests_own(shop):
    assert shop.sh("echo {.venv,node_modules,build}/*") == ".venv/guest node_modules/guest build/guest"
    assert [path.name for path in shop.project.glob("*/*") if ".git" not in path.parts] == ["host"]
    assert "((" not in (shown := shop("inspect").stdout) and "({" not in shown


def test_the_guest_has_the_hosts_time_zone_and_its_own_localhost(shop):
    assert shop.sh("date +%Z; getent ahostsv4 app.localhost").split()[:2] == ["JST", "127.0.0.1"]


def test_a_server_can_be_read_signalled_and_ended(shop):
    ident = shop("run", "-d", "--", "bash", "-c", SERVER).stdout.strip()
    wait_for(lambda: shop("logs").stdout == "ready\n")
    with shop.popen("logs", "-f", "shop", ident, stdout=subprocess.PIPE, text=True) as following:
        assert following.stdout.readline() == "ready\n"
        shop("kill", "-s", "HUP", "bash")
        assert "reloaded\n" in following.stdout
        assert shop("kill").stdout == f"{ident}\n"
        assert following.wait(60) == 0
    wait_for(lambda: shop.attempt("pgrep -f 'sleep 777[7]'").returncode == 1)
    assert shop("attach", check=False).returncode == 143


def test_attach_and_log_give_the_account_of_a_run(shop):
    shop("run", "-d", "--", "bash", "-c", "touch made; curl -s http://denied.example.test")
    wait_for(lambda: all(each["exit"] for each in shop.json("ps")))
    said = shop("attach").stderr
    shop.sh("rm made; curl -s http://later.example.test")
    for account in (said, shop("log", "--summary").stdout):
        assert "  made\n" in account and "denied.example.test" in account and "later" not in account


def test_ssh_needs_no_configuration(shop):
    assert shop("ssh", "shop", "--", "whoami").stdout == "agent\n"


def test_a_setting_that_waits_for_a_boot_says_so_until_a_moved_and_renamed_project_has_booted(sbx):
    shop = first_run(sbx)
    assert "`sbx restart shop`" in shop("config", "set", "files.guest_only", "cache").stderr
    shop("suspend")
    shop("resume", "shop")
    assert "the new guest_only" in shop("ls").stderr
    old, shop.project = shop.project, shop.project.rename(shop.top / "moved")
    shop("relocate", "shop")
    shop("rename", "moved")
    shop("restart")
    assert listed(shop, "moved")["pending"] == []
    assert shop.sh("mkdir cache; touch cache/guest shared; pwd; ls .venv").split() == [str(old), "guest"]
    assert [(shop.project / path).exists() for path in ("shared", "cache/guest", ".venv/host")] == [
        True,
        False,
        True,
    ]
