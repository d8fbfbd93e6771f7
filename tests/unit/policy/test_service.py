"""The service with real files and a real trail. The proxy's part is played by calls."""

import asyncio
import functools
import time
from types import SimpleNamespace

import pytest

from sbx.audit import reader
from sbx.audit.log import AuditLog
from sbx.base.errors import SbxError
from sbx.config.settings import ApprovalSettings, Settings
from sbx.policy import package_hosts, store
from sbx.policy import service as policy_service
from sbx.policy.presets import Registries
from sbx.policy.service import MAX_HELD, MAX_LISTED
from sbx.sandbox.store import reserve
from sbx.vm.service import Context
from tests.support.rules import allow, ask, deny, request

ORDER = request("POST a.test/orders?token=hush", size=5)


class World:
    def __init__(self):
        self.sandbox = reserve(None)
        self.context = Context(self.sandbox, Settings(), AuditLog(self.sandbox.id, self.sandbox.name))
        self.service = policy_service.PolicyService(self.context)
        self.notices, self.events, self.written = [], [], []
        self.context.notice = self.notices.append
        self.context.services = [SimpleNamespace(on_event=lambda event, _: self.events.append(event))]
        self.context.guest = self

    async def call(self, op, files, timeout):
        self.written += [file["path"] for file in files]

    async def admit(self):
        await self.service.release()
        self.context.generation += 1
        await self.service.prepare(False)
        await self.service.bind()

    async def add(self, *rules):
        with store.edit(self.sandbox) as stored:
            stored.add(rules)
        await self.service.reload()

    async def items(self):
        return self.service.status().items

    async def answer(self, how):
        return self.service.answer((await self.items())[-1].id, how)

    async def send(self, asked=ORDER, body="one"):
        """The task that ends with the final decision, once it has had its turn."""

        async def judge():
            decision = await self.service.approve(self.service.decide(asked), body)
            self.service.record(decision)
            return decision

        task = asyncio.create_task(judge())
        await asyncio.sleep(0)
        return task

    async def passes_at_once(self, *args):
        task = await self.send(*args)
        passed = task.done() and task.result().allowed
        task.cancel()
        await asyncio.wait([task])
        return passed

    def records(self, *kinds):
        return list(reader.records(self.sandbox.id, kinds))


@pytest.fixture
def world(folders, monkeypatch):
    found = Registries(urls={"npm": ["https://npm.corp.test/"]}, files={"/etc/npmrc": "registry=..."})
    monkeypatch.setattr(package_hosts, "find", lambda _: found)
    made = World()
    yield made
    made.context.audit.close()


def admitted(test):
    @functools.wraps(test)
    def run(world, **fixtures):
        async def whole():
            await world.admit()
            async with asyncio.timeout(30):
                await test(world, **fixtures)

        asyncio.run(whole())

    return run


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


@admitted
async def test_admission_records_the_policy_and_points_the_clients_at_the_mirrors(world):
    assert world.records("policy")[0]["digest"] == store.load(world.sandbox).digest
    assert world.written == ["/etc/npmrc"]
    assert world.service.decide(request("GET npm.corp.test/a")).allowed
    assert Registries.file(world.sandbox).exists()


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:-20],
        lambda text: text.replace('"deny"', '"Deny"'),
        lambda text: text.replace("github.com", "GitHub.com"),
        lambda text: text.replace('"host"', '"method": ["GET"], "host"'),
        lambda text: text.replace('"format": 1', '"format": 2'),
    ],
)
@admitted
async def test_a_damaged_file_keeps_the_last_good_policy_and_with_none_denies_all(world, damage):
    def allowed():
        return [world.service.decide(request(f"GET {host}/")).allowed for host in ("a.test", "github.com")]

    await world.add(allow("a.test"), deny("github.com"))
    path = store.path_of(world.sandbox)
    good = path.read_text()
    path.write_text(damage(good))
    with pytest.raises(SbxError, match=r"policy\.json .* the last good policy stays in force"):
        await world.service.reload()
    assert allowed() == [True, False]
    assert world.records("policy")[-1]["event"] == "unreadable"

    await world.admit()
    assert allowed() == [False, False]
    assert "all traffic is denied" in world.notices[-1]
    assert "cannot be read" in world.service.decide(request("GET gitlab.com/")).reason
    path.write_text(good)
    await world.service.reload()
    assert (allowed(), world.service.status().problem) == ([True, False], "")


