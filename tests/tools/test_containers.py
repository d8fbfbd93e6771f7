"""Containers from a Dockerfile, from Compose, and from images that are no devcontainer."""

import json
import shutil
import socket
import struct

import pytest

from tests.support import registry
from tests.support.containers import claude_runs, world_of, write
from tests.support.mcp import real

# Says who it is to PostgreSQL, which answers that it needs no password.
STARTUP = struct.pack("!II", 23, 3 << 16) + b"user\0postgres\0\0"
ASK = f"import socket; s = socket.create_connection(('db', 5432)); s.send({STARTUP!r}); print(s.recv(1))"


@pytest.fixture
def world(sbx):
    with world_of(sbx) as world:
        yield world


def test_a_dockerfile_in_a_clone_with_an_mcp_server_then_warm_then_rebuilt(world):
    sbx = world.sbx
    config = {
        "build": {"dockerfile": "Dockerfile"},
        "postCreateCommand": "mkdir deps; cat /proc/sys/kernel/random/uuid >deps/one",
    }
    config["mounts"] = ["type=bind,source=${localEnv:HOME}/.ssh,target=/keys"]
    dockerfile = f"FROM {world.image}\nRUN echo built >/note\n"
    write(sbx, {".devcontainer/devcontainer.json": config, ".devcontainer/Dockerfile": dockerfile})
    write(sbx, {".gitignore": "deps\n__pycache__\n", "old.txt": "old"})
    assert claude_runs(
        world, "cat /note; ls /keys; id -un; echo work >work.txt", "--devcontainer", "--clone"
    ).split() == ["built", "root"]
    sbx("pull", "--apply")
    assert (sbx.project / "work.txt").read_text() == "work\n"

    sbx(
        "mcp",
        "add",
        "all",
        "--",
        "node",
        real.node_modules() / "@modelcontextprotocol/server-everything/dist/index.js",
    )
    world.model.script = [("mcp__all__echo", {"message": "through the gateway"})]
    sbx("run", "claude", "--mcp", "all", "--", "-p", "Echo")
    assert "Echo: through the gateway" in world.model.results[0]

    (sbx.project / "old.txt").unlink()
    assert "saved set-up" in sbx("create", "-n", "second", "--devcontainer", "--clone").stderr
    seen = sbx.sh("cat deps/one work.txt; test ! -e old.txt; git branch --show-current", "second")
    assert seen == sbx.sh("cat deps/one") + "\nwork\nsbx/second"
    sbx("rm", "--force", "--purge", "second")

    sbx.sh("echo 'RUN echo again >>/note' >>.devcontainer/Dockerfile; rm -r deps")
    sbx("upgrade", "--rebuild")
    assert sbx.sh("cat /note") == "built\nagain"
    sbx("resume", "before-upgrade-1")
    assert sbx.sh("cat /note") == "built"


def test_compose_with_postgresql(world):
    sbx = world.sbx
    start = {"User": "postgres", "Cmd": ["bash", "-ec", registry.POSTGRES]}
    database = world.registry.push_image("postgres", registry.layer(sbx, "postgres"), **start)
    ready = {"test": "/usr/lib/postgresql/*/bin/pg_isready -h 127.0.0.1", "interval": "3s", "retries": 200}
    app = {"image": world.image, "command": "sleep infinity", "volumes": ["..:/work"]}
    services = {
        "app": app | {"depends_on": {"db": {"condition": "service_healthy"}}},
        "db": {"image": database, "healthcheck": ready, "volumes": ["data:/data"]},
    }
    config = {"dockerComposeFile": "compose.yaml", "service": "app", "workspaceFolder": "/work"}
    config |= {"remoteUser": "dev", "forwardPorts": ["db:5432"]}
    compose = {"services": services, "volumes": {"data": {}}}
    write(
        sbx, {".devcontainer/devcontainer.json": config, ".devcontainer/compose.yaml": compose, "ask.py": ASK}
    )
    assert claude_runs(world, "python3 ask.py; pwd", "--devcontainer").split() == ["b'R'", "/work"]
    assert sbx.json("inspect")["container"]["ports"] == [5432]
    sbx("port", "publish", "0:5432")
    with socket.create_connection(("127.0.0.1", sbx.json("port", "ls")[0]["host_port"])) as link:
        link.sendall(STARTUP)
        assert link.recv(1) == b"R"
    sbx("restart")
    assert sbx.sh("python3 ask.py") == "b'R'"


def test_an_image_in_a_mount_then_an_archive_without_glibc_then_one_without_a_shell(world):
    sbx = world.sbx
    seen = claude_runs(world, "pwd; touch new", "--from", world.image, "--workspace", "mount")
    assert seen.strip() == str(sbx.project) and (sbx.project / "new").exists()
    assert (
        "saved set-up" in sbx("create", "-n", "second", "--from", world.image, "--workspace", "mount").stderr
    )
    assert sbx.sh("ls /.dockerenv new", "second").split() == ["/.dockerenv", "new"]
    sbx("rm", "--force", "--purge", "second")

    tar = registry.layer(sbx, "busybox")
    index = json.dumps([{"Config": "config.json", "RepoTags": ["tiny:1"], "Layers": ["layer.tar"]}])
    saved = {"manifest.json": index.encode(), "config.json": registry.image_config(tar), "layer.tar": tar}
    (sbx.home / "tiny.tar").write_bytes(registry.tar_of(saved))
    assert "sbx upgrade shop --from" in sbx("run", "--from", sbx.home / "tiny.tar", check=False).stderr
    sbx("upgrade", "--from", sbx.home / "tiny.tar")
    assert sbx("exec", "sh", "-c", "ls /usr/bin/busybox new").stdout.split() == ["/usr/bin/busybox", "new"]
    assert "claude needs glibc" in sbx("run", "claude", "--", "--version", check=False).stderr

    empty = world.registry.push_image("empty", registry.tar_of({"server": b""}))
    assert "has no shell" in sbx("upgrade", "--from", empty, check=False).stderr
    sbx("resume", "before-upgrade-2")
    assert sbx("exec", "ls", "/usr/bin/busybox").stdout == "/usr/bin/busybox\n"
    sbx("upgrade", "--no-devcontainer")
    assert sbx.sh("test ! -e /.dockerenv; id -un") == "agent"


