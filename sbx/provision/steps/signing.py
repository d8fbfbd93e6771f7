"""The grant of a signing key, as forks, the trash and `inspect` deal with it."""

from typing import Any

from sbx.audit.log import note
from sbx.provision.steps.base import Step
from sbx.secrets.git_signing import SigningGrant
from sbx.state.sandbox import SandboxRecord


def store_grant(sandbox: SandboxRecord, grant: SigningGrant) -> None:
    """A grant that cannot be recorded is not made, and a revocation is made regardless."""
    if grant.public_key:
        note(sandbox, "grant", of="signing", event="granted", key=grant.public_key)
    had = SigningGrant.of(sandbox).public_key
    grant.store(sandbox)
    if had and not grant.public_key:
        note(sandbox, "grant", of="signing", event="revoked", key=had)


class SigningStep(Step):
    def fork(self, parent: SandboxRecord, child: SandboxRecord, inherit_grants: bool) -> None:
        if SigningGrant.file(parent).exists():  # an empty grant resets the copied git settings
            store_grant(child, SigningGrant.of(parent) if inherit_grants else SigningGrant())

    def withdraw(self, sandbox: SandboxRecord) -> None:
        if SigningGrant.of(sandbox).public_key:
            store_grant(sandbox, SigningGrant())

    def describe(self, sandbox: SandboxRecord) -> dict[str, Any]:
        return {"signing_key": SigningGrant.of(sandbox).public_key}

    def overview(self, sandbox: SandboxRecord) -> list[str]:
        return ["It can have commits and tags signed with your key."] * bool(
            SigningGrant.of(sandbox).public_key
        )
