"""sbx secret"""

import os
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sbx.cli import output
from sbx.cli.common import Json, Name, Yes
from sbx.errors import SbxError, UsageError
from sbx.state import store as sandboxes
from sbx.state.sandbox import Sandbox

if TYPE_CHECKING:
    from sbx.secrets.backends import Kind
    from sbx.secrets.store import Secret

app = typer.Typer()
group = typer.Typer(no_args_is_help=True)
app.add_typer(
    group,
    name="secret",
    help="Keep keys on the host. A sandbox holds only placeholders.",
    epilog="Example: sbx secret set anthropic",
)

_SHORT_VALUE = 8


def stored_names(incomplete: str) -> list[str]:
    from sbx.secrets import store

    return [name for name in store.stored() if name.startswith(incomplete)]


def _settable_names(incomplete: str) -> list[str]:
    from sbx.secrets.services import known_services

    return sorted({*stored_names(incomplete), *(n for n in known_services() if n.startswith(incomplete))})


Secrets = Annotated[list[str], typer.Argument(metavar="SECRET...", autocompletion=stored_names)]


def chosen_backend() -> "Kind":
    """Where a new value goes."""
    from sbx.config.settings import load_settings
    from sbx.secrets import backends

    if kind := load_settings().secrets.backend:
        return kind
    if backends.keyring_runs():
        return "keyring"
    output.notice(f"no keyring is running, so the value goes in {backends.FileBackend.path()} (mode 0600)")
    return "file"


@group.command(
    "set",
    epilog="Example: sbx secret set stripe --host api.stripe.com --var STRIPE_API_KEY",
    context_settings={"allow_extra_args": True},
)
def set_secret(
    context: typer.Context,
    secret_name: Annotated[str, typer.Argument(metavar="NAME", autocompletion=_settable_names)],
    host: Annotated[
        list[str] | None,
        typer.Option("--host", metavar="HOST[:PORT]", help="Where it may be sent, over TLS. Repeatable."),
    ] = None,
    var: Annotated[
        list[str] | None,
        typer.Option("--var", metavar="VAR", help="The variable that holds its placeholder in the guest."),
    ] = None,
    header: Annotated[
        list[str] | None,
        typer.Option("--header", metavar="NAME", help="The header that carries it, if not Authorization."),
    ] = None,
    command: Annotated[
        str | None,
        typer.Option("--command", metavar="CMD", help="Run this on the host for the value, when needed."),
    ] = None,
    ttl: Annotated[
        str | None,
        typer.Option("--ttl", metavar="TIME", help="How long the command's value is kept. Default: 5m."),
    ] = None,
    git_user: Annotated[
        str | None,
        typer.Option("--git-user", metavar="USER", help="Have git log in with it, under this user name."),
    ] = None,
    own_tokens: Annotated[
        bool | None,
        typer.Option(
            "--own-tokens/--no-own-tokens",
            help="Whether the guest may also use credentials of its own at these hosts. Default: no.",
            show_default=False,
        ),
    ] = None,
    keep_value: Annotated[
        bool, typer.Option("--keep-value", help="Change only what the other flags name.")
    ] = False,
) -> None:
    """Store a secret, or replace its value. The value comes from a hidden prompt or from stdin.

    anthropic, copilot, github, gitlab, google, huggingface, npm, openai and openrouter need no flags. What a
    flag does not name stays as it was. Running sandboxes use the new value at once.
    """
    from sbx.config.units import parse_duration
    from sbx.secrets import bindings, store

    if context.args or "=" in secret_name:
        raise UsageError(
            "a value cannot be an argument: the process list and the shell's history would show it",
            "run `sbx secret set NAME` and paste it at the prompt, or pipe it in",
        )
    secret = bindings.draft(secret_name)
    bindings.change(secret, host or [], var or [], header or [], git_user, own_tokens)
    if command is not None and keep_value:
        raise UsageError("--command replaces the value", "leave out --keep-value")
    if keep_value and store.find(secret_name) is None:
        raise store.missing(secret_name)
    if ttl is not None:
        if command is None and not (keep_value and secret.command):
            raise UsageError("--ttl is for a value that a command prints", "add --command CMD")
        secret.ttl = float(parse_duration(ttl))
    value = None
    if command is not None:
        secret.backend, secret.slot, secret.command = None, "", command
        store.read(secret)  # a command that does not work is not stored
    elif not keep_value:
        value = _read_value(secret_name)
        secret.backend, secret.command = chosen_backend(), None
    _put(secret, value)


