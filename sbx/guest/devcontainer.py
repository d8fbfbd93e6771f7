"""Builds and starts the project's container, with the reference implementation of Dev Containers.

It is a program of its own, and runs as root. Its argument is JSON. It logs to stderr, and prints the
container's workspace folder and ports as JSON.
"""

import fcntl
import json
import os
import pwd
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from sbx.guest import container
from sbx.guest.container import RUNNING, STATE, TRUST_VARIABLES
from sbx.guest.files import AGENT, LAYERS, make_folder, write_file

_CLI = [f"{LAYERS}/devcontainer/node_modules/@devcontainers/cli/devcontainer.js"]
_GENERATED = STATE.with_name("generated") / "devcontainer.json"
_VARIABLES = Path("/run/sbx/container-variables.json")
# The tag that the host gives to what it loads from an archive.
_LOADED = "sbx-loaded"
# These describe one process, or the guest itself.
_NOT_PASSED = {"HOME", "USER", "LOGNAME", "SHELL", "PATH", "PWD", "OLDPWD", "SHLVL", "TERM", "_"}
_GUEST_ONLY = {"LANG", "NPM_CONFIG_PREFIX", "PIP_BREAK_SYSTEM_PACKAGES", "UV_LINK_MODE"}
_CREATION = ["onCreate", "updateContent", "postCreate"]
_MISSING = re.compile(r"bind source path does not exist: (/.*?)\.?\s*$")
_FILE_NAME = re.compile(r"(rc|gitconfig|_history|\.json|\.ya?ml|\.toml|\.env)$")
# Times, and the tool's own stack traces.
_NOISE = re.compile(rb"^\[[0-9T:.Z-]{24}\] |^ +at .*devContainersSpecCLI.*\n")
_FORMAT = 1


def _as_agent() -> dict[str, Any]:
    """The tool gives the container's user the id of whoever calls it."""
    who = pwd.getpwuid(AGENT)
    env = os.environ | {"HOME": who.pw_dir, "USER": who.pw_name, "BUILDKIT_PROGRESS": "plain"}
    return {
        "user": AGENT,
        "group": who.pw_gid,
        "extra_groups": os.getgrouplist(who.pw_name, who.pw_gid),
        "env": env,
        "stdin": subprocess.DEVNULL,
    }


def _run(argv: list[str]) -> subprocess.CompletedProcess[bytes]:
    return subprocess.run(argv, stdout=subprocess.PIPE, check=False, **_as_agent())


def _docker(*args: str) -> list[str]:
    return _run(["docker", *args]).stdout.decode(errors="replace").splitlines()


def _stand_in_for(path: str) -> None:
    """Files often mount their user's own settings, such as ~/.ssh, which the guest does not have."""
    print(f"{path} is a path of the host's, so the container gets an empty one", file=sys.stderr)
    if _FILE_NAME.search(path):
        write_file(Path(path), b"{}" if path.endswith(".json") else b"", uid=AGENT, gid=AGENT)
    else:
        make_folder(path)


def _tool(*args: str) -> dict[str, Any]:
    missing = None
    with tempfile.TemporaryFile() as printed:
        with subprocess.Popen([*_CLI, *args], stdout=printed, stderr=subprocess.PIPE, **_as_agent()) as tool:
            for line in tool.stderr or ():
                os.write(2, _NOISE.sub(b"", line))
                missing = _MISSING.search(os.fsdecode(line)) or missing
        printed.seek(0)
        lines = printed.readlines()
    try:
        result: dict[str, Any] = json.loads(lines[-1])
    except (IndexError, ValueError):
        result = {"message": "the Dev Containers tool gave no result"}
    if result.get("outcome") == "success":
        return result
    if args[0] != "up" or not missing or os.path.lexists(missing[1]):
        said = f"{result.get('description', '')} {result.get('message', '')}"
        sys.exit(" ".join(said.replace("An error occurred setting up the container.", "").split()))
    _stand_in_for(missing[1])
    return _tool(*args)


def _locate(kind: str, source: str, root: str) -> list[str]:
    """The tool's arguments that find the configuration. An image or a Dockerfile gets a small one."""
    if kind == "devcontainer":
        return ["--workspace-folder", root, "--config", f"{root}/{source}"]
    config: dict[str, Any] = {"image": _LOADED if kind == "archive" else source}
    if kind == "dockerfile":
        config = {"build": {"dockerfile": f"{root}/{source}", "context": os.path.dirname(f"{root}/{source}")}}
    mount = f"type=bind,source={root},target={root}"
    write_file(_GENERATED, json.dumps(config | {"workspaceFolder": root, "workspaceMount": mount}).encode())
    return ["--workspace-folder", root, "--config", str(_GENERATED)]


