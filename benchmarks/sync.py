"""Sync mode, against a folder of the same guest that is not synced. The repository has 50,000 files.

Work in the guest is timed in the guest, and the two folders take turns. The real project is minimist, with
its own tests.
"""

import json
import subprocess
import time

from benchmarks.workspace import CREATED, LARGE, SMALL, TIMED, fill
from tests.support.cli import CACHE, Sbx

ROUNDS = 3
# They take over a minute, and so span the periodic saves of the index.
EDITS = 200
COMMITS = 10
PLACES = {"synced": ".", "own": "~/own"}
PROJECT = """mkdir real; cd real; tar -xf $(npm pack -s minimist@1.2.8) --strip-components 1
npm pkg delete devDependencies scripts; npm install -s -D tape@5; rm -r node_modules"""
NPM = "cd real; TIMEFORMAT=%R; time { npm ci -s --offline && npx tape 'test/*.js'; } >/dev/null 2>&1"
WATCHER = """
import ctypes, os
libc = ctypes.CDLL(None)
libc.inotify_add_watch(events := libc.inotify_init(), b"README", 2)
print(flush=True)
while os.read(events, 4096):
    print(open("README").read(), flush=True)
"""


def delays(sbx):
    """From a host edit until a watcher in the guest has read it, and has said so."""
    found = []
    (sbx.project / "README").write_text("")
    with sbx.popen("exec", "--", "python3", "-c", WATCHER, stdout=subprocess.PIPE, text=True) as watcher:
        watcher.stdout.readline()
        for number in range(EDITS):
            time.sleep(0.3)
            start = time.monotonic()
            (sbx.project / "README").write_text(str(number))
            while watcher.stdout.readline() != f"{number}\n":
                assert watcher.poll() is None
            found.append(time.monotonic() - start)
        watcher.terminate()
    return found


def commit_delays(sbx):
    """By who commits: from the end of `git commit` until git on the other side names the commit."""
    found = {"host": [], "guest": []}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with (
        subprocess.Popen(["bash"], cwd=sbx.project, env=sbx.env, **pipes) as host,
        sbx.popen("exec", "--", "bash", **pipes) as guest,
    ):

        def ask(side, script):
            print(script, file=side.stdin)
            return side.stdout.readline().strip()

        for number in range(COMMITS):
            for name, here, there in (("host", host, guest), ("guest", guest, host)):
                time.sleep(2)
                edit = f"echo {name} {number} >src/0/0/0.py"
                made = ask(here, f"{edit}; git commit -qam Edit && git rev-parse @ || echo")
                assert made, f"the {name} could not commit"
                start = time.monotonic()
                ask(there, f"until [ $(git rev-parse @) = {made} ]; do sleep 0.05; done; echo")
                found[name].append(time.monotonic() - start)
    return found


def compare(report, name, found, target=None):
    report.compare(name, found["synced"], "on the guest's disk", found["own"], target=target)


def many_files(sbx, report):
    status, create, whole = ({name: [] for name in PLACES} for _ in range(3))
    for number in range(ROUNDS):
        for name, place in PLACES.items():
            sbx.sh("sync")  # or this turn pays for the writes of the last
            start = time.monotonic()
            script = f'cd {place}; mkdir {number}; cd {number}; python3 -c "$0" {CREATED}'
            found = json.loads(sbx("exec", "--", "bash", "-c", script, TIMED, timeout=3000).stdout)
            whole[name].append(time.monotonic() - start)
            status[name] += found["status"]
            create[name] += found["create"]
    compare(report, f"`git status` on {LARGE:,} synced files", status, 2)
    compare(report, f"Creating {CREATED:,} synced files", create, 2)
    compare(report, "Both, until the host has the new files", whole)


def real_project(sbx, report):
    found = {name: [] for name in PLACES}
    sbx.sh(f"({PROJECT}); cp -a real ~/own", timeout=3000)
    for name, place in [*PLACES.items()] * 2:
        found[name].append(float(sbx.attempt(f"cd {place}; {NPM}", check=True).stderr))
    compare(report, "`npm ci` and tests in a synced project", found, 1.3)


def commits(sbx, report, files):
    for name, found in commit_delays(sbx).items():
        what = f"A {name} commit to show on the other side, with {files:,} files"
        report.compare(what, found, "one second", [1], target=1)


def small_project(report):
    sbx = Sbx(CACHE)
    try:
        fill(sbx, SMALL)
        sbx("create", "--workspace", "sync", timeout=3000)
        commits(sbx, report, SMALL)
    finally:
        sbx.destroy()


def measure(report):
    small_project(report)
    sbx = Sbx(CACHE)
    try:
        fill(sbx, LARGE)
        sbx("create", "--workspace", "sync", timeout=3000)
        sbx.sh("cp -a . ~/own; git -C ~/own status", timeout=3000)
        commits(sbx, report, LARGE)
        many_files(sbx, report)
        seen = [max(delays(sbx))]
        report.compare(f"Slowest of {EDITS} host edits to reach a watcher", seen, "one second", [1], target=1)
        real_project(sbx, report)
    finally:
        sbx.destroy()
