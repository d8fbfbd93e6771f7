import socket
import struct

from hypothesis import given
from hypothesis import strategies as st

from sbx.guest.network import Names


def question(name, kind=1):
    labels = b"".join(bytes([len(label)]) + label.encode() for label in name.split("."))
    return struct.pack("!6H", 7, 0x0100, 1, 0, 0, 0) + labels + struct.pack("!BHH", 0, kind, 1)


def test_a_name_keeps_its_address_over_a_restart(tmp_path):
    names = Names(tmp_path / "names")
    names.reply(question("first.test"))
    address = socket.inet_ntoa(names.reply(question("Example.TEST"))[-4:])
    assert Names(tmp_path / "names").name_of(address) == "example.test"


def test_a_bare_word_does_not_exist_and_other_kinds_have_no_records(tmp_path):
    names = Names(tmp_path / "names")
    assert struct.unpack_from("!4H", names.reply(question("db")))[1] & 15 == 3
    _, flags, _, records = struct.unpack_from("!4H", names.reply(question("example.test", kind=28)))
    assert (flags & 15, records) == (0, 0)


def test_junk_gets_its_own_id_back_or_no_answer(tmp_path):
    names = Names(tmp_path / "names")

    @given(st.binary(max_size=40))
    def ask(query):
        assert (names.reply(query) or query)[:2] == query[:2]

    ask()


def test_names_below_localhost_are_the_guests_own(tmp_path):
    assert socket.inet_ntoa(Names(tmp_path / "names").reply(question("App.localhost"))[-4:]) == "127.0.0.1"
