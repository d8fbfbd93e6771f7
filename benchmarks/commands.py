"""The cost of one command beside ssh's, and of one keystroke while a download fills the channel."""

import subprocess
import time

from benchmarks.parts.report import timed
from sbx import Client
from tests.support.cli import CACHE, Sbx, using
from tests.support.upstream import Internet, Reply

ROUNDS, KEYS = 30, 200


def beside_ssh(sbx, report):
    (sbx.home / "ssh_config").write_text(sbx("ssh-config").stdout)
    ssh = ["ssh", "-F", sbx.home / "ssh_config", "-o", f"ControlPath={sbx.top}/ssh.sock", "shop.sbx"]
    how = {"env": sbx.env, "stdin": subprocess.DEVNULL, "check": True}
    subprocess.run([*ssh[:-1], "-MNf", ssh[-1]], **how)
    try:
        ours, by_api, theirs = [], [], []
        for _ in range(ROUNDS):
            with using(sbx):
                by_api.append(timed(Client().get().exec, ["true"]))
            ours.append(timed(sbx, "exec", "--", "true"))
            theirs.append(timed(subprocess.run, [*ssh, "true"], **how))
    finally:
        subprocess.run([*ssh[:-1], "-qO", "exit", ssh[-1]], **how)
    report.compare("`sbx exec -- true`", ours, "ssh with a shared connection", theirs, target=1)
    report.compare("The same through the Python API", by_api, "ssh", theirs, target=0.3)


def echoes(terminal):
    def press():
        terminal.send("k")
        terminal.expect_exact("k")

    taken = []
    for _ in range(KEYS):
        taken.append(timed(press))
        time.sleep(0.03)
    return taken


def under_load(sbx, report, sent):
    terminal = sbx.terminal("exec", "--", "sh", "-c", "stty raw -echo; echo ready; exec cat")
    terminal.delaybeforesend = terminal.delayafterread = None
    terminal.expect("ready")
    idle = echoes(terminal)
    download = ["curl", "-so", "/dev/null", "https://files.example.test"]
    with sbx.popen("exec", "--", *download, stdin=subprocess.DEVNULL) as curl:
        while len(sent) < 20:
            time.sleep(0.1)
        busy = echoes(terminal)
        assert curl.poll() is None
        curl.kill()
    terminal.close()
    report.compare("Keystroke echo during a download", busy, "echo when idle", idle, target=3)


def measure(report):
    sbx, sent = Sbx(CACHE), []

    def endless():
        while True:
            sent.append(1)
            yield bytes(1 << 20)

    try:
        with Internet(sbx.top / "internet") as internet:
            internet.serve("files.example.test", lambda _: Reply(body=endless()))
            sbx.configure(internet.config())
            sbx("create", "--workspace", "none", "--allow", "files.example.test")
            beside_ssh(sbx, report)
            under_load(sbx, report, sent)
    finally:
        sbx.destroy()
