"""The current project's sbx.toml: writing one, and trusting it."""

import os
import stat
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from sbx.agents import profile
from sbx.base import events, paths
from sbx.base.errors import AlreadyExistsError, SbxError
from sbx.base.files import write_atomic
from sbx.base.text import some
from sbx.config.options import Options
from sbx.config.reader import located
from sbx.config.settings import layered, load_settings
from sbx.lifecycle.reconcile import reconcile
from sbx.policy import operations as policy
from sbx.policy import presets
from sbx.policy import store as rules
from sbx.policy.engine import Policy
from sbx.policy.rules import Rule, make_rule
from sbx.project import devcontainer, file
from sbx.project import trust as trusted
from sbx.project.applied import Applied, follows_a_file
from sbx.project.step import is_in_force
from sbx.project.trust import effects
from sbx.sandbox import store
from sbx.sandbox.record import SandboxRecord
from sbx.sandbox.routing import on_client
from sbx.sandbox.step import Spec
from sbx.secrets import grants
from sbx.secrets import store as secrets
from sbx.workspace.record import Workspace
from sbx.workspace.secret_files import normal_glob


class ProjectReview(msgspec.Struct):
    """sbx.toml as it was when it was read. `trust` takes this, so a later change cannot slip in."""

    path: Path
    contents: trusted.Trusted
    is_trusted: bool
    # What it does, a line each.
    effects: list[str]
    # What the trusted copy does, if there is one and it differs.
    earlier: list[str] | None
    # What trusting it would newly let the project's sandbox do on the network.
    opens: list[str] = []


def init(agent: str | None = None, *, force: bool = False) -> Path:
    from sbx.project import survey

    root = store.project_root()
    path = root / file.NAME
    if os.path.lexists(path) and not force:
        raise AlreadyExistsError(f"{path} already exists", "edit it, or pass --force to replace it")
    if agent is not None:
        profile.load(agent)
    mounts = (Workspace.of(each) for each in store.sandboxes() if each.project == str(root) and each.is_live)
    own = load_settings().files.own_dependencies and all(each.own_dependencies for each in mounts)
    write_atomic(path, survey.generate(root, agent, shares_dependencies=not own).encode(), 0o666)
    return path


def _roots_here() -> trusted.Roots:
    """What the folder's sandbox recorded at its creation counts, whatever its link says by now."""
    sandbox = store.lookup(None)
    return trusted.roots_of(
        sandbox if sandbox and sandbox.created else store.planned_for(store.project_root())
    )


def review() -> ProjectReview:
    """A worktree gets a trust of its own only for a file that differs from the one that it follows."""
    shared, root = _roots_here()
    before, text = trusted.load(shared), file.read_text(root)
    if root.is_relative_to(paths.worktrees_dir()):
        raise SbxError(f"a task's own {file.NAME} cannot be trusted", "run this in your checkout")
    if before and before.text == text:
        root = shared
    if text is None:
        remedy = "`sbx trust --revoke` drops the copy that you trusted" if before else "`sbx init` writes one"
        raise SbxError(f"there is no {root / file.NAME}", remedy)
    wanted = trusted.Trusted.of(text, root)
    _check_names(text, root)
    try:
        old = before.contents(root) if before else None
    except SbxError:  # trusted under a version of sbx that knew other keys
        old = None
    new = wanted.contents(root)
    if wanted == before:
        return ProjectReview(root / file.NAME, wanted, True, effects(new), None)
    sandbox = store.existing_or_planned(None)
    opens = _openings(sandbox, old or file.ProjectFile(), new)
    return ProjectReview(root / file.NAME, wanted, False, effects(new), effects(old) if old else None, opens)


def add_rules(added: Sequence[Rule]) -> Path:
    """Append them to sbx.toml. They count once the file is trusted again."""
    root = _roots_here().current
    path, text = root / file.NAME, file.read_text(root)
    mode = 0o666 if text is None else stat.S_IMODE(path.lstat().st_mode)
    write_atomic(path, file.with_rules(text or "", added, root).encode(), mode)
    return path


@on_client("on_stub_if_any")
def awaiting_trust(name: str | None) -> bool:
    """Whether sbx.toml would give that sandbox, existing or not, more than it gets without `trust`."""
    root, sandbox = store.project_root(), store.lookup(name)
    if sandbox and sandbox.created and not (sandbox.project == str(root) and follows_a_file(sandbox)):
        return False
    try:
        if (contents := trusted.unreviewed(_roots_here())) is None:
            return False
    except (SbxError, OSError):
        return False  # `run` reports it
    if sandbox and sandbox.created:
        return not is_in_force(contents, Applied.of(sandbox))
    return not file.only_restricts(contents)


