"""What scripts/sweep runs: each operation is interrupted before each of its steps, with each signal.

After every interruption the work is whole, every byte has an owner, and the same operation succeeds.
"""

import inspect
import itertools
import sys
import time

from tests.support.cli import CACHE, Sbx, wait_for
from tests.support.interrupting import GUEST_LITTER, arm, litter, strike, unowned
from tests.support.machines import listed
from tests.support.syncing import listing

SIGNALS = ("SIGINT", "SIGHUP", "SIGKILL")
# The guest's work: a commit, a staged file and an untracked one.
WORK = (
    "echo a >committed; git add committed; git commit -qm Work; echo b >staged; git add staged; echo c >new"
)
STATE = "git log --format=%s --grep='^Work$'; cat committed staged new"
WHOLE = "Work\na\nb\nc"
SYNCED = ["-n", "live", "--workspace", "sync", "--preset", "locked", "--memory", "1G"]


class Sweep:
    """Each operation is a generator. It prepares, and yields its command. It then checks the work, and yields
    the command to repeat, or None if that has had its effect. Last it checks the result and cleans up."""

    def __init__(self, sbx):
        self.sbx, self._words = sbx, (f"word{number}" for number in itertools.count())
        arm(sbx)
        sbx.init_repository()
        (sbx.project / "README.md").write_text("edited on the host\n")
        sbx("create", "--clone", "--preset", "locked", "--memory", "1G")
        sbx.sh(WORK)
        sbx("snapshot", "then")

    def whole(self, name="shop"):
        assert self.sbx.sh(STATE, name) == WHOLE

    def labels(self):
        self.sbx("start")  # waits for an operation whose CLI is gone
        return [each["label"] for each in self.sbx.json("snapshot", "ls")]

    def purge(self, name):
        self.sbx("rm", "--force", "--purge", name)

    def create(self):
        command = ["create", "-n", "new", "--clone", "--preset", "locked", "--memory", "1G"]
        yield command
        if listed(self.sbx, "new"):
            self.sbx.sh("test -f README.md; echo mine >mine", "new")
            kept = "mine\n"
        else:
            kept = ""
        yield command
        found = self.sbx.sh("cat README.md; ! test -e mine || cat mine; git diff --name-only", "new")
        assert found == f"edited on the host\n{kept}README.md"
        self.purge("new")

    def snapshot(self):
        yield ["snapshot", "now"]
        self.whole()
        yield ["snapshot", "again"]
        self.sbx("snapshot", "rm", "--purge", *(label for label in self.labels() if label != "then"))

    def snapshot_rm(self):
        self.sbx("snapshot", "now")
        yield ["snapshot", "rm", "now"]
        self.whole()
        yield ["snapshot", "rm", "now"] if "now" in self.labels() else None
        assert self.labels() == ["then"]

    def rollback(self):
        self.sbx.sh(f"echo {(word := next(self._words))} >~/later")
        yield ["resume", "then"]
        labels = self.labels()
        self.whole()
        if self.sbx.sh("cat ~/later || true") != word:
            self.sbx("resume", labels[1])
            assert self.sbx.sh("cat ~/later") == word
        yield ["resume", "then"]
        self.sbx.sh("! test -e ~/later")
        self.sbx("snapshot", "rm", "--purge", *self.labels()[1:])

    def suspend(self):
        yield ["suspend"]
        self.whole()
        yield ["suspend"]
        assert listed(self.sbx, "shop")["state"] == "suspended"
        self.whole()

    def resume(self):
        self.sbx("suspend")
        yield ["resume"]
        self.whole()
        yield ["resume"]

    def stop(self):
        self.sbx.sh(f"echo {(word := next(self._words))} >~/last")
        yield ["stop"]
        yield ["stop"]
        assert listed(self.sbx, "shop")["reason"] is None
        self.whole()
        assert self.sbx.sh("cat ~/last") == word

    def start(self):
        self.sbx("stop")
        yield ["start"]
        yield ["start"]
        self.whole()

    def fork(self):
        yield ["fork", "copy"]
        self.whole()
        if listed(self.sbx, "copy"):
            self.whole("copy")
            self.purge("copy")
        yield ["fork", "copy"]
        self.whole("copy")
        self.purge("copy")

    def rm(self):
        self.sbx("fork", "copy", "--from", "then")
        self.sbx.sh("echo last >last", "copy")
        yield ["rm", "--force", "copy"]
        yield ["rm", "--force", "copy"] if listed(self.sbx, "copy") else None
        self.sbx("rm", "--undo", "copy")
        assert self.sbx.sh(f"{STATE} last", "copy") == f"{WHOLE}\nlast"
        self.purge("copy")

    def undo(self):
        self.sbx("fork", "copy", "--from", "then")
        self.sbx("suspend", "copy")
        self.sbx("rm", "--force", "copy")
        yield ["rm", "--undo", "copy"]
        yield None if listed(self.sbx, "copy") else ["rm", "--undo", "copy"]
        self.whole("copy")
        self.purge("copy")

    def prune(self):
        self.sbx("fork", "copy", "--from", "then")
        self.sbx("rm", "--force", "copy")
        # Dated 1970, since the tests' cache is shared and must be too new to prune.
        (entry,) = self.sbx.data.glob("trash/*")
        entry.rename(entry.with_name(f"1-{entry.name.partition('-')[2]}"))
        yield (command := ["prune", "--older-than", "3650d"])
        self.whole()
        yield command
        assert list(self.sbx.data.glob("trash/*")) == []

    def rename(self):
        yield ["rename", "shop", "other"]
        yield ["rename", "other"]
        self.whole("other")
        self.sbx("rename", "shop")

    def resize(self):
        size = listed(self.sbx, "shop")["disk"] + (1 << 30)
        yield (command := ["resize", "--disk", f"{size >> 30}G"])
        self.whole()
        yield command
        assert self.sbx.sh("lsblk -bdno SIZE /dev/vda") == str(size)

    def cp_in(self):
        (source := self.sbx.top / "large").write_bytes(b"new" * 500_000)
        self.sbx.sh("echo old >copied")
        yield ["cp", str(source), ":copied"]
        assert self.sbx.sh("stat -c %s copied") in ("4", "1500000")
        yield ["cp", str(source), ":copied"]
        assert self.sbx.sh("stat -c %s copied; rm copied") == "1500000"

    def cp_out(self):
        (target := self.sbx.project / "copied").write_text("old\n")
        yield ["cp", ":new", "copied"]
        assert target.read_text() in ("old\n", "c\n")
        yield ["cp", ":new", "copied"]
        assert target.read_text() == "c\n"
        target.unlink()

    def pull(self):
        files = [self.sbx.project / name for name in ("one", "two")]
        before = {path.read_text() if path.exists() else None for path in files}
        self.sbx.sh(f"echo {(word := next(self._words))} | tee one >two")
        yield ["pull", "--apply", "--yes"]
        self.whole()
        assert {path.read_text() if path.exists() else None for path in files} <= {*before, f"{word}\n"}
        yield ["pull", "--apply", "--yes"]
        assert {path.read_text() for path in files} == {f"{word}\n"}
        assert self.sbx.git("show", "sbx/shop:one") == word
        assert (self.sbx.project / "README.md").read_text() == "edited on the host\n"
        self.sbx.git("fsck", "--strict")

    def push(self):
        (self.sbx.project / "sent").write_text(word := next(self._words))
        self.sbx.git("add", "sent")
        self.sbx.git("commit", "-qm", word, "sent")
        yield ["push"]
        self.whole()
        yield ["push"]
        self.whole()
        assert self.sbx.sh("cat sent") == word

    def trust(self):
        host = f"{next(self._words)}.example.test"
        (file := self.sbx.project / "sbx.toml").write_text(f'allow = ["{host}"]\n')
        yield ["trust", "--yes"]
        self.whole()
        yield ["trust", "--yes"]
        self.sbx("policy", "check", host)
        self.sbx("trust", "--revoke")
        assert self.sbx("policy", "check", host, check=False).returncode == 3
        file.unlink()

    def relocate(self):
        old, self.sbx.project = self.sbx.project, self.sbx.project.rename(self.sbx.top / "moved")
        yield ["relocate", "shop"]
        self.whole()
        yield ["relocate", "shop"]
        assert listed(self.sbx, "shop")["project"] == str(self.sbx.project)
        self.sbx("diff")
        self.sbx.project = self.sbx.project.rename(old)
        self.sbx("relocate", "shop")

    def mount(self):
        (folder := self.sbx.top / "rows").mkdir(exist_ok=True)
        (folder / "table").write_text("rows")
        self.sbx("stop")
        yield (command := ["mount", "add", f"{folder}:/data"])
        yield None if self.sbx.json("mount", "ls") else command
        assert self.sbx.sh(f"{STATE} /data/table") == f"{WHOLE}\nrows"
        self.sbx("stop")
        self.sbx("mount", "rm", "/data")

    def synced_run(self):
        """It creates a sandbox, copies the project in, takes a checkpoint and carries a change back."""
        before = listing(self.sbx.project)
        yield (command := ["run", *SYNCED, "--", "cp", "README.md", "again"])
        yield command
        assert (self.sbx.project / "again").read_text() == "edited on the host\n"
        self.sbx.sh("rm again", "live")
        self.purge("live")
        assert listing(self.sbx.project) == before

    def undo_run(self):
        before = listing(self.sbx.project)
        self.sbx("run", *SYNCED, "--", "sh", "-c", "rm -rf README.md .git/refs; echo new >added")
        yield (command := ["undo", "--to", str(self.sbx.json("undo", "--list")[0]["number"])])
        yield command
        assert self.sbx.sh("test ! -e added; git diff --name-only HEAD", "live") == "README.md"
        self.purge("live")
        assert listing(self.sbx.project) == before

    def interrupt(self, operation, fault, step):
        """What the fault struck, or None if the operation has no such step."""
        phases = getattr(self, operation)()
        struck = strike(self.sbx, fault, step, *next(phases))
        try:
            assert unowned(self.sbx) == []
            if again := next(phases):
                self.sbx(*again)
            next(phases, None)
            wait_for(lambda: not litter(self.sbx) and not self.sbx.sh(GUEST_LITTER), timeout=40)
            assert unowned(self.sbx) == []
        except AssertionError as error:
            error.add_note(
                f"after {fault} at step {step} of {operation}: {struck}; litter: {litter(self.sbx)}"
            )
            raise
        return struck


OPERATIONS = [name for name, each in vars(Sweep).items() if inspect.isgeneratorfunction(each)]


def main(operations):
    sweep, began, count = Sweep(Sbx(CACHE)), time.monotonic(), 0
    print(f"Working in {sweep.sbx.top}, which is kept if a check fails")
    for operation in operations or OPERATIONS:
        for step in itertools.count():
            struck = None
            for fault in SIGNALS:
                if not (struck := sweep.interrupt(operation, fault, step)):
                    break
                count += 1
                print(
                    f"{time.monotonic() - began:.0f} s: {operation}, step {step}, {fault} {struck}",
                    flush=True,
                )
            if not struck:
                assert step, f"{operation} has no step to interrupt"
                break
    sweep.sbx.destroy()
    print(f"Passed in {time.monotonic() - began:.0f} s: {count} interruptions")


if __name__ == "__main__":
    main(sys.argv[1:])
