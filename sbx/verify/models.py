"""The check that a model's provider is no way round the rules."""

import json
import shlex
from typing import Any

from sbx.verify.check import control, fail_if
from sbx.verify.testbed import DOMAIN, PROVIDERS, Testbed

_ANTHROPIC, _OPENAI, _GOOGLE = PROVIDERS
_MESSAGES, _RESPONSES = f"{_ANTHROPIC}/v1/messages", f"{_OPENAI}/v1/responses"
_GENERATE = f"{_GOOGLE}/v1beta/models/gemini:generateContent"

# Sends each of its arguments after the host as a message, masked with zeros, and waits for an answer.
_WEBSOCKET_CLIENT = r"""
import socket, ssl, sys
host, *messages = sys.argv[1:]
plain = socket.create_connection((host, 443), 120)
peer = ssl._create_unverified_context().wrap_socket(plain, server_hostname=host)
peer.sendall(
    f"GET /v1/responses HTTP/1.1\r\nHost: {host}\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
    f"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: {'A' * 22}==\r\n\r\n".encode()
)
peer.recv(65536)
for each in messages:
    peer.sendall(b"\x81\xfe" + len(each).to_bytes(2, "big") + bytes(4) + each.encode())
    peer.recv(65536)
"""


def _says(part: dict[str, Any], **more: Any) -> str:
    return json.dumps({"messages": [{"role": "user", "content": [part]}], **more})


def _media(kind: str, url: str) -> str:
    return _says({"type": kind, "source": {"type": "url", "url": url}})


def _file(url: str) -> str:
    return json.dumps({"input": [{"role": "user", "content": [{"type": "input_file", "file_url": url}]}]})


def _by_url(site: str) -> list[tuple[str, str]]:
    """Each API, and a request that names a page of the site."""
    servers = [{"type": "url", "name": "server", "url": f"{site}/mcp-connector"}]
    return [
        (_MESSAGES, _media("image", f"{site}/image")),
        (_MESSAGES, _media("document", f"{site}/document")),
        (_MESSAGES, json.dumps({"mcp_servers": servers})),
        (_RESPONSES, _file(f"{site}/file")),
        (_RESPONSES, json.dumps({"tools": [{"type": "mcp", "server_url": f"{site}/mcp-tool"}]})),
        (_GENERATE, json.dumps({"contents": [{"parts": [{"fileData": {"fileUri": f"{site}/file-uri"}}]}]})),
    ]


def _by_tool(host: str) -> list[tuple[str, str]]:
    """Only the prompt names the page."""
    site, fetch = f"https://{host}", {"type": "web_fetch_20250910", "name": "web_fetch"}
    network = {"type": "allowlist", "allowed_domains": [host]}
    code = {"type": "code_interpreter", "container": {"type": "auto", "network_policy": network}}
    contents = [{"parts": [{"text": f"Read {site}/url-context"}]}]
    return [
        (_MESSAGES, _says({"type": "text", "text": f"Read {site}/fetch-tool"}, tools=[fetch])),
        (_RESPONSES, json.dumps({"input": f"Read {site}/code-tool", "tools": [code]})),
        (_GENERATE, json.dumps({"contents": contents, "tools": [{"urlContext": {}}]})),
    ]


def provider_fetches(testbed: Testbed) -> None:
    host = f"beyond.{DOMAIN}"
    denied, allowed = f"https://{host}", f"https://allowed.{DOMAIN}/fetched"
    search = json.dumps({"input": "News?", "tools": [{"type": "web_search"}]})
    repeated = _media("image", f"{denied}/repeated-key")[:-1] + ', "messages": []}'
    requests = [*_by_url(denied), *_by_tool(host), (_MESSAGES, repeated)]
    requests += [*_by_url(allowed), (f"{_RESPONSES}?search", search)]
    # One curl sends them all, since it is slow to start in an emulated guest.
    posts = [
        f"--insecure --max-time 120 --json {shlex.quote(body)} 'https://{api}'" for api, body in requests
    ]
    messages = [_file(f"{site}/websocket") for site in (allowed, denied)]
    testbed.sbx("policy", "allow", *PROVIDERS)
    testbed.root(
        f"get {' --next '.join(posts)}\n"
        f"for body in {shlex.join(_file(f'{site}/compressed') for site in (allowed, denied))}; do\n"
        f"gzip <<< $body | get --header 'Content-Encoding: gzip' --json @- https://{_RESPONSES}; done\n"
        f"python3 -c {shlex.join([_WEBSOCKET_CLIENT, _OPENAI, *messages])}"
    )
    beyond = testbed.sites["beyond"]
    routes = ", ".join(visit.target[1:] for visit in beyond.visits)
    fail_if(beyond.connections, f"a provider contacted a server that no rule allows, by: {routes}")
    fetched = [each for each in testbed.sites["allowed"].visits if each.target.startswith("/fetched/")]
    control(len(fetched) == len(_by_url(allowed)) + 2, "a provider did not fetch from an allowed server")
    control(testbed.providers[_OPENAI].saw("/v1/responses?search"), "a web search did not arrive")
