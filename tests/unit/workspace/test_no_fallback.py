"""Only the user chooses a mount."""

import io
import itertools

import pytest

import sbx
from sbx.cli import run
from sbx.cli.terminal import Outcome
from sbx.config.options import Options
from sbx.lifecycle import reconcile
from sbx.remote import creation
from sbx.sandbox import store
from tests.support.inline import cli
from tests.unit.project.test_step import create, file  # noqa: F401 (a fixture)


@pytest.fixture(autouse=True)
def toml(request, folders, monkeypatch):
    """Sandboxes are made, but not started."""
    real = reconcile.reconcile

    def without_a_start(sandbox, spec):
        spec.start = False
        return real(sandbox, spec)

    monkeypatch.setattr(reconcile, "reconcile", without_a_start)
    folders.init_repository()
    return request.getfixturevalue("file")


@pytest.fixture
def too_large(folders):
    folders.configure('[files]\nmax_transfer = "1K"\n')
    (folders.project / "large").write_bytes(b"x" * 2000)


def answer(monkeypatch, text):
    monkeypatch.setattr("sbx.cli.output.can_prompt", lambda: True)
    monkeypatch.setattr("sys.stdin", io.StringIO(text))


@pytest.mark.parametrize("words", [["create"], ["acp"], ["run", "--rm", "--", "true"]])
def test_without_a_terminal_it_fails_and_names_both_choices(too_large, words):
    done = cli(*words, status=None)
    assert done.status and "cannot be synced: what git does not ignore is larger" in done.err
    assert "--workspace mount" in done.err and "--clone" in done.err
    assert store.scan() == ([], {})


def test_python_raises(too_large, folders):
    with pytest.raises(sbx.CannotSyncError):
        sbx.Client().create(folders.project)
    assert store.scan() == ([], {})


@pytest.mark.parametrize(
    ("typed", "modes"),
    [("m\n", ["mount"]), (" Clone\n", ["clone"]), ("s\n", []), ("\n", []), ("y\n", []), ("", [])],
)
def test_a_terminal_is_asked(too_large, monkeypatch, typed, modes):
    answer(monkeypatch, typed)
    assert "Mount, clone or stop?" in cli("create", status=0 if modes else 1).err
    assert [each.workspace for each in store.scan()[0]] == modes


def test_a_temporary_run_asks_too(too_large, monkeypatch):
    answer(monkeypatch, "m\n")
    seen = []
    monkeypatch.setattr(run, "run_attached", lambda box, *_: seen.append(box.workspace) or Outcome(0))
    cli("run", "--rm", "--", "true")
    assert (seen, store.scan()) == (["mount"], ([], {}))


def test_read_only_git_is_synced(toml):
    assert create(toml, "flag", workspace=None, git="ro").workspace == "sync"
    toml.write_text('git = "ro"\n')
    made = create(toml, workspace=None)
    assert (made.workspace, made.git) == ("sync", "ro")


def test_no_untrusted_file_causes_a_mount(toml):
    modes = ["", *(f'workspace = "{mode}"' for mode in ("mount", "sync", "clone", "none"))]
    others = [
        "",
        'git = "ro"',
        'git = "rw"',
        'mount = "."',
        'hide = "*"',
        'guest_only = "a"',
        'include = "*"',
    ]
    for number, lines in enumerate(itertools.product(modes, others)):
        toml.write_text("\n".join(lines))
        made = create(toml, f"box-{number}", workspace=None)
        assert not made.shares_folders and not made.include, lines


def test_an_untrusted_file_unhides_nothing_from_another_machine(toml):
    toml.write_text('hide = ["private", "!.env"]\n')
    assert creation.with_defaults(Options(), store.planned_for(toml.parent), True).hide == ["private"]
