"""What a task has of its project's rules and grants, and when it loses them."""

import contextlib
import shutil
from unittest.mock import Mock

import pytest

from sbx import api
from sbx.agents import model_access, profile, records
from sbx.base.errors import SbxError
from sbx.config.settings import load_settings
from sbx.lifecycle.reconcile import inherit, reconcile
from sbx.mcp.grants import McpGrants, Offer, load_grants, names_tool
from sbx.mcp.launch import prepare_launch
from sbx.mcp.servers import Folder, ServerConfig
from sbx.mcp.service import McpService
from sbx.policy import store as rules
from sbx.policy.presets import Registries
from sbx.policy.rules import RuleSpec, make_rule
from sbx.sandbox import store
from sbx.sandbox.record import TaskRef
from sbx.sandbox.step import Spec
from sbx.secrets import grants, logins
from sbx.secrets.bindings import Binding
from sbx.secrets.grants import SigningGrant
from sbx.secrets.store import Secret, SharedLogin
from tests.support.inline import cli, stopped_sandbox

DEFAULTS = 'secret = ["usual"]\nallow = ["usual.test"]\nmcp = ["wiki"]\n'
TOOLS = {name: {"name": name} for name in ("read", "write")}


@pytest.fixture(autouse=True)
def world(folders, monkeypatch):
    monkeypatch.setattr("sbx.policy.package_hosts.find", lambda sandbox: Registries())
    monkeypatch.setattr("sbx.lifecycle.machine.pin_image", lambda *_: None)
    monkeypatch.setattr("sbx.lifecycle.machine.images", Mock(DEFAULT="default", pinned_beside=lambda _: []))
    monkeypatch.setattr("sbx.lifecycle.reconcile.images.of", lambda _: Mock(digest="0"))
    for module in ("step", "operations"):
        monkeypatch.setattr(f"sbx.mcp.{module}.offer_of", lambda *_: Offer(TOOLS, None))
    for name in ("usual", "extra"):
        api.secrets.put(name, "made-up-value", hosts=[f"{name}.test"])
    cli("mcp", "add", "wiki", "--url", "https://wiki.test/mcp")
    folders.configure(DEFAULTS)
    return folders


def project(**flags):
    return reconcile(store.reserve(None), Spec(start=False, workspace="none", **flags)).sandbox


def task(name="t", is_check=False, **flags):
    root = store.project_root()
    (worktree := root.with_name(name)).mkdir()
    spec = Spec(
        start=False, workspace="none", project=worktree, task=TaskRef(name, str(root), is_check), **flags
    )
    return reconcile(store.reserve(name), spec).sandbox


def reaches(host, name="t"):
    return cli("policy", "check", "-n", name, f"https://{host}/", status=None).status == 0


def secrets(name="t"):
    return {each.secret.name for each in grants.granted(store.require(name))}


def servers(name="t"):
    return load_grants(store.require(name))


def with_agent(sandbox, agent, **flags):
    prepared = model_access.choose(sandbox, agent, profile.load(agent), Spec(**flags))
    model_access.authorize(sandbox, agent, profile.load(agent), prepared)
    with records.SandboxAgents.editing(sandbox) as stored:
        stored.agents[agent] = prepared
    return prepared.key


@pytest.mark.parametrize("order", [[project, task], [task, project], [task]], ids=["first", "later", "never"])
def test_what_the_settings_gave_ends_when_it_is_revoked_for_the_project(order):
    for make in order:
        make()
    assert (secrets(), list(servers()), reaches("usual.test")) == ({"usual"}, ["wiki"], True)
    cli("mcp", "revoke", "wiki", "--tool", "write")
    assert [each for each in TOOLS if names_tool(servers()["wiki"], each)] == ["read"]
    cli("secret", "revoke", "usual")
    cli("mcp", "revoke", "wiki")
    cli("policy", "rm", "usual.test")
    assert not (secrets() or servers() or reaches("usual.test"))
    task("next")
    assert not (secrets("next") or servers("next"))
    cli("rm", "--force")
    assert not (secrets() or servers() or reaches("usual.test"))


@pytest.mark.parametrize("make", [project, lambda: None], ids=["created", "reserved"])
def test_later_grants_and_limits_reach_it(make):
    make()
    task()
    cli("secret", "grant", "extra")
    cli("policy", "allow", "extra.test")
    cli("policy", "deny", "usual.test")
    cli("policy", "preset", "locked")
    assert secrets() == {"usual", "extra"} and reaches("extra.test") and not reaches("usual.test")
    assert rules.load(store.require("t")).presets == ("locked",)
    assert "t" in next(each.sandboxes for each in api.secrets.list_all() if each.name == "extra")
    assert "inherited" in cli("policy", "ls", "-n", "t").out


