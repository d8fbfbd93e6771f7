"""What needs a real sshd and no machine."""

import json
import os
import shutil

import pytest

from sbx.base.errors import SbxError
from sbx.environment.service import bring_up_command
from sbx.policy.store import PolicyFile, set_rules
from sbx.project import trust
from sbx.project.applied import Applied
from sbx.remote import mirror, served, stubs
from sbx.remote import operations as remote
from sbx.remote.connection import key_of, place_of
from sbx.remote.served import Description
from sbx.sandbox import remotes, store, wire
from sbx.sandbox.record import SandboxRecord
from sbx.sandbox.remotes import Remotes
from sbx.sandbox.routing import Route
from sbx.sandbox.setup import Source
from tests.support.cli import Sbx, using, wait_for
from tests.support.inline import stopped_sandbox
from tests.support.remote import HOST, serving, without_linux


@pytest.fixture
def box(sbx):
    made = Sbx()
    with serving(made, sbx) as made.wire:
        sbx.init_repository()
        yield made
    made.destroy()


@pytest.fixture
def server(box, sbx):
    with using(sbx):
        yield remote.host_at(HOST).server(None)
        remote.host_at(HOST).close()


def state(sbx, folder):
    asked = (
        "status --porcelain -b",
        "for-each-ref",
        "diff",
        "diff --cached",
        "-C library status --porcelain",
    )
    return [sbx.git(*each.split(), cwd=folder) for each in asked]


def test_the_copy_follows_the_project_and_lacks_its_secrets(sbx, box, server):
    project, copy = sbx.project, box.top / "data/sbx-clients" / place_of(sbx.project)

    def send():
        mirror.send_settings(server, store.planned_for(project))
        left_out = mirror.send_project(server, project, ["private"])
        expected = state(sbx, project)
        expected[0] = "\n".join(
            line for line in expected[0].splitlines() if line[3:] not in (".env", "private")
        )
        assert state(sbx, copy) == expected
        return left_out

    sbx.git("clone", "-q", ".", sbx.top / "library")
    sbx.git("-c", "protocol.file.allow=always", "submodule", "-q", "add", sbx.top / "library", "library")
    sbx.git("remote", "add", "origin", "https://me:password@git.example.test/shop.git")
    for name in ("staged", "untracked", ".env", "private", "library/inner", "caf\udce9"):
        (project / name).write_text("text")
    sbx.git("add", "staged")
    assert sorted(path for paths in send().values() for path in paths) == [".env", "private"]
    assert not (copy / ".env").exists() and "password" not in (copy / ".git/config").read_text()
    written = (copy / "staged").stat().st_ctime_ns
    (project / "untracked").unlink()
    (project / "README.md").unlink()
    (project / "README.md").symlink_to("staged")
    sbx.git("commit", "-qm", "More")
    sbx.git("checkout", "-q", "--detach")
    sbx.git("branch", "-m", "main", "main/old")
    send()
    assert (copy / "staged").stat().st_ctime_ns == written
    remote.host_at(HOST).close()
    wait_for(lambda: not copy.exists())


@pytest.mark.parametrize("was_ignored", [True, False])
def test_a_deny_that_is_added_to_an_ignored_project_file_arrives(sbx, box, server, was_ignored):
    copy = box.top / "data/sbx-clients" / place_of(sbx.project)
    for denied, is_ignored in ((["a.test"], was_ignored), (["a.test", "b.test"], True)):
        (sbx.project / ".gitignore").write_text("sbx.toml\n" if is_ignored else "")
        (sbx.project / "sbx.toml").write_text(f"deny = {denied}\n")
        mirror.send_settings(server, store.planned_for(sbx.project))
        mirror.send_project(server, sbx.project, [])
        with using(box):
            assert trust.unreviewed(trust.Roots(copy, copy)).deny == denied
    remote.host_at(HOST).close()
    wait_for(lambda: not list(copy.parents[1].glob(f"{copy.parent.name}*")))


def test_trust_lifts_an_untrusted_deny_once_the_file_is_the_trusted_one_again(sbx, box, server):
    (sbx.project / "sbx.toml").write_text(text := 'allow = "a.test"\n')
    sbx("trust", "--yes")
    mirror.send_settings(server, store.planned_for(sbx.project))
    mirror.send_project(server, sbx.project, [])
    copy = box.top / "data/sbx-clients" / place_of(sbx.project)
    with using(box):
        sandbox = stopped_sandbox("shop", project=str(copy))
        Applied(text=text, restrictions=["keeps the sandbox from a.test"]).store(sandbox)
        set_rules(sandbox, "project", ["a.test"], ["a.test"])
    stubs.find(server.using(project=sbx.project), "shop")
    check = ("policy", "check", "-n", "shop", "https://a.test/")
    assert sbx(*check, check=False).returncode == 3
    sbx("trust")
    sbx(*check)


