"""The part that secrets, a signing key and env files play in making, forking and describing a sandbox."""

import os
from pathlib import Path
from typing import Any

from sbx.audit.log import note
from sbx.base import events
from sbx.base.errors import SbxError, UsageError
from sbx.base.process import failure
from sbx.base.text import some
from sbx.config.reader import decode
from sbx.config.settings import load_settings
from sbx.sandbox.record import SandboxRecord
from sbx.sandbox.sessions import run_in_guest
from sbx.sandbox.step import Change, Step
from sbx.secrets import grants
from sbx.secrets.grants import SigningGrant
from sbx.tree import nofollow
from sbx.workspace import git
from sbx.workspace.secret_files import SecretFilter


class SecretStep(Step):
    def revoke(self, change: Change) -> None:
        grants.withdraw(change.sandbox, *change.dropped.secret)

    def check(self, change: Change) -> None:
        for name in change.spec.secret:
            grants.grantable(name)

    def apply(self, change: Change) -> None:
        for name in change.spec.secret:
            grants.grant(change.sandbox, name)

    def started(self, change: Change) -> None:
        for secret, _, _ in grants.granted(change.sandbox) if change.spec.env else ():
            for name in change.spec.env.keys() & secret.binding.variables:
                events.warn(f'--env {name} hides the placeholder of secret "{secret.name}" from the guest')

    def fork(self, parent: SandboxRecord, child: SandboxRecord, inherit_grants: bool) -> None:
        grants.pass_on(parent, child, with_grants=inherit_grants)

    def withdraw(self, sandbox: SandboxRecord) -> None:
        for name in grants.revoke_all(sandbox):
            note(sandbox, "secret", event="revoked", secret=name)

    def describe(self, sandbox: SandboxRecord) -> dict[str, Any]:
        return {"secrets": [each.secret.name for each in grants.granted(sandbox)]}

    def overview(self, sandbox: SandboxRecord) -> list[str]:
        names = [each.secret.name for each in grants.granted(sandbox)]
        return [f"secrets: {', '.join(names)} (it holds only placeholders)"] if names else []


class SigningStep(Step):
    def fork(self, parent: SandboxRecord, child: SandboxRecord, inherit_grants: bool) -> None:
        if SigningGrant.holder_for(parent):  # an empty grant resets the copied git settings
            grant = SigningGrant.in_force(parent) if inherit_grants else SigningGrant()
            grant.apply(child)

    def withdraw(self, sandbox: SandboxRecord) -> None:
        if SigningGrant.of(sandbox).public_key:
            SigningGrant().apply(sandbox)

    def describe(self, sandbox: SandboxRecord) -> dict[str, Any]:
        return {"signing_key": SigningGrant.in_force(sandbox).public_key}

    def overview(self, sandbox: SandboxRecord) -> list[str]:
        has_key = SigningGrant.in_force(sandbox).public_key
        return ["It can have commits and tags signed with your key."] if has_key else []


_MAX_SIZE = 1 << 20
# The old copy goes only once all $2 bytes of the new one are there, since Ctrl-C can cut them short.
_WRITE = (
    'new=$(mktemp) && cat >"$new" && [ "$(wc -c <"$new")" -eq "$2" ] && '
    'mkdir -p "${1%/*}" && rm -f "$1" && cat "$new" >"$1" && rm "$new"'
)
# Or a clone's copy would be pulled as the agent's work.
_IGNORE = """
cd "${1%/*}" && git rev-parse --git-dir >/dev/null 2>&1 && ! git check-ignore -q "./${1##*/}" || exit 0
list=$(git rev-parse --git-path info/exclude) && mkdir -p "${list%/*}"
printf '\\n/%s%s\\n' "$(git rev-parse --show-prefix)" "${1##*/}" | sed 's/[][*?\\\\ ]/\\\\&/g' >>"$list"
"""
_WRITE_IF_ABSENT = f'if [ -e "$1" ]; then echo kept; else {_WRITE}; fi'


class EnvFileStep(Step):
    """Gives the guest a copy of a hidden .env, with placeholders for its secrets."""

    def check(self, change: Change) -> None:
        for path in change.spec.env_file:
            _copy(change, path, {})

    def started(self, change: Change) -> None:
        placeholders: dict[str, str] = {}
        for path in change.spec.env_file:
            _write(change, path, placeholders, _WRITE)
        for path in [each for each in change.usual_env_files if each not in change.spec.env_file]:
            try:
                _write(change, path, placeholders, _WRITE_IF_ABSENT)
            except SbxError as error:
                events.warn(error)


def _write(change: Change, path: str, placeholders: dict[str, str], script: str) -> None:
    sandbox = change.sandbox
    inside, text, withheld = _copy(change, path, placeholders)
    if sandbox.workspace == "clone":
        script += f" || exit{_IGNORE}"
    argv = ["sh", "-c", script, "sh", f"{sandbox.guest_root}/{inside}", str(len(text.encode()))]
    done = run_in_guest(sandbox, argv, cwd="/", stdin=text.encode(), timeout=120, helper="env_file")
    if done.status:
        raise failure(f"writing {inside} in the guest", done.stderr, "remove it there, and try again")
    if withheld and not done.stdout:
        events.notice(
            f"The guest's {inside} has placeholders for {some(withheld, 50)}. "
            "To make a key work, use `sbx secret set` and `--secret`. "
            "To pass a harmless value as it is, use `-e NAME=VALUE`."
        )


def _copy(change: Change, path: str, placeholders: dict[str, str]) -> tuple[str, str, list[str]]:
    from sbx.secrets import env_file

    sandbox = change.sandbox
    if sandbox.workspace == "mount":
        raise UsageError(
            "in a mount, the guest cannot have an env file of its own", "use -e, or --workspace sync"
        )
    folders = sandbox.users_folders
    named = (nofollow.below(os.path.normpath(os.path.join(top, path)), top) for top in folders)
    if not (inside := next(filter(None, named), None)):
        raise UsageError(f"{path} is outside the project", "copy it into the project as .env")
    # Git ignores such a file, so a worktree mostly lacks it.
    actual = next(filter(os.path.lexists, (f"{top}/{inside}" for top in folders)), f"{folders[0]}/{inside}")
    if (content := nofollow.read(actual, _MAX_SIZE)) is None:
        raise SbxError(
            f"{actual} is not a readable file of at most 1M", "check the path; a link is not followed"
        )
    # Or the copy would flow back, and replace the real one.
    hidden = SecretFilter(sandbox.project, sandbox.hide, load_settings().files.show)
    is_tracked = bool(git.blobs([sandbox.project], [f"{sandbox.project}/{inside}"]))
    if is_tracked and sandbox.workspace == "clone":
        raise UsageError(
            f"git tracks {inside}, so the clone has it, and a copy would be pulled as a change",
            "keep your keys in a file that git ignores, such as .env.local, and name that one",
        )
    by_name = hidden.secret_unless_tracked(inside) and not is_tracked
    if not (by_name or hidden.hidden_by_glob(inside)):
        hint = f"add --hide {inside}" if change.new else f"run `sbx hide add {inside}` first"
        raise UsageError(f"{inside} is not hidden, so a copy could replace the real one", hint)
    working = {
        name: each.placeholder for each in grants.granted(sandbox) for name in each.secret.binding.variables
    }
    given = {name: value for name, value in (sandbox.env | change.spec.env).items() if value.isprintable()}
    return inside, *env_file.for_guest(decode(content, Path(actual)), actual, working | given, placeholders)
