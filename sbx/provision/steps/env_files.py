"""`--env-file`: giving the guest a copy of a hidden .env, with placeholders for its secrets."""

import os
from pathlib import Path

from sbx import events
from sbx.config.reader import decode
from sbx.config.settings import load_settings
from sbx.control.sessions import run_in_guest
from sbx.errors import SbxError, UsageError
from sbx.process import failure
from sbx.provision.steps.base import Change, Step
from sbx.secrets import grants
from sbx.state.sandbox import SandboxRecord
from sbx.text import some
from sbx.tree import nofollow

_MAX_SIZE = 1 << 20
_WRITE = 'mkdir -p "${1%/*}" && rm -f "$1" && cat >"$1"'


class EnvFileStep(Step):
    def check(self, change: Change) -> None:
        for path in change.spec.env_file:
            _copy(change.sandbox, path)

    def started(self, change: Change) -> None:
        sandbox = change.sandbox
        for path in change.spec.env_file:
            inside, text, withheld = _copy(sandbox, path)
            argv = ["sh", "-c", _WRITE, "sh", f"{sandbox.guest_root}/{inside}"]
            done = run_in_guest(sandbox, argv, cwd="/", stdin=text.encode(), timeout=120, helper="env_file")
            if done.status:
                raise failure(f"writing {inside} in the guest", done.stderr, "remove it there, and try again")
            if withheld:
                events.notice(
                    f"The guest's {inside} has placeholders for {some(withheld, 10)}. "
                    "They open nothing until `sbx secret set` and `--secret` grant a key."
                )


def _copy(sandbox: SandboxRecord, path: str) -> tuple[str, str, list[str]]:
    from sbx.secrets import env_file
    from sbx.workspace import git
    from sbx.workspace.secret_files import SecretFilter

    actual = os.path.normpath(os.path.join(sandbox.project, path))
    if sandbox.workspace == "mount":
        raise UsageError(
            "in a mount, the guest cannot have an env file of its own", "use -e, or --workspace sync"
        )
    if not (inside := nofollow.below(actual, sandbox.project)):
        raise UsageError(f"{path} is outside the project", "copy it into the project as .env")
    if (content := nofollow.read(actual, _MAX_SIZE)) is None:
        raise SbxError(
            f"{actual} is no readable file of at most 1M", "check the path; a link is not followed"
        )
    # Or the copy would flow back, and replace the real one.
    hidden = SecretFilter(sandbox.project, sandbox.hide, load_settings().files.show)
    by_name = hidden.secret_unless_tracked(inside) and not git.blobs([sandbox.project], [actual])
    if not (by_name or hidden.hidden_by_glob(inside)):
        raise UsageError(f"{inside} is not hidden, so the guest has the real one", f"add --hide {inside}")
    working = {
        name: each.placeholder for each in grants.granted(sandbox) for name in each.secret.binding.variables
    }
    return inside, *env_file.for_guest(decode(content, Path(actual)), actual, working)
