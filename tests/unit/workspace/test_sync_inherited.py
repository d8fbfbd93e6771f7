"""A sync whose guest began as the saved set-up of another folder."""

import pytest
from msgspec.structs import replace

from sbx.sandbox.setup import Booted
from sbx.workspace import discovery
from sbx.workspace.sync.record import SyncState
from tests.support.syncing import Pair, listing


@pytest.fixture
def pair(folders):
    folders.init_repository()
    (folders.project / ".gitignore").write_text("built\nCLAUDE.local.md\n")
    folders.git("add", ".")
    folders.git("commit", "-qm", "Ignore")
    pair = Pair(folders)
    yield pair
    pair.close()


def move_to_worktree(pair, first="true", then="true"):
    pair()
    pair.close()
    earlier = pair.record
    pair.on_host(f"{first}; git worktree add -qb other ../other main; cd ../other; {then}")
    pair.host = pair.sbx.top / "other"
    pair.record = replace(earlier, id="ba9876543210", name="other", project=str(pair.host))
    pair.record.store()
    discovery.discover(pair.record).store(pair.record)
    Booted.of(earlier).store(pair.record)
    SyncState(inherits_from=earlier.id[:8]).store(pair.record)
    pair.connect()


def test_nothing_of_the_earlier_folder_stays_or_crosses(pair):
    pair.on_host("""
        git switch -qc doomed; git commit -qm Doomed --allow-empty; git tag doomed-tag
        echo edited >README.md; mkdir notes; echo draft >notes/draft; echo private >CLAUDE.local.md
        echo staged >staged; git add staged; echo mine >local.cfg
        git init -q inner; echo x >inner/x; git -C inner add x; git -C inner commit -qm Inner
    """)
    pair()
    pair.in_guest(
        "mkdir built; echo kept >built/x; echo true >.git/hooks/pre-commit; echo more >>CLAUDE.local.md"
    )
    staged = pair.on_host("git rev-parse :staged")
    move_to_worktree(
        pair,
        "git switch -q main; git branch -qD doomed; git tag -d doomed-tag",
        "echo local.cfg >>.gitignore; git commit -qam Local; echo other >local.cfg",
    )
    assert set(listing(pair.host)) == {".gitignore", "README.md", "local.cfg"}
    assert set(listing(pair.guest)) == {".gitignore", "README.md", "built", "built/x"}
    for run in (pair.on_host, pair.in_guest):
        assert run("git status --porcelain; cat README.md; git branch --show-current") == "shop\nother"
        assert run("git for-each-ref --format='%(refname:short)'") == "main\nother"
    assert pair.in_guest(f"git cat-file -e {staged} || cat .git/hooks/pre-commit") == "true"
    assert not pair.waiting and not pair.conflicts


def test_a_long_history_arrives_whole(pair):
    pair.on_host("mkdir many; for n in {1..1000}; do echo $n >many/$n; done; git add .; git commit -qm Many")
    pair.on_host("git rm -qr many; git commit -qm Few")
    move_to_worktree(pair)
    assert pair.in_guest("git fsck --no-dangling; git show HEAD~:many/7; git status --porcelain") == "7"


def test_the_guests_own_work_outlasts_later_connections(pair):
    move_to_worktree(pair)
    pair.close()
    pair.in_guest("echo edited >README.md; git commit -qam Edit; echo again >README.md")
    pair.connect()
    assert pair.on_host("git log -1 --format=%s; cat README.md") == "Edit\nagain"
