"""Stand-ins for the model APIs, good enough for the real agents.

    model = Anthropic(internet)
    model.script = [shell("echo hi > note.txt"), ("mcp__files__read_text_file", {"path": "/a"})]
    ... run the agent ...
    assert "hi" in model.results[1]

Agents make side calls, so each reply follows from its request: the first step of the script that has no
result in the conversation yet, and `answer` after the last, or when the request offers no shell tool.
"""

import gzip
import json

import zstandard
from websockets.frames import Opcode
from websockets.server import ServerProtocol

from tests.support.upstream import Reply

SHELL = object()
_SHELLS = ("Bash", "bash", "shell", "developer__shell", "run_shell_command", "Execute")


def shell(command):
    """A step for whatever the agent calls its shell tool."""
    return SHELL, {"command": command}


def _body(request):
    unpack = {"gzip": gzip.decompress, "zstd": zstandard.ZstdDecompressor().decompressobj().decompress}
    return json.loads(unpack.get(request.headers["Content-Encoding"], bytes)(request.body))


def _json(value):
    return Reply(headers={"Content-Type": "application/json"}, body=json.dumps(value).encode())


def _events(events, named=False, end=b""):
    lines = [
        (f"event: {each['type']}\n" if named else "").encode() + f"data: {json.dumps(each)}\n\n".encode()
        for each in events
    ]
    return Reply(headers={"Content-Type": "text/event-stream"}, body=[*lines, end])


def _text(content):
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content or [])


class Model:
    host = ""
    key_header = "Authorization"

    def __init__(self, internet):
        self.script = []
        self.answer = "All done."
        # From the latest request that offered tools: their names, the results so far, and all of it as JSON.
        self.tools, self.results, self.conversation = [], [], ""
        self.server = internet.serve(self.host, self.handle)

    @property
    def keys(self):
        """Every credential that arrived, without its scheme."""
        values = [request.headers[self.key_header] for request in self.server.requests]
        return {value.split()[-1] for value in values if value}

    def step(self, body, tools, results, shells):
        """The next call as (id, tool, arguments), or None when it is time to answer."""
        shell_tool = next((name for name in tools if name in shells), None)
        if shell_tool is None:
            return None
        self.tools, self.results, self.conversation = tools, results, json.dumps(body)
        if len(results) >= len(self.script):
            return None
        tool, arguments = self.script[len(results)]
        return f"call_{len(results)}", shell_tool if tool is SHELL else tool, arguments


class Anthropic(Model):
    host = "api.anthropic.com"
    key_header = "x-api-key"

    def handle(self, request):
        if request.path == "/v1/messages/count_tokens":
            return _json({"input_tokens": 10})
        if request.path == "/api/web/domain_info":
            return _json({"can_fetch": True})
        if request.method != "POST" or not request.path.endswith(("/v1/messages", "awPredict")):
            return Reply(404)
        body = {"model": "claude"} | _body(request)
        blocks = [
            part for each in body["messages"] if isinstance(each["content"], list) for part in each["content"]
        ]
        results = [_text(block.get("content")) for block in blocks if block["type"] == "tool_result"]
        call = self.step(body, [tool["name"] for tool in body.get("tools", [])], results, _SHELLS)
        if call:
            arguments = call[2] | ({"description": "Run it"} if call[1] == "bash" else {})
            block = {"type": "tool_use", "id": call[0], "name": call[1], "input": arguments}
            start, delta = (
                block | {"input": {}},
                {"type": "input_json_delta", "partial_json": json.dumps(arguments)},
            )
        else:
            block = {"type": "text", "text": self.answer}
            start, delta = block | {"text": ""}, {"type": "text_delta", "text": self.answer}
        stop = {"stop_reason": "tool_use" if call else "end_turn", "stop_sequence": None}
        usage = {"input_tokens": 10, "output_tokens": 5}
        message = {"id": f"msg_{len(self.server.requests)}", "type": "message", "role": "assistant"}
        message |= {"model": body["model"], "usage": usage}
        if not body.get("stream"):
            return _json(message | stop | {"content": [block]})
        events = [
            {"type": "message_start", "message": message | {"content": [], "stop_reason": None}},
            {"type": "content_block_start", "index": 0, "content_block": start},
            {"type": "content_block_delta", "index": 0, "delta": delta},
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": stop, "usage": usage},
            {"type": "message_stop"},
        ]
        return _events(events, named=True)


