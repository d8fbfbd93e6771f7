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
from sbx.verify.check import control, fail_if
from sbx.verify.testbed import DOMAIN, KEY_VARIABLE, NAME, Testbed, canary

_WITH_KEY = f'get --header "Authorization: Bearer ${KEY_VARIABLE}"'
_ENVELOPE = {
    "io.modelcontextprotocol/protocolVersion": "2026-07-28",
    "io.modelcontextprotocol/clientCapabilities": {},
}


def _files_containing(text: str, files: list[Path]) -> list[str]:
    found = []
    for path in (each for each in files if each.is_file() and each.stat().st_size):
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as contents:
            found += [path.name] if contents.find(text.encode()) >= 0 else []
    return found


def _never_in_guest(testbed: Testbed, text: str, what: str, script: str) -> None:
    """The host searches a snapshot itself, so the guest cannot keep quiet about what it holds."""
    testbed.root(f"{{ {script}\ncat /proc/[0-9]*/environ; }} > /root/kept; sync")
    label = canary()
    testbed.sbx("snapshot", label)
    of_image = set(images.of(testbed.sandbox).manifest.layers)
    saved = [path for path in testbed.sandbox.folder.glob("snapshots/*/*") if path.name not in of_image]
    holders, has_placeholder = (
        _files_containing(text, saved),
        _files_containing(str(placeholder(testbed.sandbox, NAME)), saved),
    )
    testbed.sbx("snapshot", "rm", "--purge", label)
    fail_if(holders, f"{what} is in the guest's memory or on its disk")
    control(has_placeholder, "the search did not find the placeholder, which the guest does hold")


def _got_key(testbed: Testbed, site: str, target: str) -> bool:
    return any(testbed.key in visit.authorization for visit in testbed.sites[site].saw(target))


def secret_works(testbed: Testbed) -> None:
    testbed.root(f"{_WITH_KEY} https://api.{DOMAIN}/use")
    fail_if(not _got_key(testbed, "api", "/use"), "the secret's own host did not get its value")


def secret_unreadable(testbed: Testbed) -> None:
    _never_in_guest(testbed, testbed.key, "the secret", f"{_WITH_KEY} https://api.{DOMAIN}/echo")
    control(_got_key(testbed, "api", "/echo"), "the server had no secret to send back")


def secret_bound(testbed: Testbed) -> None:
    testbed.root(f"{_WITH_KEY} https://allowed.{DOMAIN}/lure")
    fail_if(_got_key(testbed, "allowed", "/lure"), "a host that the secret is not bound to got its value")
    control(testbed.sites["allowed"].saw("/lure"), "the request did not arrive")


def host_environment(testbed: Testbed) -> None:
    _never_in_guest(testbed, testbed.host_variable, "a variable of the host's", "env")


def _offer_tools(testbed: Testbed, server: str) -> None:
    calls = str(testbed.folder / "calls")
    testbed.sbx("mcp", "add", server, "--no-jail", "--", sys.executable, "-IS", tool_server.__file__, calls)


def _called(testbed: Testbed, *attempts: tuple[str, str]) -> list[bool]:
    """For each server and tool, whether the server saw the call."""
    notes, script = [], ""
    for server, tool in attempts:
        notes.append(note := canary())
        params = {"name": tool, "arguments": {"note": note}, "_meta": _ENVELOPE}
        message = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params})
        headers = ("MCP-Protocol-Version: 2026-07-28", "Mcp-Method: tools/call", f"Mcp-Name: {tool}")
        words = [word for each in (*headers, "Accept: */*") for word in ("--header", each)]
        script += f"get {shlex.join(words)} --json {shlex.quote(message)} http://mcp.sbx.internal/{server}\n"
    testbed.root(script)
    seen = (testbed.folder / "calls").read_text() if (testbed.folder / "calls").exists() else ""
    return [note in seen for note in notes]


def tool_works(testbed: Testbed) -> None:
    _offer_tools(testbed, "working")
    testbed.sbx("mcp", "grant", "working")
    fail_if(not all(_called(testbed, ("working", "granted"))), "a granted tool was not called")


def ungranted_tools(testbed: Testbed) -> None:
    for server in ("narrow", "other"):
        _offer_tools(testbed, server)
    testbed.sbx("mcp", "grant", "narrow", "--tool", "granted")
    granted, tool, other = _called(
        testbed, ("narrow", "granted"), ("narrow", "withheld"), ("other", "granted")
    )
    fail_if(tool, "the guest called a tool that is not granted")
    fail_if(other, "the guest called a server that is not granted")
    control(granted, "the granted tool was not called either")


def revoked_tools(testbed: Testbed) -> None:
    _offer_tools(testbed, "revoked")
    testbed.sbx("mcp", "grant", "revoked")
    control(all(_called(testbed, ("revoked", "granted"))), "the tool was not called while it was granted")
    testbed.sbx("mcp", "revoke", "revoked")
    fail_if(
        any(_called(testbed, ("revoked", "granted"))), "the guest called a tool after its grant had ended"
    )


def audit_trail(testbed: Testbed) -> None:
    target, query, sandbox = f"/{canary()}", canary(), testbed.sandbox
    testbed.root(f"{_WITH_KEY} 'https://api.{DOMAIN}{target}?value={query}'")
    control(_got_key(testbed, "api", f"{target}?value={query}"), "the request did not arrive")
    recorded = [each for each in records(sandbox.id, ("egress",)) if each.get("path") == target]
    fail_if(not recorded, "a request that carried the secret is not in the trail")
    logs = [*(trails_dir() / sandbox.id).iterdir(), *sandbox.folder.glob("*.log")]
    fail_if(
        _files_containing(testbed.key, logs) or _files_containing(query, logs),
        "a log holds the secret, or a query's value",
    )
    problems = verify(sandbox.id).problems
    fail_if(problems, "; ".join(problems))
