"""What linked worktrees, tasks and checks share with the project, and what they do not."""

import asyncio
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import AsyncMock, Mock

import pytest

from sbx.base import events
from sbx.base.errors import SbxError
from sbx.config.options import Options
from sbx.environment import setups
from sbx.lifecycle.reconcile import reconcile
from sbx.policy import store as rules
from sbx.ports.record import published
from sbx.project.applied import Applied
from sbx.proxy.step import authority_path
from sbx.sandbox import store
from sbx.sandbox.record import Mount, TaskRef
from sbx.sandbox.step import Spec
from sbx.secrets.grants import SigningGrant
from sbx.secrets.service import SigningService
from sbx.tasks import creation, record, worktrees
from tests.support.cli import wait_for
from tests.support.inline import cli, stopped_sandbox
from tests.unit.project import test_step

file, trust = test_step.file, test_step.trust


@pytest.fixture
def sbx_toml(file, folders, monkeypatch):
    monkeypatch.setattr("sbx.environment.setups.images.of", lambda _: type("Image", (), {"digest": "0"}))
    folders.init_repository()
    return file


def worktree(sbx, name="other"):
    sbx.git("worktree", "add", "-q", "--detach", str(sbx.top / name))
    return sbx.top / name


def made_in(folder, name, task=None, **flags):
    return reconcile(store.reserve(name), Spec(start=False, project=folder, task=task, **flags))


def task_of(sbx, name="login", files=None, flags=None, project=None, **kind):
    project = str(project or sbx.project)
    folder = record.worktrees_of(project) / name
    worktrees.add(project, str(folder), sbx.git("rev-parse", "main"))
    for path, text in (files or {}).items():
        (folder / path).write_text(text)
    return made_in(folder, name, TaskRef(name, project, **kind), **flags or {})


@pytest.fixture
def save(monkeypatch):
    """Saves a new sandbox's set-up, with no machine in it."""
    for name in ("save_set_up", "replace_state"):
        monkeypatch.setattr(f"sbx.environment.setups.{name}", lambda *_: None)

    def save(change):
        authority_path(change.sandbox).touch()
        setups.save(change)
        return change.saved_set_up

    return save


def env_of(change):
    return store.by_id(change.sandbox.id).env


def test_trust_and_its_revocation_reach_worktrees_and_tasks(sbx, sbx_toml):
    trust(sbx_toml, 'env = { A = "1" }')
    both = made_in(worktree(sbx), "other"), task_of(sbx)
    assert [env_of(each) for each in both] == [{"A": "1"}] * 2
    trust(sbx_toml, 'env = { A = "2" }')
    assert [env_of(each) for each in both] == [{"A": "2"}] * 2
    cli("trust", "--revoke")
    assert [env_of(each) for each in both] == [{}] * 2


def test_a_worktree_that_is_trusted_by_itself_keeps_its_own_trust(sbx, sbx_toml, monkeypatch):
    trust(sbx_toml, 'env = { A = "1" }')
    other = made_in(folder := worktree(sbx), "other")
    monkeypatch.chdir(folder)
    trust(folder / "sbx.toml", 'env = { A = "own" }')
    monkeypatch.chdir(sbx.project)
    trust(sbx_toml, 'env = { A = "2" }')
    assert env_of(other) == {"A": "own"}
    monkeypatch.chdir(folder)
    assert f"now shares the trust of {sbx.project}" in cli("trust", "--revoke").err
    assert env_of(other) == {"A": "2"}


def test_trusting_the_same_file_in_a_worktree_leaves_it_within_the_projects_reach(sbx, sbx_toml, monkeypatch):
    trust(sbx_toml, 'env = { A = "1" }')
    other = made_in(folder := worktree(sbx), "other")
    monkeypatch.chdir(folder)
    trust(folder / "sbx.toml", sbx_toml.read_text())
    monkeypatch.chdir(sbx.project)
    cli("trust", "--revoke")
    assert env_of(other) == {}


