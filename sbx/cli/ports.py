"""`port`, `ssh` and `ssh-config`: reaching a sandbox from the host."""

import os
import shutil
import signal
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from sbx import api
from sbx.base.errors import SbxError
from sbx.base.process import clean_path
from sbx.base.values import LOOPBACK, Flag, Port
from sbx.cli import flags, output
from sbx.cli.flags import Json, Name, Word, add_group

if TYPE_CHECKING:
    from sbx.ports.pages import Page

app = typer.Typer()
group = add_group(app, "port", "Reach servers in the sandbox from the host.", "sbx port publish 8080:3000")


@group.command(epilog="Example: sbx port publish 3000 8080:80")
def publish(
    ports: Annotated[
        list[str],
        Word(
            "[[ADDRESS:]HOSTPORT:]PORT",
            "The sandbox's port. HOSTPORT defaults to the same number; 0 picks a free one.",
        ),
    ],
    name: Name = None,
) -> None:
    """Make a sandbox's TCP ports reachable on localhost, or on ADDRESS.

    It also works for a server that listens only on the sandbox's localhost. Ports stay published after a
    restart.
    """
    for port in api.ports.publish(name, ports):
        output.result(f"{port.endpoint} -> {port.guest_port}")


@group.command(epilog="Example: sbx port unpublish 8080")
def unpublish(
    ports: Annotated[
        list[str], Word("PORT", "The host's port, the sandbox's port, or HOSTPORT:PORT.", "PUBLISHED")
    ],
    name: Name = None,
) -> None:
    """Stop publishing ports, and end their connections."""
    api.ports.unpublish(name, ports)


@group.command("ls", epilog="Example: sbx port ls --json")
def list_ports(name: Name = None, as_json: Json = False) -> None:
    """List the published ports, and a task's pages."""
    states, pages = api.ports.list_all(name), api.ports.pages(name)
    if as_json:
        found = [output.fields(port) | {"state": state} for port, state in states.items()]
        output.as_json([*found, *map(_described, pages)])
    else:
        rows = [(port.endpoint, port.guest_port, state) for port, state in states.items()]
        rows += [(page.url, page.port, "page") for page in pages]
        output.table(("HOST", "GUEST", "STATE"), rows)


def _described(page: "Page") -> dict[str, object]:
    """With a published port's fields too, since they are in one list."""
    port = Port(LOOPBACK, int(page.url.rpartition(":")[2]), page.port)
    return output.fields(port) | {"state": "page", "url": page.url}


@app.command(cls=flags.WithTail, epilog="Example: sbx ssh shop -- -L 8080:localhost:3000")
def ssh(context: typer.Context, name: Name = None) -> int:
    """Log in to a sandbox with ssh. Arguments after `--` go to ssh."""
    argv = api.ssh.command(name, context.meta["tail"])
    if (program := shutil.which(argv[0], path=clean_path())) is None:
        raise SbxError("ssh is not installed", "install OpenSSH's client, or use `sbx shell`")
    if not (os.isatty(1) or os.isatty(2)):
        os.execv(program, argv)
    from sbx.cli import screen

    return screen.run_filtered([program, *argv[1:]])


@app.command("ssh-config", epilog="Example: sbx ssh-config --install && ssh shop.sbx")
def ssh_config(
    name: Name = None,
    everyone: Annotated[bool, Flag("Every sandbox, not just this one.", name="--all")] = False,
    install: Annotated[bool, Flag("Include every sandbox's entry in ~/.ssh/config.")] = False,
) -> None:
    """Print an entry for ~/.ssh/config. With it, ssh and editors reach the sandbox as NAME.sbx.

    No port is opened, and neither your ssh agent nor your keys reach the guest.
    """
    if not install:
        output.result(api.ssh.config_entries(name, everyone=everyone).rstrip("\n"))
        return
    path, example = api.ssh.install_config(), next(iter(api.listing.names()), "NAME")
    output.notice(f"{path} now covers every sandbox, including future ones. Try: ssh {example}.sbx")


@app.command("ssh-proxy", hidden=True, epilog="Example: ssh -o ProxyCommand='sbx ssh-proxy shop' shop.sbx")
def ssh_proxy(
    name: Annotated[str, Word("NAME", "The sandbox.", "SANDBOX")],
) -> int:
    """Speak the SSH protocol with the sandbox, on stdin and stdout."""
    # ssh hangs up as it leaves. Dying of that would kill what the session left running.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with open(0, "rb", buffering=0, closefd=False) as source:
        return api.ssh.proxy(name, source, sys.stdout.buffer)
