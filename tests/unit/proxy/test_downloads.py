"""A rule for reading lets a git fetch and an LFS batch request through, and nothing else in their place."""

import gzip
import hashlib
import json
import os
import socket
import subprocess
import threading

import pytest

from sbx.http.messages import MalformedError
from sbx.http.names import Host
from sbx.policy.decision import Request
from sbx.proxy import git
from tests.support.servers import copy, git_backend
from tests.support.upstream import Reply

GIT = "git.example.test"
FETCH, BATCH = "/shop.git/git-upload-pack", "/shop.git/info/lfs/objects/batch"
ID = b"1" * 40
OBJECT = {"oid": "a" * 64, "size": 1}


def packets(*lines):
    return b"".join(b"%04x%b" % (len(line) + 4, line) for line in lines)


WANT = packets(b"want %b\n" % ID)


def batch(**fields):
    return json.dumps({"operation": "download", "objects": [OBJECT]} | fields).encode()


def read(path, content, coding=b""):
    return git.download_of(Request(Host(GIT), 443, "POST", path)).read(content, coding)


def allow_reading(rig, place):
    rig.rule(place, method=["GET"])
    rig.rule(place, method=["POST"], path=["/*/git-upload-pack", "/*/info/lfs/objects/batch"])


@pytest.fixture
def remote(rig):
    """The server, its URL, and a git that reaches it through the proxy."""
    port = rig.port(GIT, None)
    server = rig.serve(GIT, git_backend(rig.installation.top), allow=False, port=port)
    allow_reading(rig, f"{GIT}:{port}")

    def git(*words):
        settings = ["-c", f"http.curloptResolve={GIT}:{port}:127.0.0.1", "-c", f"http.sslCAInfo={rig.ca}"]
        return rig.installation.git(*settings, *words)

    return server, f"https://{GIT}:{port}/shop.git", git


@pytest.mark.parametrize(("version", "algorithm"), [(0, "sha1"), (1, "sha1"), (2, "sha1"), (2, "sha256")])
def test_real_git_clones_and_fetches(rig, remote, version, algorithm):
    (server, url, through), top = remote, rig.installation.top
    origin = top / "shop.git"

    def git(*words):
        return through("-c", f"protocol.version={version}", *words).strip()

    def commit(first, last):
        script = "".join(
            f"commit refs/heads/main\ncommitter A <a@example.test> {1_600_000_000 + n} +0000\ndata 0\n"
            + ("from refs/heads/main^0\n" if n == first > 0 else "")
            + f"M 644 inline file\ndata <<END\n{n}\nEND\nreset refs/tags/v{n}\nfrom refs/heads/main\n"
            for n in range(first, last)
        )
        subprocess.run(["git", "-C", origin, "fast-import", "--quiet"], input=script.encode(), check=True)

    def length(name):
        return int(git("-C", top / name, "rev-list", "--count", "origin/main"))

    git("init", "-q", "--bare", "-b", "main", f"--object-format={algorithm}", origin)
    for setting in ("allowFilter", "allowAnySHA1InWant"):
        git("-C", origin, "config", f"uploadpack.{setting}", "true")
    commit(0, 40)  # enough wants for git to compress its request
    git("clone", "-q", url, top / "whole")
    git("clone", "-q", "--filter=blob:none", url, top / "partial")
    assert git("-C", top / "partial", "show", "HEAD~39:file") == "0"
    git("clone", "-q", "--depth=1", url, top / "shallow")
    for option, expected in (
        ("--deepen=2", 3),
        ("--shallow-since=1600000035", 5),
        ("--shallow-exclude=v29", 10),
        ("--unshallow", 40),
    ):
        git("-C", top / "shallow", "fetch", "-q", option)
        assert length("shallow") == expected
    commit(40, 42)
    git("-C", origin, "config", "uploadpack.allowRefInWant", "true")  # git 2.39 fails with it when shallow
    git("-C", origin, "branch", "café", "main")
    git("-C", top / "whole", "fetch", "-q", "origin", "café", "main")
    assert length("whole") == 42
    assert any(b"have " in each.body for each in server.requests)
    assert [each for each in rig.records() if each["decision"] != "allow"] == []


def test_real_git_sends_a_large_fetch_in_chunks_and_shows_a_refusal(rig, remote):
    (server, url, git), top = remote, rig.installation.top
    git("init", "-q", "--bare", top / "shop.git")
    script = "".join(
        f"commit refs/heads/b{n}\ncommitter A <a@example.test> {n + 1} +0000\ndata 0\n" for n in range(1400)
    )
    subprocess.run(
        ["git", "-C", top / "shop.git", "fast-import", "--quiet"], input=script.encode(), check=True
    )
    git("-c", "http.postBuffer=65536", "clone", "-q", "--bare", url, top / "clone")
    assert len(server.requests[-1].body) > 65536
    with pytest.raises(AssertionError, match="of options; hint: fetch less"):
        git("ls-remote", *[f"--server-option={'a' * 1000}"] * 9, url)
    assert not any(b"server-option" in each.body for each in server.requests)


