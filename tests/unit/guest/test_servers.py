"""Finding servers, among processes that the test starts."""

import contextlib
import socket
import subprocess
import sys

from sbx.guest import servers

LISTEN = """
import socket, sys
open("/proc/self/comm", "w").write(sys.argv[2])
server = socket.create_server((sys.argv[1], 0))
print(server.getsockname()[1], flush=True)
server.accept()
"""


def test_web_servers_are_told_from_others_without_a_connection():
    with contextlib.ExitStack() as stack:
        children = []

        def listen(*args):
            child = subprocess.Popen([sys.executable, "-c", LISTEN, *args], stdout=subprocess.PIPE)
            stack.enter_context(child)
            stack.callback(child.kill)
            children.append(child)
            return int(child.stdout.readline())

        web = {listen("127.0.0.1", "node"), listen("127.0.0.1", "docker-proxy", "-container-port", "80")}
        others = {
            listen("127.0.0.1", "postgres"),
            listen("127.0.0.1", "docker-proxy", "-container-port", "5432"),
            listen("127.0.0.11", "node"),
            stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1],
        }
        assert set(servers.web_ports()) & (web | others) == web
        assert all(each.poll() is None for each in children)
