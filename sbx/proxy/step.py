"""Where a sandbox's CA is kept, and its passing to a fork."""

import contextlib
from pathlib import Path

from sbx.base.files import write_atomic
from sbx.sandbox.record import SandboxRecord
from sbx.sandbox.step import Step


def authority_path(sandbox: SandboxRecord) -> Path:
    return sandbox.folder / "authority.pem"


class AuthorityStep(Step):
    def fork(self, parent: SandboxRecord, child: SandboxRecord, inherit_grants: bool) -> None:
        # Its running programs have loaded the parent's CA. Sharing it opens nothing: the key stays on
        # the host, and a guest only ever talks to its own supervisor.
        with contextlib.suppress(FileNotFoundError):
            write_atomic(authority_path(child), authority_path(parent).read_bytes())