def test_its_own_grants_stay_its_own():
    project(secret=["extra"])
    task(secret=["extra"], allow=["own.test"])
    task("other")
    assert "keeps its own" in cli("secret", "revoke", "extra").err
    assert "extra" in secrets() - secrets("other")
    assert reaches("own.test") and not reaches("own.test", "shop") and not reaches("own.test", "other")


def test_each_has_a_placeholder_of_its_own():
    sandboxes = [project(), task(), task("other")]
    first, again = ([grants.placeholder(each, "usual") for each in sandboxes] for _ in range(2))
    assert first == again and len(set(first)) == 3 and all(first)


def test_revoking_for_one_task_leaves_the_project_alone():
    project()
    task()
    cli("secret", "revoke", "-n", "t", "usual")
    cli("mcp", "revoke", "-n", "t", "wiki")
    assert not (secrets() or servers()) and secrets("shop") and servers("shop")
    assert "policy deny usual.test -n t" in cli("policy", "rm", "-n", "t", "usual.test", status=1).err


def test_removing_the_projects_sandbox_opens_nothing_and_undoing_that_grants_nothing():
    made = project(secret=["extra"], allow=["extra.test"], preset=["locked"])
    task(allow=["denied.test"])
    cli("policy", "deny", "denied.test")
    rules.mark_sensitive(made, ["mail"])
    cli("rm", "--force")
    policy = rules.load(store.require("t"))
    assert (policy.presets, policy.sensitive) == (("locked",), ("mail",))
    assert [str(rule) for rule in policy.rules if "extra" in rule.host or rule.effect == "deny"] == [
        "deny denied.test"
    ]
    assert secrets() == {"usual"} and list(servers()) == ["wiki"]
    cli("rm", "--undo", "shop")
    assert not (secrets() or servers() or reaches("denied.test"))


def test_a_task_comes_back_from_the_trash_with_only_the_denials():
    project()
    task()
    cli("policy", "deny", "denied.test")
    cli("rm", "--force", "t")
    cli("rm", "--undo", "t")
    assert not (secrets() or servers() or reaches("usual.test"))
    assert "deny denied.test" in map(str, rules.load(store.require("t")).rules)


@pytest.mark.parametrize("damage", [lambda path: path.write_text("{"), lambda path: path.unlink()])
def test_a_damaged_record_of_the_project_grants_nothing(damage):
    made, follower = project(secret=["extra"]), task()
    cli("policy", "deny", "denied.test")
    damage(made.folder / "sandbox.json")
    for read in (rules.load, grants.granted, load_grants, SigningGrant.in_force):
        with pytest.raises(SbxError, match="cannot be read"):
            read(follower)
    cli("rm", "--force", made.id)
    assert "deny denied.test" in map(str, rules.load(follower).rules) and "extra" not in secrets()


def test_an_agents_key_and_rules_do_not_pass_to_another_agent(monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "made-up-key")
    api.secrets.put("openai", "made-up-key")
    made = project()
    assert (with_agent(made, "claude"), with_agent(made, "codex")) == ("anthropic", "openai")
    follower = task()
    with_agent(follower, "claude")
    assert secrets() == {"usual", "anthropic"}
    assert {rule.agent for rule in rules.load(follower).rules} == {None, "claude"}


@pytest.mark.parametrize("has_it", [True, False])
def test_an_agents_key_is_revoked_for_the_tasks_until_the_project_has_it_again(has_it):
    api.secrets.put("anthropic", "made-up-key")
    made, follower = project(), task()
    for each in [made, follower] if has_it else [follower]:
        with_agent(each, "claude")
    cli("secret", "revoke", "anthropic")
    assert secrets() == {"usual"}
    with pytest.raises(SbxError, match="which you revoked"):
        with_agent(follower, "claude")
    with_agent(made, "claude")
    assert with_agent(follower, "claude") == "anthropic"


def test_it_uses_the_key_that_was_chosen_for_the_project():
    for name in ("anthropic", "claude-token"):
        api.secrets.put(name, "made-up-key")
    made = project()
    for number, key in enumerate(("claude-token", "anthropic")):
        with_agent(made, "claude", secret=[key])
        assert with_agent(task(f"t{number}"), "claude") == key


def test_a_login_that_the_host_keeps_serves_it_until_the_project_loses_that():
    login = SharedLogin(agent="codex", issuer="https://issuer.test/token")
    secret = Secret(name="login:codex", binding=Binding(hosts=["chat.test:443"]), backend="file", login=login)
    logins.put_shared(secret, logins.Tokens(access="made-up-token", issued=0))
    assert [with_agent(each, "codex") for each in (project(), task())] == ["login:codex"] * 2
    cli("secret", "revoke", "login:codex")
    assert secrets() == {"usual"}


