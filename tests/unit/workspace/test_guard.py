"""The guard against the real jail, with a shell in place of the file server.

A guest can do to the share exactly what the file server can, and so can that shell.
"""

import json
import os
import re
import subprocess
from pathlib import Path
from unittest import mock

import pytest

from sbx.base.process import Process
from sbx.config.settings import FileSettings
from sbx.workspace.mount import share
from sbx.workspace.mount.guard import ShareGuard, guarded_paths
from sbx.workspace.record import GuardState, shared_folders
from sbx.workspace.step import WorkspaceStep
from tests.support.cli import wait_for
from tests.support.workspace import shell


def soon(condition):
    return wait_for(condition, timeout=30, every=0.02)


class Shared:
    def __init__(self, bench, settings=None, **options):
        self.sandbox, self.settings = bench.create("mount", **options), settings or FileSettings()
        info, end = os.pipe()
        words = share._jail(Path("/"), shared_folders(self.sandbox), end)
        self._jail = subprocess.Popen(
            [*words, "/usr/bin/bash"], pass_fds=[end], stdin=-1, stdout=-1, bufsize=0
        )
        os.close(end)
        with open(info) as report:
            self.server = Process.of(json.load(report)["child-pid"])
        assert self.can("true")
        self.view = Path(f"/proc/{self.server.pid}/root/share/0")
        self._state = GuardState.of(self.sandbox)
        with mock.patch.object(GuardState, "of", return_value=self._state):
            self.guard = ShareGuard(self.sandbox, self.settings, self.server)
        self.guard.start()

    def can(self, script):
        self._jail.stdin.write(f"said=$(exec 2>&1; set -e; cd /share/0; {script}); echo $?\n".encode())
        return int(self._jail.stdout.readline()) == 0

    def reads(self, path):
        return self.can(f"grep -rq . {path}")

    def findings(self):
        return [Path(each.path).name for each in GuardState.of(self.sandbox).findings]

    def abandon(self):
        """As if the supervisor had been killed."""
        with mock.patch.object(GuardState, "store"):
            self._state.armed = False
            self.guard.close()

    def close(self):
        self.server.end()
        self._jail.communicate()
        self.guard.close()


@pytest.fixture
def shared(bench):
    made = []
    yield lambda *args, **options: made.append(Shared(bench, *args, **options)) or made[-1]
    for each in made:
        each.close()


def test_a_sealed_jail_leaves_its_server_no_capability_and_nothing_but_the_share(bench, shared):
    bench.host("echo hidden >.env")
    jail = shared()
    # The shell's own commands, since sealing takes its programs away.
    ways_out = ["read </pins/0/.env", "read </proc/self/status", "read </usr/bin/ldd", ": >/masks/new"]
    assert [jail.can(each) for each in ways_out] == [True] * 4
    status = Path(f"/proc/{jail.server.pid}/status").read_text()
    assert re.findall(r"^Cap(?:Prm|Eff|Bnd):\s+0+$", status, re.MULTILINE) == re.findall(
        r"^Cap(?:Prm|Eff|Bnd):.*", status, re.MULTILINE
    )
    share.lock_down(jail.server)
    assert [jail.can(each) for each in ways_out] == [False] * 4
    assert jail.can("read <README; echo new >made")
    bench.host("echo later >late.env")
    soon(lambda: not jail.can("read <late.env"))


def test_secrets_are_hidden_and_the_rest_is_not(bench, shared):
    bench.host(
        """mkdir -p api/deep private; echo x >test.key; git add .; git commit -qm Key
        echo x | tee .env api/deep/.env.local .env.example id_ed25519{,.pub} private/a notes.txt shown.pem
        echo x >values; ln -s ../values api/.env; echo registry=x >.npmrc; echo _authToken=x >api/.npmrc"""
    )
    jail = shared(FileSettings(show=["shown.pem"]), hide=["private/", "*.txt"])
    hidden = [".env", "api/.npmrc", "api/deep/.env.local", "id_ed25519", "notes.txt", "private", "values"]
    assert [path for path in hidden if jail.reads(path)] == []
    assert all(
        map(jail.reads, ["test.key", ".env.example", "id_ed25519.pub", "shown.pem", ".npmrc", "README"])
    )
    for attempt in (
        "mv .env x",
        "rm .env",
        "ln .env x",
        "echo y >.env",
        "mv api x",
        "mv api/deep x",
        "rm api/.env",
    ):
        assert not jail.can(attempt), attempt
    assert jail.can("mv README api/deep/; mv api/deep/README .")
    assert guarded_paths(jail.sandbox, jail.settings)[0] == [f"{bench.project}/{path}" for path in hidden]


