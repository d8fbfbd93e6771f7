import json

import pytest
from websockets.sync.client import connect

from sbx.proxy.model_calls import ModelCalls, Question, question_in, question_in_message
from sbx.proxy.service import ProxyService
from tests.support import models
from tests.support.cli import wait_for
from tests.support.upstream import Reply

JSON = {"Content-Type": "application/json"}


def events_of(*answers, is_socket=False):
    found = []
    calls = ModelCalls(lambda event, **details: found.append(details), is_socket)
    for answer in answers:
        calls.ask(Question(True, False))
        for byte in json.dumps(answer).encode():
            calls.feed(bytes([byte]))
        assert calls.is_open != is_socket
        calls.finish()
    return [each["outcome"] for each in found if "outcome" in each], sum(
        each.get("count", 0) for each in found
    )


@pytest.mark.parametrize(
    ("answer", "outcome"),
    [
        ({"stop_reason": "tool_use"}, "tool"),
        ({"finish_reason": "tool_calls"}, "tool"),
        ([{"functionCall": {}}, {"finishReason": "STOP"}], "tool"),
        ({"text": '{"stop_reason": "tool_use"}', "stop_reason": "end_turn"}, "final"),
        ({"finishReason": "STOP"}, "final"),
        ({"type": "error"}, "refused"),
        ({"bytes": "eyJ0eXBlIjoi"}, "unknown"),
    ],
)
def test_an_answer_shows_whether_the_agent_goes_on(answer, outcome):
    assert events_of(answer) == ([outcome], 0)


def test_each_call_on_a_websocket_ends_and_counts_while_it_stays_open():
    end = {"type": "response.completed", "usage": {"input_tokens": 10, "output_tokens": 5}}
    assert events_of([{"type": "function_call"}, end], [end], is_socket=True) == (["tool", "final"], 30)


def test_a_question_is_told_from_a_title_and_from_a_warm_up():
    assert question_in(b'{"tools":[{}],"type":"tool_result"}') == Question(True, True)
    assert question_in(json.dumps({"tools": [], "text": '"tool_result"'}).encode()) == Question(False, False)
    assert question_in_message(b'{"type":"response.create","generate":false}') is None


@pytest.fixture
def events(rig):
    found = []
    rig.gate.emit = lambda event, **details: found.append(details)
    return found


def test_only_a_call_that_generates_is_reported(rig, events):
    model = models.Anthropic(rig.internet)
    rig.rule(model.host)
    body = json.dumps({"messages": [], "stream": True})
    for path in ("/v1/messages/count_tokens", "/api/event_logging/batch", "/v1/messages?beta=true"):
        rig.fetch(model.host, path, JSON, "POST", body)
    model.server.handler = lambda request: Reply(429)
    rig.fetch(model.host, "/v1/messages", JSON, "POST", body)
    wait_for(lambda: not rig.gate.transfers, every=0.01)
    assert sum(each.get("count", 0) for each in events) == 15
    assert [each for each in events if "count" not in each] == [
        *({"has_results": False}, {"outcome": "text", "status": None}),
        *({"has_results": False}, {"outcome": "refused", "status": 429}),
    ]


def test_a_model_socket_keeps_nothing_awake_between_its_calls(rig, events):
    model = models.OpenAI(rig.internet)
    rig.rule(model.host)
    with connect(f"ws://{model.host}/v1/responses", sock=rig.socket(model.host)) as socket:
        socket.send(json.dumps({"type": "response.create", "tools": [{}]}))
        wait_for(lambda: "response.completed" in socket.recv(60), every=0)
        assert events[-1] == {"outcome": "final", "status": None}
        assert rig.gate.transfers and not rig.context.service(ProxyService).busy()
