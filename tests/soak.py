"""What scripts/soak runs. A model says which files each sandbox and each snapshot must hold."""

import random
import subprocess
import sys
import time
from collections import Counter

from sbx.process import Process
from sbx.state.files import is_locked
from sbx.vm import running
from tests.support.cli import CACHE, Sbx
from tests.support.machines import processes_naming

MOST_SANDBOXES, MOST_SNAPSHOTS = 3, 4
# Longer than any operation takes: a command that reaches it is stuck.
STUCK = 400
WEIGHTS = {
    "write": 6,
    "snapshot": 4,
    "go_back": 3,
    "suspend": 3,
    "fork": 2,
    "create": 2,
    "rm": 2,
    "drop": 2,
    "stop": 0.5,
    "prune": 1,
}
VICTIMS = {"cli": 4, "supervisor": 5, "qemu": 0.4, "virtiofsd": 0.4}


class Soak:
    def __init__(self, seed):
        self.sbx, self.chance = Sbx(CACHE), random.Random(seed)
        self.files = {}  # by sandbox
        self.saved = {}  # by sandbox, then by label
        self.done, self.kills = Counter(), Counter()
        self.victim = None

    def fresh(self, stem):
        return f"{stem}{self.done.total()}"

    def listing(self):
        return {each["name"]: each for each in self.sbx.json("ls", timeout=STUCK)}

    def command(self, name, *args):
        """Whether it succeeded. It may fail only if something was killed meanwhile."""
        ident = self.listing().get(name, {}).get("id", "none")
        with self.sbx.popen(
            *args, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
        ) as cli:
            if self.victim:
                time.sleep(self.chance.uniform(0.1, 1.5))
                self.kill(cli, self.sbx.top / "run" / ident)
            said = cli.communicate(timeout=STUCK)[1].decode()
        assert "Traceback" not in said and "bug in sbx" not in said, (args, said)
        assert self.victim or not cli.returncode, (args, said)
        return not cli.returncode

    def kill(self, cli, run_dir):
        process = {
            "cli": Process.of(cli.pid),
            "supervisor": Process.noted(run_dir / "supervisor.pid"),
            "qemu": next(iter(running.processes(run_dir)[1:]), None),
            "virtiofsd": Process.noted(run_dir / "share.pid"),
        }[self.victim]
        if process and process.alive():
            process.end()
            self.kills[self.victim] += 1
            if self.victim == "virtiofsd":
                time.sleep(2)  # the supervisor notices within a second, and stops the sandbox

    def found(self, name):
        """Each file holds its own name, so this also checks their contents."""
        script = (
            "mkdir -p ~/files; cd ~/files; for file in $(ls); do [ $(cat $file) = $file ]; echo $file; done"
        )
        return set(self.sbx.sh(script, name, timeout=STUCK).split())

    def labels(self, name):
        self.sbx("start", name, timeout=STUCK)  # waits for an operation whose CLI was killed
        return {each["label"] for each in self.sbx.json("snapshot", "ls", "-n", name)}

    def settle(self, name, *acceptable):
        found = self.files[name] = self.found(name)
        assert found in acceptable, f"{name} holds {found}, not one of {acceptable}"

    def write(self, name):
        file, before = self.fresh("file"), self.files[name]
        script = f"mkdir -p ~/files; cd ~/files; echo {file} >.new; sync; mv .new {file}; sync"
        written = self.command(name, "exec", "-n", name, "sh", "-ec", script)
        if not written:
            self.sbx.sh("while pgrep -f '^sh -ec mkdir'; do sleep 0.1; done", name, timeout=STUCK)
        self.settle(name, before | {file}, *([] if written else [before]))

    def snapshot(self, name):
        if len(self.saved[name]) >= MOST_SNAPSHOTS:
            return self.drop(name)
        label = self.fresh("label")
        taken = self.command(name, "snapshot", "-n", name, label)
        assert label in self.labels(name) or not taken
        return self.learn_labels(name)

    def learn_labels(self, name):
        """A new one holds the present state. No old one may be missing."""
        labels = self.labels(name)
        assert labels >= self.saved[name].keys()
        self.saved[name] = {label: self.saved[name].get(label, self.files[name]) for label in labels}

    def drop(self, name):
        for label in self.chance.sample(sorted(self.saved[name]), min(2, len(self.saved[name]))):
            self.command(name, "snapshot", "rm", "-n", name, label)
            if label not in self.labels(name):
                del self.saved[name][label]

    def go_back(self, name):
        if not self.saved[name]:
            return self.snapshot(name)
        label = self.chance.choice(sorted(self.saved[name]))
        went = self.command(name, "resume", "-n", name, label)
        self.learn_labels(name)
        before = self.files[name]
        self.settle(name, self.saved[name][label], *([] if went else [before]))
        assert self.files[name] == before or before in self.saved[name].values(), "the present was not kept"
        return None

    def suspend(self, name):
        self.sbx("start", name, timeout=STUCK)
        self.command(name, "suspend", "-n", name)
        self.settle(name, self.files[name])

    def stop(self, name):
        self.command(name, "stop", name)
        self.settle(name, self.files[name])

    def adopt_if_made(self, name, made, files):
        assert name in self.listing() or not made
        if name in self.listing():
            self.saved[name] = {}
            self.settle(name, files)

    def create(self, name):
        if len(self.files) >= MOST_SANDBOXES:
            return self.rm(name)
        new, mode = self.fresh("box"), self.chance.choice(["none", "none", "mount"])
        return self.adopt_if_made(new, self.command(new, "create", "-n", new, "--workspace", mode), set())

    def fork(self, name):
        if len(self.files) >= MOST_SANDBOXES or self.listing()[name]["workspace"] == "mount":
            return self.rm(name)
        new = self.fresh("fork")
        return self.adopt_if_made(new, self.command(name, "fork", "-n", name, new), self.files[name])

    def rm(self, name):
        if not self.command(name, "rm", "--force", name) and name in self.listing():
            self.sbx("rm", "--force", name, timeout=STUCK)
        del self.files[name], self.saved[name]

    def prune(self, name):
        self.command(name, "prune", "--older-than", "30d")

    def step(self):
        name = self.chance.choice(sorted(self.files)) if self.files else None
        (operation,) = self.chance.choices(list(WEIGHTS), WEIGHTS.values()) if name else ["create"]
        (victim,) = self.chance.choices(list(VICTIMS), VICTIMS.values())
        self.victim = victim if self.chance.random() < 0.4 else None
        self.done[operation] += 1
        print(
            self.done.total(), operation, name, f"(killing {self.victim})" if self.victim else "", flush=True
        )
        getattr(self, operation)(name)

    def finish(self):
        for name, files in self.files.items():
            self.settle(name, files)
        for folder in list((self.sbx.data / "sandboxes").glob("[!.]*")):
            self.sbx("rm", "--force", folder.name, timeout=STUCK)
            assert processes_naming(folder.name) == []
        assert processes_naming(f"{self.sbx.top}/") == []
        assert not any(map(is_locked, self.sbx.top.rglob("*.lock")))
        assert [path.name for path in (self.sbx.top / "run").iterdir()] == ["empty"]


def main(operations="200", seed="1"):
    soak, began = Soak(int(seed)), time.monotonic()
    print(f"Working in {soak.sbx.top}, which is kept if a check fails")
    for _ in range(int(operations)):
        soak.step()
    soak.finish()
    soak.sbx.destroy()
    print(f"Passed in {time.monotonic() - began:.0f} s: {dict(soak.done)}; kills: {dict(soak.kills)}")


main(*sys.argv[1:])
