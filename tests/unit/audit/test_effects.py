from sbx.audit import operations, reader
from sbx.audit.chain import Trail
from sbx.audit.reader import not_undone
from sbx.cli.log import effect_lines


def send(log, method, path, finished=True, decision="allow", **more):
    number = log.record(
        "egress", decision=decision, host="a.test", port=443, method=method, path=path, **more
    )
    if finished:
        log.record("egress-result", request=number, status=200)


def test_a_rollback_lists_what_went_out_since_its_snapshot(log):
    send(log, "POST", "/before")
    log.record("snapshot", id="s1", label="good")
    send(log, "GET", "/read")
    send(log, "POST", "/r/git-upload-pack")
    send(log, "POST", "/refused", decision="deny", finished=False)
    send(log, "GET", "/me", secrets=["key"])
    send(log, "POST", "/orders")
    send(log, "POST", "/orders", finished=False)
    log.record("mcp-result", request=log.record("mcp", decision="allow", server="mail", tool="send"))
    rollback = log.record("rollback", snapshot="s1")
    assert effect_lines(not_undone("abc", "s1")) == [
        "GET a.test:443/me with key",
        "POST a.test:443/orders (2 times), outcome of 1 unknown",
        "MCP call mail.send",
    ]
    send(log, "POST", "/after")
    assert len(reader.not_undone("abc", "s1", rollback)) == 3
    assert [each["path"] for each in operations.unfinished(Trail(id="abc", name="shop"))] == ["/orders"]


def test_nothing_is_said_when_nothing_went_out(log):
    log.record("snapshot", id="s1", label="good")
    send(log, "GET", "/read")
    assert not_undone("abc", "s1") == []
