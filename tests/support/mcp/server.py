"""An MCP server for tests, over stdio. It starts in milliseconds, and misbehaves on request.

Usage: server.py [--modern] [--control FILE] [ANYTHING...]
With --modern it speaks only the 2026 revision. FILE is JSON that is read at each use: {"tools": {name:
description}, "instructions": text, "start": "die" | "hang" | "banner"}.
"""

import itertools
import json
import os
import queue
import signal
import sys
import threading
import time

MODERN = "--modern" in sys.argv
_output = threading.Lock()
_numbers = itertools.count(1)
_answers = {}
seen = {"cancelled": [], "calls": [], "capabilities": None, "subscribed": []}
listeners = []


class RefusalError(Exception):
    pass


class NeedsInputError(Exception):
    pass


def control():
    if "--control" not in sys.argv:
        return {}
    with open(sys.argv[sys.argv.index("--control") + 1]) as file:
        return json.load(file)


def write(line):
    with _output:
        sys.stdout.write(line)
        sys.stdout.flush()


def send(**message):
    write(json.dumps({"jsonrpc": "2.0", **message}) + "\n")


def news(method, **params):
    for meta in [{"_meta": {"io.modelcontextprotocol/subscriptionId": each}} for each in listeners] or [{}]:
        if meta or not MODERN:
            send(method=f"notifications/{method}", params=params | meta)


def ask(call, method, params):
    if MODERN:
        if call.get("requestState") != "asked":
            raise NeedsInputError({"question": {"method": method, "params": params}})
        return call["inputResponses"]["question"]
    number = f"ask-{next(_numbers)}"
    _answers[number] = queue.Queue()
    send(id=number, method=method, params=params)
    answer = _answers[number].get()
    return answer.get("result") or answer["error"]


def echo(call, **arguments):
    return arguments


def introspect(call):
    return {"pid": os.getpid(), "cwd": os.listdir("."), "env": dict(os.environ), "call": call, **seen}


def read(call, path):
    with open(path) as file:
        return file.read()


def store(call, path, text=""):
    with open(path, "w") as file:
        return file.write(text)


def shell(call, script):
    import subprocess

    return subprocess.run(["/bin/sh", "-c", script], capture_output=True, text=True, stdin=-3).stdout


def wait(call, seconds=60):
    progress(call, 1)
    time.sleep(seconds)


def progress(call, steps=3, note="step"):
    for step in range(steps if "progressToken" in call.get("_meta", {}) else 0):
        said = {"progressToken": call["_meta"]["progressToken"], "progress": step, "message": note}
        send(method="notifications/progress", params=said)


def log(call, text="noted"):
    for level in ("debug", "error"):
        send(method="notifications/message", params={"level": level, "data": text})


def announce(call, what="tools/list_changed", **params):
    news(what, **params)


def sample(call):
    message = {"role": "user", "content": {"type": "text", "text": "Name a colour"}}
    return ask(call, "sampling/createMessage", {"messages": [message], "maxTokens": 9})


def elicit(call):
    schema = {"type": "object", "properties": {"size": {"type": "string"}}}
    return ask(call, "elicitation/create", {"message": "Which size?", "requestedSchema": schema})


def roots(call):
    return ask(call, "roots/list", {})


def fail(call, text):
    raise RefusalError(-32602, text)


def die(call, words="out of cheese"):
    print(words, file=sys.stderr, flush=True)
    os._exit(3)


def emit(call, text, times=1):
    for _ in range(times):
        write(text)


def freeze(call):
    signal.raise_signal(signal.SIGSTOP)  # at this thread, or it might answer before the process stops


TOOLS = [
    echo,
    introspect,
    read,
    store,
    shell,
    wait,
    progress,
    log,
    announce,
    sample,
    elicit,
    roots,
    fail,
    die,
]
TOOLS = {tool.__name__: tool for tool in (*TOOLS, emit, freeze)}
RESOURCES = ["notes://public/a", "notes://private/b"]