def test_the_projects_mark_is_cleared_only_there_while_it_has_a_sandbox():
    rules.mark_sensitive(project(), ["mail"])
    follower = task()
    assert "project's own folder" in cli("mcp", "declassify", "-n", "t", status=1).err
    cli("rm", "--force")
    assert api.mcp.declassify("t") == ["mail"] and not rules.load(follower).sensitive


def test_a_login_in_the_projects_guest_is_refused_with_its_remedies():
    with_agent(project(), "claude", sign_in=True)
    with pytest.raises(SbxError, match="cannot be copied") as refusal:
        with_agent(task(), "claude")
    assert "claude setup-token" in refusal.value.hint and "--auth login" in refusal.value.hint


def test_what_answered_the_projects_requests_stays_there():
    made, follower = project(), task()
    asking, answer = make_rule(RuleSpec(host="asks.test", ask=True)), make_rule("asks.test")
    with rules.edit(made) as stored:
        stored.add([answer, make_rule("once.test")])
    rules.Answered(rules={answer.id: asking, make_rule("once.test").id: None}).store(made)
    with McpGrants.editing(made) as stored:
        stored.grants["wiki"].approved = ["write"]
    assert [each.effect for each in rules.load(follower).rules if each.host == "asks.test"] == ["ask"]
    assert not reaches("once.test") and not servers()["wiki"].approved
    cli("policy", "allow", "once.test")
    assert reaches("once.test")


def test_a_tool_that_a_task_may_always_call_is_so_only_there_and_until_the_next_grant():
    project()
    McpService(Mock(sandbox=task())).approve_always("wiki", "write")
    assert (servers()["wiki"].approved, servers("shop")["wiki"].approved) == (["write"], [])
    cli("mcp", "grant", "wiki", "--ask-tool", "write")
    assert not servers()["wiki"].approved


def test_it_signs_as_its_project_does_and_a_check_has_neither_key_nor_server():
    made, follower, check = project(), task(), task("check", is_check=True)
    SigningGrant(public_key="ssh-ed25519 AAAA").apply(made)
    assert [bool(SigningGrant.in_force(each).public_key) for each in (follower, check)] == [True, False]
    assert secrets("check") == {"usual"} and not servers("check")
    cli("sign", "revoke")
    assert not SigningGrant.in_force(follower).public_key


@pytest.mark.parametrize("inherit_grants", [True, False])
def test_a_fork_keeps_the_denials_and_follows_nothing(inherit_grants):
    project(allow=["denied.test"])
    cli("policy", "deny", "denied.test")
    fork = inherit(task(), stopped_sandbox("fork"), inherit_grants, lambda child: None)
    cli("secret", "grant", "extra")
    assert "deny denied.test" in map(str, rules.load(fork).rules)
    assert (secrets("fork"), reaches("usual.test", "fork")) == (
        {"usual"} if inherit_grants else set(),
        inherit_grants,
    )


@pytest.mark.parametrize("network", [True, False])
def test_cutting_off_takes_everything_and_no_later_grant_arrives(network):
    api.secrets.put("anthropic", "made-up-key")
    SigningGrant(public_key="ssh-ed25519 AAAA").apply(project(allow=["denied.test"]))
    cli("policy", "deny", "denied.test")
    with_agent(task(secret=["extra"], mcp=["wiki"]), "claude")
    api.lifecycle.cut_off("t", network=network)
    cli("secret", "grant", "extra")
    cli("policy", "allow", "extra.test")
    cut = store.require("t")
    assert not (secrets() or servers() or SigningGrant.in_force(cut).public_key or records.prepared(cut))
    assert not (
        reaches("extra.test") or reaches("denied.test") or any(r.agent for r in rules.load(cut).rules)
    )
    assert cut.holds_writes and reaches("usual.test") == network


def test_no_jail_of_its_servers_holds_the_checkout(world):
    def launched(*named, folders=()):
        config = ServerConfig(command=[shutil.which("cat"), *named], folders=list(map(Folder, folders)))
        with contextlib.closing(prepare_launch(config, follower, load_settings())) as launch:
            return launch.command

    follower, checkout = task(), str(world.project)
    with pytest.raises(SbxError, match="neither syncs nor mounts"):
        launched(checkout)
    with pytest.raises(SbxError, match="must not reach"):
        launched(folders=[checkout])
    assert checkout in launched(folders=[str(world.top)])  # as a mask
