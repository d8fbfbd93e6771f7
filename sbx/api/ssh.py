"""Reaching a sandbox with ssh, as NAME.sbx. No port is opened."""

from pathlib import Path
from typing import IO

from sbx.control.routing import on_stub
from sbx.control.sessions import run_in_guest
from sbx.errors import SbxError
from sbx.provision import cloning
from sbx.state import store
from sbx.state.sandbox import is_stub


@on_stub
def config_entries(name: str | None, *, everyone: bool = False) -> str:
    from sbx.ssh import config

    chosen = store.sandboxes() if everyone and not is_stub(name or "") else [store.require(name)]
    return "\n".join(config.entry(each.alias) for each in chosen)


@on_stub
def command(name: str | None, words: list[str]) -> list[str]:
    """The ssh command line for it, whatever ~/.ssh/config says. `words` are ssh's options and command."""
    from sbx.ssh import config

    return [*config.command(store.require(name).alias), *words]


def install_config() -> Path:
    """Make ~/.ssh/config include an entry for every sandbox, later ones too."""
    from sbx.ssh import config

    return config.install([each.name for each in store.sandboxes()])


def proxy(name: str, source: IO[bytes], sink: IO[bytes]) -> int:
    """`serve` for the ssh that started this process, unless its config would give the guest something."""
    from sbx.ssh import config, forwards

    alias = store.require(name).alias
    with forwards.only_those_asked_for(alias, config.command(alias)):
        return serve(name, source, sink)


def serve(name: str, source: IO[bytes], sink: IO[bytes]) -> int:
    """Speak the SSH protocol with the sandbox on these streams. Returns the server's exit status."""
    from sbx.ssh import keys, server

    sandbox = store.require(name)
    cloning.finish(sandbox)
    files = server.files(keys.host_key(sandbox), keys.client_public_key(), sandbox.guest_root)
    prepared = run_in_guest(sandbox, server.PREPARE, cwd="/", stdin=files, timeout=120, helper="ssh_keys")
    if prepared.status:
        said = prepared.stderr.decode(errors="replace").strip()
        raise SbxError(f"the guest cannot serve ssh: {said}", "its image needs openssh-server")
    return run_in_guest(sandbox, server.SERVE, cwd="/", stdin=source, stdout=sink).status
