"""A guest uses secrets that it never holds, and only for as long as they are granted."""

import base64
import contextlib
import json
import os
from pathlib import Path

import pytest

from tests.support.cli import CACHE, wait_for
from tests.support.servers import git_backend
from tests.support.upstream import Internet

KEY = "made-up-key-8c2e6a41f7d9035b"
TOKEN = "ghp_madeUp0123456789abcdefghijklmnopqrst"
UNASKED = "never-granted-3d7b19c5"
API = "api.example.test"
OTHER = "other.example.test"


@pytest.fixture(scope="module")
def servers(module_sbx):
    login = "Basic " + base64.b64encode(f"x-access-token:{TOKEN}".encode()).decode()
    with Internet(module_sbx.top / "internet") as internet:
        made = {host: internet.serve(host) for host in (API, OTHER, "api.github.com")}
        made["github.com"] = internet.serve("github.com", git_backend(module_sbx.top, login))
        module_sbx.configure(internet.config())
        yield made


@pytest.fixture(scope="module")
def box(module_sbx, servers):
    module_sbx("secret", "set", "key", "--host", API, input=KEY)
    module_sbx.env |= {"OPENAI_API_KEY": UNASKED, "SSH_AUTH_SOCK": f"/tmp/{UNASKED}"}
    module_sbx("create", "--workspace", "none", "--secret", "key", "--allow", API, "--allow", OTHER)
    return module_sbx


@pytest.fixture(scope="module")
def github(box):
    box("secret", "set", "github", input=TOKEN)
    box("secret", "grant", "github")


def test_curl_uses_the_secret_and_sees_it_masked(box, servers):
    shown = box.sh(f'curl -sS -u user:$KEY -H "X-Echo: $KEY" https://{API}/; echo; echo $KEY').splitlines()
    request = servers[API].requests[-1]
    assert base64.b64decode(request.headers["Authorization"][6:]).decode() == f"user:{KEY}"
    assert request.headers["X-Echo"] == shown[1] != KEY
    assert "*" * len(KEY) in json.loads(shown[0])["headers"]["authorization"]
    refusal = box.sh(f"curl -sS -H 'Authorization: Bearer a-token-of-a-stranger' https://{API}/")
    assert "--own-tokens" in refusal and servers[API].requests[-1] is request


@pytest.mark.usefixtures("github")
def test_git_and_gh_log_in_with_a_secret_granted_while_running(box, servers):
    box.init_repository()
    box.git("clone", "-q", "--bare", ".", box.top / "acme" / "shop.git")
    output = box.sh(
        "git clone -q git@github.com:acme/shop.git /tmp/shop; cat /tmp/shop/README.md; gh api /user"
    )
    assert output.startswith("shop\n") and TOKEN not in output
    assert servers["api.github.com"].requests[-1].headers["Authorization"] == f"token {TOKEN}"


def parts_of(path):
    """Overlapping pieces of a file, without its holes."""
    with path.open("rb", buffering=0) as file:
        at = 0
        while True:
            try:
                at = file.seek(at, os.SEEK_DATA)
            except OSError:
                return
            yield file.read((1 << 20) + 256)
            at += 1 << 20


@pytest.mark.usefixtures("github")
def test_no_secret_is_in_the_guest_a_snapshot_a_log_or_an_argument(box):
    held = box.sh(
        f'curl -fsS -H "Authorization: $KEY" https://{API}/ -o ~/answer; echo $KEY | tee ~/held; sync'
    )
    assert UNASKED not in box.sh("env; cat /proc/[0-9]*/environ || true", user="root")
    box("snapshot", "searched")

    # Not what came from the cache, which was made before there was any secret.
    cached = {path.stat().st_ino for path in (CACHE / "sbx").rglob("*") if path.is_file()}
    found = {text: set() for text in (KEY, TOKEN, UNASKED, held)}
    for path in [each for name in ("config", "data", "state", "run") for each in (box.top / name).rglob("*")]:
        if path.is_file() and path.stat().st_ino not in cached:
            for part in parts_of(path):
                for text in [each for each in found if each.encode() in part]:
                    found[text].add(path)
    assert found[KEY] | found[TOKEN] | found[UNASKED] == {box.data / "secret-values.json"}
    # The search does see into the guest's memory and disk.
    assert any(each.name == "memory" for each in found[held])
    assert any(each.suffix == ".qcow2" for each in found[held])
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            assert KEY.encode() not in path.read_bytes()


# It never pauses, so it has a request ready the moment that it is thawed.
EAGER = f"""
import http.client, itertools, os, ssl

context = ssl.create_default_context()
for number in itertools.count():
    for host in ("{OTHER}", "{API}"):
        try:
            connection = http.client.HTTPSConnection(host, context=context)
            connection.request("GET", f"/{{number}}", headers={{"Authorization": os.environ["KEY"]}})
            connection.getresponse().read()
        except (OSError, http.client.HTTPException):
            pass
"""


def test_what_was_taken_away_after_a_snapshot_is_gone_for_the_resumed_programs_first_request(box, servers):
    api, other = servers[API], servers[OTHER]
    held = box.sh("cat >/tmp/eager.py; echo $KEY", input=EAGER)
    api.requests.clear()
    box("run", "--detach", "--", "python3", "/tmp/eager.py")
    wait_for(lambda: len(api.requests) > 2)
    box("snapshot", "trusted")
    assert api.requests[-1].headers["Authorization"] == KEY and other.requests

    def resume_and_check():
        before = len(api.requests), len(other.requests)
        box("resume", "trusted")
        wait_for(lambda: len(api.requests) > before[0] + 3)
        after = api.requests[before[0] :]
        assert {each.headers["Authorization"] for each in after} == {held}
        assert "/0" not in [each.path for each in after]
        assert len(other.requests) == before[1]

    # No supervisor is there to hear of the changes: only the admission can apply them.
    box("stop")
    box("secret", "revoke", "key")
    box("policy", "deny", OTHER)
    resume_and_check()
    # And again within one supervisor's life.
    resume_and_check()
    box("stop")
    box("secret", "grant", "key")
