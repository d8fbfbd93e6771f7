"""The CPU time of a request to a model, beside the same request to another host, which is not read.

The client, the proxy and the server are in this process. There is no VM.
"""

import contextlib
import json
import os
import time

from tests.support.cli import Sbx, using
from tests.support.proxy import Rig, ask
from tests.support.upstream import Reply

HOSTS = ("api.anthropic.com", "api.example.test")


def conversation(turns, pictures=0):
    source = 'def total(cart):\n    return sum(each["price"] for each in cart)\n' * 30
    call = {"type": "tool_use", "id": "call", "name": "Read", "input": {"file_path": "/shop/cart.py"}}
    result = {"type": "tool_result", "tool_use_id": "call", "content": [{"type": "text", "text": source}]}
    picture = {"type": "image", "source": {"type": "base64", "data": os.urandom(1 << 19).hex()}}
    messages = [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}] * turns
    return json.dumps({"messages": [*messages, {"role": "user", "content": [picture] * pictures}]}).encode()


def measure(report):
    with contextlib.ExitStack() as stack:
        sbx = Sbx()
        stack.callback(sbx.destroy)
        stack.enter_context(using(sbx))
        rig = stack.enter_context(Rig(sbx))
        servers = [rig.serve(host, lambda _: Reply()) for host in HOSTS]
        connections = [rig.http(host) for host in HOSTS]

        def cpu_time(connection, body):
            began = time.process_time()
            response = ask(connection, "/v1/messages", {"Content-Type": "application/json"}, "POST", body)
            assert response.status == 200, response.content
            return time.process_time() - began

        for name, body, rounds in (
            ("2 KB", conversation(1), 300),
            ("1 MB, 430 turns", conversation(430), 50),
            ("22 MB, with 20 images", conversation(430, 20), 10),
        ):
            samples = []
            for _ in range(1 + rounds):
                samples.append([cpu_time(each, body) for each in connections])
                for server in servers:
                    server.requests.clear()
            read, unread = map(list, zip(*samples[1:], strict=True))
            report.compare(f"A request to a model, {name}", read, "to another host", unread)
