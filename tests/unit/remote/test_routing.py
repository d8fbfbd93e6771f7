"""Every call of the API says what it does on another host, and can travel there."""

import inspect

import msgspec
import pytest

from sbx import api
from sbx.base.errors import ConfirmationNeededError, SbxError, UsageError
from sbx.base.values import Duration, Size
from sbx.config.options import Options
from sbx.policy.engine import Policy
from sbx.policy.rules import make_rule
from sbx.remote import handlers  # noqa: F401 (it registers them)
from sbx.remote.cluster import host  # noqa: F401 (so does this)
from sbx.remote.connection import item_type
from sbx.sandbox import remotes, routing, wire
from tests.support.remote import python

# It is given a local name or a stub's id by ssh's settings.
ALWAYS_HERE = {"ssh.proxy"}
# The journal is where the project is.
ALWAYS_HERE |= {"undo.project_of", "undo.list_all", "undo.changes", "undo.undo"}
MODULES = {name: getattr(api, name) for name in api.__all__ if inspect.ismodule(getattr(api, name))}


def calls(module):
    found = inspect.getmembers(module, inspect.isfunction)
    return [each for name, each in found if each.__module__ == module.__name__ and name[0] != "_"]


def test_no_call_about_a_sandbox_ignores_the_host():
    about_one = [
        (f"{word}.{each.__name__}", each)
        for word, module in MODULES.items()
        for each in calls(module)
        if {"name", "trail", "trial"} & inspect.signature(each).parameters.keys()
    ]
    # A task's record is here, and names the host of its sandbox.
    unmarked = {name for name, each in about_one if not (hasattr(each, "route") or name.startswith("tasks."))}
    assert len(about_one) > 80 and unmarked == ALWAYS_HERE


def test_every_type_that_travels_can_be_decoded():
    custom = set()

    def look(info):
        custom.update([info.cls.__name__] if isinstance(info, msgspec.inspect.CustomType) else [])
        for value in msgspec.structs.astuple(info):
            for each in value if isinstance(value, tuple) else [value]:
                if isinstance(each, msgspec.inspect.Type | msgspec.inspect.Field):
                    look(each)

    for function in routing.SERVED.values():
        kinds = wire.types_of(function) | {"return": item_type(function) or wire.types_of(function)["return"]}
        for name in kinds.keys() - {"upload", "owner"}:
            look(msgspec.inspect.type_info(kinds[name]))
    assert custom == {"Duration", "Host", "Path", "SbxError", "Size"}


def test_every_handler_that_a_mark_names_exists_and_every_handler_is_named():
    marked = [each for module in MODULES.values() for each in calls(module) if hasattr(each, "route")]
    routes = [routing.route_of(each) for each in marked]
    assert {each.via for each in routes} == routing.HANDLERS.keys()
    assert {each.cluster for each in routes} - {None} == routing.CLUSTER_HANDLERS.keys()


def test_a_server_can_find_every_call(sbx):
    script = "import sbx.remote.served, sbx.sandbox.routing as routing; print(*routing.SERVED)"
    at_start = python(sbx, script).split()
    assert {"client.describe", "client.empty_trash", "mirror.update"} <= set(at_start)
    for name, function in routing.SERVED.items():
        if not name.startswith(("client.", "mirror.")):
            assert MODULES.get(name.partition(".")[0]) is inspect.getmodule(function), name
        else:
            assert name in at_start


def test_a_name_cannot_be_declared_twice():
    with pytest.raises(RuntimeError, match=r"lifecycle\.stop is declared twice"):
        routing.forwarded("lifecycle.stop")(lambda name: None)


def test_values_arrive_as_they_left():
    options = Options(memory=Size(3 << 29), max_lifetime=Duration(0.5), env={"A": "\udcff"})
    assert wire.decode(wire.encode(options), type(options)) == options
    policy = Policy([make_rule("example.com")], name="shop", revision=3, sensitive=["mail"])
    assert wire.decode(wire.encode(policy), Policy).digest == policy.digest
    error = wire.decode(wire.encode(ConfirmationNeededError("Undo?", answer=["a"])), SbxError)
    assert (type(error), error.answer) == (ConfirmationNeededError, ["a"])


@pytest.mark.parametrize(
    ("typed", "address"),
    [
        (" SSH://me@box:2222/ ", "ssh://me@box:2222"),
        ("ssh://[::1]/~/sbx/scripts/sbx", "ssh://[::1]/~/sbx/scripts/sbx"),
        ("k8s://arn:aws:eks:eu:1:cluster/main/agents", "k8s://arn:aws:eks:eu:1:cluster/main/agents"),
        *(
            (each, None)
            for each in ("box", "ssh://-oProxyCommand=x", "ssh://box/a;b", "ssh://a b", "k8s://only")
        ),
    ],
)
def test_an_address_is_only_text(typed, address):
    if address:
        assert remotes.checked_address(typed) == address
    else:
        with pytest.raises(UsageError, match="neither a host's address nor a context"):
            remotes.checked_address(typed)


def test_the_flag_beats_the_variable_which_beats_the_context(sbx):
    def current(*flags, **env):
        return [each["address"] for each in sbx.json(*flags, "context", "ls", env=env) if each["current"]]

    assert current() == [None]
    sbx("context", "add", "box", "ssh://one")
    sbx("context", "use", "box")
    assert current() == ["ssh://one"]
    assert current(SBX_HOST="ssh://two") == ["ssh://two"]
    assert current("--host=local", SBX_HOST="ssh://two") == [None]
    assert 'no sandbox "shop"' in sbx("--host", "local", "-n", "shop", "ls", check=False).stderr
    assert "already" in sbx("context", "add", "box", "ssh://two", check=False).stderr
    sbx("context", "rm", "box")
    assert current() == [None]


def test_a_local_command_on_a_mac_says_what_to_do(folders, monkeypatch):
    monkeypatch.setattr("sys.platform", "darwin")
    with pytest.raises(SbxError, match="sandboxes run only on Linux") as raised:
        api.lifecycle.ensure(None, Options())
    assert "sbx context use ssh://HOST" in raised.value.hint
