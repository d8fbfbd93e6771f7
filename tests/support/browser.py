"""A real Chromium that reaches only loopback, driven over its DevTools pipe."""

import contextlib
import itertools
import json
import shutil
import socket
import subprocess

import pytest

_FLAGS = [
    "--headless",
    "--no-sandbox",  # it refuses to start as root otherwise
    "--disable-gpu",
    "--disable-background-networking",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE *.localhost, EXCLUDE localhost",
    "--remote-debugging-pipe",
]


class Tab:
    def __init__(self, pipe):
        self._pipe, self._numbers, self._received, self._session = pipe, itertools.count(1), b"", {}
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", flatten=True, **target)

    def call(self, method, **params):
        request = {"id": next(self._numbers), "method": method, "params": params, **self._session}
        self._pipe.sendall(json.dumps(request).encode() + b"\0")
        while True:
            while b"\0" not in self._received:
                more = self._pipe.recv(1 << 16)
                assert more, "the browser has ended"
                self._received += more
            message, _, self._received = self._received.partition(b"\0")
            if (answer := json.loads(message)).get("id") == request["id"]:
                return answer.get("result", {})

    def open(self, url):
        assert "errorText" not in (done := self.call("Page.navigate", url=url)), done

    def value(self, script):
        """None if it fails, as it does while a page loads."""
        done = self.call("Runtime.evaluate", expression=script, awaitPromise=True, returnByValue=True)
        return done.get("result", {}).get("value")

    @property
    def text(self):
        return self.value("document.body.innerText") or ""


@contextlib.contextmanager
def chromium(profile):
    """Yields a tab."""
    if not shutil.which("chromium"):
        pytest.fail("Chromium is missing: scripts/test-slow installs it")
    ours, theirs = socket.socketpair()
    ours.settimeout(600)
    argv = ["sh", "-c", 'exec chromium "$@" 3<&0 4<&0', "sh", *_FLAGS, f"--user-data-dir={profile}"]
    with ours, theirs, subprocess.Popen(argv, stdin=theirs, stderr=subprocess.DEVNULL) as browser:
        theirs.close()
        try:
            yield Tab(ours)
        finally:
            browser.terminate()
