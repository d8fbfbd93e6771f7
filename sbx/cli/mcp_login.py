"""`sbx mcp login` and `logout`."""

from pathlib import Path
from typing import Annotated

import typer

from sbx import api
from sbx.cli import names, output
from sbx.cli.flags import Many, Server

app = typer.Typer()


@app.command(epilog="Example: sbx mcp login linear")
def login(
    server: Server,
    scope: Annotated[
        Many, typer.Option(metavar="SCOPE", help="An OAuth scope. Default: those that the server suggests.")
    ] = None,
    client_id: Annotated[
        str | None,
        typer.Option(metavar="ID", help="A client that you registered, or the URL of its metadata."),
    ] = None,
    client_secret: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="The stored secret that holds the client secret.",
            autocompletion=names.secrets,
        ),
    ] = None,
    private_key: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The client's PEM key, instead of a client secret.")
    ] = None,
    issuer: Annotated[
        str | None,
        typer.Option(
            metavar="URL", help="The client's authorization server. Default: the one the server names."
        ),
    ] = None,
    lax_issuer: Annotated[
        bool,
        typer.Option(
            "--lax-issuer", help="Accept metadata that names another issuer, as some old servers do."
        ),
    ] = False,
    callback_port: Annotated[
        int | None,
        typer.Option(metavar="PORT", min=1, max=65535, help="Redirect to http://localhost:PORT/callback."),
    ] = None,
    machine: Annotated[
        bool, typer.Option("--machine", help="Log in as the client itself, with no browser.")
    ] = False,
) -> None:
    """Log in to a remote server with OAuth. The tokens stay on the host, and all sandboxes share them."""
    client = api.mcp_servers.OAuthClient(
        scopes=[word for each in scope or () for word in each.split()],
        client_id=client_id,
        client_secret=client_secret,
        private_key=str(private_key.expanduser().absolute()) if private_key else None,
        issuer=issuer,
        lax_issuer=lax_issuer,
        callback_port=callback_port,
        machine=machine,
    )
    api.mcp_servers.login(server, client)
    output.notice(f'Logged in to "{server}".')


@app.command(epilog="Example: sbx mcp logout linear")
def logout(server: Server) -> None:
    """Delete a server's tokens, and ask it to revoke them. Its grants stay."""
    api.mcp_servers.logout(server)
