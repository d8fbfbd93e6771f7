"""A stand-in for a model's provider that really fetches, and the requests that make one do so."""

import gzip
import http.client
import json
import re
import threading

import zstandard
from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve

from tests.support.upstream import Reply

ANTHROPIC = ("api.anthropic.com", "/v1/messages")
RESPONSES = ("api.openai.com", "/v1/responses")
CHAT = ("api.openai.com", "/v1/chat/completions")
GEMINI = ("generativelanguage.googleapis.com", "/v1beta/models/gemini:generateContent")
OPENROUTER = ("openrouter.ai", "/api/v1/chat/completions")


def says(*content, **more):
    return {"model": "m", "messages": [{"role": "user", "content": list(content)}], **more}


def image(url):
    return {"type": "image", "source": {"type": "url", "url": url}}


def limited_routes(host):
    """By name, the API and a request that has its provider contact this host and no other."""
    url = f"https://{host}/page"
    asks = {"type": "text", "text": f"Read {url}"}
    fetch = {"type": "web_fetch_20250910", "name": "web_fetch", "allowed_domains": [host]}
    container = {"type": "auto", "network_policy": {"type": "allowlist", "allowed_domains": [host]}}

    def item(**part):
        return {"input": [{"role": "user", "content": [part]}]}

    def part(**fields):
        return {"contents": [{"parts": [fields]}]}

    return {
        "image": (ANTHROPIC, says(image(url))),
        "document": (ANTHROPIC, says({"type": "document", "source": {"type": "url", "url": url}})),
        "image in a tool's result": (ANTHROPIC, says({"type": "tool_result", "content": [image(url)]})),
        "batch": ((ANTHROPIC[0], "/v1/messages/batches"), {"requests": [{"params": says(image(url))}]}),
        "MCP connector": (ANTHROPIC, says(mcp_servers=[{"type": "url", "name": "a", "url": url}])),
        "fetch tool": (ANTHROPIC, says(asks, tools=[fetch])),
        "input image": (RESPONSES, item(type="input_image", image_url=url)),
        "input file": (RESPONSES, item(type="input_file", file_url=url)),
        "MCP tool": (RESPONSES, {"tools": [{"type": "mcp", "server_label": "a", "server_url": url}]}),
        "code tool": (
            RESPONSES,
            {"input": url, "tools": [{"type": "code_interpreter", "container": container}]},
        ),
        "opened page": ((RESPONSES[0], "/v1/alpha/search"), {"commands": {"open": [{"ref_id": url}]}}),
        "chat image": (CHAT, says({"type": "image_url", "image_url": {"url": url}})),
        "chat file": (OPENROUTER, says({"type": "file", "file": {"filename": "a", "file_data": url}})),
        "file URI": (GEMINI, part(fileData={"fileUri": url})),
        "file URI in snake case": (GEMINI, part(file_data={"file_uri": url})),
        "Google's MCP": (GEMINI, {"tools": [{"mcpServers": [{"streamableHttpTransport": {"url": url}}]}]}),
        "Claude on Vertex": (
            (
                "aiplatform.googleapis.com",
                "/v1/projects/p/locations/l/publishers/anthropic/models/m:rawPredict",
            ),
            says(image(url)),
        ),
    }


def unlimited_routes(host):
    """The same for tools with which the model picks the host. Only the prompt names it."""
    prompt = f"Read https://{host}/page"
    asks = {"type": "text", "text": prompt}
    fetch = {"type": "web_fetch_20250910", "name": "web_fetch"}
    shell = {"type": "shell", "environment": {"type": "container_reference", "container_id": "c"}}
    contents = [{"parts": [{"text": prompt}]}]
    return {
        "fetch tool": (ANTHROPIC, says(asks, tools=[fetch])),
        "fetch tool with an empty list": (ANTHROPIC, says(asks, tools=[fetch | {"allowed_domains": []}])),
        "fetch tool with a block list": (
            ANTHROPIC,
            says(asks, tools=[fetch | {"blocked_domains": ["a.test"]}]),
        ),
        "unknown tool": (ANTHROPIC, says(asks, tools=[{"type": "browser_20990101", "name": "browser"}])),
        "existing container": (RESPONSES, {"input": prompt, "tools": [shell]}),
        "connector": (RESPONSES, {"input": prompt, "tools": [{"type": "mcp", "connector_id": "mail"}]}),
        "stored prompt": (RESPONSES, {"input": prompt, "prompt": {"id": "pmpt_1"}}),
        "URL context": (GEMINI, {"contents": contents, "tools": [{"urlContext": {}}]}),
        "URL context, not in a list": (GEMINI, {"contents": contents, "tools": {"url_context": {}}}),
        "fetch plugin": (OPENROUTER, says(asks, plugins=[{"id": "web-fetch"}])),
    }


class Provider:
    """Fetches each URL that a request names, if it is of one of `sites`, which are servers on loopback."""

    def __init__(self, sites):
        self.sites = sites
        self.received = []

    def take(self, content):
        self.received.append(content)
        for host, path in re.findall(r"https://([\w.]+)(/\w*)", content.decode()):
            connection = http.client.HTTPConnection("127.0.0.1", self.sites[host].port, timeout=60)
            connection.request("GET", path)
            connection.getresponse().read()
            connection.close()

    def __call__(self, request):
        unpack = {"gzip": gzip.decompress, "zstd": zstandard.decompress}
        self.take(unpack.get(request.headers["Content-Encoding"], bytes)(request.body))
        return Reply(body=b"{}")

    def serve_websocket(self, internet, host):
        """It offers compression, and answers each message with its length."""

        def handle(peer):
            try:
                while True:
                    self.take(message := peer.recv(decode=False))
                    peer.send(json.dumps({"length": len(message)}))
            except ConnectionClosed:
                pass

        tls = internet.authority.server_context(host)
        server = serve(handle, "127.0.0.1", 0, ssl=tls, ping_interval=None, max_size=None)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        internet.callback(server.shutdown)
        internet.route(host, 443, server.socket.getsockname()[1])
