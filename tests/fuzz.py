"""What scripts/fuzz runs. The first byte of an input picks the target."""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["sbx"]):
    from sbx.channel import frames, packets
    from tests.support import hostile

TARGETS = (hostile.feed_frames, hostile.answer_calls, hostile.open_stream)
_EXIT = b'{"status":0,"reason":"exit","peak_memory":1,"cpu_seconds":0.5}'
_SESSION = (
    b'{"id":"0123abcd","label":"","argv":["a"],"user":"u","started":1,"terminal":true,"attached":false,'
)
SEEDS = (
    b"\0" + frames.encode(frames.OPEN, 2, b"{}") + frames.encode(frames.DATA, 2, b"data"),
    b"\0" + frames.encode(frames.CREDIT, 1, b"\0\0\1\0") + frames.encode(frames.EOF, 3),
    b"\1" + _EXIT,
    b"\1[" + _SESSION + b'"exit":' + _EXIT + b"}]",
    b'\1{"a":"YQ==","b":null}',
    b"\1" + packets.encode(packets.ERROR, b'{"message":"no"}'),
    b"\1" + packets.encode(packets.STDOUT, b"out") + packets.encode(packets.EXIT, _EXIT),
    b'\2{"host":"example.test","port":443}',
)


def one_input(data):
    if data:
        TARGETS[data[0] % len(TARGETS)](data[1:])


with tempfile.TemporaryDirectory() as corpus:
    for number, seed in enumerate(SEEDS):
        Path(corpus, str(number)).write_bytes(seed)
    atheris.Setup([*sys.argv, corpus], one_input)
    atheris.Fuzz()