def test_a_link_that_the_repository_does_not_confirm_shares_nothing(sbx, sbx_toml):
    trust(sbx_toml, 'env = { A = "1" }')
    shutil.copytree(worktree(sbx), sbx.top / "copy")
    assert env_of(made_in(sbx.top / "copy", "copy", workspace="none")) == {}


@pytest.mark.parametrize("mounted", ["shop", "sibling"])
def test_a_link_that_a_guest_could_have_written_shares_nothing(sbx, sbx_toml, mounted, capsys):
    trust(sbx_toml, 'env = { A = "1" }')
    worktree(sbx, "sibling")
    stopped_sandbox("planter", project=str(sbx.top / mounted), workspace="mount")
    assert env_of(made_in(worktree(sbx), "other")) == {}
    assert 'sandbox "planter" could have forged' in capsys.readouterr().err
    assert env_of(task_of(sbx)) == {"A": "1"}


def test_a_tasks_own_file_is_never_read(sbx, sbx_toml, capsys, monkeypatch):
    trust(sbx_toml, 'env = { A = "1" }')
    task = task_of(sbx, files={"sbx.toml": 'env = { A = "planted" }\ndeny = ['})
    assert env_of(task) == {"A": "1"} and "sbx.toml" not in capsys.readouterr().err
    monkeypatch.chdir(task.sandbox.project)
    cli("trust", "--yes")
    assert Applied.of(task.sandbox).text == sbx_toml.read_text()


def test_the_restrictions_of_the_users_untrusted_file_hold_in_a_task(sbx, sbx_toml):
    sbx_toml.write_text(f'deny = "pypi.org"\nhide = "{sbx.project}/private"\nworkspace = "clone"')
    sandbox = task_of(sbx).sandbox
    assert sandbox.hide == ["/private"]
    assert any("pypi.org" in str(each) and each.source == "project" for each in rules.load(sandbox).rules)
    assert sandbox.workspace == "clone"


@pytest.mark.parametrize("line", ['workspace = "clone"', 'git = "ro"'])
def test_a_task_has_a_clone_if_the_untrusted_file_keeps_commits_from_the_host(
    sbx, sbx_toml, line, monkeypatch
):
    monkeypatch.setattr("sbx.lifecycle.reconcile.finish", lambda change: None)
    sbx_toml.write_text(line)
    assert not creation.create(str(sbx.project), "login", Options(), needs_agent=False).is_synced


def test_mounts_start_at_the_checkout_and_a_check_cannot_write_them(sbx, sbx_toml):
    (data := sbx.top / "library").mkdir()
    trust(sbx_toml, 'mount = "../library"\npublish = "3000"')
    task, check = task_of(sbx).sandbox, task_of(sbx, "check", is_check=True).sandbox
    assert (task.mounts, check.mounts) == ([Mount(str(data), str(data))], [Mount(str(data), str(data), True)])
    assert not published(task) and not published(check)


def test_a_worktrees_sandbox_from_an_earlier_release_can_still_be_trusted(sbx, sbx_toml, monkeypatch):
    trust(sbx_toml, 'env = { A = "1" }')
    monkeypatch.chdir(folder := worktree(sbx))
    Applied().store(earlier := stopped_sandbox())
    trust(folder / "sbx.toml", sbx_toml.read_text())
    assert store.by_id(earlier.id).env == {"A": "1"}


def test_a_revocation_reaches_tasks_after_the_project_has_moved(sbx, sbx_toml, monkeypatch):
    trust(sbx_toml, 'env = { A = "1" }')
    own, task = made_in(sbx.project, None, workspace="none"), task_of(sbx)
    monkeypatch.chdir(sbx.project.rename(sbx.top / "moved"))
    cli("relocate", own.sandbox.name)
    cli("trust", "--revoke")
    assert env_of(task) == {}


