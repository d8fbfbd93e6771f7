"""What a task over ssh has of its project's sandboxes, with a real sshd and no machine."""

import pytest

from sbx.mcp.grants import McpGrant, McpGrants, load_grants
from sbx.remote import inheritance, mirror, served, stubs
from sbx.remote import operations as remote
from sbx.remote.connection import place_of
from sbx.sandbox import store
from sbx.sandbox.record import TaskRef
from sbx.secrets import grants
from tests.support.cli import Sbx, using
from tests.support.inline import cli, stopped_sandbox
from tests.support.remote import HOST, serving

SECRET = ("secret", "set", "key", "--host", "a.test", "--command", "echo made-up-value")


@pytest.fixture
def box(sbx):
    made = Sbx()
    with serving(made, sbx) as made.wire, using(sbx):
        yield made
        for stub in store.stubs():
            stubs.forget(stub)
        remote.host_at(HOST).close()
    made.destroy()


def make_there(box, folder, name, task=None):
    """Returns the record there, and its stub."""
    planned, server = store.planned_for(folder, task), remote.host_at(HOST).server(None)
    mirror.send_settings(server, planned)
    copy = box.top / "data/sbx-clients" / place_of(folder)
    if task:
        inheritance.prepare(remote.host_at(HOST), server, task)
    with using(box):
        made = stopped_sandbox(name, project=str(copy), task=task, primary=not task)
    return made, stubs.record(HOST, server.call(served.describe, name), (), planned)


def reaches(host):
    return cli("--host", HOST, "policy", "check", "-n", "t", f"https://{host}/", status=None).status == 0


@pytest.mark.parametrize("where", ["local", pytest.param(HOST, marks=pytest.mark.slow)])
def test_what_the_project_loses_a_task_elsewhere_loses_too(sbx, box, where):
    def for_project(*words):
        cli("--host", where, *words)

    own, own_here = (stopped_sandbox(),) * 2 if where == "local" else make_there(box, sbx.project, "shop")
    for_project("policy", "allow", "a.test", "b.test", "c.test")
    (worktree := sbx.top / "worktree").mkdir()
    task, stub = make_there(box, worktree, "t", TaskRef("t", str(sbx.project)))
    for side, holder in ((box, task), (sbx if where == "local" else box, own)):
        with using(side):
            cli(*SECRET)
            grants.grant(holder, "key")
    for each in (own_here, stub):
        McpGrants(grants={"wiki": McpGrant(server="1")}).store(each)
    assert reaches("a.test") and reaches("b.test")

    for_project("policy", "rm", "a.test")
    for_project("policy", "deny", "b.test")
    for_project("secret", "revoke", "key")
    for_project("mcp", "revoke", "wiki")
    with using(box):
        assert not (grants.granted(task) or load_grants(task))
    assert not (reaches("a.test") or reaches("b.test") or load_grants(stub)) and reaches("c.test")

    for_project("rm", "--force")
    cli("--host", HOST, "policy", "allow", "-n", "t", "b.test")
    assert not (reaches("b.test") or reaches("c.test"))
