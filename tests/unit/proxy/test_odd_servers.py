"""Responses that curl and browsers take."""

import bz2
import gzip
import http.client
import random
import threading
import zlib

import brotli
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from sbx.http import http1
from sbx.http.http1 import ChunkReader
from sbx.http.messages import MalformedError
from tests.support.proxy import KEY, ask, read_to_end
from tests.support.upstream import Reply

API = "api.example.test"
OK, LENGTH, CHUNKED = b"HTTP/1.1 200 OK\r\n", b"content-length: 2\r\n", b"Transfer-Encoding: chunked\r\n"
CHUNKS = b"\r\n2\r\nok\r\n0\r\n\r\n"
PACKERS = {
    "gzip": gzip.compress,
    "deflate": zlib.compress,
    "br": lambda data: brotli.compress(data, quality=1),
    "zstd": zstandard.compress,
    "bzip2": lambda data: bz2.compress(data, 1),
}
# It ends in the first letters of the key, and takes several blocks of each coding.
ARCHIVE = random.Random(1).randbytes(200_000).hex().encode() + KEY[:4].encode()


def received(rig, sent):
    rig.serve(API, lambda request: request.connection.wfile.write(sent) and None)
    peer = rig.socket(API)
    peer.sendall(b"GET / HTTP/1.1\r\nHost: %b\r\nConnection: close\r\n\r\n" % API.encode())
    return read_to_end(peer).replace(b"Connection: close\r\n", b"")


@pytest.mark.parametrize(
    ("sent", "clean"),
    [
        (OK + b"Set-Cookie: a=\x01\x00b\rc\r\n" + LENGTH, OK + b"Set-Cookie: a=  b c\r\n" + LENGTH),
        (OK + LENGTH + LENGTH, OK + LENGTH),
        (OK + b"content-length: 2, 02\r\n", OK + LENGTH),
        (b"http/2 200 OK\r\n" + LENGTH, OK + LENGTH),
        (OK + b"A : b\r\ncontent-length\t: 2\r\n", OK + b"A: b\r\n" + LENGTH),
        (OK + b"A: b\r\n\t content-length: 9\r\n" + LENGTH, OK + b"A: b content-length: 9\r\n" + LENGTH),
        (OK + b"no colon\r\nA b: c\r\n: d\r\n" + LENGTH, OK + LENGTH),
        (OK + b"Transfer-Encoding: identity\r\n" + LENGTH, OK + LENGTH),
        (b"\r\nHTTP/1.1  200 OK\nA: b\n" + LENGTH, OK + b"A: b\r\n" + LENGTH),
        (b"HTTP/1.1 103\r\nA : b\r\n\r\nHTTP/1.1 200\r\n" + LENGTH, b"HTTP/1.1 200 \r\n" + LENGTH),
    ],
)
def test_an_odd_head_is_passed_on_clean(rig, sent, clean):
    assert received(rig, sent + b"\r\nok") == clean + b"\r\nok"


@pytest.mark.parametrize(
    "sent",
    [
        OK + b"Content-Length: 1\r\n" + CHUNKED + CHUNKS,
        OK + CHUNKED + b"Content-Length: 99\r\n" + CHUNKS,
        OK + CHUNKED + CHUNKED + CHUNKS,
        OK + CHUNKED + b"\r\n2  \r\nok\r\n0 \r\n\r\n",
        OK + CHUNKED + b"\r\n2 ; a=b c\r\nok\r\n0\r\nno colon\r\n\r\n",
        b"HTTP/1.1 200 OK\nTransfer-Encoding: chunked\n\n2\nok\n0\n\n",
    ],
)
def test_odd_chunks_are_passed_on_clean(rig, sent):
    assert received(rig, sent) == OK + CHUNKED + CHUNKS


@pytest.mark.parametrize("sent", [OK + LENGTH + b"Content-Length: 1\r\n\r\nok", b"SSH-2.0-OpenSSH\r\n"])
def test_what_has_no_one_reading_is_refused(rig, sent):
    answer = received(rig, sent)
    assert answer.startswith(b"HTTP/1.1 502") and b"try again" not in answer


def test_a_connection_is_not_used_again_after_an_odd_head(rig):
    server = rig.serve(API, lambda request: Reply(headers={"A ": "b"}, body=b"ok"))
    connection = rig.http(API)
    assert [ask(connection).content for _ in range(2)] == [b"ok", b"ok"]
    assert server.connections == 2


PIECES = [b"a", b":", b" ", b"\r", b"\n", b"\r\n", b"\0", b",", b"1", b"Content-Length", b"Transfer-Encoding"]