def test_real_git_lfs_downloads(rig):
    here, port, content = rig.installation, rig.port(GIT, None), b"a large file"
    oid, url = hashlib.sha256(content).hexdigest(), f"https://{GIT}:{port}"

    def lfs(request):
        if request.method == "GET":
            return Reply(body=content)
        found = [
            each | {"actions": {"download": {"href": f"{url}/object"}}} for each in request.json()["objects"]
        ]
        kind = {"Content-Type": "application/vnd.git-lfs+json"}
        return Reply(headers=kind, body=json.dumps({"objects": found}).encode())

    def tunnel(request):
        """git-lfs cannot be told an address for a name, but takes a proxy."""
        request.connection.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
        with socket.create_connection(("127.0.0.1", port)) as inward:
            threading.Thread(target=copy, args=(inward, request.connection.request), daemon=True).start()
            copy(request.connection.request, inward)

    proxy = rig.internet.serve("tunnel.example.test", tunnel, tls=False)
    rig.serve(GIT, lfs, allow=False, port=port)
    allow_reading(rig, f"{GIT}:{port}")
    here.init_repository()
    here.git("remote", "add", "origin", f"{url}/shop.git")
    settings = ["-c", f"http.proxy=http://127.0.0.1:{proxy.port}", "-c", f"http.sslCAInfo={rig.ca}"]
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{oid}\nsize {len(content)}\n"
    command = ["git", *settings, "lfs", "smudge"]
    assert subprocess.check_output(command, input=pointer.encode(), cwd=here.project) == content


@pytest.mark.parametrize(
    "content",
    [
        b"0000",  # git tests its login with this before a large request
        packets(b"want %b multi_ack_detailed thin-pack ofs-delta \n" % ID) + b"0000" + packets(b"done\n"),
        packets(b"command=ls-refs", b"agent=JGit/7.1", b"server-option=a b") + b"0001" + packets(b"peel"),
        packets(b"have " + ID, b"oid " + ID, b"shallow " + ID) * 1000,
        WANT * 300_000,
    ],
    ids=range(5),
)
def test_what_other_clients_send_is_a_fetch_too(content):
    assert read(FETCH, content) == content


@pytest.mark.parametrize(
    ("path", "content", "why"),
    [
        (FETCH, b"the project's source", "no valid length"),
        (FETCH, WANT + b"0000PACK", "no valid length"),
        (FETCH, WANT[:-1], "no valid length"),
        (FETCH, b"0004", "no valid length"),
        (FETCH, WANT + packets(b"the project's source\n"), "does not need"),
        (FETCH, packets(b"want " + b"x" * 40), "does not need"),
        (FETCH, packets(b"have %b and more\n" % ID), "does not need"),
        (FETCH, packets(b"command=push"), "does not need"),
        (FETCH, packets(b"agent=" + b"a" * 1000) * 9, "of options"),
        (FETCH, packets(b"want %b %b" % (ID, b"a" * 200)) * 40, "of options"),
        (FETCH, b"0000" * 3000, "of options"),
        (FETCH, packets(b"ref-prefix " + b"a" * 1000) * 300, "of ref names"),
        (FETCH.upper() + "/", b"data", "no valid length"),
        ("/shop.git/git-upload-pac%6b;a", b"data", "no valid length"),
        (BATCH, batch(note="data"), "not an LFS batch"),
        (BATCH, batch(objects=[OBJECT | {"oid": "data"}]), "not an LFS batch"),
        (BATCH, batch(objects=[OBJECT | {"note": "data"}]), "not an LFS batch"),
        (BATCH, batch(ref={"name": "a" * 2000}), "not an LFS batch"),
        (BATCH, b'{"objects": "data", ' + batch()[1:], "repeats a key"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value,
)
def test_anything_else_is_refused(path, content, why):
    with pytest.raises(MalformedError, match=why):
        read(path, content)


def test_only_the_checked_content_of_a_compressed_fetch_is_sent(rig):
    server = rig.serve(GIT, allow=False)
    allow_reading(rig, GIT)
    packed = gzip.compress(WANT)
    with_name = packed[:3] + b"\x08" + packed[4:10] + b"data in the file's name\0" + packed[10:]
    assert rig.fetch(GIT, FETCH, {"Content-Encoding": "gzip"}, "POST", with_name).status == 200
    assert [(each.body, each.headers["Content-Encoding"]) for each in server.requests] == [(WANT, None)]


def test_other_data_is_sent_only_where_a_rule_allows_any_request(rig):
    server, data = rig.serve(GIT, allow=False), os.urandom(1000)
    allow_reading(rig, GIT)
    packed = {"Content-Encoding": "gzip"}
    for path, headers, body, status in (
        (FETCH, {}, data, 400),
        (FETCH, {}, iter([WANT, data]), 400),
        (FETCH, packed, gzip.compress(WANT) + data, 400),
        (FETCH, packed, gzip.compress(WANT * 340_000, 1), 413),
        (FETCH, {"Content-Length": str(1 << 30)}, None, 413),
        (BATCH, {}, data, 400),
        (BATCH, packed, gzip.compress(batch(objects=[OBJECT] * 4000)), 413),
    ):
        refusal = rig.fetch(GIT, path, headers, "POST", body)
        assert refusal.status == status and f"sbx policy allow {GIT}" in refusal.content.decode()
    assert server.connections == 0
    rig.rule(GIT)
    assert rig.fetch(GIT, FETCH, {}, "POST", data).status == 200
