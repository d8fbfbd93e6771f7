"""What counts as a destination in a request to a model, and what agents send without naming any."""

import json

import pytest

from sbx.http.messages import MalformedError
from sbx.http.names import Host
from sbx.policy.decision import Request
from sbx.proxy import frames
from sbx.proxy.fetches import Fetch
from sbx.proxy.models import fetches_in, fetches_in_message
from tests.support.provider import image, says

URL = "https://example.test/page"
# What a tool of the client's may take or return.
DATA = {"url": URL, "URL": URL, "größe": 1, "tools": [{"type": "web_fetch"}], "network": True}


def found(request):
    return fetches_in_message(json.dumps(request).encode())


def parts(*each):
    return {"contents": [{"parts": list(each)}]}


@pytest.mark.parametrize(
    "request_",
    [
        says({"type": "text", "text": URL}, system=URL, metadata=DATA),
        says({"type": "tool_use", "input": DATA}, {"type": "tool_result", "content": URL}),
        says({"type": "image", "source": {"type": "base64", "data": "/9j/4AAQ+w=="}}),
        says({"type": "document", "source": {"type": "text", "data": URL}}),
        says({"type": "web_search_tool_result", "content": [{"type": "web_search_result", "url": URL}]}),
        says({"type": "text", "text": "a", "citations": [{"url": URL}]}),
        says(tools=[{"name": "WebFetch", "input_schema": {"properties": DATA}}]),
        says(tools=[{"type": "web_search_20250305", "name": "web_search", "allowed_domains": ["a.test"]}]),
        says(tools=[{"type": "code_execution_20250825", "name": "code_execution"}]),
        says({"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}),
        says(tools=[{"type": "function", "function": {"name": "a", "parameters": DATA}}]),
        {"tools": [{"type": "namespace", "tools": [{"type": "function", "parameters": DATA}]}]},
        {"tools": [{"type": "web_search"}, {"type": "code_interpreter", "container": {"type": "auto"}}]},
        {"input": [{"type": "web_search_call", "action": {"type": "open_page", "url": URL}}]},
        {
            "input": [
                {"type": "function_call", "arguments": URL},
                {"type": "function_call_output", "output": URL},
            ]
        },
        {"commands": {"open": [{"ref_id": "turn0search1"}], "search_query": [{"q": URL}]}},
        parts({"functionCall": {"args": DATA}}, {"functionResponse": {"response": DATA}}),
        parts({"fileData": {"fileUri": "https://generativelanguage.googleapis.com/v1beta/files/a1"}}),
        {"request": {"tools": [{"googleSearch": {}}, {"functionDeclarations": [{"parameters": DATA}]}]}},
        {"toolConfig": {"tools": [{"toolSpec": {"name": "a", "inputSchema": {"json": DATA}}}]}},
    ],
)
def test_prose_inline_media_search_and_the_clients_own_tools_are_no_destination(request_):
    assert found(request_) == []


@pytest.mark.parametrize(
    ("request_", "expected"),
    [
        (says(image("example.test/page")), Fetch("url", "example.test/page")),
        (says({"image": {"source": {"s3Location": {"uri": "s3://b/k"}}}}), Fetch("url", "s3://b/k")),
        (parts({"functionResponse": {"parts": [{"fileData": {"fileUri": URL}}]}}), Fetch("url", URL)),
        ({"input": [{"type": "function_call_output", "output": [{"image_url": URL}]}]}, Fetch("url", URL)),
        ({"a_field_of_tomorrow": URL}, Fetch("url", URL)),
        ({"api_base": URL}, Fetch("url", URL, "POST")),
        ({"parameters": {"storageUri": "gs://b/k"}}, Fetch("url", "gs://b/k", "PUT")),
    ],
)
def test_rarer_destinations(request_, expected):
    assert found(request_) == [expected]


def test_an_upload_passes_and_its_other_fields_are_read():
    def read(*fields):
        body = b"".join(b"--b\r\nContent-Disposition: form-data; %b\r\n\r\n%b\r\n" % each for each in fields)
        request = Request(Host("a.test"), 443, "POST", "/", True, "multipart/form-data; boundary=b", None)
        return fetches_in(request, body + b"--b--\r\n", b"")

    upload = (b'name="image[]"; filename="a.png"', b"\x89PNG\r\n\xff"), (b'name="prompt"', b"{a cat")
    assert read(*upload) == []
    assert read(*upload, (b'name="mask"', b'{"image_url": "%b"}' % URL.encode())) == [Fetch("url", URL)]
    with pytest.raises(MalformedError, match="headers"):
        read((b"name*=utf-8''image_url", URL.encode()))


@pytest.mark.parametrize(
    ("content", "why"),
    [
        (b'{"a":' + b"[" * 100 + b"]" * 100 + b"}", "nested"),
        (b'{"a":' + b"[" * 100_000, "nested"),
        (b'{"a":[' + b"0," * 1_000_000 + b"0]}", "commas"),
        (json.dumps({"urls": [f"{URL}{n}" for n in range(1001)]}).encode(), "places"),
        ('{"tool\u017f": []}'.encode(), "no model's API has"),  # Go reads this as "tools"
        (b'{"tools": [{"name": "a", "Type": "web_fetch"}]}', "misspells"),
    ],
    ids=range(6),
)
def test_what_cannot_be_read_safely_is_refused(content, why):
    with pytest.raises(MalformedError, match=why):
        fetches_in_message(content)


@pytest.mark.parametrize(
    "data",
    [
        b"\xc1\x82\0\0\0\0{}",  # compressed
        b"\x81\x02{}",  # unmasked
        b"\x80\x82\0\0\0\0{}",  # continues nothing
        b"\x01\x81\0\0\0\0{\x81\x81\0\0\0\0}",  # starts within another
        b"\x81\xff" + (1 << 40).to_bytes(8) + bytes(4),
        b"\x01\xb2" + bytes(54) + b"\x80\xb2" + bytes(54),  # over the limit only together
    ],
)
def test_a_frame_that_cannot_be_checked_is_refused(data):
    reader = frames.MessageReader(100)
    reader.feed(data)
    with pytest.raises(MalformedError):
        reader.take()
