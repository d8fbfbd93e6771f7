import socket

import pytest

from sbx.base.values import Port, parse_port
from tests.support.inline import cli, stopped_sandbox

pytestmark = pytest.mark.usefixtures("folders")


def listed():
    return [(each["host_port"], each["guest_port"]) for each in cli("port", "ls", "--json").json]


@pytest.mark.parametrize(
    ("text", "port"),
    [
        ("3000", Port("127.0.0.1", 3000, 3000)),
        (" 8080:80/TCP ", Port("127.0.0.1", 8080, 80)),
        (":80", Port("127.0.0.1", 0, 80)),
        ("localhost:8080:80", Port("127.0.0.1", 8080, 80)),
        ("0.0.0.0::80", Port("0.0.0.0", 0, 80)),
        ("[::1]:8080:80", Port("::1", 8080, 80)),
    ],
)
def test_ports_are_written_as_for_docker(text, port):
    assert parse_port(text) == port


@pytest.mark.parametrize(
    "text", ["", "0", "65536", "70000:80", "http", "53/udp", "a.test:1:2", "1:2:3:4", "٨٠"]
)
def test_what_is_no_port_is_refused(text):
    assert cli("port", "publish", text, status=2).err.count("\n") == 2


def test_a_port_may_be_published_ahead_of_the_sandbox_and_only_once():
    said = cli("port", "publish", "0:80").out
    [(host_port, _)] = listed()
    assert said == f"127.0.0.1:{host_port} -> 80\n"
    assert cli("port", "publish", "0:80", f"{host_port}:80").out == said
    assert "already leads to port 80" in cli("port", "publish", f"{host_port}:81", status=1).err


def test_a_taken_port_is_a_clear_error_and_nothing_is_published():
    stopped_sandbox()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        number = taken.getsockname()[1]
        said = cli("port", "publish", "0:81", f"{number}:80", status=1).err
    assert said.startswith(f"error: 127.0.0.1:{number} is already in use on the host\nhint:  publish it on")
    assert listed() == []


@pytest.mark.parametrize("form", ["{host}", "80", "{host}:80", "127.0.0.1:{host}:80"])
def test_unpublish_takes_either_side(form):
    cli("port", "publish", "0:80", "0:81")
    first, second = listed()
    assert "82 is not published" in cli("port", "unpublish", "80", "82", status=1).err
    cli("port", "unpublish", form.format(host=first[0]))
    assert listed() == [second]