def test_a_revocation_reaches_the_tasks_of_a_worktree_that_has_moved(sbx, sbx_toml, monkeypatch):
    sbx.configure('allow = "usual.test"')
    monkeypatch.chdir(folder := worktree(sbx))
    own, task = made_in(folder, None, workspace="none"), task_of(sbx, project=folder)
    sbx.git("worktree", "move", str(folder), str(moved := sbx.top / "moved"))
    monkeypatch.chdir(moved)
    cli("relocate", own.sandbox.name)
    cli("policy", "rm", "usual.test")
    assert "usual.test" not in [each.host for each in rules.load(store.by_id(task.sandbox.id)).rules]


def test_an_env_file_is_the_checkouts_and_never_the_tasks(sbx, sbx_toml):
    trust(sbx_toml, 'env_file = ".env"')
    with pytest.raises(SbxError, match=f"{sbx.project}/.env is not a readable file"):
        task_of(sbx, files={".env": "A=planted\n"})
    (sbx.project / ".env").write_text("A=1\n")
    assert task_of(sbx, "second").spec.env_file == made_in(worktree(sbx), "other").spec.env_file == [".env"]


def test_all_have_one_saved_set_up_while_their_inputs_are_equal(sbx, sbx_toml, save):
    (sbx.project / ".gitignore").write_text("dist\n")
    (sbx.project / "dist").mkdir()
    (sbx.project / "dist/package.json").write_text("{}")
    (worktree(sbx, "shop/nested") / "uv.lock").write_text("")
    trust(sbx_toml, 'setup = "true"')
    save(own := made_in(sbx.project, "own"))
    check = task_of(sbx, "check", flags={"git": "ro"}, is_check=True)
    for each in (made_in(worktree(sbx), "other"), task_of(sbx), check):
        assert (each.saved_set_up, each.sandbox.guest_root) == (own.saved_set_up, str(sbx.project))
    assert task_of(sbx, "newer", files={"uv.lock": ""}).saved_set_up != own.saved_set_up
    mounted = made_in(folder := worktree(sbx, "mounted"), "mounted", workspace="mount")
    assert mounted.sandbox.guest_root == str(folder)


def test_a_task_uses_the_set_up_after_the_project_was_allowed_more_but_not_less(sbx, sbx_toml, save):
    sbx.configure('allow = "usual.test"')
    trust(sbx_toml, 'setup = "true"\nallow = "granted.test"')
    saved = save(made_in(sbx.project, None))
    assert task_of(sbx, "same").saved_set_up == saved
    cli("policy", "deny", "denied.test")
    assert task_of(sbx, "less").saved_set_up != saved
    cli("policy", "rm", "denied.test")
    cli("policy", "allow", "later.test")
    assert task_of(sbx, "more").saved_set_up == saved
    setups.Products(paths=["lacking"]).save(saved / setups.Products.NAME)
    assert save(task_of(sbx, "anew")) != saved  # it ran with the wider rules


def test_what_a_worktree_saves_serves_only_that_worktree(sbx, sbx_toml, save):
    trust(sbx_toml, 'setup = "true"')
    save(made_in(folder := worktree(sbx), "other"))
    assert made_in(folder, "again").is_warm
    assert task_of(sbx, "its", project=folder).is_warm
    others = (
        made_in(sbx.project, "own"),
        made_in(worktree(sbx, "third"), "third"),
        task_of(sbx, is_check=True),
    )
    assert not any(each.is_warm for each in others)


@pytest.mark.parametrize("base", [None, "main~", "sbx/first", "sbx/first~0", "strangers", "in a worktree"])
def test_a_task_saves_a_set_up_only_from_the_checkouts_history(sbx, sbx_toml, save, base, monkeypatch):
    monkeypatch.setattr("sbx.lifecycle.reconcile.finish", save)
    trust(sbx_toml, 'setup = "true"')
    sbx.git("commit", "-qm", "Mine", "--allow-empty")
    sbx.git("commit", "-qm", "Theirs", "--allow-empty", cwd=(folder := worktree(sbx)))
    for branch in ("sbx/first", "strangers"):
        sbx.git("branch", branch, cwd=folder)
    project, start = (folder, None) if base == "in a worktree" else (sbx.project, base)
    creation.create(str(project), "login", Options(), start, needs_agent=False)
    assert made_in(sbx.project, "own").is_warm == (base in (None, "main~"))


