"""sbx trust, and what a trusted file does to new and existing sandboxes."""

import os
import socket
import sys
from unittest.mock import Mock

import pytest
from msgspec.structs import replace

from sbx.audit import reader
from sbx.base.errors import SbxError
from sbx.lifecycle import removal
from sbx.lifecycle.reconcile import inherit, reconcile
from sbx.mcp.grants import Offer, load_grants
from sbx.policy.presets import Registries
from sbx.ports.record import published
from sbx.project.applied import Applied
from sbx.project.step import ProjectStep
from sbx.sandbox import store
from sbx.sandbox.record import SandboxRecord
from sbx.sandbox.setup import GuestHooks
from sbx.sandbox.step import Spec
from sbx.secrets import grants
from tests.support.inline import change_of, cli, stopped_sandbox

GIT_READ = "https://github.com/a/b/info/refs?service=git-upload-pack"


@pytest.fixture
def file(folders, monkeypatch):
    monkeypatch.setattr("sbx.policy.package_hosts.find", lambda sandbox: Registries())
    monkeypatch.setattr("sbx.lifecycle.machine.pin_image", lambda *_: None)
    monkeypatch.setattr("sbx.lifecycle.machine.images", Mock(DEFAULT="default", pinned_beside=lambda _: []))
    monkeypatch.setattr("sbx.lifecycle.reconcile.images.of", lambda _: Mock(digest="0"))
    return folders.project / "sbx.toml"


def trust(file, text, status=0):
    file.write_text(text)
    return cli("trust", "--yes", status=status)


def options(file, **flags):
    change = change_of(SandboxRecord(id="new", name="new", project=str(file.parent)), **flags)
    ProjectStep().resolve(change)
    return change.spec


def create(file, name=None, **flags):
    return reconcile(store.reserve(name), Spec(start=False, **{"workspace": "none"} | flags)).sandbox


def reaches(url):
    return cli("policy", "check", url, status=None).status == 0


def store_secret(name):
    cli("secret", "set", name, "--host", f"{name}.test", "--command", "echo made-up-value")


def secrets_of(sandbox):
    return [each.secret.name for each in grants.granted(sandbox)]


def test_a_file_grants_nothing_until_it_is_trusted(file, capsys):
    file.write_text('preset = "open"\nmount = "/etc"\nsetup = "make"\n')
    assert options(file) == Spec(project_file="")
    assert "grants nothing until you have reviewed it: sbx trust" in capsys.readouterr().err
    assert "pass --yes" in cli("trust", status=1).err
    assert options(file).preset == []


def test_trust_shows_everything_that_the_file_sets(file):
    shown = trust(
        file,
        """
        preset = "open"
        allow = "a.test, b.test"
        mount = ["../home:/data", "/usr/share:ro"]
        publish = ["0.0.0.0:8080:80"]
        secret = "github"
        memory = "8G"
        setup = "make\\u001b[2K\\nrm -rf ."
        env = { A = "1" }
        [[rule]]
        host = "c.test"
        method = ["GET"]
        allow-private-ip = true
        """,
    ).out
    assert {line.strip() for line in shown.partition("On the network")[0].splitlines()[1:]} == {
        "uses the network preset open: ANY public address",
        "lets the sandbox reach a.test",
        "lets the sandbox reach b.test",
        "lets the sandbox reach c.test (method GET; allow-private-ip)",
        f"shares the host folder {file.parents[1]}/home, WRITABLE, at /data",
        "shares the host folder /usr/share, read-only",
        "publishes port 80 at 0.0.0.0:8080, OPEN TO OTHER MACHINES",
        "lets the sandbox use your secret github",
        "gives the sandbox 8G of memory",
        "runs in the guest, once: make\\x1b[2K\\nrm -rf .",
        "sets in the guest: A=1",
    }