def _read_value(name: str) -> str:
    import getpass

    from sbx.secrets import store

    if sys.stdin.isatty():
        try:
            return store.checked_value(getpass.getpass(f"Value of {name} (hidden): ", sys.stderr))
        except EOFError:
            return store.checked_value("")
    data = sys.stdin.buffer.read(8 * store.MAX_VALUE)
    if not data:
        raise UsageError("no value came on stdin", "pipe it in, or pass --command CMD or --keep-value")
    # PowerShell's redirection writes UTF-16.
    encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") and len(data) % 2 == 0 else "utf-8"
    return store.checked_value(
        data.decode(encoding, "surrogatepass" if encoding == "utf-16" else "surrogateescape")
    )


def _put(secret: "Secret", value: str | None) -> None:
    from sbx.secrets import grants, store

    holders = grants.holders(secret.name)
    for sandbox in holders:
        grants.check_variables(sandbox, secret)
    store.put(secret, value)
    _tell(holders, "changed", secret.name)
    if value is not None and len(value) < _SHORT_VALUE:
        output.warn("a value this short is masked wherever it happens to occur in an answer from its hosts")
    if not secret.binding.hosts:
        output.notice(
            f'secret "{secret.name}" is set, for MCP servers only: a sandbox needs it to have a --host'
        )
        return
    output.notice(f'secret "{secret.name}" is set, for {", ".join(secret.binding.hosts)}')
    if not holders:
        output.notice(f"`sbx secret grant {secret.name}` lets a sandbox use it")


def _tell(affected: list[Sandbox], event: str, name: str) -> None:
    """The change takes effect everywhere, even if a sandbox hangs or its log cannot be written."""
    from sbx.audit.log import note
    from sbx.control import client

    try:
        client.reload_all()  # not only the affected: any sandbox's MCP server may use it
    finally:
        for sandbox in affected:
            note(sandbox, "secret", event=event, secret=name)


@group.command("ls", epilog="Example: sbx secret ls --json")
def list_secrets(as_json: Json = False) -> None:
    """List the secrets and the sandboxes that may use them. Values are never shown."""
    from sbx.secrets import grants, store

    known = store.stored()
    holders: dict[str, list[str]] = {}
    for sandbox in sandboxes.scan()[0]:
        try:
            for grant in grants.granted(sandbox):
                known.setdefault(grant.secret.name, grant.secret)
                holders.setdefault(grant.secret.name, []).append(sandbox.name)
        except SbxError as error:
            output.warn(error.message)
    entries = [_entry(known[name], sorted(holders.get(name, ()))) for name in sorted(known)]
    if as_json:
        return output.as_json(entries)
    rows = [
        (
            each["name"],
            f"command: {each['command']}" if each["command"] else each["source"],
            *(",".join(each[key]) or None for key in ("variables", "hosts", "sandboxes")),
        )
        for each in entries
    ]
    return output.table(("NAME", "SOURCE", "VARIABLES", "HOSTS", "SANDBOXES"), rows)


def _entry(secret: "Secret", holders: list[str]) -> dict[str, Any]:
    binding = secret.binding
    return {
        "name": secret.name,
        "source": secret.backend or ("command" if secret.command else "environment"),
        "command": secret.command,
        "hosts": binding.hosts,
        "variables": binding.variables,
        "headers": binding.headers,
        "own_tokens": binding.own_tokens,
        "updated": secret.updated or None,
        "sandboxes": holders,
    }