@admitted
async def test_a_file_that_cannot_be_opened_counts_as_damaged(world):
    store.path_of(None).mkdir()
    with pytest.raises(SbxError, match=r"policy\.json; the last good policy stays"):
        await world.service.reload()


@admitted
async def test_an_unannounced_change_and_an_expiry_both_reach_open_connections(world, monkeypatch):
    monkeypatch.setattr(policy_service, "POLL_INTERVAL", 0.005)
    heard = []
    world.service.watch(lambda: heard.append(world.service.decide(ORDER)))
    with store.edit(None) as stored:
        stored.add([allow("a.test", expires=time.time() + 1000)])
    await until(lambda: heard)
    assert heard[0].allowed
    later = time.time() + 1001
    monkeypatch.setattr(time, "time", lambda: later)
    await until(lambda: heard[1:])
    assert not world.service.recheck(heard[0]).allowed


@admitted
async def test_a_deny_takes_effect_even_if_it_cannot_be_recorded(world, monkeypatch):
    def broken(*_, **__):
        raise SbxError("no space")

    monkeypatch.setattr(world.context.audit, "record", broken)
    await world.add(deny("github.com"))
    assert not world.service.decide(request("GET github.com/")).allowed


@pytest.mark.parametrize(("how", "effect"), [("once", "allow"), ("deny", "deny")])
@admitted
async def test_a_held_request_gets_its_answer_and_the_next_is_held_again(world, how, effect):
    await world.add(ask("a.test"))
    held = await world.send()
    assert (held.done(), world.service.busy(), world.events) == (False, True, ["approval-request"])
    assert await world.answer(how) is True
    assert (await held).effect == effect
    assert not await world.passes_at_once()
    assert [each["kind"] for each in world.records()][2:5] == ["approval-request", "approval", "egress"]
    assert "hush" not in str(world.records()) + str(await world.items())


@admitted
async def test_always_stops_the_rule_from_asking_and_frees_the_others(world):
    await world.add(ask("a.test", method="POST"))
    held = [await world.send(body=body) for body in ("one", "two")]
    assert (await world.items())[0].remedy == allow("a.test", method="POST")
    await world.answer("always")
    assert [(await each).allowed for each in held] == [True, True]
    assert store.read(world.sandbox).rules == [allow("a.test", method="POST")]
    assert store.for_tasks(world.sandbox).rules == [ask("a.test", method="POST")]


async def approve_for_retry(world):
    await world.add(ask("a.test"))
    assert not await world.passes_at_once()
    assert (await world.items())[-1].state == "unanswered"
    assert await world.answer("once") is False


@admitted
async def test_an_approval_is_for_one_action_with_one_body_once(world):
    await approve_for_retry(world)
    assert not await world.passes_at_once(ORDER, "another body")
    assert not await world.passes_at_once(request("POST a.test/orders?token=other", size=5))
    assert await world.passes_at_once()
    assert not await world.passes_at_once()


@pytest.mark.parametrize("change", ["policy", "generation", "time"])
@admitted
async def test_an_approval_dies(world, change, monkeypatch):
    await approve_for_retry(world)
    if change == "policy":
        await world.add(allow("other.test"))
    elif change == "generation":
        await world.admit()
    else:
        later = time.time() + 601
        monkeypatch.setattr(time, "time", lambda: later)
    assert not await world.passes_at_once()


