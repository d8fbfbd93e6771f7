"""`secret` and `sign`: keys that a sandbox uses and never sees."""

import getpass
import sys
from typing import Annotated

import typer

from sbx import api
from sbx.base.errors import SbxError, UsageError
from sbx.base.values import Duration, Flag
from sbx.cli import output
from sbx.cli.flags import Json, Many, Name, Word, Yes, add_group

app = typer.Typer()
group = add_group(
    app,
    "secret",
    "Let a sandbox use API keys without seeing them. It holds only placeholders.",
    "sbx secret set anthropic",
)

Secrets = Annotated[list[str], Word("SECRET", "The secrets.")]


@group.command(
    "set",
    epilog="Example: sbx secret set stripe --host api.stripe.com --var STRIPE_API_KEY",
    context_settings={"allow_extra_args": True},
)
def set_secret(
    context: typer.Context,
    secret_name: Annotated[str, Word("NAME", "The secret.", "SERVICE")],
    host: Annotated[Many, Flag("Where it may be sent, over TLS. Repeatable.", "HOST[:PORT]")] = None,
    url: Annotated[
        str | None, Flag("Send the model's requests to this gateway, with this key.", "URL")
    ] = None,
    aws_profile: Annotated[
        str | None, Flag("Sign requests with the credentials of this AWS profile.", "PROFILE")
    ] = None,
    var: Annotated[Many, Flag("The variable that holds its placeholder in the guest.", "VAR")] = None,
    header: Annotated[Many, Flag("The header that carries it, if not Authorization.", "NAME")] = None,
    command: Annotated[
        str | None, Flag("Get the value by running this on the host, when it is needed.", "CMD")
    ] = None,
    ttl: Annotated[
        Duration | None, Flag("How long the command's value is kept. Default: 5m.", "TIME")
    ] = None,
    git_user: Annotated[str | None, Flag("Use it as git's password for this user name.", "USER")] = None,
    own_tokens: Annotated[
        bool | None,
        Flag(
            "Whether the guest may also use credentials of its own at these hosts. Default: no.",
            name="--own-tokens/--no-own-tokens",
        ),
    ] = None,
    keep_value: Annotated[bool, Flag("Keep the stored value, and change only the other settings.")] = False,
) -> None:
    """Store a secret, or replace its value. The value comes from a hidden prompt or from stdin.

    anthropic, copilot, github, gitlab, google, huggingface, npm, openai and openrouter need no flags.
    Settings that you leave out stay as they are. Running sandboxes use the new value at once.
    """
    if context.args or "=" in secret_name:
        raise UsageError(
            "a value cannot be an argument: the process list and the shell's history would show it",
            "run `sbx secret set NAME` and paste it at the prompt, or pipe it in",
        )
    fetched = command is not None or aws_profile is not None
    if fetched and keep_value:
        raise UsageError("--command and --aws-profile replace the value", "leave out --keep-value")
    stored = api.secrets.put(
        secret_name,
        None if keep_value or fetched else lambda: _read_value(secret_name),
        command=command,
        ttl=ttl,
        hosts=host or [],
        variables=var or [],
        headers=header or [],
        git_user=git_user,
        own_tokens=own_tokens,
        url=url,
        aws_profile=aws_profile,
    )
    _report(stored)


def _read_value(name: str) -> str:
    from sbx.secrets.store import MAX_VALUE

    if sys.stdin.isatty():
        try:
            return getpass.getpass(f"Value of {name} (hidden): ", sys.stderr)
        except EOFError:
            return ""
    data = sys.stdin.buffer.read(8 * MAX_VALUE)
    if not data:
        raise UsageError("no value came on stdin", "pipe it in, or pass --command CMD or --keep-value")
    if data[:2] in (b"\xff\xfe", b"\xfe\xff") and len(data) % 2 == 0:  # as PowerShell's redirection writes it
        return data.decode("utf-16", "surrogatepass")
    return data.decode("utf-8", "surrogateescape")


def _report(secret: "api.secrets.SecretInfo") -> None:
    if not secret.hosts:
        output.notice(
            f'secret "{secret.name}" is set, for MCP servers only; to use it in a sandbox, give it a --host'
        )
        return
    output.notice(f'secret "{secret.name}" is set, for {secret.url or ", ".join(secret.hosts)}')
    if not secret.sandboxes:
        output.notice(f"`sbx secret grant {secret.name}` lets a sandbox use it")


@group.command("ls", epilog="Example: sbx secret ls --json")
def list_secrets(as_json: Json = False) -> None:
    """List the secrets and the sandboxes that may use them. Values are never shown."""
    headings = ("NAME", "SOURCE", "VARIABLES", "HOSTS", "SANDBOXES")
    output.listing(api.secrets.list_all(), as_json, headings, _row)


def _row(secret: "api.secrets.SecretInfo") -> tuple[object, ...]:
    source = f"command: {secret.command}" if secret.command else f"{secret.source} {secret.aws_profile or ''}"
    lists = (secret.variables, secret.hosts, secret.sandboxes)
    return secret.name, source.strip(), *(",".join(values) or None for values in lists)


@group.command("rm", epilog="Example: sbx secret rm github")
def remove(secrets: Secrets) -> None:
    """Delete secrets, and revoke them in every sandbox."""
    api.secrets.remove(secrets)


@group.command("import", epilog="Example: sbx secret import --yes anthropic github")
def import_secrets(
    secrets: Annotated[
        Many, Word("SECRET", "Only these, even if they are stored already.", "SERVICE")
    ] = None,
    yes: Yes = False,
) -> int:
    """Store the keys of known services from your environment variables. It asks about each."""
    offers, failed = api.secrets.importable(secrets or []), False
    if not offers:
        output.notice("your environment variables hold no new key of a known service")
    elif not yes and not output.can_prompt():
        variables = ", ".join(each.variable for each in offers)
        raise SbxError(f"no terminal to ask on before storing {variables}", "pass --yes")
    for each in offers:
        try:
            hosts = ", ".join(api.secrets.hosts_of(each.name))
            if yes or typer.confirm(f'Store ${each.variable} as "{each.name}", for {hosts}?', err=True):
                _report(api.secrets.import_from_environment(each))
        except SbxError as error:
            output.error(SbxError(f"${each.variable}: {error.message}", error.hint))
            failed = True
    return int(failed)


@group.command(epilog="Example: sbx secret grant github")
def grant(secrets: Secrets, name: Name = None) -> None:
    """Let a sandbox use secrets. Commands started from now on get their placeholders.

    A rule must still allow each request.
    """
    api.secrets.grant(name, secrets)


@group.command(epilog="Example: sbx secret revoke github")
def revoke(secrets: Secrets, name: Name = None) -> None:
    """Take secrets away from a sandbox. Requests and WebSockets that use them are cut off."""
    api.secrets.revoke(name, secrets)


signing_group = add_group(app, "sign", "Sign a sandbox's commits on the host.", "sbx sign grant")


@signing_group.command("grant", epilog="Example: sbx sign grant ~/.ssh/id_ed25519.pub")
def grant_signing(
    key: Annotated[str | None, Word("KEY", "An ssh key file. Default: git's user.signingKey.")] = None,
    name: Name = None,
) -> None:
    """Have the sandbox's commits and tags signed with one ssh key.

    The key stays on the host and signs nothing else. Each signature is in the audit trail.
    """
    output.notice(f"Its commits are now signed with {api.secrets.grant_signing(name, key)}")


@signing_group.command("revoke", epilog="Example: sbx sign revoke")
def revoke_signing(name: Name = None) -> None:
    """Stop signing for the sandbox."""
    api.secrets.revoke_signing(name)
