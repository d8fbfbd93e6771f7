"""Letting a sandbox have git commits and tags signed on the host."""

from sbx.control import client
from sbx.control.routing import local_only
from sbx.errors import UsageError
from sbx.provision.steps.signing import store_grant
from sbx.secrets.git_signing import SigningGrant
from sbx.state import store
from sbx.tree.nofollow import below
from sbx.workspace import git
from sbx.workspace.record import writable_folders


@local_only("Signing in the sandbox", "`sbx pull --sign` signs its commits here")
def grant(name: str | None, key: str | None = None) -> str:
    """Returns the public key. Without `key` it is the one in the user's own git settings."""
    sandbox = store.require(name)
    if key is None:
        settings = dict(git.Git("/dev/null").settings())
        if settings.get("gpg.format") != "ssh" or not (key := settings.get("user.signingkey")):
            raise UsageError(
                "your git settings name no ssh key for signing", "sbx sign grant ~/.ssh/id_ed25519.pub"
            )
    granted = SigningGrant.for_key(key)
    if granted.path and any(below(granted.path, str(folder)) is not None for folder in writable_folders()):
        raise UsageError(
            f"{granted.path} is in a folder that a sandbox can write to", "move the key to ~/.ssh"
        )
    store_grant(sandbox, granted)
    client.reload(sandbox)
    return str(granted.public_key)


@local_only("Signing in the sandbox", "`sbx pull --sign` signs its commits here")
def revoke(name: str | None) -> None:
    sandbox = store.require(name)
    store_grant(sandbox, SigningGrant())
    client.reload(sandbox)
