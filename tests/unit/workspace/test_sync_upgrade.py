"""A sync that copied `.git` file by file goes on under today's rules, and neither side loses anything."""

import base64
import subprocess
import sys

import pytest

from sbx.config.settings import FileSettings
from sbx.sandbox import store
from tests.support import releases
from tests.support.cli import wait_for
from tests.support.syncing import Pair, listing

OLD_SYNC = """
import os, pathlib, sys, types
from tests.support.syncing import Pair
project = pathlib.Path(sys.argv[1])
pair = Pair(types.SimpleNamespace(project=project, top=project.parent, env=dict(os.environ)), created=1)
for host, guest in zip(sys.argv[2::2], sys.argv[3::2]):
    pair.on_host(host), pair.in_guest(guest), pair()
pair.session.settle(at_rest=True)
pair.close()
"""
PROJECT = """git init -q ../lib; git -C ../lib commit -q --allow-empty -m Library
git -c protocol.file.allow=always submodule -q add ../lib lib
git config filter.coded.clean base64; git config filter.coded.smudge 'base64 -d'
echo 'vault filter=coded' >.gitattributes; echo plaintext >vault; printf '*.log\\ndata/\\n' >.gitignore
mkdir -m 700 private; mkdir data gone-host gone-guest; echo rows >data/table; echo host >host.log
for name in private/notes both ours theirs old; do echo first >$name; done
git add .; git commit -qm Project; git branch topic"""
STASH = "echo {0} >>README.md; git stash push -qm {0} README.md"
ON_TOPIC = "git branch -f topic $(git commit-tree -p topic -m '{}' topic^{{tree}})"
# Each is what the host and the guest do before a round.
ROUNDS = [
    (STASH.format("hosts"), "echo guest >guest.log"),
    ("", STASH.format("guests")),
    (
        f"echo host >both; {ON_TOPIC.format('Host topic')}; echo host >staged-host; git add staged-host",
        f"echo guest >both; {ON_TOPIC.format('Guest topic')}; echo guest >staged-guest; git add staged-guest",
    ),
]
APART = """rmdir gone-{0}; echo {0} >{1}; echo {0} >new-{0}; echo later >later-{0}.log; echo {0} >data/{0}
git add new-{0}; git commit -qm 'By {0}' {1} new-{0}"""
IN_LIBRARY = "cd lib; echo code >code; git add code; git commit -qm Code"
GIT = "git fsck --no-dangling; git for-each-ref refs/heads; git status -sb; git -C lib log --format=%H"


class Upgraded(Pair):
    """Both sides as the old release left them. It is not yet connected."""

    def __init__(self, sbx):
        self.sbx, self.host, self.guest = sbx, sbx.project, sbx.top / "guest"
        self.settings, self.conflicts = FileSettings(), []
        sbx.init_repository()
        self.on_host(PROJECT)
        old = releases.unpack(sbx, releases.FILE_BY_FILE, "tests/support/syncing.py", "tests/__init__.py")
        argv = [sys.executable, "-c", OLD_SYNC, self.host, *(script for both in ROUNDS for script in both)]
        subprocess.run(argv, cwd=old["PYTHONPATH"], env=sbx.env | old, check=True)
        self.record = store.require("shop")


@pytest.mark.parametrize("hosts_branch", ["main", "side"])
def test_it_opens_whole(folders, request, hosts_branch):
    pair = Upgraded(folders)
    host, guest = pair.host, pair.guest
    copies = {each.path: each.copy for each in pair.state.conflicts}
    assert copies.keys() == {"both", "refs/heads/topic", ".git/index"}
    assert (guest / "vault").read_text() == "plaintext\n"
    pair.on_host(f"git checkout -qB {hosts_branch}; {APART.format('host', 'ours')}")
    pair.in_guest(f"{APART.format('guest', 'theirs')}; rm old; {STASH.format('late')}; {IN_LIBRARY}")
    hosts, guests = listing(host), listing(guest)
    commits = {each for side in (host, guest) for each in pair.run(side, "git rev-list --branches").split()}

    pair.connect()
    request.addfinalizer(pair.close)
    pair()

    del hosts["old"], hosts["gone-guest"], guests["gone-host"]
    from_host = {path: hosts[path] for path in ("ours", "new-host")}
    from_guest = {path: guests[path] for path in ("theirs", "new-guest", "lib/code")}
    assert listing(host) == hosts | from_guest
    assert listing(guest) == guests | from_host | {"vault": base64.encodebytes(b"plaintext\n")}
    assert [(side / "private").stat().st_mode & 0o777 for side in (host, guest)] == [0o700, 0o700]
    for side in (host, guest):
        assert commits <= set(pair.run(side, "git rev-list --branches").split())
        stashes = pair.run(side, "git stash list --format=%s").splitlines()
        assert stashes == [f"On main: {each}" for each in ("late", "guests", "hosts")]
    assert pair.on_host("git -C lib log --format=%s").split() == ["Code", "Library"]
    assert pair.on_host(GIT) == pair.in_guest(GIT)

    listed = "\n".join(pair.state.lines(str(host)))
    assert copies["both"] in listed and (host / copies["both"]).read_text() == "guest\n"
    assert copies["refs/heads/topic"].rpartition("/")[2] in listed
    assert ".git/" not in listed
    assert len(pair.conflicts) == (hosts_branch == "main")
    assert (pair.state.unsaved, pair.waiting, pair.state.held) == ([], {}, [])

    hosts, guests = listing(host), listing(guest)
    pair.on_host("echo edit >host.log; rm guest.log; echo edit >ours")
    pair.in_guest("rm -r data; echo edit >theirs; git commit -qm Afterwards theirs")
    pair()
    edits = dict.fromkeys(("ours", "theirs"), b"edit\n")
    del hosts["guest.log"]
    assert listing(host) == hosts | edits | {"host.log": b"edit\n"}
    assert listing(guest) == {path: each for path, each in guests.items() if path[:4] != "data"} | edits
    assert pair.on_host("git log -1 --format=%s") == "Afterwards"
    pair.reconnect()
    assert pair.on_host(GIT) == pair.in_guest(GIT)
    wait_for(lambda: pair.session.step() or pair.session.idle_time() is None, every=0.02)
    assert (pair.state.unsaved, pair.waiting) == ([], {})
