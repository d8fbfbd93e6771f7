import socket

import pytest

from sbx.remote import connection
from sbx.remote.connection import Connection


@pytest.fixture(autouse=True)
def quick_beats(monkeypatch):
    monkeypatch.setattr(connection, "BEAT", 0.1)


def test_a_side_that_falls_silent_is_given_up():
    ours, theirs = socket.socketpair()
    client = Connection(ours)
    with theirs, client.open({"op": "call"}) as stream:
        theirs.sendall(b"Welcome!\n" + connection.MARKER)
        assert client.ended.wait(60) and stream.recv(1) == b""
    with client.open({"op": "call"}) as late:
        assert late.recv(1) == b""


def test_a_stream_that_nobody_reads_holds_up_no_other():
    ours, theirs = socket.socketpair()
    accepted = []

    def handle(stream, header):
        accepted.append(stream)
        stream.sendall(header["op"].encode())

    server, client = Connection(theirs, handle), Connection(ours)
    with client.open({"op": "first"}) as stuck:
        stuck.settimeout(0.3)
        with pytest.raises(TimeoutError):
            stuck.sendall(bytes(64 << 20))
        with client.open({"op": "second"}) as other:
            assert other.recv(10) == b"second"
    client.close()
    assert server.ended.wait(60)
    for each in accepted:
        each.close()
