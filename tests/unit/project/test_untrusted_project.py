"""What an sbx.toml can do without trust."""

from unittest.mock import MagicMock, Mock

import pytest
from msgspec.structs import replace

from sbx import api
from sbx.base.errors import SbxError
from sbx.config.options import Options
from sbx.lifecycle.reconcile import reconcile
from sbx.project.step import ProjectStep
from sbx.remote import creation
from sbx.remote.host import Call
from sbx.sandbox import store
from sbx.sandbox.record import SandboxRecord
from sbx.sandbox.step import Spec
from sbx.workspace.step import ShareStep
from tests.support.inline import change_of, cli
from tests.unit.project import test_step as test_project
from tests.unit.project.test_step import create, options, reaches, trust

file = test_project.file


def test_what_only_restricts_needs_no_trust(file, capsys):
    file.write_text(
        'workspace = "clone"\nhide = ["private"]\npreset = "locked"\nmax_lifetime = "1h"\ngit = "ro"\n'
    )
    found = options(file)
    assert (found.workspace, found.hide, found.preset) == ("clone", ["private"], ["locked"])
    assert (found.git, found.max_lifetime) == ("ro", 3600)
    assert "warning" not in capsys.readouterr().err
    assert options(file, workspace="mount").workspace == "mount"


def test_an_untrusted_file_denies_hosts(file, folders):
    folders.configure('allow = ["a.test", "b.test"]\n')
    file.write_text('deny = "a.test"\nallow = "c.test"\n')
    create(file)
    assert [reaches(f"https://{host}.test") for host in "abc"] == [False, True, False]


def test_a_deny_reaches_an_existing_sandbox_without_trust_and_only_trust_lifts_it(file, monkeypatch, capsys):
    def run(text):
        file.write_text(text)
        reconcile(sandbox, Spec())
        return [reaches(f"https://{host}.test") for host in "abc"]

    trust(file, trusted := 'allow = ["a.test", "b.test"]\n')
    sandbox = create(file)
    monkeypatch.setattr("sbx.lifecycle.reconcile.start_machine", lambda _: None)
    monkeypatch.setattr("sbx.lifecycle.reconcile.STEPS", [ProjectStep()])
    assert run('deny = "a.test"\n') == [False, True, False]
    assert "the copy that you trusted applies" in capsys.readouterr().err
    assert run('allow = "c.test"\n') == run(trusted) == [False, True, False]
    cli("trust")
    assert reaches("https://a.test")


def test_an_untrusted_file_cannot_loosen_anything(file, folders):
    folders.configure('workspace = "none"\nmax_lifetime = "1h"\ngit = "ro"\n')
    file.write_text('workspace = "clone"\nmax_lifetime = "2h"\ngit = "rw"\nhide = ["!.env"]\n')
    found = options(file)
    assert (found.workspace, found.max_lifetime, found.git, found.hide) == ("none", 3600, "ro", [])


def test_a_file_that_cannot_be_read_gives_no_mount_by_default(file):
    file.write_text('workspace = "clone"\nmemroy = "4G"\n')
    with pytest.raises(SbxError, match="may ask for a clone"):
        options(file)
    assert options(file, workspace="clone").workspace == "clone"


def test_a_later_run_warns_only_of_restrictions_that_are_not_in_force(file, capsys):
    file.write_text('deny = "a.test"\n')
    sandbox = create(file)
    ProjectStep().resolve(change_of(sandbox, new=False))
    assert "warning" not in capsys.readouterr().err
    file.write_text('deny = "a.test"\nworkspace = "clone"\n')
    ProjectStep().resolve(change_of(replace(sandbox, workspace="mount"), new=False))
    assert 'asks for the workspace clone, but "shop" was created as a mount' in capsys.readouterr().err