def test_a_build_there_knows_of_a_lock_file_that_the_copy_lacks(sbx, box, server):
    copy = box.top / "data/sbx-clients" / place_of(sbx.project)
    sandbox, told = SandboxRecord(id="planned", name="shop", project=str(copy), workspace="clone"), []
    for name in (".devcontainer.json", ".devcontainer-lock.json"):
        (sbx.project / name).write_text("{}")
        mirror.send_settings(server, store.planned_for(sbx.project))
        with using(box):
            command = bring_up_command(sandbox, Source("devcontainer", ".devcontainer.json"), rebuild=True)
        told.append(json.loads(command[-1])["host_has_lock"])
    assert told == [False, True]


def test_an_upload_that_is_cut_short_changes_nothing(sbx, box, server):
    mirror.send_settings(server, store.planned_for(sbx.project))
    mirror.send_project(server, sbx.project, [])
    before = server.call(mirror.contents, "")
    with pytest.raises(SbxError, match="receiving the project failed"):
        server.send(mirror.update, lambda file: file.write(bytes(1024)), "", "sha1", "", "")
    assert server.call(mirror.contents, "") == before


def test_global_rules_are_the_clients_and_add_to_the_hosts(sbx, box):
    without_linux(sbx)
    sbx("policy", "allow", "--global", "*.example.test")
    box("policy", "deny", "--global", "b.example.test")
    sbx("policy", "deny", "c.example.test")
    assert sbx.json("policy", "check", "https://a.example.test/")["rule"]["source"] == "global"
    assert [
        sbx("policy", "check", f"https://{each}.example.test/", check=False).returncode for each in "abc"
    ] == [0, 3, 3]
    assert box("policy", "check", "https://a.example.test/", check=False).returncode == 3
    assert sbx("--host", "local", "policy", "check", "https://c.example.test/").returncode == 0


def test_a_global_deny_reaches_a_host_that_the_command_did_not_choose(sbx, box):
    with using(sbx):
        stub = SandboxRecord(id=stubs.id_of(HOST, "0" * 12), host=HOST, name="shop", project="", created=1)
        stub.folder.parent.mkdir(parents=True, exist_ok=True)
        stub.store()
    deny = ("--host", "local", "policy", "deny", "--global")
    sbx(*deny, "a.test")
    (copy,) = box.top.glob("data/sbx-clients/*/policy.json")
    assert [rule.target for rule in PolicyFile.load(copy).rules] == ["a.test"]
    box.wire.cut()
    assert f"sandboxes on {HOST} keep the earlier global rules" in sbx(*deny, "b.test").stderr


def test_every_command_loads_without_linux(sbx):
    without_linux(sbx)
    assert "context" in sbx("--help").stdout
    sbx.command[2:] = ["-c", "import sbx.api as a, sbx.remote.link; [getattr(a, n) for n in a.__all__]"]
    sbx()


@pytest.mark.parametrize("flags", ["--mount /usr", "--workspace sync", "--env-file .env"])
def test_what_needs_this_machine_is_refused(sbx, box, flags):
    said = sbx("create", *flags.split(), check=False)
    assert said.returncode == 2 and "needs the sandbox on this machine" in said.stderr


def test_a_host_that_cannot_serve_says_why(sbx, box):
    assert "did not start" in sbx("--host", f"{HOST}/no/sbx", "ls", check=False).stderr
    shutil.copytree(os.path.join(box.env["PYTHONPATH"], "sbx"), box.top / "newer/sbx")
    path = box.top / "newer" / (wire.__name__.replace(".", "/") + ".py")
    path.write_text(path.read_text().replace("\nPROTOCOL = ", "\nPROTOCOL = 1 + "))
    (box.top / "sshd/bin/sbx").write_text(f"PYTHONPATH={box.top}/newer exec {' '.join(box.command)} $@")
    assert "install the same version" in sbx("ls", check=False).stderr
    box.wire.cut()
    assert "cannot be reached" in sbx("ls", check=False).stderr


def test_only_marked_calls_are_served(server):
    def undeclared() -> None: ...

    # A function without a mark, one that runs on the client, and a supervisor's.
    for name in ("secrets.names", "programs.start", "stop"):
        undeclared.route = Route(name)
        with pytest.raises(SbxError, match=f"has no call {name}"):
            server.call(undeclared)
    with pytest.raises(SbxError, match="there is no sandbox"):
        server.call(served.describe, "absent")


def test_a_host_cannot_claim_a_folder_or_name_a_path(folders):
    def described(id="0" * 12, name="shop", path=str(folders.project)):
        sandbox = SandboxRecord(id=id, name=name, project="/", created=1, workspace="clone", primary=True)
        return Description(sandbox=sandbox, path=path, key=key_of(folders.project), running=True, lent=[])

    assert not stubs.is_own(stubs.record(HOST, described()))
    with Remotes.edit(remotes.path()) as stored:
        stored.projects[HOST] = [str(folders.project)]
    assert stubs.is_own(stubs.record(HOST, described(), ["private"]))
    assert stubs.hidden(stubs.record(HOST, described())) == ["private"]
    assert not stubs.is_own(stubs.record(HOST, described(path=str(folders.home))))
    for forged in ({"id": "../sandboxes"}, {"name": "../x"}):
        with pytest.raises(SbxError):
            stubs.record(HOST, described(**forged))
