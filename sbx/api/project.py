"""The current project's sbx.toml: writing one, and trusting it."""

import os
from pathlib import Path

import msgspec

from sbx.agents import profile
from sbx.config.reader import BadValueError, located
from sbx.errors import AlreadyExistsError, SbxError
from sbx.policy import presets
from sbx.project import file, survey
from sbx.project import trust as trusted
from sbx.project.effects import effects
from sbx.provision.reconcile import reconcile
from sbx.provision.spec import Spec
from sbx.provision.steps.project import Applied, follows_a_file
from sbx.state import store
from sbx.state.files import write_atomic


class ProjectReview(msgspec.Struct):
    """sbx.toml as it was when it was read. `trust` takes this, so a later change cannot slip in."""

    path: Path
    contents: trusted.Trusted
    is_trusted: bool
    # What it does, a line each.
    effects: list[str]
    # What the trusted copy does, if there is one and it differs.
    earlier: list[str] | None


def init(agent: str | None = None, *, force: bool = False) -> Path:
    root = store.project_root()
    path = root / file.NAME
    if os.path.lexists(path) and not force:
        raise AlreadyExistsError(f"{path} already exists", "edit it, or pass --force to replace it")
    if agent is not None:
        profile.load(agent)
    write_atomic(path, survey.generate(root, agent).encode(), 0o666)
    return path


def review() -> ProjectReview:
    root = store.project_root()
    before, text = trusted.load(root), file.read_text(root)
    if text is None:
        remedy = "`sbx trust --revoke` drops the copy that you trusted" if before else "`sbx init` writes one"
        raise SbxError(f"there is no {root / file.NAME}", remedy)
    wanted = trusted.Trusted.of(text, root)
    _check_names(text, root)
    try:
        earlier = effects(before.contents(root)) if before and before != wanted else None
    except SbxError:  # trusted under a version of sbx that knew other keys
        earlier = None
    return ProjectReview(root / file.NAME, wanted, wanted == before, effects(wanted.contents(root)), earlier)


def trust(reviewed: ProjectReview) -> None:
    """Obey it from now on, in the project's existing sandboxes too."""
    if not reviewed.is_trusted:
        trusted.save(reviewed.path.parent, reviewed.contents)
    _update_sandboxes(reviewed.path.parent, reviewed.contents.text)


def revoke() -> Path:
    """Stop obeying the file, and take back its grants."""
    root = store.project_root()
    trusted.revoke(root)
    _update_sandboxes(root, "")
    return root / file.NAME


def _check_names(text: str, root: Path) -> None:
    """A misspelt agent or preset would otherwise show only at the next `run`."""
    contents = file.parse(text, root)
    for key, check in (("agent", profile.load), ("preset", presets.checked)):
        try:
            if value := getattr(contents, key):
                check(value)
        except SbxError as error:
            raise located(text, BadValueError((key,), error.message, error.hint), root / file.NAME) from None


def _update_sandboxes(root: Path, text: str) -> None:
    """Reaches every sandbox even if one fails. Running it again finishes what was left."""
    errors = []
    for sandbox in store.sandboxes():
        if sandbox.project == str(root) and follows_a_file(sandbox) and Applied.of(sandbox).text != text:
            try:
                reconcile(sandbox, Spec(project_file=text, start=False))
            except SbxError as error:
                message = f'sandbox "{sandbox.name}" does not follow the file yet: {error.message}'
                errors.append(SbxError(message, f"{error.hint}; then `sbx trust` again"))
    if errors:
        raise errors[0]
