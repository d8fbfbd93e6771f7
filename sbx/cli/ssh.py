"""`ssh`, `ssh-config`, and the ProxyCommand that they name."""

import os
import signal
import sys
from typing import Annotated

import typer

from sbx import api
from sbx.cli import names, naming, output
from sbx.cli.flags import Name

app = typer.Typer()


@app.command(cls=naming.WithTail, epilog="Example: sbx ssh shop -- -L 8080:localhost:3000")
def ssh(context: typer.Context, name: Name = None) -> int:
    """Log in to a sandbox with ssh. Arguments after `--` go to ssh."""
    argv = api.ssh.command(name, context.meta["tail"])
    if (program := api.installation.find_program(argv[0])) is None:
        raise api.SbxError("ssh is not installed", "install OpenSSH's client, or use `sbx shell`")
    if not (os.isatty(1) or os.isatty(2)):
        os.execv(program, argv)
    from sbx.cli.terminal import filtered

    return filtered.run([program, *argv[1:]])


@app.command("ssh-config", epilog="Example: sbx ssh-config --install && ssh shop.sbx")
def ssh_config(
    name: Name = None,
    everyone: Annotated[bool, typer.Option("--all", help="Every sandbox, not just this one.")] = False,
    install: Annotated[
        bool, typer.Option("--install", help="Include every sandbox's entry in ~/.ssh/config.")
    ] = False,
) -> None:
    """Print an entry for ~/.ssh/config. With it, ssh and editors reach the sandbox as NAME.sbx.

    No port is opened, and neither your ssh agent nor your keys reach the guest.
    """
    if not install:
        output.result(api.ssh.config_entries(name, everyone=everyone).rstrip("\n"))
        return
    path, example = api.ssh.install_config(), next(iter(api.sandboxes.names()), "NAME")
    output.notice(f"{path} now covers every sandbox, including future ones. Try: ssh {example}.sbx")


@app.command("ssh-proxy", hidden=True, epilog="Example: ssh -o ProxyCommand='sbx ssh-proxy shop' shop.sbx")
def ssh_proxy(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The sandbox.", autocompletion=names.sandboxes)],
) -> int:
    """Speak the SSH protocol with the sandbox, on stdin and stdout."""
    # ssh hangs up as it leaves. Dying of that would kill what the session left running.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with open(0, "rb", buffering=0, closefd=False) as source:
        return api.ssh.proxy(name, source, sys.stdout.buffer)
