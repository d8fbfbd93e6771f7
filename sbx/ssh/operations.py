"""Reaching a sandbox with ssh, as NAME.sbx. No port is opened."""

import base64
from pathlib import Path
from typing import IO

from sbx.base.errors import SbxError
from sbx.sandbox import store
from sbx.sandbox.record import is_stub
from sbx.sandbox.routing import on_stub
from sbx.sandbox.sessions import run_in_guest
from sbx.workspace import clone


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
    from sbx.ssh import config

    sandbox = store.require(name)
    clone.finish(sandbox)
    files = server_files(config.host_key(sandbox), config.client_public_key(), sandbox.guest_root)
    prepared = run_in_guest(sandbox, PREPARE, cwd="/", stdin=files, timeout=120, helper="ssh_keys")
    if prepared.status:
        said = prepared.stderr.decode(errors="replace").strip()
        raise SbxError(f"the guest cannot serve ssh: {said}", "its image needs openssh-server")
    return run_in_guest(sandbox, SERVE, cwd="/", stdin=source, stdout=sink).status


# What runs in the guest for a connection: one sshd, as the agent, on the pipes of an ordinary command.

# In memory, so that no key ends up on a disk that is later captured.
_FOLDER = "/dev/shm/sbx-ssh"

_CONFIG = f"""\
HostKey {_FOLDER}/host_key
AuthorizedKeysFile {_FOLDER}/authorized_keys
StrictModes no
AuthenticationMethods publickey
AllowAgentForwarding no
AcceptEnv LANG LC_* COLORTERM
Subsystem sftp /usr/lib/openssh/sftp-server
ForceCommand exec /bin/bash {_FOLDER}/enter
"""

# sshd starts a session with a bare environment. This gives it that of `sbx exec`: placeholders, CA and all.
_ENTER = f"""\
. {_FOLDER}/environment
command=$SSH_ORIGINAL_COMMAND
unset SSH_ORIGINAL_COMMAND
[ -z "$command" ] || exec "$SHELL" -c "$command"
cd "$(<{_FOLDER}/workspace)"
exec -l "$SHELL"
"""

# Files are replaced in one step, since another connection may be reading them.
PREPARE = [
    "bash",
    "-ec",
    f"""[ -x /usr/sbin/sshd ] || {{ echo "there is no sshd" >&2; exit 1; }}
    umask 077; mkdir -p {_FOLDER}; cd {_FOLDER}; mkdir $$
    while read -r name content; do base64 -d <<<"$content" >$$/$name; done
    (export -n PWD OLDPWD SHLVL TERM; export -p) >$$/environment
    mv $$/* .; rmdir $$""",
]
SERVE = ["/usr/sbin/sshd", "-i", "-f", f"{_FOLDER}/sshd_config"]


def server_files(host_key: str, client_key: str, workspace: str) -> bytes:
    """The input of PREPARE."""
    texts = {"host_key": host_key, "authorized_keys": client_key, "workspace": workspace}
    texts |= {"sshd_config": _CONFIG, "enter": _ENTER}
    return b"".join(
        b"%s %s\n" % (name.encode(), base64.b64encode(text.encode(errors="surrogateescape")))
        for name, text in texts.items()
    )