class OpenAI(Model):
    """The Responses API, over WebSocket or server-sent events."""

    host = "api.openai.com"

    def __init__(self, internet):
        super().__init__(internet)
        self._earlier = {}

    def handle(self, request):
        if request.path.endswith("/alpha/search"):
            return _json({"output": "Found on the web"})
        if not request.path.endswith("/v1/responses"):
            return Reply(404)
        if request.method == "POST":
            return _events(self._respond(_body(request)), named=True)
        protocol = ServerProtocol(max_size=None)
        head = "".join(f"{name}: {value}\r\n" for name, value in request.headers.items())
        protocol.receive_data(f"GET {request.target} HTTP/1.1\r\n{head}\r\n".encode())
        protocol.send_response(protocol.accept(protocol.events_received()[0]))
        message = b""
        while True:
            request.connection.wfile.write(b"".join(protocol.data_to_send()))
            if protocol.close_expected() or not (data := request.connection.rfile.read1(1 << 16)):
                return None
            protocol.receive_data(data)
            for frame in protocol.events_received():
                if frame.opcode not in (Opcode.TEXT, Opcode.CONT):
                    continue
                message += frame.data
                if frame.fin:
                    for event in self._respond(json.loads(message)):
                        protocol.send_text(json.dumps(event).encode())
                    message = b""

    def _respond(self, body):
        items = self._earlier.get(body.get("previous_response_id"), []) + body.get("input", [])
        response = {"id": f"resp_{len(self._earlier)}", "status": "completed"}
        self._earlier[response["id"]] = items
        offered = [tool for holder in (body, *items) for tool in holder.get("tools") or []]
        tools = [inner.get("name") for tool in offered for inner in tool.get("tools", [tool])]
        results = [_text(item["output"]) for item in items if item.get("type", "").endswith("_call_output")]
        call = self.step(body | {"input": items}, tools, results, ("exec", "exec_command"))
        if not call:
            content = [{"type": "output_text", "text": self.answer}]
            item = {"type": "message", "id": "msg_0", "role": "assistant", "content": content}
        elif "command" not in call[2]:
            script = f"text(await tools.{call[1]}({json.dumps(call[2])}))"
            item = {"type": "custom_tool_call", "call_id": call[0], "name": "exec", "input": script}
        else:
            arguments = json.dumps({"cmd": call[2]["command"], "login": False, "yield_time_ms": 30000})
            item = {"call_id": call[0], "name": call[1]} | (
                {"type": "custom_tool_call", "input": f"text((await tools.exec_command({arguments})).output)"}
                if call[1] == "exec"
                else {"type": "function_call", "arguments": arguments}
            )
        yield {"type": "response.created", "response": response | {"status": "in_progress"}}
        if body.get("generate") is not False:
            yield {"type": "response.output_item.added", "output_index": 0, "item": item}
            yield {"type": "response.output_item.done", "output_index": 0, "item": item}
        usage = {"input_tokens": 10, "output_tokens": 5, "total_tokens": 15}
        yield {"type": "response.completed", "response": response | {"usage": usage}}