def test_a_lock_file_that_does_not_fit_or_does_not_arrive_stops_the_build(world):
    sbx, lock = world.sbx, ".devcontainer-lock.json"
    shutil.rmtree(sbx.project / ".devcontainer", ignore_errors=True)
    feature = world.registry.push_feature("locked", "#!/bin/sh\n")
    config = {"image": world.image, "features": {feature: {}}}
    write(sbx, {".devcontainer.json": config, lock: {"features": {}}, ".gitignore": lock})
    run = ("create", "-n", "locked", "--devcontainer")
    assert f"has {lock}, but the sandbox did not get it" in sbx(*run, check=False).stderr
    sbx.git("add", "-f", lock)
    assert f"are not those that {lock} pins" in sbx(*run, check=False).stderr
    assert (sbx.project / lock).read_text() == '{"features": {}}'


def test_a_linked_worktree_with_a_scratch_image_an_env_file_and_defaults_that_hold_colons(world):
    sbx = world.sbx
    config = {
        "build": {"dockerfile": "Dockerfile"},
        "runArgs": ["--env-file", ".devcontainer/dev.vars"],
        "containerEnv": {"SITE": "${localEnv:SITE:https://shop.test:8443}"},
        "remoteEnv": {"DB": "${containerEnv:DB:db:5432}"},
    }
    dockerfile = f"FROM {world.image} AS full\nFROM scratch\nCOPY --from=full / /\n"
    write(sbx, {".devcontainer/devcontainer.json": config, ".devcontainer/Dockerfile": dockerfile})
    write(sbx, {".gitignore": "dev.vars\n"})
    sbx.git("add", ".")
    sbx.git("commit", "-qm", "Add a container")
    main, sbx.project = sbx.project, sbx.top / "feat"
    sbx.git("worktree", "add", sbx.project, cwd=main)
    write(sbx, {".devcontainer/dev.vars": "GREETING=hello there\n"})

    said = sbx("create", "--devcontainer", check=False).stderr
    assert "`sbx hide add .devcontainer/dev.vars`, then run with `--env-file .devcontainer/dev.vars`" in said
    sbx("hide", "add", ".devcontainer/dev.vars")
    sbx("create", "--env-file", ".devcontainer/dev.vars")
    seen = sbx.sh('echo "$GREETING|$SITE|$DB"; git branch --show-current')
    assert seen == "hello there|https://shop.test:8443|db:5432\nfeat"


@pytest.mark.parametrize("pointer", ["{main}/.git/worktrees/feat", "../../.git/worktrees/feat"])
def test_git_works_in_a_mounted_worktree(world, pointer):
    sbx = world.sbx
    main, sbx.project = sbx.project, sbx.project / ".worktrees/feat"
    sbx.git("worktree", "add", sbx.project, cwd=main)
    (sbx.project / ".git").write_text(f"gitdir: {pointer.format(main=main)}\n")
    write(sbx, {".devcontainer.json": {"image": world.image, "postCreateCommand": "git add -A"}})
    sbx("create", "--devcontainer", "--workspace", "mount")
    assert sbx.sh("git commit -qm Inside; git rev-parse --show-toplevel") == "/workspaces/feat"
    assert sbx.git("log", "-1", "--format=%s", "feat", cwd=main) == "Inside"
    assert sbx.attempt("git -C /tmp status").returncode


def test_compose_names_the_env_file_that_it_lacks(world):
    sbx = world.sbx
    app = {"image": world.image, "command": "sleep infinity", "env_file": "../.env", "volumes": ["..:/work"]}
    config = {"dockerComposeFile": "compose.yaml", "service": "app", "workspaceFolder": "/work"}
    write(sbx, {".devcontainer/devcontainer.json": config, ".env": "GREETING=hello there\n"})
    write(sbx, {".devcontainer/compose.yaml": {"services": {"app": app}}})
    assert "hint:  run with `--env-file .env`" in sbx("create", "--devcontainer", check=False).stderr
    sbx("create", "--env-file", ".env")
    assert sbx.sh('echo "$GREETING"') == "hello there"


def test_an_agent_brings_its_node_into_a_container_that_has_none(world):
    sbx, key = world.sbx, {"GEMINI_API_KEY": "made-up-0123456789abcdef"}
    said = sbx("run", "gemini", "--from", world.image, "--", "--version", env=key, check=False)
    assert said.returncode == 127 and "gemini cannot run in this container: add node" in said.stderr
    sbx("exec", "--vm", "--", "sh", "-c", "cp -L /usr/lib/*/libstdc++.so.6 /usr/lib/*/libgcc_s.so.1 .")
    sbx.sh("mv lib*.so.* /usr/lib", user="root")
    (agent,) = sbx.json("inspect")["agents"]
    assert sbx("run", "gemini", "--", "--version", env=key).stdout.strip() == agent["version"]
    assert sbx.attempt("command -v node").returncode
