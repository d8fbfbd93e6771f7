"""A synced sandbox of the release that copied `.git` file by file, in each state that it can be left in."""

import pytest

from tests.support import releases
from tests.support.machines import listed, qemu_of, recall, start_keeper

COMMIT = "echo {0} >{0}; git add {0}; git commit -qm {0}"
STATE = "git fsck --no-dangling; git for-each-ref refs/heads; git status -sb; git log --format=%s"


@pytest.mark.parametrize("left", ["suspended", "running", "killed"])
def test_it_goes_on_syncing_and_an_old_checkpoint_can_be_undone(sbx, left):
    def on_host(name):
        (sbx.project / name).write_text(f"{name}\n")
        sbx.git("add", name)
        sbx.git("commit", "-qm", name)

    def state():
        found = "\n".join(sbx.git(*each.split()[1:]) for each in STATE.split(";")).strip()
        assert sbx.sh(STATE) == found
        return found.splitlines()[1:]

    sbx.init_repository()
    (sbx.project / ".git/info/exclude").write_text("*.log\n")
    (sbx.project / "host.log").write_text("mine\n")
    today = dict(sbx.env)
    # Its recipe is today's, so it takes the same image.
    sbx.env |= releases.unpack(sbx, releases.FILE_BY_FILE, "images")
    assert "--turn" not in sbx("undo", "--help").stdout
    sbx("create", "--preset", "locked")
    assert "guest_git.py" not in sbx.sh("ls /run/sbx/lib/sbx/tree", user="root")
    start_keeper(sbx, "shop")
    recall(sbx, "shop", "late")
    sbx("run", "--", "bash", "-ec", f"{COMMIT.format('old')}; echo agent >>README.md; git commit -qam edit")
    checkpoint = max(each["number"] for each in sbx.json("undo", "--list"))
    qemu = qemu_of(sbx, "shop")
    if left != "running":
        sbx(*(["suspend"] if left == "suspended" else ["stop", "--force"]))

    sbx.env = today
    assert listed(sbx, "shop")["state"] == left.replace("killed", "stopped")
    on_host("meanwhile")
    assert state() == ["## main", "meanwhile", "edit", "old", "Start"]
    if left != "killed":
        assert recall(sbx, "shop")[:2] == ("late", "late")
    assert (qemu_of(sbx, "shop") == qemu) == (left == "running")

    sbx("run", "--", "bash", "-ec", f"{COMMIT.format('new')}; rm -f host.log; echo own >guest.log")
    assert (sbx.project / "new").read_text() == "new\n"
    on_host("last")
    assert state() == ["## main", "last", "new", "meanwhile", "edit", "old", "Start"]
    assert {each.name: each.read_text() for each in sbx.project.glob("*.log")} == {"host.log": "mine\n"}
    assert sbx.json("inspect")["sync"] == []

    # A checkpoint cannot tell who changed what, so the user's later commits go too, and can be had back.
    before = state()
    undone = sbx.json("undo", "--to", checkpoint)
    assert state() == ["## main", "Start"]
    assert (sbx.project / "README.md").read_text() == "shop\n" and not (sbx.project / "old").exists()
    sbx("undo", "--turn", undone["kept_as"])
    assert state() == before