def test_a_changed_file_gains_nothing_until_it_is_trusted_again(file, capsys):
    trust(file, 'workspace = "clone"\nallow = "a.test"\n')
    sandbox = create(file)
    file.write_text('allow = ["a.test", "evil.test"]\nmount = "/etc"\n')
    ProjectStep().resolve(change_of(sandbox, new=False))
    assert "sbx.toml has changed" in capsys.readouterr().err
    assert (options(file).workspace, options(file).mount) == ("clone", [])
    assert (reaches("https://a.test"), reaches("https://evil.test")) == (True, False)

    refused = cli("trust", status=1)
    assert refused.out.partition("last trusted it:\n")[2].splitlines() == [
        "- gives the sandbox a clone, and shares no project folder",
        "+ shares the host folder /etc, WRITABLE",
        "+ lets the sandbox reach evil.test",
        "On the network, this newly opens:",
        "  WRITES to evil.test, such as POST evil.test:443/",
    ]
    assert not reaches("https://evil.test")
    said = cli("trust", "--yes").err
    assert "keeps the workspace that it was created with" in said and "`sbx mount add` changes that" in said
    assert reaches("https://evil.test")


@pytest.mark.parametrize("damage", ["delete", "garbage", "link", "pipe", "huge"])
def test_spoiling_the_file_does_not_lift_its_limits(file, damage, capsys):
    trust(file, 'workspace = "clone"\n')
    file.unlink()
    {
        "delete": lambda: None,
        "garbage": lambda: file.write_bytes(b"\xff["),
        "link": lambda: file.symlink_to("/etc/passwd"),
        "pipe": lambda: os.mkfifo(file),
        "huge": lambda: file.write_text("#" * 100_000),
    }[damage]()
    assert options(file).workspace == "clone"
    assert "the copy that you trusted applies" in capsys.readouterr().err
    assert "root:" not in "".join(cli("trust", "--yes", status=1)[1:])


@pytest.mark.parametrize("mistake", ['memroy = "2G"', 'memory = "2G'])
def test_a_mistake_beside_a_restriction_stops_the_run(file, mistake):
    trust(file, 'workspace = "clone"\n')
    file.write_text(f'hide = ["*.csv"]\n{mistake}\n')
    with pytest.raises(SbxError, match="denies or hides cannot be applied"):
        options(file)
    Applied().store(existing := stopped_sandbox())
    with pytest.raises(SbxError, match="denies or hides cannot be applied"):
        ProjectStep().resolve(change_of(existing, new=False, start=True))


def test_a_mount_that_is_swapped_for_a_link_needs_trust_again(file):
    (file.parent / "data").mkdir()
    trust(file, 'mount = "data:/data"\n')
    assert options(file).mount == [f"{file.parent}/data:/data"]
    (file.parent / "data").rmdir()
    (file.parent / "data").symlink_to("/etc")
    with pytest.raises(SbxError, match="now leads to /etc"):
        options(file)
    assert "+ shares the host folder /etc, WRITABLE" in cli("trust", status=1).out


def test_another_project_at_the_same_path_does_not_get_the_trusted_grants(file, monkeypatch):
    def replace_folder(aside, text):
        file.parent.rename(file.parent.with_name(aside))
        file.parent.mkdir()
        monkeypatch.chdir(file.parent)
        file.write_text(text)

    trust(file, "cpus = 7\n")
    replace_folder("first", "cpus = 7\n")
    assert options(file).cpus == 7
    file.write_text("cpus = 6\n")
    assert options(file).cpus == 7
    replace_folder("second", "cpus = 5\n")
    with pytest.raises(SbxError, match="of another folder that was at"):
        options(file)
    cli("trust", "--yes")
    assert options(file).cpus == 5


def test_trust_belongs_to_one_folder(file, folders):
    trust(file, "cpus = 7\n")
    (folders.home / "sbx.toml").write_text(file.read_text())
    assert options(folders.home / "sbx.toml").cpus is None


@pytest.mark.parametrize("line", ['accel = "tcg"', "[hooks]", "[network.hosts]", "[secrets]"])
def test_a_project_cannot_set_what_belongs_to_the_user(file, line):
    assert "sbx.toml:2: unknown key" in trust(file, f"cpus = 1\n{line}\n", status=1).err


