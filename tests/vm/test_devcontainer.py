"""A devcontainer from an image and a Feature, in a real registry. tests/tools has the other kinds."""

import socket
import urllib.request

import pytest

from tests.support.cli import wait_for
from tests.support.containers import KEY, claude_runs, world_of, write
from tests.support.machines import holds, records

HOST_ONLY = "only-the-host-knows-this"
FEATURE = """#!/bin/sh
mkdir -p /usr/local/bin && cd /usr/local/bin && echo "echo $GREETING" >greet && chmod +x greet
"""


@pytest.fixture(scope="module")
def world(module_sbx):
    sbx = module_sbx
    with world_of(sbx) as world, socket.create_server(("127.0.0.1", 0)) as probe:
        world.port = probe.getsockname()[1]
        probe.close()
        sbx.env["PRIVATE"] = HOST_ONLY
        (sbx.home / "private").write_text(HOST_ONLY)
        (sbx.home / ".claude").mkdir()
        (sbx.home / ".claude/CLAUDE.md").write_text("Always sign off as Zebedee.")
        options = {"greeting": {"type": "string", "default": "hello"}}
        feature = world.registry.push_feature("greet", FEATURE, options=options)
        lock = world.registry.lock_of(feature)
        # The tag moves on, so only a build that obeys the lock file greets.
        world.registry.push_feature("greet", "#!/bin/sh\n", options=options)
        config = {
            "image": world.image,
            "features": {feature: {"greeting": "hi"}},
            "remoteUser": "dev",
            "remoteEnv": {"REMOTE": "set", "STOLEN": "<${localEnv:PRIVATE}>"},
            "postCreateCommand": "cat /proc/sys/kernel/random/uuid >~/made; git status >/dev/null",
            "postStartCommand": "echo started >>~/starts",
            "forwardPorts": [world.port],
            "initializeCommand": f"sudo mkdir -p {sbx.home}; sudo touch {sbx.home}/initialised",
            "mounts": ["type=bind,source=/,target=/host"],
            "privileged": True,
        }
        write(sbx, {".devcontainer/devcontainer.json": config, ".devcontainer/devcontainer-lock.json": lock})
        world.first = claude_runs(
            world, "greet; id -un; pwd; echo $REMOTE $FROM_IMAGE; touch new", "--devcontainer"
        )
        yield world


def test_claude_runs_in_it_as_its_user_with_the_feature_that_the_lock_file_pins(world):
    assert world.first.splitlines()[:4] == ["hi", "dev", "/workspaces/shop", "set yes"]
    assert (world.sbx.project / "new").exists()
    assert "Zebedee" in world.model.conversation


def test_a_hostile_file_reaches_nothing_on_the_host(world):
    sbx = world.sbx
    assert sbx.sh(f"echo $STOLEN; ls /host{sbx.home}") == "<>\ninitialised"
    assert sorted(each.name for each in sbx.home.glob("[!.]*")) == ["private"]
    assert sbx.json("port", "ls") == []
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", world.port))


def test_commands_have_a_terminal_a_timeout_git_the_ca_and_placeholders(world):
    sbx = world.sbx
    (sbx.project / "sub").mkdir()
    assert sbx.sh("pwd; id -Gn", cwd=sbx.project / "sub") == "/workspaces/shop/sub\ndev staff"
    assert sbx.sh("id -u; test -e /.dockerenv", user="root") == "0"
    assert sbx("exec", "--vm", "test", "-e", "/.dockerenv", check=False).returncode == 1
    assert sbx("exec", "--timeout", "2s", "sh", "-c", "sleep 991 & sleep 992", check=False).returncode == 124
    assert sbx("exec", "--vm", "pgrep", "-f", "sleep 99[12]", check=False).returncode == 1
    # Short sleeps, since bash puts off the trap for a signal that comes just before a long wait.
    script = "trap 'echo caught; exit 7' INT; tty; while :; do sleep 0.5; done"
    terminal = sbx.terminal("exec", "bash", "-c", script)
    terminal.expect(r"/dev/pts/\d")
    terminal.sendintr()
    terminal.expect("caught")
    assert terminal.wait() == 7
    sbx.sh("git add -A; git commit -qm Inside")
    assert sbx.git("log", "-1", "--format=%an: %s") == "Test User: Inside"
    sbx.sh('curl -so /dev/null -H "x-api-key: $ANTHROPIC_API_KEY" https://api.anthropic.com/v1/models')
    assert world.model.server.requests[-1].path == "/v1/models" and world.model.keys == {KEY}
    sbx("cp", "cart.py", ":/tmp/copied")
    assert sbx.sh("cat /tmp/copied") == "total = sum"


def test_a_published_port_reaches_the_containers_own_loopback(world):
    sbx = world.sbx
    sbx("run", "-d", "--", "python3", "-m", "http.server", "-b", "127.0.0.1", world.port)
    wait_for(lambda: sbx.attempt(f"curl -s 127.0.0.1:{world.port}").returncode == 0)
    sbx("port", "publish", world.port)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        f"http://127.0.0.1:{world.port}/cart.py"
    ) as page:
        assert page.read() == b"total = sum\n"
    sbx("port", "unpublish", world.port)


def test_the_second_sandbox_starts_from_the_saved_set_up_which_holds_nothing_private(world):
    sbx = world.sbx
    sbx.sh("touch ~/by-the-agent")
    (sbx.project / "later.txt").write_text("later")
    terminal = sbx.terminal("create", "-n", "second")
    for question in ("Build .devcontainer/devcontainer.json", f"saved set-up.*Publish port {world.port}"):
        terminal.expect(question)
        terminal.sendline("y")
    assert terminal.wait() == 0 and len(sbx.json("port", "ls", "-n", "second")) == 1
    assert sbx.sh("cat ~/made later.txt; ls ~", "second") == sbx.sh("cat ~/made") + "\nlatermade\nstarts"
    assert records(sbx, "second", "egress") == []
    (folder,) = sbx.set_ups().glob("[!.]*")
    own = [each for each in folder.iterdir() if each.suffix != ".img" and not each.name.startswith("image-")]
    for private in (KEY, HOST_ONLY, "sign off as Zebedee"):
        assert [each.name for each in own if holds(each, private)] == []
    sbx("rm", "--force", "--purge", "second")


@pytest.mark.slow
def test_it_is_back_after_a_restart_and_a_changed_file_is_noticed(world):
    sbx = world.sbx
    made = sbx.sh("cat ~/made")
    sbx("restart")
    assert sbx.sh("cat ~/made ~/starts; greet") == f"{made}\nstarted\nstarted\nhi"
    write(sbx, {".devcontainer/notes": "changed"})
    assert "`sbx upgrade shop` builds it anew" in sbx("create").stderr
    (sbx.project / ".devcontainer/notes").unlink()