def test_a_secret_is_hidden_again_when_the_host_replaces_or_makes_it(bench, shared):
    bench.host("echo one >.env; echo build >.gitignore; mkdir build")
    jail = shared()
    bench.host("echo two >draft; mv draft .env; mkdir -p new/er; echo x | tee new/er/.env build/.env")
    soon(lambda: not any(map(jail.reads, [".env", "new/er/.env", "build/.env"])))
    bench.host("git add -f .env")
    soon(lambda: jail.reads(".env"))


def test_the_index_cannot_vouch_for_a_secret(bench, shared):
    bench.host("echo secret >.env")
    jail = shared()
    bench.host("git update-index --add --cacheinfo 100644,$(git rev-parse :README),.env")
    jail.guard.sweep()
    assert not jail.reads(".env")


def test_hooks_and_settings_cannot_be_written(bench, shared):
    bench.host(
        "mkdir -p .husky/_; git config core.hooksPath .husky/_; touch extra; git config include.path ../extra"
    )
    jail = shared()
    for attempt in (
        *("touch .git/hooks/pre-commit", "mv .git/hooks .git/x", "echo >>.git/config", "rm .git/config"),
        *("mv .git x", "touch .husky/_/pre-push", "mv .husky x", "echo >>extra"),
    ):
        assert not jail.can(attempt), attempt
    assert jail.can("touch .git/index.lock; rm .git/index.lock")
    bench.host("git config alias.mine '!true'")
    soon(lambda: not jail.can("test -w .git/config"))
    bench.host("echo true >.git/hooks/mine")
    jail.close()
    assert bench.host("git config alias.mine; cat .git/hooks/mine") == "!true\ntrue"
    assert jail.findings() == []


def test_a_read_only_mount_is_not_writable_through_the_project(bench, shared):
    bench.host("mkdir -p in/data")
    jail = shared(mount=["in/data:ro"])
    assert not any(map(jail.can, ["touch in/data/new", "touch ../1/new", "mv in x"]))
    assert jail.can("touch in/new")


def test_all_of_git_can_be_read_only(shared):
    jail = shared(git="ro")
    assert not any(map(jail.can, ["touch .git/commondir", "touch .git/refs/heads/x", "mv .git x"]))
    assert jail.can("touch new")


TRAP = "printf '[core]\\nfsmonitor = touch ran\\n'"
NESTED = "mkdir -p $d/objects $d/refs; echo 'ref: refs/heads/x' >$d/HEAD"


@pytest.mark.parametrize(
    ("plant", "name"),
    [
        (f"d=.git/evil; {NESTED}; {TRAP} >$d/config; echo evil >.git/commondir", "commondir"),
        (f"d=deep/sub/.git; {NESTED}; {TRAP} >$d/config", "config"),
        (f"d=sub/.git; {NESTED}; mkdir $d/hooks; echo x >$d/hooks/post-checkout", "post-checkout"),
        (f"d=.git/modules/sub; {NESTED}; {TRAP} >$d/config", "config"),
        (f"d=tucked; {NESTED}; {TRAP} >$d/config", "config"),
        (f"{TRAP} >.git/config.worktree", "config.worktree"),
        ("mkdir .git/info; echo '* filter=x' >.git/info/attributes", "attributes"),
        ("echo /elsewhere >.git/objects/info/alternates", "alternates"),
        ("rm .git/COMMIT_EDITMSG; ln -s ../../victim .git/COMMIT_EDITMSG", "COMMIT_EDITMSG"),
    ],
)
def test_what_the_hosts_git_would_run_is_quarantined_and_reported(bench, shared, plant, name):
    jail = shared()
    assert jail.can(plant)
    jail.guard.flush()
    assert name in jail.findings()
    left = bench.host(
        f"find . -name {name} '(' -type l -o -exec grep -qE 'ran|^x|=x|evil|else' '{{}}' ';' ')' -print"
    )
    assert left == ""
    assert bench.host(f"find . -name 'sbx-disarmed-*-{name}'")


