"""What an sbx.toml can do without trust."""

import pytest
from msgspec.structs import replace

from sbx.errors import SbxError
from sbx.provision.reconcile import reconcile
from sbx.provision.spec import Spec
from sbx.provision.steps.project import ProjectStep
from tests.support.inline import change_of, cli
from tests.unit.provision import test_project
from tests.unit.provision.test_project import create, options, reaches, trust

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
    monkeypatch.setattr("sbx.provision.reconcile.power.start", lambda _: None)
    monkeypatch.setattr("sbx.provision.reconcile.STEPS", [ProjectStep()])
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
