import os
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sbx.http.messages import MalformedError
from sbx.policy.decision import RefUpdate
from sbx.proxy.git import Push
from tests.support.servers import git_backend

GIT = "git.example.test"
OLD, NEW = "1" * 40, "2" * 40

ids = st.text("0123456789abcdef", min_size=40, max_size=40)
updates = st.lists(st.builds(RefUpdate, st.text("ab/ \u00e9", min_size=1, max_size=12), ids, ids), max_size=4)


def packet(line):
    return b"%04x%b" % (len(line) + 4, line)


def commands(refs, capabilities=b"report-status"):
    lines = [f"{ref.old} {ref.new} {ref.name}".encode() for ref in refs]
    lines[:1] = [line + b"\0" + capabilities for line in lines[:1]]
    return b"".join(map(packet, lines)) + b"0000"


def unpack(data):
    """The payloads up to the first flush."""
    while size := int(data[:4], 16):
        yield data[4:size]
        data = data[size:]


@given(updates, st.integers(1, 200))
def test_every_split_gives_the_same_updates(refs, size):
    data, push = commands(refs) + b"PACK", Push()
    assert any(push.feed(data[at : at + size]) for at in range(0, len(data), size))
    assert push.updates == refs and data.startswith(push.seen)


@given(updates, st.data())
def test_a_damaged_list_is_refused_or_read_as_a_server_would(refs, data):
    sent = bytearray(commands(refs))
    at = data.draw(st.integers(0, len(sent) - 1))
    sent[at : at + data.draw(st.integers(0, 2))] = data.draw(st.sampled_from([b"", b"0", b"\0", b"\n", b"+"]))
    push = Push()
    try:
        complete = push.feed(bytes(sent))
    except MalformedError:
        return
    if complete:
        lines = [line.removesuffix(b"\n").partition(b"\0")[0] for line in unpack(bytes(sent))]
        assert [ref.name for ref in push.updates] == [line[82:].decode() for line in lines]


@pytest.mark.parametrize("data", [b"0001", b"0004", b"-001", b" 0x5", b"0_10", packet(b"hello"), b"PACK"])
def test_what_is_no_list_of_updates_is_refused(data):
    with pytest.raises(MalformedError):
        Push().feed(data)


def test_the_list_is_bounded():
    with pytest.raises(MalformedError, match="1 MiB"):
        Push().feed(commands([RefUpdate("refs/heads/a", OLD, NEW)] * 12_000))


def test_a_signed_push_is_read_and_hides_no_update():
    def signed(*signature):
        lines = [b"push-cert\0report-status", b"certificate version 0.1\n", b"nonce 1\n", b"\n"]
        lines += [f"{OLD} {NEW} refs/heads/a\n".encode(), b"-----BEGIN SSH SIGNATURE-----\n", *signature]
        return b"".join(map(packet, [*lines, b"-----END SSH SIGNATURE-----\n", b"push-cert-end\n"])) + b"0000"

    push = Push()
    assert push.feed(signed(b"U1NI\n")) and push.updates == [RefUpdate("refs/heads/a", OLD, NEW)]
    with pytest.raises(MalformedError):
        Push().feed(signed(f"{OLD} {NEW} refs/heads/main\n".encode(), b"-----BEGIN SSH SIGNATURE-----\n"))


@given(updates.filter(bool), st.text("a\n\u00e9", max_size=20), st.integers(1, 300))
def test_a_refusal_is_a_report_that_fails_every_ref(refs, words, times):
    push = Push()
    push.feed(commands(refs, b"report-status-v2 side-band-64k"))
    bands = {1: b"", 2: b""}
    for payload in unpack(push.refusal([refs[0].name], words * times)):
        bands[payload[0]] += payload[1:]
    first, *rest = unpack(bands[1])
    assert (bands[2].decode(), first) == (words * times, b"unpack ok\n")
    assert all(line.decode().startswith(f"ng {ref.name} ") for line, ref in zip(rest, refs, strict=True))


def test_real_git_pushes_only_where_it_may(rig):
    here, port = rig.installation, rig.port(GIT, None)
    here.init_repository()
    for name in ("shop", "other"):
        here.git("clone", "-q", "--bare", ".", here.top / f"{name}.git")
    rig.serve(GIT, git_backend(here.top), allow=False, port=port)
    base = f"https://{GIT}:{port}"
    rig.rule(f"{base}/shop.git", git_push=["agent/*"])
    # Over git's buffer, so that it sends a probe and then chunks.
    (here.project / "big").write_bytes(os.urandom(1_200_000))
    here.git("add", ".")
    here.git("commit", "-qm", "More")

    def git(*words):
        settings = ["-c", f"http.curloptResolve={GIT}:{port}:127.0.0.1", "-c", f"http.sslCAInfo={rig.ca}"]
        return subprocess.run(["git", *settings, *words], capture_output=True, text=True)

    def push(*refs, to="shop"):
        return git("push", f"{base}/{to}.git", *refs)

    refused = push("HEAD:main", "HEAD:refs/heads/agent/both").stderr
    assert "[remote rejected] HEAD -> main (not allowed by sbx)" in refused
    assert "remote: hint:  sbx policy allow" in refused
    assert push("HEAD:refs/heads/agent/one").returncode == 0
    assert "[remote rejected]" in push(":agent/one").stderr
    assert "sbx policy allow" in push("HEAD:refs/heads/agent/one", to="other").stderr
    listing = here.git("-C", here.top / "shop.git", "for-each-ref", "--format=%(refname:short) %(subject)")
    assert listing.splitlines() == ["agent/one More", "main Start"]
    rig.rule(f"{GIT}:{port}", method=["GET"])
    assert "hint: sbx policy allow" in git("fetch", f"{base}/other.git").stderr


def test_a_push_whose_refs_cannot_be_read_is_not_sent(rig):
    server = rig.serve(GIT, allow=False)
    rig.rule(f"https://{GIT}/shop.git", git_push=["agent/*"])
    allowed = commands([RefUpdate("refs/heads/agent/a", OLD, NEW)])
    for headers, body in (({"Content-Encoding": "gzip"}, allowed), ({}, allowed[:-4]), ({}, b"")):
        assert rig.fetch(GIT, "/shop.git/git-receive-pack", headers, "POST", body).status == 400
    assert server.connections == 0