def test_git_is_told_not_to_sign_where_the_set_up_comes_from_a_task_that_could(sbx, sbx_toml, save):
    trust(sbx_toml, 'setup = "true"')
    SigningGrant(public_key="ssh-ed25519 AAAA").apply(made_in(sbx.project, None).sandbox)
    save(task_of(sbx))
    other = made_in(sbx.project, "other")
    context = Mock(sandbox=other.sandbox, guest=AsyncMock())
    asyncio.run(SigningService(context).bind())
    assert other.is_warm and context.guest.call.call_args.kwargs["files"][-1]["text"] == ""


def test_a_worktree_with_no_set_up_to_share_keeps_its_path(sbx, sbx_toml):
    assert made_in(folder := worktree(sbx), "other").sandbox.guest_root == str(folder)


def test_a_task_gets_instructions_and_included_files_but_no_secret_or_link(sbx, sbx_toml):
    (sbx.project / ".gitignore").write_text("*.md\nfixtures\nother\n")
    sbx.git("add", ".gitignore")
    sbx.git("commit", "-qm", "Ignore")
    (sbx.project / ".gitignore").write_text("*.md\nfixtures\nother\nlately\n")
    for path in ("CLAUDE.local.md", "fixtures/a/b", "fixtures/.env", "fixtures/real", "other/c", "lately"):
        (sbx.project / path).parent.mkdir(parents=True, exist_ok=True)
        (sbx.project / path).write_text("text")
    (sbx.project / "fixtures/link").symlink_to(sbx.home / ".gitconfig")
    (sbx.project / ".env").symlink_to("fixtures/real")
    trust(sbx_toml, 'include = ["fixtures", "lately"]')

    def copied(change):
        return sbx.git("ls-files", "--others", cwd=change.sandbox.project).split()

    assert copied(task_of(sbx)) == ["CLAUDE.local.md", "fixtures/a/b"]
    assert copied(task_of(sbx, "check", is_check=True)) == ["fixtures/a/b"]


def test_no_copy_goes_through_a_link_in_the_commit(sbx, sbx_toml):
    (outside := sbx.top / "outside").mkdir()
    (sbx.project / ".gitignore").write_text("fixtures\n")
    (sbx.project / "fixtures").symlink_to(outside)
    sbx.git("add", "-f", ".gitignore", "fixtures")
    sbx.git("commit", "-qm", "Plant")
    sbx.git("switch", "-qc", "mine", "main~")
    (sbx.project / ".gitignore").write_text("fixtures\n")
    (sbx.project / "fixtures").mkdir()
    (sbx.project / "fixtures/a").write_text("text")
    trust(sbx_toml, 'include = "fixtures"')
    assert Path(task_of(sbx, is_check=True).sandbox.project, "fixtures").is_symlink()
    assert not list(outside.iterdir())


def test_a_second_sandbox_waits_for_the_first_ones_set_up_and_hears_of_a_revocation(
    sbx, sbx_toml, monkeypatch
):
    trust(sbx_toml, 'setup = "true"')
    notices = []

    def second():
        with events.listening(notices.append):
            task_of(sbx, "second")

    def set_up(change):
        later.append(pool.submit(second))
        wait_for(lambda: any("Waiting for another sandbox" in each.text for each in notices))
        cli("trust", "--revoke")

    later = []
    with ThreadPoolExecutor() as pool:
        monkeypatch.setattr("sbx.lifecycle.reconcile.finish", lambda change: change.new and set_up(change))
        task_of(sbx, "first")
        with pytest.raises(SbxError, match="changed while this sandbox was waiting"):
            later[0].result()