@admitted
async def test_a_held_request_ends_with_a_new_deny_the_generation_or_its_time(world):
    await world.add(ask("*.test"))
    first, second = await world.send(), await world.send(request("GET b.test/"))
    await world.add(deny("a.test"))
    assert "denied" in (await first).reason
    await world.admit()
    assert "stopped or resumed" in (await second).reason
    world.context.settings.approvals = ApprovalSettings(timeout=0.01)
    assert "no answer came" in (await (await world.send(request("GET b.test/")))).reason


@admitted
async def test_a_denial_can_be_approved_once_or_for_good(world):
    page = request("GET a.test/page")
    assert not await world.passes_at_once(page)
    await world.answer("once")
    assert not await world.passes_at_once(request("GET a.test/other"))
    assert await world.passes_at_once(page)
    assert not await world.passes_at_once(page)
    with pytest.raises(SbxError, match="stands for several"):
        await world.answer("once")
    await world.answer("always")
    assert await world.passes_at_once()
    assert await world.items() == []


@pytest.mark.parametrize("how", ["once", "always"])
@admitted
async def test_no_approval_overrules_a_deny_rule(world, how):
    await world.add(deny("a.test"))
    await world.send(request("GET a.test/"))
    with pytest.raises(SbxError, match="is denied") as caught:
        await world.answer(how)
    assert caught.value.hint.startswith("sbx policy rm")


@admitted
async def test_floods_are_bounded_and_push_out_no_open_question(world):
    await world.add(ask("a.test"))
    assert not await world.passes_at_once()
    held = [await world.send(body=str(number)) for number in range(MAX_HELD + 1)]
    assert "already waiting" in held[-1].result().reason
    for number in range(MAX_LISTED):
        world.service.record(world.service.decide(request(f"GET {number}.test/")))
    states = [item.state for item in await world.items()]
    assert len(states) == MAX_LISTED
    assert (states.count("held"), states.count("unanswered")) == (MAX_HELD, 1)


@admitted
async def test_the_end_of_a_command_brings_a_floods_count_into_the_trail(world):
    for _ in range(300):
        world.service.record(world.service.decide(ORDER))
    world.context.services = [world.service]
    await world.context.flush()
    assert sum(each.get("count", 1) for each in world.records("egress")) == 300


@admitted
async def test_the_sensitive_mark_cuts_what_is_open_and_outlasts_a_rollback(world):
    page = request("GET github.com/")
    before = world.service.decide(page)
    world.service.mark_sensitive("mail")
    assert not world.service.recheck(before).allowed
    await world.admit()
    held = await world.send(page)
    with pytest.raises(SbxError, match="each request needs its own answer"):
        await world.answer("always")
    store.clear_sensitive(world.sandbox)
    await world.service.reload()
    assert (await held).allowed


@admitted
async def test_an_address_that_passed_is_vetted_again_under_new_rules(world):
    decision = world.service.decide(request("GET github.com/"))
    assert world.service.check_address(decision, "93.184.216.34").allowed
    await world.add(deny("93.184.0.0/16"))
    assert not world.service.check_address(decision, "93.184.216.34").allowed


@pytest.mark.parametrize(("registry_at", "allowed"), [("10.0.0.1", True), ("93.184.216.34", False)])
@admitted
async def test_only_a_private_registry_sends_a_download_to_a_private_address(world, registry_at, allowed):
    service = world.service
    first = service.check_address(service.decide(request("GET npm.corp.test/a.tgz")), registry_at)
    service.redirected(first, "https://store.corp.test/a")
    second = service.decide(request("GET store.corp.test/a"))
    assert service.check_address(second, "10.0.0.2").allowed == allowed
    await world.add(allow("other.test"))
    assert service.recheck(second).allowed
    with store.edit(world.sandbox) as stored:
        stored.presets = ["locked"]
    await service.reload()
    assert not service.recheck(second).allowed
