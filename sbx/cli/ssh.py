"""sbx ssh-config, and the ProxyCommand that it names."""

from typing import Annotated

import typer

from sbx.cli import output
from sbx.cli.common import Name, sandbox_names
from sbx.errors import SbxError
from sbx.state import store

app = typer.Typer()


@app.command("ssh-config", epilog="Example: sbx ssh-config --install && ssh shop.sbx")
def ssh_config(
    name: Name = None,
    everyone: Annotated[bool, typer.Option("--all", help="Every sandbox, not just this one.")] = False,
    install: Annotated[
        bool, typer.Option("--install", help="Include every sandbox's entry in ~/.ssh/config.")
    ] = False,
) -> None:
    """Print an entry for ~/.ssh/config, by which ssh and editors reach the sandbox as NAME.sbx.

    No port is opened, and neither your ssh agent nor your keys reach the guest.
    """
    from sbx.ssh import config

    names = [each.name for each in (store.sandboxes() if everyone or install else [store.require(name)])]
    if not install:
        output.result("\n".join(map(config.entry, names)).rstrip("\n"))
        return
    path = config.install(names)
    example = names[0] if names else "NAME"
    output.notice(f"{path} now leads to every sandbox, later ones too: ssh {example}.sbx")


@app.command("ssh-proxy", hidden=True, epilog="Example: ssh -o ProxyCommand='sbx ssh-proxy shop' shop.sbx")
def ssh_proxy(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The sandbox.", autocompletion=sandbox_names)],
) -> None:
    """Speak the SSH protocol with the sandbox, on stdin and stdout."""
    import signal
    import sys

    from sbx.control.sessions import run_in_guest
    from sbx.ssh import keys, server

    sandbox = store.require(name)
    files = server.files(keys.host_key(sandbox), keys.client_public_key(), sandbox.guest_root)
    prepared = run_in_guest(sandbox, server.PREPARE, cwd="/", stdin=files, timeout=120)
    if prepared.status:
        said = prepared.stderr.decode(errors="replace").strip()
        raise SbxError(f"the guest cannot serve ssh: {said}", "its image needs openssh-server")
    # ssh hangs up as it leaves. Dying of that would kill what the session left running.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with open(0, "rb", buffering=0, closefd=False) as source:
        done = run_in_guest(sandbox, server.SERVE, cwd="/", stdin=source, stdout=sys.stdout.buffer)
    raise typer.Exit(done.status)