@group.command("rm", epilog="Example: sbx secret rm github")
def remove(names: Secrets) -> None:
    """Delete secrets, and revoke them in every sandbox."""
    from sbx.secrets import grants, store

    for name in names:
        if name not in store.stored() and not grants.holders(name):
            raise SbxError(f'there is no secret "{name}"', "`sbx secret ls` lists them")
    for name in dict.fromkeys(names):
        holders = [sandbox for sandbox in grants.holders(name) if grants.revoke(sandbox, name)]
        try:
            store.remove(name)
        finally:
            _tell(holders, "revoked", name)
        output.notice(f'secret "{name}" is removed')


@group.command("import", epilog="Example: sbx secret import --yes anthropic github")
def import_secrets(
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[SECRET]...",
            help="Only these, even if they are stored already.",
            autocompletion=_settable_names,
        ),
    ] = None,
    yes: Yes = False,
) -> None:
    """Offer to store each key of a known service that the environment holds."""
    from sbx.secrets import bindings, store

    offers = _offers(names or [])
    if not offers:
        return output.notice("the environment holds no key of a known service that is not stored already")
    if not yes and not output.can_prompt():
        raise SbxError(f"no terminal to ask on before storing {', '.join(offers.values())}", "pass --yes")
    failures, backend = [], None
    for name, variable in offers.items():
        try:
            secret = bindings.draft(name)
            bindings.change(secret)
            value = store.checked_value(os.environ[variable])
            question = f'Store ${variable} as "{name}", for {", ".join(secret.binding.hosts)}?'
            if yes or typer.confirm(question, err=True):
                backend = backend or chosen_backend()
                secret.backend, secret.command = backend, None
                _put(secret, value)
        except SbxError as error:
            failures.append(SbxError(f"${variable}: {error.message}", error.hint))
    for failure in failures[:-1]:
        output.error(failure)
    if failures:
        raise failures[-1]
    return None


def _offers(names: list[str]) -> dict[str, str]:
    """By secret, the variable that holds a value for it."""
    from sbx.secrets import grants, store
    from sbx.secrets.services import known_services

    offers = {}
    for name in names or known_services():
        if (secret := store.find(name)) is None:
            raise SbxError(f'"{name}" is not a known service', store.missing(name).hint)
        variable = grants.variable_with_value(secret)
        if names and variable is None:
            raise SbxError(f"${secret.binding.variables[0]} is not set", f"sbx secret set {name}")
        if variable and (names or not secret.is_stored):
            offers[name] = variable
    return offers


@group.command(epilog="Example: sbx secret grant github")
def grant(names: Secrets, name: Name = None) -> None:
    """Let a sandbox use secrets. Commands that start from now on have the placeholders.

    A rule must still allow each request.
    """
    from sbx.cli.setup import secrets as step
    from sbx.control import client
    from sbx.secrets import grants

    wanted = [grants.grantable(each)[0] for each in names]
    sandbox = sandboxes.reserve(name)
    try:
        for secret in wanted:
            grants.grant(sandbox, secret.name)
            output.notice(
                f'"{sandbox.name}" may use secret "{secret.name}", as ${secret.binding.variables[0]}'
            )
    finally:
        client.reload(sandbox)
    step.point_out_closed_hosts(sandbox, wanted)


@group.command(epilog="Example: sbx secret revoke github")
def revoke(names: Secrets, name: Name = None) -> None:
    """Take secrets away from a sandbox. Requests and WebSockets that use them are cut off."""
    from sbx.audit.log import note
    from sbx.control import client
    from sbx.secrets import grants

    sandbox = sandboxes.lookup(name) or sandboxes.require(name)
    revoked = [each for each in names if grants.revoke(sandbox, each)]
    client.reload(sandbox)
    for each in revoked:
        note(sandbox, "secret", event="revoked", secret=each)
        output.notice(f'"{sandbox.name}" may no longer use secret "{each}"')
    for each in names:
        if each not in revoked:
            raise SbxError(
                f'secret "{each}" is not granted to "{sandbox.name}"', "`sbx secret ls` lists the grants"
            )