def test_a_bad_rule_is_reported_with_its_line(file):
    assert "sbx.toml:3: " in trust(file, 'allow = [\n"a.test,b.test",\n"ftp://c.test",\n]\n', status=1).err


@pytest.mark.parametrize("line", ['agent = "cluade"', 'preset = "opne"'])
def test_a_name_that_nothing_has_is_reported_with_its_line(file, line):
    assert "sbx.toml:2: there is no " in trust(file, f"cpus = 1\n{line}\n", status=1).err


def test_a_locale_that_cannot_spell_a_command_still_shows_it(file, folders):
    file.write_text('setup = "echo caf\u00e9"\n', encoding="utf-8")
    assert "echo caf\\xe9" in folders("trust", "--yes", env={"PYTHONIOENCODING": "ascii"}).stdout


def test_flags_win_over_the_project_and_the_project_over_the_user(file, folders):
    folders.configure('cpus = 1\nmemory = "1G"\ndisk = "10G"\n')
    trust(file, 'cpus = 2\nmemory = "2G"\n')
    chosen = options(file, cpus=3)
    assert (chosen.cpus, chosen.memory, chosen.disk) == (3, 2 << 30, 10 << 30)


def test_a_port_of_the_file_that_is_taken_does_not_block_a_second_sandbox(file, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        trust(file, f"publish = {taken.getsockname()[1]}\n")
        assert options(file).publish == []
    assert "is already in use" in capsys.readouterr().err


def test_what_the_file_drops_is_taken_back_and_flags_stay(file):
    for name in ("one", "two"):
        store_secret(name)
    trust(file, 'allow = "a.test"\nsecret = "one"\npublish = "0:80"\nstart = "serve"\nenv = {A="1", B="2"}\n')
    sandbox = create(file, allow=["flag.test"], secret=["two"], env={"B": "flag"})
    assert (secrets_of(sandbox), len(published(sandbox))) == (["one", "two"], 1)

    cli("trust", "--revoke")
    assert (reaches("https://a.test"), reaches("https://flag.test")) == (False, True)
    assert (secrets_of(sandbox), published(sandbox), GuestHooks.of(sandbox).start) == (["two"], [], [])
    assert store.by_id(sandbox.id).env == {"B": "flag"}
    assert options(file).secret == []


def test_a_grant_that_fails_does_not_hold_up_a_revocation(file):
    store_secret("one")
    trust(file, 'secret = "one"\n')
    sandbox = create(file)
    assert "does not follow the file yet" in trust(file, 'secret = "github"\n', status=1).err
    assert secrets_of(sandbox) == []
    store_secret("github")
    cli("trust")
    assert secrets_of(sandbox) == ["github"]


def fork_of(parent, inherit_grants=False):
    child = replace(parent, id=store.new_id(), name="fork", primary=False, created=None, parent=parent.name)
    child.folder.mkdir()
    child.store()
    return inherit(parent, child, inherit_grants, lambda _: None)


def reached_by(name):
    urls = {each: f"https://{each}.test" for each in ("old", "new", "any")} | {"git": GIT_READ}
    return {
        each for each, url in urls.items() if not cli("policy", "check", "-n", name, url, status=None).status
    }


@pytest.mark.parametrize(("inherit_grants", "kept"), [(False, {"git"}), (True, {"git", "old"})])
def test_a_fork_is_granted_nothing_by_a_later_trust(file, inherit_grants, kept):
    store_secret("one")
    trust(file, 'allow = "old.test"\n')
    parent = create(file)
    fork = fork_of(parent, inherit_grants)
    trust(file, 'secret = "one"\npublish = "0:80"\nallow = ["old.test", "new.test"]\npreset = "open"\n')
    assert (secrets_of(parent), len(published(parent))) == (["one"], 1)
    assert reached_by("shop") == {"old", "new", "any", "git"}
    assert (secrets_of(fork), published(fork), reached_by("fork")) == ([], [], kept)


@pytest.mark.parametrize("inherit_grants", [False, True])
@pytest.mark.parametrize(
    "narrower", ['preset = "locked"', 'preset = "open"\ndeny = ["*.test", "github.com"]']
)
def test_a_fork_loses_what_a_later_trust_takes_from_its_parent(file, inherit_grants, narrower):
    trust(file, 'allow = "old.test"\npreset = "open"\n')
    fork_of(create(file), inherit_grants)
    assert "git" in reached_by("fork")
    trust(file, narrower)
    assert reached_by("shop") == reached_by("fork") == set()


def test_every_grant_of_a_secret_and_every_revocation_is_one_kind_of_record(file):
    def events(sandbox):
        found = [each for each in reader.records(sandbox.id) if "secret" in each]
        return [(each["kind"], each["event"], each["secret"]) for each in found]

    for name in ("one", "two", "key"):
        store_secret(name)
    trust(file, 'secret = "one"')
    parent = create(file)
    cli("secret", "grant", "two", "two")
    grants.grant(parent, "key", agent="claude")
    fork = fork_of(parent, inherit_grants=True)
    trust(file, "")
    expected = [
        *(("secret", "granted", name) for name in ("one", "two", "key")),
        ("secret", "revoked", "one"),
    ]
    assert events(parent) == events(fork) == expected


@pytest.mark.parametrize("command", [("trust", "--yes"), ("resize", "--cpus", "3")])
def test_a_change_beside_a_removal_does_not_bring_the_sandbox_back(file, monkeypatch, command):
    sandbox, editing = create(file), store.editing
    file.write_text('env = { A = "b" }')

    def removed_first(record):
        removal.remove(sandbox)
        return editing(record)

    monkeypatch.setattr(store, "editing", removed_first)
    assert 'sandbox "shop" was removed' in cli(*command, status=1).err
    assert store.scan() == ([], {})


def test_a_resize_keeps_what_another_command_changed_meanwhile(file, monkeypatch):
    sandbox, editing = create(file), store.editing

    def changed_first(record):
        with editing(sandbox) as other:
            other.env = {"A": "b"}
        return editing(record)

    monkeypatch.setattr(store, "editing", changed_first)
    cli("resize", "--cpus", "3")
    assert (store.require(None).cpus, store.require(None).env) == (3, {"A": "b"})


def test_a_dropped_preset_falls_back_on_the_global_one(file):
    cli("policy", "preset", "--global", "locked")
    trust(file, 'preset = "open"\n')
    create(file)
    assert reaches(GIT_READ)
    trust(file, "")
    assert not reaches(GIT_READ)


def test_a_preset_from_a_flag_outlasts_a_change_of_the_file(file):
    create(file, preset=["locked"])
    assert "keeps the preset that you chose" in trust(file, 'preset = "open"\n').err
    assert not reaches("https://a.test")


def test_narrowing_an_mcp_grant_keeps_the_rest_of_it(file, monkeypatch):
    monkeypatch.setattr("sbx.mcp.step.offer_of", lambda *_: Offer({}, None))
    cli("mcp", "add", "notes", "--", sys.executable)
    trust(file, 'mcp = ["notes:read", "notes:write"]\n')
    sandbox = create(file)
    trust(file, 'mcp = ["notes:read"]\n')
    assert load_grants(sandbox)["notes"].tools == ["read"]
    trust(file, "")
    assert load_grants(sandbox) == {}


@pytest.mark.parametrize("key", ["secret", "mcp"])
def test_trust_refuses_a_name_that_does_not_exist(file, key):
    assert "sbx.toml:1:" in trust(file, f'{key} = "nothing"\n', status=1).err


def test_ls_says_what_the_sandbox_does_not_follow_until_it_does(file):
    create(file)
    trust(file, 'workspace = "clone"\nmemory = "1G"\n')
    trust(file, 'workspace = "clone"\nmemory = "1G"\nallow = "a.test"\n')
    assert "keeps the workspace" in cli("ls").err and "keeps its memory" in cli("ls").err
    cli("resize", "--memory", "1G")
    trust(file, 'memory = "1G"\n')
    assert cli("ls", "--json").json[0]["pending"] == []
