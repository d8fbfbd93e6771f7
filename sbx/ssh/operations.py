"""Reaching a sandbox with ssh, as NAME.sbx. No port is opened."""

import base64
from pathlib import Path
from typing import IO

from sbx.base.errors import SbxError
from sbx.sandbox import store
from sbx.sandbox.record import SandboxRecord, is_stub
from sbx.sandbox.routing import on_stub
from sbx.sandbox.sessions import run_in_guest
from sbx.ssh import config, forwards
from sbx.workspace import clone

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
_PREPARE = [
    "bash",
    "-ec",
    f"""[ -x /usr/sbin/sshd ] || {{ echo "there is no sshd" >&2; exit 1; }}
    umask 077; mkdir -p {_FOLDER}; cd {_FOLDER}; mkdir $$
    while read -r name content; do base64 -d <<<"$content" >$$/$name; done
    (export -n PWD OLDPWD SHLVL TERM; export -p) >$$/environment
    mv $$/* .; rmdir $$""",
]
_SERVE = ["/usr/sbin/sshd", "-i", "-f", f"{_FOLDER}/sshd_config"]


@on_stub
def config_entries(name: str | None, *, everyone: bool = False) -> str:
    chosen = store.sandboxes() if everyone and not is_stub(name or "") else [store.require(name)]
    return "\n".join(config.entry(each.alias) for each in chosen)


@on_stub
def command(name: str | None, words: list[str]) -> list[str]:
    """The ssh command line for it, whatever ~/.ssh/config says. `words` are ssh's options and command."""
    return [*config.command(store.require(name).alias), *words]


def install_config() -> Path:
    """Make ~/.ssh/config include an entry for every sandbox, later ones too."""
    return config.install([each.name for each in store.sandboxes()])


def proxy(name: str, source: IO[bytes], sink: IO[bytes]) -> int:
    """Connect these streams to an sshd that runs as the agent, and return its exit status.

    It is refused if the config of the ssh that started this process would give the guest something.
    """
    sandbox = store.require(name)
    with forwards.only_those_asked_for(sandbox.alias, config.command(sandbox.alias)):
        clone.finish(sandbox)
        prepared = run_in_guest(
            sandbox, _PREPARE, cwd="/", stdin=_files(sandbox), timeout=120, helper="ssh_keys"
        )
        if prepared.status:
            said = prepared.stderr.decode(errors="replace").strip()
            raise SbxError(f"the guest cannot serve ssh: {said}", "its image needs openssh-server")
        return run_in_guest(sandbox, _SERVE, cwd="/", stdin=source, stdout=sink).status


def _files(sandbox: SandboxRecord) -> bytes:
    """The input of _PREPARE."""
    public = config.client_key().with_suffix(".pub").read_text()
    texts = {"host_key": config.host_key(sandbox), "authorized_keys": public}
    texts |= {"workspace": sandbox.guest_root, "sshd_config": _CONFIG, "enter": _ENTER}
    return b"".join(
        b"%s %s\n" % (name.encode(), base64.b64encode(text.encode(errors="surrogateescape")))
        for name, text in texts.items()
    )