def list_tools(params):
    described = dict.fromkeys(TOOLS, "A tool for tests") | control().get("tools", {})
    tools = [
        {"name": name, "description": text, "inputSchema": {"type": "object"}}
        for name, text in described.items()
    ]
    if cursors := control().get("cursors"):  # one tool on each page
        page = cursors.index(params["cursor"]) + 1 if "cursor" in params else 0
        if page == len(cursors) and control().get("restarts"):
            page = 0
        tool = {"name": f"t{page}", "inputSchema": {"type": "object"}}
        return {"tools": [tool], "nextCursor": [*cursors, None][page]}
    return {"tools": tools[5:]} if params.get("cursor") else {"tools": tools[:5], "nextCursor": "more"}


def call_tool(params):
    seen["calls"].append(params["name"])
    try:
        value, failed = TOOLS.get(params["name"], echo)(params, **params.get("arguments", {})), False
    except OSError as error:
        value, failed = error.strerror, True
    return {"content": [{"type": "text", "text": json.dumps(value)}], "isError": failed}


def greet(params):
    seen["capabilities"] = params.get("capabilities")
    kinds = {"tools": {}, "prompts": {}, "resources": {"subscribe": True}, "logging": {}, "completions": {}}
    version = {"supportedVersions": ["2026-07-28"]} if MODERN else {"protocolVersion": "2025-06-18"}
    said = {
        "instructions": control().get("instructions", "Be brief"),
        "serverInfo": {"name": "test", "version": "1"},
    }
    return {"capabilities": kinds, **version, **said}


def get_prompt(params):
    return {"messages": [{"role": "user", "content": {"type": "text", "text": params["name"]}}]}


METHODS = {
    "server/discover" if MODERN else "initialize": greet,
    "ping": lambda params: {},
    "logging/setLevel": lambda params: {},
    "tools/list": list_tools,
    "tools/call": call_tool,
    "prompts/list": lambda params: {"prompts": [{"name": "greet"}, {"name": "scold"}]},
    "prompts/get": get_prompt,
    "resources/list": lambda params: {"resources": [{"uri": uri, "name": uri[-1]} for uri in RESOURCES]},
    "resources/templates/list": lambda params: {
        "resourceTemplates": [{"uriTemplate": uri[:-1] + "{name}", "name": "note"} for uri in RESOURCES]
    },
    "resources/read": lambda params: {"contents": [{"uri": params["uri"], "text": "a note"}]},
    "resources/subscribe": lambda params: seen["subscribed"].append(params["uri"]) or {},
    "resources/unsubscribe": lambda params: seen["subscribed"].remove(params["uri"]) or {},
    "completion/complete": lambda params: {"completion": {"values": [params["argument"]["value"] + "is"]}},
}


def serve(number, method, params):
    try:
        if method not in METHODS or (
            MODERN and "io.modelcontextprotocol/protocolVersion" not in params["_meta"]
        ):
            raise RefusalError(-32601, "Method not found")
        send(id=number, result=METHODS[method](params) | ({"resultType": "complete"} if MODERN else {}))
    except NeedsInputError as need:
        send(
            id=number,
            result={"resultType": "input_required", "inputRequests": need.args[0], "requestState": "asked"},
        )
    except RefusalError as refusal:
        send(id=number, error={"code": refusal.args[0], "message": refusal.args[1]})


def main():
    match control().get("start"):
        case "die":
            die(None, "no such database")
        case "hang":
            write("Loading...\n")
            time.sleep(60)
        case "banner":
            write("Test server 1.0\n\n")
    for message in map(json.loads, sys.stdin):
        method, params = message.get("method"), message.get("params", {})
        if method is None:
            _answers[message["id"]].put(message)
        elif method == "notifications/cancelled":
            seen["cancelled"].append(params["requestId"])
        elif method == "subscriptions/listen":
            listeners[:] = [message["id"]]
            news("subscriptions/acknowledged", notifications=params["notifications"])
        elif "id" in message:
            threading.Thread(target=serve, args=(message["id"], method, params), daemon=True).start()


if __name__ == "__main__":
    main()
