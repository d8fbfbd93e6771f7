"""What runs in the guest for a connection: one sshd, as the agent, on the pipes of an ordinary command."""

import base64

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


def files(host_key: str, client_key: str, workspace: str) -> bytes:
    """The input of PREPARE."""
    texts = {"host_key": host_key, "authorized_keys": client_key, "workspace": workspace}
    texts |= {"sshd_config": _CONFIG, "enter": _ENTER}
    return b"".join(
        b"%s %s\n" % (name.encode(), base64.b64encode(text.encode(errors="surrogateescape")))
        for name, text in texts.items()
    )