@given(st.lists(st.sampled_from([*PIECES, b"chunked", LENGTH, CHUNKED]), max_size=20).map(b"".join))
def test_a_repaired_head_has_whole_lines_and_one_framing(fields):
    try:
        lines = http1.repaired_head(OK + fields + b"\r\n\r\n").split(b"\r\n")
    except MalformedError:
        return
    assert all(b": " in each and each.decode().isprintable() for each in lines[1:-2])
    assert sum(each.lower().startswith((b"content-length:", b"transfer-encoding:")) for each in lines) <= 1


@given(
    st.lists(st.binary(min_size=1, max_size=20), max_size=4),
    st.sampled_from([b"\n", b"\r\n"]),
    st.integers(1, 30),
)
def test_chunks_are_read_alike_under_any_split(parts, end, size):
    sent = b"".join(b"%X%b%b%b" % (len(each), end, each, end) for each in parts) + end.join(
        [b"0", b"A : b", b"", b""]
    )
    reader = ChunkReader()
    got = [piece for at in range(0, len(sent), size) for piece in reader.feed(sent[at : at + size])]
    assert (b"".join(got), reader.trailers, reader.has_excess) == (b"".join(parts), [(b"a", b"b")], False)


@pytest.mark.parametrize("sent", [b"1\r\nab\r\n", b"-1\r\n", b"\r\n", b"1" * 200_000], ids=range(4))
def test_a_chunk_of_another_length_is_an_error(sent):
    with pytest.raises(MalformedError):
        list(ChunkReader().feed(sent))


def test_an_archive_from_a_secrets_host_arrives_as_it_was_sent(rig):
    server = rig.serve(API)
    rig.secret("key", KEY, API)
    connection = rig.http(API)
    bodies = [(label, pack(text)) for label, pack in PACKERS.items() for text in (b"small", ARCHIVE)]
    bodies += [("gzip", gzip.compress(ARCHIVE) + bytes(512)), ("gzip, aws-chunked", gzip.compress(ARCHIVE))]
    bodies += [("gzip", gzip.compress(ARCHIVE)[:100_000])]
    bodies += [(label, b"hello") for label in ("aws-chunked", "UTF-8", "gzip", "bzip2")]
    for label, body in bodies:
        for sent in (body, [body[:1], body[1:]]):
            server.handler = lambda _, label=label, sent=sent: Reply(200, {"Content-Encoding": label}, sent)
            response = ask(connection)
            assert response.content == body and response.getheader("Content-Encoding") == label
            assert response.getheader("Content-Length") == (str(len(body)) if sent is body else None)


@pytest.mark.parametrize("label", PACKERS)
def test_ranges_of_an_archive_arrive_as_they_were_sent(rig, label):
    server, packed = rig.serve(API), PACKERS[label](ARCHIVE)
    rig.secret("key", KEY, API)
    for start in (0, 70_000):
        headers = {"Content-Encoding": label, "Content-Range": f"bytes {start}-{start + 69_999}/*"}
        reply = Reply(206, headers, packed[start : start + 70_000])
        server.handler = lambda _, reply=reply: reply
        assert rig.fetch(API).content == reply.body


@pytest.mark.parametrize("label", PACKERS)
def test_a_late_secret_ends_the_response_before_its_bytes(rig, label):
    packed, before = PACKERS[label](ARCHIVE + KEY.encode() + ARCHIVE), len(PACKERS[label](ARCHIVE))
    started = threading.Event()

    def pieces():
        for at in range(0, len(packed), 1000):
            yield packed[at : at + 1000]
            assert at < 150_000 or started.wait(20)

    rig.serve(API, lambda request: Reply(headers={"Content-Encoding": label}, body=pieces()))
    rig.secret("key", KEY, API)
    connection = rig.http(API)
    connection.request("GET", "/")
    response, got = connection.getresponse(), b""
    started.set()
    with pytest.raises((http.client.IncompleteRead, OSError)):
        while data := response.read1():
            got += data
    assert packed.startswith(got) and len(got) <= before


@pytest.mark.parametrize("kind", ["text/event-stream", "text/plain"])
def test_a_compressed_stream_is_not_held_back(rig, kind):
    seen = threading.Semaphore(0)

    def events():
        packer = zlib.compressobj(wbits=31)
        for number in range(3):
            yield packer.compress(b"data: %d\n\n" % number) + packer.flush(zlib.Z_SYNC_FLUSH)
            assert seen.acquire(timeout=20)
        yield packer.flush()

    rig.serve(API, lambda _: Reply(headers={"Content-Type": kind, "Content-Encoding": "gzip"}, body=events()))
    rig.secret("key", KEY, API)
    connection = rig.http(API)
    connection.request("GET", "/")
    response = connection.getresponse()
    unpack = zlib.decompressobj(31).decompress if response.getheader("Content-Encoding") else bytes
    for number in range(3):
        assert unpack(response.read1()) == b"data: %d\n\n" % number
        seen.release()