def test_a_repository_in_a_folder_that_is_not_walked_is_found_through_the_index(bench, shared):
    jail = shared()
    assert jail.can(f"d=node_modules/x/.git; {NESTED}; {TRAP} >$d/config")
    bench.host("git update-index --add --cacheinfo 160000,$(git rev-parse HEAD),node_modules/x")
    soon(jail.findings)
    assert "fsmonitor" not in (bench.project / "node_modules/x/.git/config").read_text()


def test_a_rebase_left_with_commands_is_quarantined_when_the_guest_is_gone(bench, shared):
    jail = shared()
    assert jail.can(
        "mkdir .git/rebase-merge; printf 'pick 1\\nexec evil\\n' >.git/rebase-merge/git-rebase-todo"
    )
    jail.close()
    assert (bench.project / ".git/rebase-merge/git-rebase-todo").read_text() == "pick 1\n"


def test_what_is_planted_while_nothing_watches_is_caught_later(bench, shared):
    bench.host("git config alias.mine '!true'")
    jail = shared()
    jail.abandon()
    bench.host("git config user.name Someone; echo secret >.env")
    assert jail.can(f"{TRAP} >>.git/config") and jail.reads(".env")
    jail.guard = ShareGuard(jail.sandbox, jail.settings, jail.server)
    jail.guard.start(adopting=True)
    assert not jail.reads(".env") and jail.findings() == ["config"]
    assert bench.host("git config --local --get-regexp 'alias|fsmonitor|user'").split("\n") == [
        *("alias.mine !true", "user.name Someone")
    ]


def test_removal_makes_the_last_check_and_leaves_nothing_behind(bench, shared, capsys):
    bench.host("mkdir web .venv; touch web/package.json .venv/mine")
    jail = shared(FileSettings(guest_only=["node_modules", ".venv"]))
    kept = {f"{bench.project}/{path}" for path in ("node_modules", "web/node_modules", ".venv")}
    assert jail.guard.guest_only == kept
    assert not jail.can("touch .venv/x") and not jail.can("ls .venv/mine")
    jail.abandon()
    assert jail.can("echo /elsewhere >.git/commondir")
    jail.server.end()
    WorkspaceStep().removed(jail.sandbox)
    assert "commondir was moved aside" in capsys.readouterr().err
    assert bench.host("git status --porcelain; ls web") == "?? .venv/\n?? web/\npackage.json"
    assert not (bench.project / "node_modules").exists()


def test_edits_are_announced_once_and_ignored_trees_cost_nothing(bench, shared):
    bench.host("echo build >.gitignore; mkdir -p build/deep node_modules/x")
    jail = shared()
    shell("echo x | tee build/a build/deep/b node_modules/x/c >>README", bench.project)
    heard = []

    def hears(name):
        heard.extend(path for path, _ in jail.guard.changes.take().edited)
        return f"{bench.project}/{name}" in heard

    soon(lambda: hears("README"))
    time = (bench.project / "README").stat().st_mtime_ns
    os.utime(jail.view / "README", ns=(time, time))
    bench.host("echo x >>list")
    soon(lambda: hears("list"))
    assert [Path(path).name for path in heard] == ["README", "list"]
    watches = Path(f"/proc/self/fdinfo/{jail.guard._watch.handle}").read_text()
    assert all(
        f"ino:{(bench.project / name).stat().st_ino:x} " not in watches
        for name in ("build/deep", "node_modules")
    )


@pytest.mark.parametrize(
    ("place", "make"),
    [
        (".github", "git clone -q . $to"),
        (".git/shop", "git clone -q . $to"),
        ("other/.git/objects/shop", "git clone -q . $to"),
        ("shop/.git/trees/feat", "git worktree add -q $to"),
    ],
)
def test_a_project_is_guarded_whatever_its_path(bench, shared, place, make):
    bench.host(f"to={bench.top}/{place}; {make}")
    bench.move_to(place)
    jail = shared()
    assert not jail.can("echo x >>.git/config")
    bench.host("echo x >late.env; echo more >>README; mkdir new; echo x >new/.env; ln -s README link")
    soon(lambda: not jail.reads("late.env") and not jail.reads("new/.env"))
    soon(lambda: f"{bench.project}/README" in dict(jail.guard.changes.take().edited))
    assert jail.can(
        """mkdir -p inner/.git/{objects,refs}; cd inner/.git; echo 'ref: refs/heads/main' >HEAD
        printf '[core]\\nfsmonitor = planted\\n' >config"""
    )
    soon(lambda: "config" in jail.findings())
    jail.guard.sweep()
    assert set(jail.findings()) == {"config"} and (bench.project / "link").is_symlink()
