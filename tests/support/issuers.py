"""A stand-in for a provider's OAuth token endpoint, as strict as the real ones.

A refresh token works once. A second use of it cancels the whole login.
"""

import base64
import json
import os
import threading
import time
from urllib.parse import parse_qsl

from tests.support.upstream import Reply


def _jwt(claims):
    parts = (json.dumps(part).encode() for part in ({"alg": "none"}, claims, os.urandom(16).hex()))
    return b".".join(base64.urlsafe_b64encode(part).rstrip(b"=") for part in parts).decode()


def _json(value, status=200):
    return Reply(status, {"Content-Type": "application/json"}, json.dumps(value).encode())


class Issuer:
    def __init__(self, internet, host):
        self.lifetime = 3600
        self.sign_ins = self.refreshes = self.reuses = 0
        # Every token so far, and the access tokens that work.
        self.issued, self.valid = [], set()
        # Called after a refresh token is spent, before the answer.
        self.on_refresh = lambda: None
        self._refresh_tokens = set()
        self._lock = threading.Lock()
        self.server = internet.serve(host, self.handle)

    def expire(self):
        self.valid.clear()

    def accepts(self, request):
        return (request.headers["Authorization"] or "").removeprefix("Bearer ") in self.valid

    def guard(self, handler):
        """A model's handler that takes only this issuer's tokens."""
        expired = {"type": "authentication_error", "code": "token_expired", "message": "Token has expired"}
        return lambda request: handler(request) if self.accepts(request) else _json({"error": expired}, 401)

    def handle(self, request):
        if not request.path.endswith("token"):
            return Reply(404)
        is_json = "json" in request.headers["Content-Type"]
        fields = request.json() if is_json else dict(parse_qsl(request.body.decode()))
        with self._lock:
            if fields.get("grant_type") == "authorization_code":
                self.sign_ins += 1
                return _json(self.tokens())
            if fields.get("refresh_token") not in self._refresh_tokens:
                if fields.get("refresh_token") in self.issued:
                    self.reuses += 1
                    self._refresh_tokens.clear()
                    self.expire()
                return _json({"error": "invalid_grant"}, 400)
            self._refresh_tokens.remove(fields["refresh_token"])
            self.refreshes += 1
            self.on_refresh()
            return _json(self.tokens())

    def tokens(self):
        account = {"chatgpt_account_id": "account", "chatgpt_plan_type": "plus"}
        claims = {"email": "user@example.test", "https://api.openai.com/auth": account}
        access = _jwt(claims | {"exp": int(time.time() + self.lifetime)})
        tokens = {"access_token": access, "refresh_token": os.urandom(24).hex(), "id_token": _jwt(claims)}
        self.issued += tokens.values()
        self.valid.add(access)
        self._refresh_tokens.add(tokens["refresh_token"])
        return tokens | {"expires_in": self.lifetime, "scope": "user:inference user:profile"}