def _lock_flag(wanted: dict[str, Any]) -> str:
    """By default the tool would write a lock file into the project, and rewrite one that does not fit."""
    is_here = wanted["lock"] and os.path.lexists(f"{wanted['root']}/{wanted['lock']}")
    return "--frozen-lockfile" if is_here or wanted["host_has_lock"] else "--no-lockfile"


def _probe(where: list[str]) -> dict[str, str]:
    """The variables that the tool gives a command: the image's, a login shell's, and remoteEnv."""
    done = _run([*_CLI, "exec", *where, "cat", "/proc/self/environ"])
    if done.returncode:
        sys.exit("no command runs in the container; its image needs a shell and the usual tools")
    found = dict(os.fsdecode(each).partition("=")[::2] for each in done.stdout.split(b"\0") if b"=" in each)
    return {key: value for key, value in found.items() if key not in _NOT_PASSED - {"PATH", "SHELL"}}


def _ports(config: dict[str, Any]) -> dict[int, str]:
    """Each with the Compose service that has it, if that is not the container itself."""
    app = config.get("appPort", [])
    found = {}
    for written in (*(config.get("forwardPorts") or []), *(app if isinstance(app, list) else [app])):
        if (parts := re.fullmatch(r"(?:(.*):)?([0-9]{1,5})", str(written))) and 0 < int(parts[2]) < 65536:
            found[int(parts[2])] = parts[1] or ""
    return found


def _pid(name: str) -> int:
    return int(next(iter(_docker("inspect", "--format", "{{.State.Pid}}", name)), 0) or 0)


def _services(project: str | None, ports: dict[int, str]) -> dict[int, int]:
    label = "--filter=label=com.docker.compose"
    return {
        port: _pid(found)
        for port, service in ports.items()
        if project and service
        for found in _docker("ps", "-q", f"{label}.project={project}", f"{label}.service={service}")[:1]
    }


def _choose_account(pid: int, user: str) -> container.Account:
    who = container.inside(pid, container.account, user)
    if who.uid in (0, AGENT):
        return who
    print(f"{who.name} has the id {who.uid} and cannot write the project, so root is used", file=sys.stderr)
    return container.inside(pid, container.account, "0")


def bring_up(wanted: dict[str, Any]) -> dict[str, Any]:
    state = json.loads(STATE.read_bytes()) if STATE.exists() and not wanted["rebuild"] else {}
    if not state:
        # The tool marks a lifecycle command as done before it runs it, so half a build is of no use.
        STATE.unlink(missing_ok=True)
        if wanted["kind"] in ("devcontainer", "dockerfile"):
            # The tool inspects a Dockerfile's base image, and would pull `scratch`. No build uses this one.
            _docker("import", "/dev/null", "scratch")
        state = {"format": _FORMAT, "where": _locate(wanted["kind"], wanted["source"], wanted["root"])}
    RUNNING.unlink(missing_ok=True)
    flags = ["--skip-post-create", _lock_flag(wanted), "--include-merged-configuration"]
    if "id" not in state:
        flags.append("--remove-existing-container")
    up = _tool("up", *state["where"], *flags)
    is_new, config = up["containerId"] != state.get("id"), up["mergedConfiguration"]
    where, pid = [*state["where"], "--container-id", up["containerId"]], _pid(up["containerId"])
    who = _choose_account(pid, up["remoteUser"])
    container.prepare(pid, up["remoteWorkspaceFolder"], who, wanted)
    hooks = ["postStart", "postAttach", *(_CREATION if is_new else ())]
    if any(config.get(f"{hook}Commands") for hook in hooks):
        own = {*_NOT_PASSED, *_GUEST_ONLY, *json.loads(TRUST_VARIABLES.read_bytes())}
        passed = {key: value for key, value in os.environ.items() if key not in own}
        write_file(_VARIABLES, json.dumps(passed).encode(), 0o600, AGENT, AGENT)
        _tool("run-user-commands", *where, "--secrets-file", str(_VARIABLES))
    state |= {"id": up["containerId"], "folder": up["remoteWorkspaceFolder"], "account": who}
    if is_new:
        state["env"] = _probe(where)
    ports = _ports(config)
    write_file(STATE, json.dumps(state).encode())
    services = _services(up.get("composeProjectName"), ports)
    write_file(RUNNING, json.dumps({"pid": pid, "services": services}).encode())
    return {"folder": state["folder"], "ports": list(ports)}


if __name__ == "__main__":
    with open("/run/lock/sbx-container", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            print(json.dumps(bring_up(json.loads(sys.argv[1]))))
        except (OSError, LookupError) as error:
            sys.exit(str(error))
