"""For mitmproxy: a rule, the swap, a scrubber for the key's plain spelling alone, and a log."""

import json
import time
from pathlib import Path

from mitmproxy import ctx, http

HOST = "api.example.test"


class Guard:
    def load(self, loader):
        for name in ("origin", "placeholder", "key"):
            loader.add_option(name, str, "", name)

    def running(self):
        self.key, self.placeholder = ctx.options.key, ctx.options.placeholder
        self.log = (Path(ctx.options.confdir) / "audit.jsonl").open("a", buffering=1)

    def server_connect(self, data):
        data.server.sni = HOST
        data.server.address = ("127.0.0.1", int(ctx.options.origin))

    def requestheaders(self, flow):
        request = flow.request
        allowed = request.pretty_host == HOST and request.method == "GET" and request.path.startswith("/v1/")
        self.log.write(json.dumps({"time": time.time(), "path": request.path, "allowed": allowed}) + "\n")
        if allowed:
            sent = request.headers["authorization"]
            request.headers["authorization"] = sent.replace(self.placeholder, self.key)
        else:
            flow.response = http.Response.make(403)

    def responseheaders(self, flow):
        key, held = self.key.encode(), b""

        def scrub(data):
            nonlocal held
            whole = (held + data).replace(key, b"*" * len(key))
            start = whole.rfind(key[:1], -len(key)) if data else -1
            cut = start if start >= 0 and key.startswith(whole[start:]) else len(whole)
            held = whole[cut:]
            return whole[:cut]

        if flow.response.status_code != 403:
            flow.response.stream = scrub


addons = [Guard()]
