"""When a jailed server fails, names the flag that gives it what it may have lacked."""

import re

from sbx.mcp.reach import Jail

_FILES = re.compile(r"EROFS|[Rr]ead-only file system|readonly database|Lock .* could not be obtained")
_CONNECTIONS = re.compile(
    r"(?i)ECONNREFUSED|EAI_AGAIN|ENETUNREACH|connection refused|name resolution|network is unreachable"
    r"|fetch failed|connection attempts failed"
)
_DAEMONS = re.compile(r"(?i)docker\.sock|docker daemon|podman\.sock|\$DISPLAY")


def after_exit(name: str, jail: Jail) -> str:
    network = "--host-port PORT" if jail.network else "--network, --host-port PORT"
    place = "a jail" if jail.network else "a jail with no network"
    return f"it runs in {place}; `sbx mcp set {name}` takes --jail DIR, {network} or --no-jail"


def after_error(name: str, jail: Jail, text: str) -> str | None:
    """None unless the error is of a kind that a jail causes."""
    if _DAEMONS.search(text):
        lack, flag = "cannot reach the host's daemons", "--no-jail"
    elif _FILES.search(text):
        lack, flag = "cannot write there", "--jail DIR"
    elif not _CONNECTIONS.search(text):
        return None
    elif jail.network:
        lack, flag = "cannot reach the host's loopback", "--host-port PORT"
    else:
        lack, flag = "has no network", "--network"
    return f"sbx: this server's jail {lack}; the user decides with `sbx mcp set {name} {flag}`"
