"""sbx sign"""

from typing import Annotated

import typer

from sbx import api
from sbx.cli import output
from sbx.cli.flags import Name, add_group

app = typer.Typer()
group = add_group(app, "sign", "Sign a sandbox's commits on the host.", "sbx sign grant")


@group.command(epilog="Example: sbx sign grant ~/.ssh/id_ed25519.pub")
def grant(
    key: Annotated[
        str | None, typer.Argument(metavar="KEY", help="An ssh key file. Default: git's user.signingKey.")
    ] = None,
    name: Name = None,
) -> None:
    """Have the sandbox's commits and tags signed with one ssh key.

    The key stays on the host and signs nothing else. Each signature is in the audit trail.
    """
    output.notice(f"Its commits are now signed with {api.signing.grant(name, key)}")


@group.command(epilog="Example: sbx sign revoke")
def revoke(name: Name = None) -> None:
    """Stop signing for the sandbox."""
    api.signing.revoke(name)
