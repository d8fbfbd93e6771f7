"""A server, on the official SDK, with the tools, resources and prompts that the conformance suite expects.

Usage: conformant.py FD   It serves HTTP on that listening socket.
"""

import asyncio
import json
import sys
import warnings

import mcp_types as types
import uvicorn
from mcp.server.lowlevel import Server


def text(words):
    return {"type": "text", "text": words}


def embedded(uri):
    return {"type": "resource", "resource": {"uri": uri, "mimeType": "text/plain", "text": "Embedded"}}


def titled(count):
    return [{"const": f"value{number}", "title": f"Choice {number}"} for number in range(1, count + 1)]


IMAGE = {"type": "image", "data": "iVBORw0KGgo=", "mimeType": "image/png"}
CHOICE = {"type": "string", "enum": ["option1", "option2", "option3"]}
CONTENTS = {
    "test_simple_text": [text("Simple")],
    "test_image_content": [IMAGE],
    "test_audio_content": [{"type": "audio", "data": "UklGRg==", "mimeType": "audio/wav"}],
    "test_embedded_resource": [embedded("test://embedded-resource")],
    "test_multiple_content_types": [text("Mixed"), IMAGE, embedded("test://mixed-content-resource")],
    "test_error_handling": [text("It failed, as it should")],
}
FORMS = {
    "test_elicitation": {"username": {"type": "string"}, "email": {"type": "string"}},
    "test_elicitation_sep1034_defaults": {
        "name": {"type": "string", "default": "John Doe"},
        "age": {"type": "integer", "default": 30},
        "score": {"type": "number", "default": 95.5},
        "status": {"type": "string", "enum": ["active", "inactive", "pending"], "default": "active"},
        "verified": {"type": "boolean", "default": True},
    },
    "test_elicitation_sep1330_enums": {
        "untitledSingle": CHOICE,
        "titledSingle": {"type": "string", "oneOf": titled(3)},
        "legacyEnum": {"type": "string", "enum": ["opt1", "opt2", "opt3"], "enumNames": ["A", "B", "C"]},
        "untitledMulti": {"type": "array", "items": CHOICE},
        "titledMulti": {"type": "array", "items": {"anyOf": titled(3)}},
    },
}
SCHEMAS = {
    "json_schema_2020_12_tool": {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "$defs": {"address": {"type": "object"}},
        "properties": {"address": {"$ref": "#/$defs/address"}},
        "additionalProperties": False,
    }
}
OTHERS = ("test_tool_with_logging", "test_tool_with_progress", "test_sampling", "test_reconnection")
PROMPTS = {
    "test_simple_prompt": lambda given: [text("Simple")],
    "test_prompt_with_arguments": lambda given: [text(f"Given {given}")],
    "test_prompt_with_embedded_resource": lambda given: [embedded(given["resourceUri"]), text("Read it")],
    "test_prompt_with_image": lambda given: [IMAGE, text("Look at it")],
}


async def call_tool(context):
    name, session, related = context.params["name"], context.session, context.request_id
    said = "Done"
    for step in range(3 if name.startswith("test_tool_with_") else 0):
        if name.endswith("logging"):
            await session.send_log_message("info", f"Step {step}", related_request_id=related)
        else:
            await session.report_progress(step * 50, 100)
        await asyncio.sleep(0.05)
    if name == "test_sampling":
        message = types.SamplingMessage(role="user", content=text(context.params["arguments"]["prompt"]))
        said = str(await session.create_message([message], max_tokens=100, related_request_id=related))
    if name in FORMS:
        schema = {"type": "object", "properties": FORMS[name]}
        said = str(await session.elicit_form("Fill this in", schema, related_request_id=related))
    return {"content": CONTENTS.get(name, [text(said)]), "isError": name == "test_error_handling"}


def list_tools(params):
    schemas = {name: {} for name in (*CONTENTS, *FORMS, *OTHERS)} | SCHEMAS
    return {
        "tools": [
            {"name": name, "description": name, "inputSchema": {"type": "object", **schema}}
            for name, schema in schemas.items()
        ]
    }


def read_resource(params):
    uri = params["uri"]
    content = {"blob": IMAGE["data"], "mimeType": "image/png"} if "binary" in uri else {}
    return {"contents": [{"uri": uri, **(content or {"text": json.dumps(uri), "mimeType": "text/plain"})}]}


def get_prompt(params):
    contents = PROMPTS[params["name"]](params.get("arguments"))
    return {"messages": [{"role": "user", "content": content} for content in contents]}


ANSWERS = {
    "tools/list": list_tools,
    "resources/list": lambda params: {
        "resources": [{"uri": "test://static-text", "name": "text", "description": "Text"}]
    },
    "resources/read": read_resource,
    "resources/subscribe": lambda params: {},
    "resources/unsubscribe": lambda params: {},
    "prompts/list": lambda params: {"prompts": [{"name": name, "description": name} for name in PROMPTS]},
    "prompts/get": get_prompt,
    "completion/complete": lambda params: {"completion": {"values": ["paris"]}},
    "logging/setLevel": lambda params: {},
}


async def handle(context, _):
    if context.method == "tools/call":
        return await call_tool(context)
    return ANSWERS[context.method](context.params)


async def main():
    server = Server("conformant", version="1")
    for method in ("tools/call", *ANSWERS):
        server.add_request_handler(method, types.RequestParams, handle)
    config = uvicorn.Config(server.streamable_http_app(), fd=int(sys.argv[1]), log_level="critical")
    await uvicorn.Server(config).serve()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    asyncio.run(main())