@pytest.fixture
def machine(file, monkeypatch):
    """A synced sandbox whose state and programs the test sets."""
    made = Mock(state="stopped", sandbox=create(file, workspace="sync"), **{"programs.return_value": []})
    made.send.side_effect = lambda *_: setattr(made, "state", "stopped")
    made.hidden = lambda: store.by_id(made.sandbox.id).hide
    monkeypatch.setattr("sbx.lifecycle.reconcile.STEPS", [ShareStep(), ProjectStep()])
    monkeypatch.setattr("sbx.lifecycle.reconcile.start_machine", made.start)
    monkeypatch.setattr("sbx.workspace.step.start_machine", made.start)
    monkeypatch.setattr("sbx.vm.calls.user_programs", made.programs)
    monkeypatch.setattr("sbx.workspace.step.state_of", lambda _: made.state)
    monkeypatch.setattr("sbx.workspace.step.stop_machine", made.send)
    monkeypatch.setattr("sbx.lifecycle.changes.check_arch", Mock())
    return made


def test_a_hide_reaches_an_existing_sandbox_without_trust_and_no_edit_lifts_it(file, machine, capsys):
    machine.state = "running"
    for text in ('hide = "./private"', 'hide = "./private"', 'hide = "!private"', ""):
        file.write_text(text)
        reconcile(machine.sandbox, Spec())
        assert machine.hidden() == ["/private"] and machine.send.call_count == 1
        assert "./" not in text or "warning" not in capsys.readouterr().err


def test_trust_hides_what_the_file_adds(file, machine):
    assert "keeps its hide" not in trust(file, 'hide = "./private"').err
    assert machine.hidden() == ["/private"]


@pytest.mark.parametrize("is_trusted", [True, False])
@pytest.mark.parametrize("state", ["running", "suspended"])
def test_no_run_starts_while_a_hide_waits_for_a_restart(file, machine, state, is_trusted):
    machine.state, machine.programs.return_value = state, [Mock(exit=None)]
    file.write_text('hide = "private"\ndeny = "tracker.example.test"')
    if is_trusted:
        assert "keeps its hide" in cli("trust", "--yes").err
    with pytest.raises(SbxError, match="only after a restart"):
        reconcile(machine.sandbox, Spec())
    assert not (machine.hidden() or machine.start.called or machine.send.called)
    assert "tracker.example.test" in cli("policy", "ls").out
    machine.state, machine.programs.return_value = "stopped", []
    reconcile(machine.sandbox, Spec())
    assert machine.hidden() == ["private"]


def test_a_suspended_sandbox_is_not_woken_before_a_file_is_hidden(file, machine, monkeypatch):
    monkeypatch.setattr("sbx.lifecycle.changes.ensure_image", Mock())
    machine.state = "suspended"
    file.write_text('hide = "private"')
    with pytest.raises(SbxError, match="only after a restart"):
        reconcile(machine.sandbox, Spec())
    assert "Restart" in cli("hide", "add", "private", status=1).err
    assert "only after a restart" in cli("upgrade", "--rebuild", status=1).err
    assert not machine.programs.called


def test_an_upgrade_that_is_refused_leaves_the_machine_running(file, machine, monkeypatch):
    monkeypatch.setattr("sbx.lifecycle.changes.ensure_image", Mock(side_effect=SbxError('no image "typo"')))
    machine.state = "running"
    file.write_text('hide = "private"')
    assert 'no image "typo"' in cli("upgrade", "--image", "typo", "--yes", status=1).err
    assert not (machine.hidden() or machine.send.called)


def test_a_later_run_elsewhere_sends_nothing_that_the_file_hides(file, monkeypatch):
    trust(file, 'hide = "one"')
    file.write_text('hide = ["two", "!.env"]')
    stub = SandboxRecord(id="stub", name="shop", project=str(file.parent), workspace="clone")
    monkeypatch.setattr(creation, "existing", lambda *_: Mock(agent=None))
    monkeypatch.setattr(creation.stubs, "record", lambda *_: stub)
    monkeypatch.setattr(creation, "prepared", sending := Mock(side_effect=InterruptedError))
    host = MagicMock(address="ssh://box")
    host.placing().__enter__.return_value = Mock(), Mock()
    call = Call(host, api.lifecycle.ensure, {"name": None, "options": Options()})
    with pytest.raises(InterruptedError):
        creation.make(call)
    assert sending.call_args.args[2].hide == ["one", "two"]
