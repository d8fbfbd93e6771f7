"""A newcomer's first day, by the README, on a host that has nothing of sbx's.

The stand-in API and the published image are served on this machine's loopback, which the test host can reach.
"""

import json
import re
import shlex
import tempfile
import time
from pathlib import Path

import pexpect

from tests.host import machine
from tests.support import models
from tests.support.cli import CACHE, Sbx, wait_for
from tests.support.machines import BASE_IMAGE
from tests.support.screen import Window
from tests.support.upstream import Internet, Reply, Server

KEY = "made-up-key-on-the-test-host"
SBX = "~/sbx/scripts/sbx"
# A guest of an emulated host is slow at everything.
SLOW = 3600


def step(text):
    print(time.strftime("%H:%M:%S"), text, flush=True)


def terminal(command):
    program, *args = machine.command(f"cd shop; export ANTHROPIC_API_KEY={KEY}; {command}", terminal=True)
    return Window(
        pexpect.spawn(program, args, encoding="utf-8", codec_errors="replace", dimensions=(50, 160))
    )


def agree_to_the_set_up(window):
    window.wait(r"Do this with sudo\?")
    print(window.text.rstrip(), flush=True)
    window.child.sendline("y")


def configure(internet):
    settings = (
        internet.config()
        .replace("127.0.0.1", machine.gateway())
        .replace(str(internet.authority.path), "ca.pem")
    )
    settings += '[limits]\nboot_timeout = "30m"\nidle_suspend = "0s"\n'
    machine.run("mkdir -p .config/sbx; cat >.config/sbx/config.toml", input=settings.encode())
    machine.run("cat >.config/sbx/ca.pem", input=internet.authority.path.read_bytes())


def pull_the_image():
    here = Sbx(CACHE)
    try:
        here("image", "build")
        digest = here("image", "export", "default").stdout.strip()
        with (here.project / "default.sbx-image").open("rb") as file:
            server = Server(lambda _: Reply(body=iter(lambda: file.read(1 << 20), b"")), None)
            url = f"http://{machine.gateway()}:{server.port}/default.sbx-image"
            machine.run(f"{SBX} image pull {url} --digest {digest}")
            server.close()
    finally:
        here.destroy()


def copy_the_cache():
    """Claude Code and the package clients' hosts, if the tests here have them. Each would take an hour."""
    for path in (*CACHE.glob("sbx/layers/claude-*.img"), *CACHE.glob("sbx/client-hosts.json")):
        target = Path(".cache", path.relative_to(CACHE))
        with path.open("rb") as file:
            machine.run(f"umask 77; mkdir -p {target.parent}; cat >{target}", stdin=file)


def ask(window, model, command):
    """Have the agent run a command. Returns what that printed."""
    done = len(model.results)
    model.script = [*model.script[:done], models.shell(command)]
    model.answer = f"Finished step {done}."
    window.submit(f"Do step {done}", SLOW)
    window.wait(re.escape(model.answer), SLOW)
    return model.results[done]


def in_guest(script):
    return machine.output(f"cd shop; {SBX} exec -- bash -ec {shlex.quote(script)}")


def is_suspended():
    """Each look is a login, which holds the logout off. So looks are far apart."""
    time.sleep(90)
    return "suspended" in machine.output(f"{SBX} ls")


def prepare(conditions, pull):
    """Returns whether the set-up is still to come."""
    machine.copy_checkout()
    machine.impose([each for each in conditions if each != "no-apt"])
    machine.run("git init -q shop; echo shop >shop/README.md; echo TOKEN=hidden >shop/.env")
    if "no-apt" not in conditions and not pull:
        return True
    step("The set-up, by itself")
    with terminal(f"{SBX} --version") as window:
        agree_to_the_set_up(window)
        assert window.finish(SLOW) == 0, window.text
    machine.impose([each for each in conditions if each == "no-apt"])
    if pull:
        step("sbx image pull")
        pull_the_image()
        copy_the_cache()
    return False


def work(with_set_up, kvm, workspace):
    with tempfile.TemporaryDirectory() as folder, Internet(Path(folder)) as internet:
        model = models.Anthropic(internet)
        configure(internet)
        step("sbx run claude")
        with terminal(f"{SBX} run claude" + (f" --workspace {workspace}" if workspace else "")) as window:
            if with_set_up:
                agree_to_the_set_up(window)
            window.wait("bypass permissions on", 3 * SLOW)
            step("Claude Code is at its prompt")
            said = ask(
                window, model, "echo edited >>README.md; cat .env; echo key=$ANTHROPIC_API_KEY pid=$PPID"
            )
        assert model.keys == {KEY} and KEY not in model.conversation and "hidden" not in said
        assert machine.output("cat shop/README.md") == "shop\nedited"
        step("The key was swapped in. The terminal is closed, and the user has logged out")
        wait_for(is_suspended, timeout=SLOW)
        step("Suspended at the logout. docker run")
        assert in_guest(f"{BASE_IMAGE}docker run --rm base sh -c 'echo in a container'") == "in a container"
        log = map(json.loads, machine.output(f"cd shop; {SBX} log --json").splitlines())
        assert {each["accel"] for each in log if each["kind"] == "admission"} == {"kvm" if kvm else "tcg"}
        with terminal(f"{SBX} start; echo up; sleep {SLOW}") as window:
            window.wait("^up", SLOW)
            step("Rebooting the host, with the sandbox running")
            machine.reboot()
        with terminal(f"{SBX} run claude") as window:
            window.wait("Finished step 0", SLOW)
            assert re.search(r"pid=\d+", said)[0] in ask(window, model, "echo pid=$PPID")
        step("The same Claude Code went on after the reboot")
