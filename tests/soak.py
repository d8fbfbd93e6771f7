"""What scripts/soak runs. A model says which files each sandbox and each snapshot must hold.

After every interruption the work is whole, every byte has an owner, and the same operation succeeds.
"""

import itertools
import random
import signal
import subprocess
import sys
import time
from collections import Counter

from sbx.base.files import is_locked
from sbx.base.process import Process
from sbx.vm import status
from tests.support.cli import CACHE, Sbx, wait_for
from tests.support.interrupting import litter, unowned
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
    "stop": 0.2,
    "prune": 1,
    "copy": 2,
    "pull": 2,
    "rename": 1,
}
VICTIMS = {"SIGINT": 2, "SIGHUP": 2, "cli": 2, "supervisor": 4, "qemu": 0.2, "virtiofsd": 0.2}


class Soak:
    def __init__(self, seed):
        self.sbx, self.chance = Sbx(CACHE), random.Random(seed)
        self.files = {}  # by sandbox
        self.saved = {}  # by sandbox, then by label
        self.done, self.kills = Counter(), Counter()
        self.victim, self.words = None, itertools.count()
        self.sbx.init_repository()

    def fresh(self, stem):
        return f"{stem}{next(self.words)}"

    def listing(self):
        return {each["name"]: each for each in self.sbx.json("ls", timeout=STUCK)}

    def command(self, name, *args):
        """Whether it succeeded. It may fail only if something was killed meanwhile."""
        ident = self.listing().get(name, {}).get("id", "none") if self.victim else None
        with self.sbx.popen(
            *args, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
        ) as cli:
            if self.victim:
                time.sleep(self.chance.uniform(0.1, 1.5))
                self.kill(cli, self.sbx.top / "run" / ident)
            said = cli.communicate(timeout=STUCK)[1].decode()
        # Python itself prints a traceback for a Ctrl-C that comes before sbx's first line.
        assert ("Traceback" not in said or "in dispatch" not in said) and "bug in sbx" not in said, (
            args,
            said,
        )
        assert self.victim or not cli.returncode, (args, said)
        return not cli.returncode

    def kill(self, cli, run_dir):
        if self.victim.startswith("SIG"):
            if cli.poll() is None:
                cli.send_signal(signal.Signals[self.victim])
                self.kills[self.victim] += 1
            return
        process = {
            "cli": Process.of(cli.pid),
            "supervisor": Process.noted(run_dir / "supervisor.pid"),
            "qemu": next(iter(status.qemu_processes(run_dir)[1:]), None),
            "virtiofsd": Process.noted(run_dir / "share.pid"),
        }[self.victim]
        if process and process.alive():
            process.end()
            self.kills[self.victim] += 1
            if self.victim == "virtiofsd":
                time.sleep(2)  # the supervisor notices within a second, and stops the sandbox

    def found(self, name):
        """Each file holds its own name, so this also checks their contents."""
        script = "mkdir -p ~/files; cd ~/files; for file in $(ls); do [ $(<$file) = $file ]; echo $file; done"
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
            self.command(name, "snapshot", "rm", "--purge", "-n", name, label)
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
        new, mode = self.fresh("box"), self.chance.choice(["none", "clone", "mount", "sync"])
        return self.adopt_if_made(
            new, self.command(new, "create", "-n", new, "--workspace", mode, "--memory", "1G"), set()
        )

    def fork(self, name):
        if len(self.files) >= MOST_SANDBOXES or self.listing()[name]["workspace"] in ("mount", "sync"):
            return self.rm(name)
        new = self.fresh("fork")
        return self.adopt_if_made(new, self.command(name, "fork", "-n", name, new), self.files[name])

    def rm(self, name):
        if comes_back := self.chance.random() < 0.3:
            self.sbx("suspend", name, check=False, timeout=STUCK)  # or it would need a slow boot
        if not self.command(name, "rm", "--force", name) and name in self.listing():
            self.sbx("rm", "--force", name, timeout=STUCK)
        if not comes_back:
            self.sbx("rm", "--force", "--purge", name, timeout=STUCK)
            del self.files[name], self.saved[name]
            return
        if not self.command(name, "rm", "--undo", name) and name not in self.listing():
            self.sbx("rm", "--undo", name, timeout=STUCK)
        self.settle(name, self.files[name])
        self.learn_labels(name)

    def copy(self, name):
        file, before = self.fresh("file"), self.files[name]
        (source := self.sbx.top / "copied").write_text(file)
        copied = self.command(name, "cp", source, f"{name}:~/files/{file}")
        self.sbx.sh("while pgrep -f '[c]opy_in'; do sleep 0.1; done; sync", name, timeout=STUCK)
        # A machine that loses its power also loses what it had not written to its disk.
        if self.victim in ("qemu", "virtiofsd"):
            self.sbx.sh(f"rm -rf ~/files/{file} ~/files/.sbx-*; sync", name, timeout=STUCK)
            self.settle(name, before)
        else:
            self.settle(name, before | {file}, *([] if copied else [before]))
            assert self.sbx.sh("find ~/files -name '.sbx-*'", name) == ""

    def pull(self, name):
        if self.listing()[name]["workspace"] != "clone":
            return self.write(name)
        self.sbx.sh(f"echo {(word := self.fresh('word'))} >pulled; sync", name, timeout=STUCK)
        if self.command(name, "pull", name):
            assert self.sbx.git("show", f"sbx/{name}:pulled") == word
        assert self.sbx.sh("cat pulled", name, timeout=STUCK) == word
        return None

    def rename(self, name):
        new = self.fresh("box")
        if self.command(name, "rename", name, new) or new in self.listing():
            self.files[new], self.saved[new] = self.files.pop(name), self.saved.pop(name)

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
        kills = self.kills.total()
        getattr(self, operation)(name)
        if self.kills.total() > kills:
            assert unowned(self.sbx) == []
            self.victim = None
            if operation != "rm" and (name in self.files or operation == "create"):  # rm repeats itself
                getattr(self, operation)(name)
            wait_for(
                lambda: not [path for path in litter(self.sbx) if "scratch-" not in path.name], timeout=30
            )

    def finish(self):
        for name, files in self.files.items():
            self.settle(name, files)
        for folder in list((self.sbx.data / "sandboxes").glob("[!.]*")):
            self.sbx("rm", "--force", "--purge", folder.name, timeout=STUCK)
            assert processes_naming(folder.name) == []
        assert processes_naming(f"{self.sbx.top}/") == []
        assert not any(map(is_locked, self.sbx.top.rglob("*.lock")))
        assert [path.name for path in (self.sbx.top / "run").iterdir()] == ["empty"]


def main(operations="1000", seed="1"):
    soak, began = Soak(int(seed)), time.monotonic()
    print(f"Working in {soak.sbx.top}, which is kept if a check fails")
    for _ in range(int(operations)):
        soak.step()
    soak.finish()
    soak.sbx.destroy()
    print(f"Passed in {time.monotonic() - began:.0f} s: {dict(soak.done)}; kills: {dict(soak.kills)}")


main(*sys.argv[1:])
