"""`include`: the flag, the key and the command."""

import pytest

from sbx import api
from sbx.base.errors import UsageError
from sbx.environment import setups
from sbx.lifecycle import reconcile
from sbx.sandbox import store
from sbx.workspace import access
from tests.support.inline import cli, stopped_sandbox
from tests.unit.project.test_step import create, file, trust  # noqa: F401 (a fixture)

pytestmark = pytest.mark.usefixtures("file")


@pytest.fixture
def toml(folders):
    return folders.project / "sbx.toml"


def included():
    return cli("include", "ls", "--json").json


def test_a_folder_is_removed_with_or_without_its_last_slash():
    stopped_sandbox(workspace="sync")
    cli("include", "add", "dist/", "out", "./data/", "both", "both/")
    cli("include", "rm", "dist", "out/", "./data", "both")
    assert included() == ["both/"]


def test_globs_are_added_and_removed_in_any_spelling(folders):
    stopped_sandbox(workspace="sync")
    cli("include", "add", "./dist", "*.bin", folders.project / "data", "/dist")
    assert included() == cli("inspect", "--json").json["include"] == ["/dist", "*.bin", "/data"]
    cli("include", "rm", "/dist", "./data")
    assert "not among the included" in cli("include", "rm", "*.bin", "absent", status=1).err
    assert "nothing inside the project" in cli("include", "add", "../x", status=2).err
    assert included() == ["*.bin"]


def test_a_change_is_stored_then_reloaded_then_synced_with_no_restart(monkeypatch):
    sandbox, calls = stopped_sandbox(workspace="sync"), []
    monkeypatch.setattr("sbx.sandbox.client.reload", lambda _: calls.append(store.by_id(sandbox.id).include))
    monkeypatch.setattr(access, "flush", lambda _: calls.append("synced"))
    monkeypatch.setattr("sbx.sandbox.client.connect", lambda *_: calls.append("started or stopped"))
    cli("include", "add", "dist/")
    assert calls == [["dist/"], "synced"]


def test_the_flag_adds_to_an_existing_sandbox(toml, monkeypatch):
    create(toml, workspace="sync", include=["./a"])
    real = reconcile.reconcile

    def without_a_start(sandbox, spec):
        spec.start = False
        return real(sandbox, spec)

    monkeypatch.setattr(reconcile, "reconcile", without_a_start)
    cli("create", "--include", "b", "--include", "/a")
    assert included() == ["/a", "b"]


@pytest.mark.parametrize("mode", ["mount", "clone", "none"])
def test_other_modes_refuse_the_flag_and_the_command_and_pass_over_the_key(toml, folders, mode):
    folders.init_repository()
    folders.configure('include = "mine"\n')
    assert (
        "include needs a synced project" in cli("create", "--workspace", mode, "--include", "a", status=2).err
    )
    trust(toml, 'include = "a"\n')
    assert create(toml, workspace=mode).include == []
    trust(toml, 'include = "b"\n')
    assert store.require(None).include == []
    for words in (["add", "a"], ["rm", "a"], ["ls"]):
        assert "include needs a synced project" in cli("include", *words, status=2).err


def test_python_takes_the_option(folders):
    assert api.lifecycle.options_from({"include": ["dist/"]}).include == ["dist/"]
    with pytest.raises(UsageError, match="include needs a synced project"):
        api.lifecycle.create(None, api.lifecycle.options_from({"include": "a", "workspace": "none"}))


def test_only_a_trusted_file_includes_and_a_change_takes_its_globs_back(toml):
    toml.write_text('include = ["./a", "!b/big"]\n')
    assert create(toml, workspace="sync", include=["flag"]).include == ["flag"]
    assert "syncs ./a both ways" in cli("trust", "--yes").out
    assert included() == ["flag", "/a", "!b/big"]
    trust(toml, 'include = ["b/*", "!b/big"]\n')
    assert included() == ["flag", "b/*", "!b/big"]
    assert create(toml, "second", workspace=None).include == ["b/*", "!b/big"]
    cli("trust", "--revoke")
    assert included() == ["flag"]


def test_trust_names_the_line_of_a_bad_glob(toml):
    assert "sbx.toml:2: " in trust(toml, 'cpus = 1\ninclude = "../x"\n', status=1).err


def test_a_glob_that_names_a_secret_is_told_to_have_no_effect(folders):
    stopped_sandbox(workspace="sync")
    folders.configure('[files]\nshow = ["shown.pem"]\n')
    for glob in (".env", "api/.env*", "*.pem"):
        assert "files.show" in cli("include", "add", glob).err
    assert "secret" not in cli("include", "add", "dist/", ".env.example", "!id_rsa", "shown.pem").err


def test_a_sandbox_comes_back_from_the_trash_without_them():
    stopped_sandbox(workspace="sync", include=["data/"])
    cli("rm", "--force")
    cli("rm", "--undo")
    assert included() == []


def test_a_set_up_that_can_read_included_files_is_not_saved(toml, capsys):
    trust(toml, 'setup = "make"\ninclude = "data/"\n')
    create(toml, workspace="sync")
    assert "not saved for the next sandbox, since it can read ignored files" in capsys.readouterr().err


def test_nor_is_one_during_which_a_glob_was_added():
    sandbox = stopped_sandbox(workspace="sync")
    assert setups._private_use(sandbox) is None
    cli("include", "add", "data/")
    cli("include", "rm", "data/")
    assert "included" in setups._private_use(sandbox)