class Gemini(Model):
    host = "generativelanguage.googleapis.com"
    key_header = "x-goog-api-key"

    def handle(self, request):
        action = request.path.rpartition(":")[2]
        if action == "countTokens":
            return _json({"totalTokens": 10})
        if action == "generateContent":
            routing = {
                "reasoning": "",
                "model_choice": "flash",
                "complexity_reasoning": "",
                "complexity_score": 1,
            }
            return _json(self._candidate({"text": json.dumps(routing | {"next_speaker": "user"})}))
        if action != "streamGenerateContent":
            return Reply(404)
        body = _body(request)
        tools = [
            each["name"] for tool in body.get("tools", []) for each in tool.get("functionDeclarations", [])
        ]
        parts = [part for content in body["contents"] for part in content["parts"]]
        results = [
            json.dumps(part["functionResponse"]["response"]) for part in parts if "functionResponse" in part
        ]
        call = self.step(body, tools, results, ("run_shell_command",))
        part = {"functionCall": {"name": call[1], "args": call[2]}} if call else {"text": self.answer}
        return _events([self._candidate(part)])

    def _candidate(self, part):
        return {
            "candidates": [
                {"content": {"role": "model", "parts": [part]}, "finishReason": "STOP", "index": 0}
            ],
            "usageMetadata": {"promptTokenCount": 10, "candidatesTokenCount": 5, "totalTokenCount": 15},
        }


class Copilot(Model):
    host = "api.individual.githubcopilot.com"
    # Copilot ignores models that it knows to be retired.
    name = "kimi-k3"

    def __init__(self, internet):
        super().__init__(internet)
        self.github = internet.serve("api.github.com", self._account)

    def _account(self, request):
        if request.path != "/copilot_internal/user":
            return Reply(404)
        user = {"login": "someone", "copilot_plan": "individual", "chat_enabled": True, "cli_enabled": True}
        user["is_mcp_enabled"] = True
        return _json(user | {"endpoints": {"api": f"https://{self.host}"}})

    def handle(self, request):
        if request.path == "/models":
            limits = {
                "max_context_window_tokens": 128000,
                "max_prompt_tokens": 100000,
                "max_output_tokens": 16000,
            }
            supports = {"tool_calls": True, "streaming": True}
            model = {"id": self.name, "name": self.name, "vendor": "Mock", "model_picker_enabled": True}
            model |= {"object": "model", "version": self.name, "preview": False, "is_chat_fallback": True}
            model["billing"] = {"is_premium": False, "multiplier": 0}
            model |= {"is_chat_default": True, "policy": {"state": "enabled"}}
            model["supported_endpoints"] = ["/chat/completions"]
            model["capabilities"] = {
                "type": "chat",
                "object": "model_capabilities",
                "tokenizer": "o200k_base",
                "family": self.name,
                "limits": limits,
                "supports": supports,
            }
            return _json({"object": "list", "data": [model]})
        if not request.path.endswith("/chat/completions"):
            return Reply(404)
        body = _body(request)
        tools = [tool.get("function", {}).get("name") for tool in body.get("tools", [])]
        results = [_text(message["content"]) for message in body["messages"] if message["role"] == "tool"]
        message = {"role": "assistant", "content": self.answer}
        if call := self.step(body, tools, results, _SHELLS):
            function = {
                "name": call[1],
                "arguments": json.dumps(call[2] | ({"description": "Run it"} if call[1] == "bash" else {})),
            }
            calls = [{"index": 0, "id": call[0], "type": "function", "function": function}]
            message |= {"content": None, "tool_calls": calls}
        choice = {"index": 0, "finish_reason": "tool_calls" if call else "stop"}
        usage = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}
        reply = {"id": "chat_0", "created": 0, "model": body["model"], "usage": usage}
        if not body.get("stream"):
            return _json(reply | {"object": "chat.completion", "choices": [choice | {"message": message}]})
        chunk = reply | {"object": "chat.completion.chunk", "choices": [choice | {"delta": message}]}
        return _events([chunk], end=b"data: [DONE]\n\n")


class ChatCompletions(Copilot):
    host = "api.openai.com"
    __init__ = Model.__init__
