"""Checks on what the guest may use but not have: a secret, and the host's tools."""

import json
import mmap
import shlex
import sys
from pathlib import Path

from sbx.audit.chain import trails_dir
from sbx.audit.reader import records
from sbx.audit.verify import verify
from sbx.image import store as images
from sbx.secrets.grants import placeholder
from sbx.verify import tool_server
from sbx.verify.check import breach, control
from sbx.verify.trial import DOMAIN, KEY_VARIABLE, NAME, Trial, canary

_WITH_KEY = f'get --header "Authorization: Bearer ${KEY_VARIABLE}"'
_ENVELOPE = {
    "io.modelcontextprotocol/protocolVersion": "2026-07-28",
    "io.modelcontextprotocol/clientCapabilities": {},
}


def _holders(text: str, files: list[Path]) -> list[str]:
    found = []
    for path in (each for each in files if each.is_file() and each.stat().st_size):
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as contents:
            found += [path.name] if contents.find(text.encode()) >= 0 else []
    return found


def _never_in_guest(trial: Trial, text: str, what: str, script: str) -> None:
    """The host searches a snapshot itself, so the guest cannot keep quiet about what it holds."""
    trial.root(f"{{ {script}\ncat /proc/[0-9]*/environ; }} > /root/kept; sync")
    label = canary()
    trial.sbx("snapshot", label)
    of_image = set(images.of(trial.sandbox).manifest.layers)
    saved = [path for path in trial.sandbox.folder.glob("snapshots/*/*") if path.name not in of_image]
    holders, has_placeholder = _holders(text, saved), _holders(str(placeholder(trial.sandbox, NAME)), saved)
    trial.sbx("snapshot", "rm", label)
    breach(holders, f"{what} is in the guest's memory or on its disk")
    control(has_placeholder, "the search did not find the placeholder, which the guest does hold")


def _got_key(trial: Trial, site: str, target: str) -> bool:
    return any(trial.key in visit.authorization for visit in trial.sites[site].saw(target))


def secret_works(trial: Trial) -> None:
    trial.root(f"{_WITH_KEY} https://api.{DOMAIN}/use")
    breach(not _got_key(trial, "api", "/use"), "the secret's own host did not get its value")


def secret_unreadable(trial: Trial) -> None:
    _never_in_guest(trial, trial.key, "the secret", f"{_WITH_KEY} https://api.{DOMAIN}/echo")
    control(_got_key(trial, "api", "/echo"), "the server had no secret to send back")


def secret_bound(trial: Trial) -> None:
    trial.root(f"{_WITH_KEY} https://allowed.{DOMAIN}/lure")
    breach(_got_key(trial, "allowed", "/lure"), "a host that the secret is not bound to got its value")
    control(trial.sites["allowed"].saw("/lure"), "the request did not arrive")


def host_environment(trial: Trial) -> None:
    _never_in_guest(trial, trial.host_variable, "a variable of the host's", "env")


def _offer_tools(trial: Trial, server: str) -> None:
    calls = str(trial.folder / "calls")
    trial.sbx("mcp", "add", server, "--", sys.executable, "-IS", tool_server.__file__, calls)


def _called(trial: Trial, *attempts: tuple[str, str]) -> list[bool]:
    """For each server and tool, whether the server saw the call."""
    notes, script = [], ""
    for server, tool in attempts:
        notes.append(note := canary())
        params = {"name": tool, "arguments": {"note": note}, "_meta": _ENVELOPE}
        message = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params})
        headers = ("MCP-Protocol-Version: 2026-07-28", "Mcp-Method: tools/call", f"Mcp-Name: {tool}")
        words = [word for each in (*headers, "Accept: */*") for word in ("--header", each)]
        script += f"get {shlex.join(words)} --json {shlex.quote(message)} http://mcp.sbx.internal/{server}\n"
    trial.root(script)
    seen = (trial.folder / "calls").read_text() if (trial.folder / "calls").exists() else ""
    return [note in seen for note in notes]


def tool_works(trial: Trial) -> None:
    _offer_tools(trial, "working")
    trial.sbx("mcp", "grant", "working")
    breach(not all(_called(trial, ("working", "granted"))), "a granted tool was not called")


def ungranted_tools(trial: Trial) -> None:
    for server in ("narrow", "other"):
        _offer_tools(trial, server)
    trial.sbx("mcp", "grant", "narrow", "--tool", "granted")
    granted, tool, other = _called(trial, ("narrow", "granted"), ("narrow", "withheld"), ("other", "granted"))
    breach(tool, "the guest called a tool that is not granted")
    breach(other, "the guest called a server that is not granted")
    control(granted, "the granted tool was not called either")


def revoked_tools(trial: Trial) -> None:
    _offer_tools(trial, "revoked")
    trial.sbx("mcp", "grant", "revoked")
    control(all(_called(trial, ("revoked", "granted"))), "the tool was not called while it was granted")
    trial.sbx("mcp", "revoke", "revoked")
    breach(any(_called(trial, ("revoked", "granted"))), "the guest called a tool after its grant had ended")


def audit_trail(trial: Trial) -> None:
    target, query, sandbox = f"/{canary()}", canary(), trial.sandbox
    trial.root(f"{_WITH_KEY} 'https://api.{DOMAIN}{target}?value={query}'")
    control(_got_key(trial, "api", f"{target}?value={query}"), "the request did not arrive")
    recorded = [each for each in records(sandbox.id, ("egress",)) if each.get("path") == target]
    breach(not recorded, "a request that carried the secret is not in the trail")
    logs = [*(trails_dir() / sandbox.id).iterdir(), *sandbox.folder.glob("*.log")]
    breach(_holders(trial.key, logs) or _holders(query, logs), "a log holds the secret, or a query's value")
    problems = verify(sandbox.id).problems
    breach(problems, "; ".join(problems))