@on_client("on_stub_if_any")
def unused_devcontainer(name: str | None, options: Options, *, always_new: bool = False) -> str | None:
    """The project's devcontainer.json, if that sandbox is not made yet and nothing says whether to use it."""
    root, sandbox = store.project_root(), store.lookup(name)
    if (sandbox and sandbox.created and not always_new) or len(found := devcontainer.candidates(root)) != 1:
        return None
    project = trusted.contents_for(store.planned_for(root))
    chosen = layered(Options, load_settings().defaults(), project, options)
    is_undecided = chosen.devcontainer is None and not chosen.from_ and chosen.workspace != "none"
    return found[0] if is_undecided else None


def trust(reviewed: ProjectReview) -> None:
    """Obey it from now on, in the project's existing sandboxes too."""
    if not reviewed.is_trusted:
        trusted.save(reviewed.path.parent, reviewed.contents)
    _update_sandboxes(reviewed.path.parent)


def revoke() -> Path:
    """Stop obeying the file, and take back its grants."""
    root = _roots_here().trusted
    trusted.revoke(root)
    _update_sandboxes(root)
    if trusted.load(shared := trusted.roots_of(store.planned_for(root)).trusted):
        events.warn(
            f"this worktree now shares the trust of {shared}; `sbx trust --revoke` there ends that too"
        )
    return root / file.NAME


def _check_names(text: str, root: Path) -> None:
    """A misspelt name would otherwise show only at the next `run`."""
    contents = file.parse(text, root)
    checks: dict[str, Callable[[Any], object]] = {
        "agent": profile.load,
        "preset": presets.checked,
        "secret": _check_secrets,
        "mcp": _check_servers,
        "include": lambda globs: [normal_glob(glob, str(root)) for glob in globs],
    }
    for key, check in checks.items():
        try:
            if value := getattr(contents, key):
                check(value)
        except SbxError as error:
            raise located(text, (key,), error, root / file.NAME) from None


def _check_secrets(names: list[str]) -> None:
    for name in names:
        if secrets.find(name) is None:
            raise secrets.missing(name)


def _check_servers(grants: list[str]) -> None:
    from sbx.mcp.servers import require_server

    for grant in grants:
        require_server(grant.partition(":")[0].strip())


def _followers(sandboxes: list[SandboxRecord], root: Path) -> Iterator[tuple[SandboxRecord, str]]:
    """Those of this folder, and of the worktrees and tasks that share its trust. Each with its text."""
    for each in sandboxes:
        if str(root) == each.users_folders[0] or (each.checkout and root == trusted.roots_of(each).trusted):
            yield each, trusted.text_for(each)


def _update_sandboxes(root: Path) -> None:
    """Reaches every sandbox even if one fails. Running it again finishes what was left."""
    errors = []
    for sandbox, text in _followers(store.sandboxes(), root):
        if follows_a_file(sandbox) and not Applied.of(sandbox).follows_exactly(text):
            try:
                reconcile(sandbox, Spec(project_file=text, start=False))
            except SbxError as error:
                message = f'sandbox "{sandbox.name}" does not follow the file yet: {error.message}'
                errors.append(SbxError(message, f"{error.hint}; then `sbx trust` again"))
    for stub, text in _followers(store.stubs(), root):
        from sbx.remote.creation import follow_project_file

        try:
            follow_project_file(stub, text)
        except SbxError as error:
            message = f"sandbox {stub.title} does not follow the file yet: {error.message}"
            errors.append(SbxError(message, f"{error.hint}; `sbx context rm` forgets a host that is gone"))
    if errors:
        raise errors[0]


def _openings(sandbox: SandboxRecord, old: file.ProjectFile, new: file.ProjectFile) -> list[str]:
    """What following `new` would open. The sandbox need not follow either file yet."""
    current, registries = rules.load(sandbox), presets.Registries.of(sandbox)

    def following(contents: file.ProjectFile) -> Policy:
        chosen = presets.checked(contents.preset) or ([presets.DEFAULT] if old.preset else current.presets)
        own = [r for r in current.rules if r.source != "project" and not r.source.startswith("preset:")]
        own += [make_rule(each, source="project") for each in contents.allowed]
        own += [make_rule(each, source="project", deny=True) for each in contents.deny]
        return Policy([*own, *presets.rules_of(chosen, registries)])

    held = {each.secret.name: each.secret for each in grants.granted(sandbox)}
    named = {name: secret for name in new.secret if (secret := secrets.find(name))}
    added = [secret for name, secret in named.items() if name not in held and name not in old.secret]
    kept = [each for each in (held | named).values() if each not in added]
    lines = policy.describe_openings(following(old), following(new), kept)
    return lines + [f'requests with your SECRET "{s.name}", to {some(s.binding.hosts)}' for s in added]
