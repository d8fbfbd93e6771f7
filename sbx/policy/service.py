"""The policy in force for a running sandbox: it decides, asks the user where a rule says so, and records."""

import asyncio
import contextlib
import functools
import hashlib
import json
import logging
import math
import os
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from sbx.base.errors import NotFoundError, SbxError
from sbx.base.text import one_line
from sbx.base.values import show_duration
from sbx.http import names
from sbx.http.names import Address
from sbx.policy import package_hosts, presets, store
from sbx.policy.approvals import How, Item, PolicyStatus, answer_approval, mark_sensitive, policy_status
from sbx.policy.decision import Decision, Request
from sbx.policy.engine import Policy, Redirects
from sbx.policy.presets import Registries
from sbx.policy.rules import Rule
from sbx.sandbox.server import answers
from sbx.vm.service import Context, Service

log = logging.getLogger(__name__)

MAX_HELD = 64
MAX_LISTED = 200
POLL_INTERVAL = 2
_RULES_CHANGED = "the rules changed meanwhile"
# Seconds between two notifications of a kind, so that a guest cannot flood the screen.
_MIN_INTERVAL = {"held": 3, "denied": 60}
_TITLES = {"held": "waits for your approval", "denied": "was refused a request"}


@functools.lru_cache(maxsize=1024)
def _id_of(rule: Rule) -> str:
    return rule.id


def _decision_record(decision: Decision) -> dict[str, Any]:
    """As the audit trail holds it, with no body, header or query."""
    request, rule = decision.request, decision.rule
    fields: dict[str, Any] = {"decision": decision.effect, "host": str(request.host), "port": request.port}
    if request.method:
        path, _, query = request.target.partition("?")
        fields["method"], fields["path"] = request.method[:32], path[:500]
        if query == "service=git-receive-pack":
            fields["push"] = True
    elif decision.effect == "allow":
        fields["mode"] = decision.mode
    if request.upgrade:
        fields["upgrade"] = True
    if request.refs:
        fields["refs"] = [f"{':' * ref.deletes}{ref.name[:200]}" for ref in request.refs[:50]]
    if request.operations:
        fields["graphql"] = list(dict.fromkeys(map(str, request.operations)))[:50]
    if programs := [program for program, made_it in request.programs if made_it]:
        fields["programs"] = programs
    if request.package_client:
        fields["package_client"] = True
    if rule:
        fields["rule"], fields["source"] = _id_of(rule), rule.source
    for name in ("reason", "hint", "approval", "audited"):
        if value := getattr(decision, name):
            fields[name] = value
    return fields


class Notifier:
    """Tells the user of requests that are held or denied."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self._last: dict[str, float] = {}

    def show(self, item: Item) -> None:
        if time.monotonic() - self._last.get(item.state, -math.inf) >= _MIN_INTERVAL[item.state]:
            self._last[item.state] = time.monotonic()
            title = f'"{self.context.sandbox.name}" {_TITLES[item.state]}'
            notify(self.context, title, f"{item.summary[:200]}\nsbx approve {item.id}")


def notify(context: Context, title: str, text: str) -> None:
    """Show it on the desktop, where there is one and the user wants that."""
    if context.settings.approvals.notify and os.environ.get("DBUS_SESSION_BUS_ADDRESS"):
        context.spawn(asyncio.to_thread(_send, title, text))


def _send(title: str, text: str) -> None:
    import html

    from jeepney import DBusAddress, new_method_call
    from jeepney.io.blocking import open_dbus_connection

    body = html.escape(text, quote=False)  # notification servers read it as markup
    name = "org.freedesktop.Notifications"
    server = DBusAddress("/org/freedesktop/Notifications", bus_name=name, interface=name)
    message = new_method_call(server, "Notify", "susssasa{sv}i", ("sbx", 0, "", title, body, [], {}, -1))
    try:
        with open_dbus_connection() as bus:
            bus.send_and_get_reply(message, timeout=3)
    except (OSError, ValueError, RuntimeError) as error:
        log.info("no desktop notification: %s", error)


class Answer(NamedTuple):
    approved: bool
    reason: str
    id: str


def _action_of(request: Request, body_digest: str) -> dict[str, Any]:
    refs = [(ref.name, ref.old, ref.new) for ref in request.refs or ()]
    line = [request.tls, request.host, request.port, request.method, request.target, request.upgrade]
    return {"request": line, "content_type": request.content_type, "refs": refs, "body": body_digest}


def _digest_of(kind: str, action: Any) -> str:
    return hashlib.sha256(json.dumps([kind, action], sort_keys=True, default=repr).encode()).hexdigest()


class Approval(NamedTuple):
    """Every field must match when the action is retried. It can be used once, and expires soon."""

    digest: str
    revision: int
    policy: str
    generation: int


class _Entry(msgspec.Struct):
    item: Item
    # Set as long as a change of rules could decide the item.
    request: Request | None = None
    # What the answer "always" does, if it is not to add the item's remedy.
    always: Callable[[], None] | None = None


class Approvals:
    """Holds actions until the user answers, and lists them with the recent denials."""

    def __init__(self, context: Context, current: Callable[[], Policy]) -> None:
        self.context = context
        self.listed: dict[str, _Entry] = {}
        self.held: dict[str, asyncio.Future[Answer]] = {}
        # Those that wait for a retry, each with its item's id and its expiry.
        self.approved: dict[Approval, tuple[str, float]] = {}
        # By reason and hint, the oldest first.
        self._denials: dict[tuple[str, str], _Entry] = {}
        self._current = current
        self._notifier = Notifier(context)

    def _open(self, **details: Any) -> _Entry:
        """Ids are random, so that a late answer cannot apply to a different request."""
        while (name := os.urandom(3).hex()) in self.listed:
            continue
        entry = self.listed[name] = _Entry(Item(id=name, time=time.time(), **details))
        if len(self.listed) > MAX_LISTED:
            # A guest can cause any number of denials, so they never evict a request that is still waiting.
            spare = self._denials or self.listed
            self._close(next(each.item for each in spare.values() if each.item.state != "held"))
        return entry

    def _close(self, item: Item) -> None:
        self.listed.pop(item.id, None)
        if item.state == "denied":
            self._denials.pop((item.reason, item.hint), None)

    def approval_for(self, digest: str) -> Approval:
        policy = self._current()
        return Approval(digest, policy.revision, policy.digest, self.context.generation)

    def is_approved(self, approval: Approval) -> bool:
        now = time.time()
        self.approved = {key: entry for key, entry in self.approved.items() if entry[1] > now}
        return approval in self.approved

    def clear_approvals(self) -> None:
        self.approved.clear()

    async def ask(
        self,
        kind: str,
        summary: str,
        action: Any,
        always: Callable[[], None] | None,
        about: Decision | None = None,
    ) -> Answer:
        """Hold an action for the user's answer. Judge it again afterwards: rules may have changed."""
        digest, summary = _digest_of(kind, action), one_line(summary, 600)
        approval = self.approval_for(digest)
        if self.is_approved(approval):
            name, _ = self.approved.pop(approval)
            self.context.audit.record("approval", id=name, event="used", digest=digest, summary=summary)
            return Answer(True, "approved", name)
        if len(self.held) >= MAX_HELD:
            return Answer(False, f"{MAX_HELD} requests are already waiting for approval", "")
        for earlier in [each.item for each in self.listed.values()]:
            if earlier.digest == digest and earlier.state != "held":
                self._close(earlier)
        entry = self._open(state="held", kind=kind, summary=summary, digest=digest)
        entry.always, item = always, entry.item
        if about:
            entry.request, item.reason = about.request, about.reason
            # Shown to the user first, since "always" allows everything that the rule matches.
            if (rule := about.rule) and (rule.effect, rule.source) == ("ask", "sandbox"):
                item.remedy = replace(rule, effect="allow")
        waiter = self.held[item.id] = asyncio.get_running_loop().create_future()
        timeout = self.context.settings.approvals.timeout
        try:
            self.context.audit.record("approval-request", id=item.id, of=kind, digest=digest, summary=summary)
            self.context.emit("approval-request", id=item.id, kind=kind, summary=summary)
            self._notifier.show(item)
            await asyncio.wait([waiter], timeout=timeout)
            late = f"no answer came within {show_duration(timeout)}; `sbx approve {item.id}`, then try again"
            return waiter.result() if waiter.done() else Answer(False, late, item.id)
        finally:
            del self.held[item.id]
            entry.request, item.state = None, "unanswered"

    def denied(self, decision: Decision) -> None:
        request = decision.request
        if known := self._denials.get((decision.reason, decision.hint)):
            known.item.count, known.item.time = known.item.count + 1, time.time()
            if request != known.request:  # the item now stands for several
                known.item.digest = ""
            return
        # The proxy also refuses requests for reasons that no approval or rule can change.
        by_rules = self._current().decide(request).reason == decision.reason
        about = {name: getattr(decision, name) for name in ("reason", "hint", "remedy")}
        entry = self._open(state="denied", kind="egress", summary=str(request), **about)
        self._denials[decision.reason, decision.hint], item = entry, entry.item
        if by_rules:
            entry.request = request
            if decision.remedy and request.method and request.size == 0:
                item.digest = _digest_of("egress", _action_of(request, ""))
        where = {"host": request.host, "port": request.port, "method": request.method}
        path = one_line(request.path, 500)
        self.context.emit("denial", id=item.id, **where, path=path, reason=item.reason, hint=item.hint)
        self._notifier.show(item)

    def answer(self, item: Item, how: How) -> bool:
        """Returns whether the request was still waiting."""
        self.context.audit.record("approval", id=item.id, event=how, digest=item.digest, summary=item.summary)
        was_waiting = self._resolve(item, how != "deny", "the user refused it" if how == "deny" else how)
        if how == "once" and not was_waiting:
            approval = self.approval_for(item.digest)
            self.approved[approval] = (item.id, time.time() + self.context.settings.approvals.valid_for)
        return was_waiting

    def _resolve(self, item: Item, approved: bool, reason: str) -> bool:
        self._close(item)
        waiter = self.held.get(item.id)
        if waiter is None or waiter.done():
            return False
        waiter.set_result(Answer(approved, reason, item.id))
        return True

    def reconsider(self) -> None:
        """After a policy change, drop the held requests that a rule now decides, and outdated denials."""
        policy = self._current()
        self.clear_approvals()
        for entry in list(self.listed.values()):
            expected = "ask" if entry.item.state == "held" else "deny"
            if entry.request and policy.decide(entry.request).effect != expected:
                self._resolve(entry.item, False, _RULES_CHANGED)

    def end(self) -> None:
        for entry in list(self.listed.values()):
            self._resolve(entry.item, False, "the sandbox was stopped or resumed meanwhile")
        self.clear_approvals()


class PolicyService(Service):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._policy = Policy(name=context.sandbox.name, selector=store.selector(context.sandbox))
        self._problem = ""
        self._deny_all = False  # set when no policy could ever be loaded
        self._stamp: object = None
        self._registries = Registries()
        self._client_variables: dict[str, str] = {}
        self._bound = False
        self._watchers: set[Callable[[], None]] = set()
        self._redirects = Redirects()
        self.approvals = Approvals(context, lambda: self.current)
        self._totals = dict.fromkeys(("allowed", "denied", "sent", "received"), 0)
        self._own: frozenset[Address] = frozenset()
        self._checked: set[object] = set()
        self._checked_until = 0.0

    async def prepare(self, adopting: bool) -> None:
        sandbox = self.context.sandbox
        self._stamp, self._problem, self._deny_all = store.stamp(sandbox), "", False
        try:
            self._registries = await asyncio.to_thread(package_hosts.current, sandbox, afresh=not adopting)
            await self._find_modules()
            self._policy = await asyncio.to_thread(store.load, sandbox)
            self._client_variables = presets.client_variables(self._policy.presets)
        except SbxError as error:
            # Start anyway, so that the user can reach their work, but deny all traffic.
            marked = store.sensitive_servers(sandbox)
            self._policy = Policy(name=sandbox.name, selector=store.selector(sandbox), sensitive=marked)
            self._deny_all = True
            self._note_problem(error)
            self.context.notice(f"{self._problem}: {error.hint}")

    def _note_problem(self, error: SbxError) -> None:
        outcome = "all traffic is denied" if self._deny_all else "the last good policy stays in force"
        if self._problem != (problem := f"{error.message}; {outcome}"):
            self._problem = problem
            with contextlib.suppress(SbxError):
                self.context.audit.record("policy", event="unreadable", error=problem)

    async def _find_modules(self) -> None:
        try:
            await asyncio.to_thread(package_hosts.ensure_go_modules, self.context.sandbox)
        except (SbxError, OSError) as error:
            self.context.notice(f"Go modules that only your commits name will be denied: {error}")

    async def bind(self) -> None:
        self._record_policy("bound")
        await self._configure_package_clients()
        self.context.spawn(self._poll())
        self._bound = True

    async def _configure_package_clients(self) -> None:
        for warning in self._registries.warnings:
            self.context.notice(warning)
        first = package_hosts.first_files(self.context.sandbox) if self.context.fresh_boot else {}
        chosen = self._registries.files
        if files := [
            {"path": path, "text": text, "if_missing": path not in chosen}
            for path, text in (first | chosen).items()
        ]:
            await self.context.guest.call("write_files", files=files, timeout=30)

    def environment(self) -> dict[str, str]:
        return self._registries.environment | self._client_variables

    async def reload(self) -> None:
        sandbox = self.context.sandbox
        before, self._stamp = self._registries, store.stamp(sandbox)
        try:
            if self._deny_all or not Registries.file(sandbox).exists():
                self._registries = await asyncio.to_thread(package_hosts.current, sandbox, afresh=False)
            self._load()
        except SbxError as error:
            self._note_problem(error)
            raise SbxError(self._problem, error.hint) from None
        if self._bound and self._registries != before:
            # A guest that does not answer must not hold up a change of rules.
            with contextlib.suppress(SbxError):
                await self._configure_package_clients()

    async def release(self) -> None:
        self._bound, self._checked = False, set()
        self.approvals.end()
        self._redirects = Redirects()

    async def flush(self, at_rest: bool = False) -> None:
        """`sbx run` lists denials when it ends, so write out those that were only counted so far."""
        with contextlib.suppress(SbxError):
            self.context.audit.flush()

    def busy(self) -> bool:
        return bool(self.approvals.held)

    def _load(self) -> None:
        # Not in a thread, so that no sensitive mark or approval can come between loading and applying.
        loaded = store.load(self.context.sandbox)
        self._client_variables = presets.client_variables(loaded.presets)
        self._problem, self._deny_all = "", False
        if (loaded.revision, loaded.digest) != (self._policy.revision, self._policy.digest):
            self._apply(loaded, "changed")

    def _apply(self, policy: Policy, event: str) -> None:
        if {rule for rule in self._policy.rules if rule.registry} - set(policy.rules):
            self._redirects = Redirects()
        self._policy, self._checked = policy, set()
        self.approvals.reconsider()
        # Later, so that a watcher never runs in the middle of its own call to this service.
        asyncio.get_running_loop().call_soon(self._notify_watchers)
        # The policy applies even if this fails: no request is sent while the audit trail is unwritable.
        with contextlib.suppress(SbxError):
            self._record_policy(event)

    def _notify_watchers(self) -> None:
        for watcher in list(self._watchers):
            try:
                watcher()
            except Exception:
                log.exception("a watcher of the policy failed")

    def _record_policy(self, event: str) -> None:
        policy = self._policy
        details = {"revision": policy.revision, "digest": policy.digest, "presets": policy.presets}
        if event == "bound":
            # Global and inherited rules may be older than this trail.
            details["rules"] = [
                str(rule) for rule in policy.rules[:100] if not rule.source.startswith("preset:")
            ]
        self.context.audit.record("policy", event=event, **details, sensitive=policy.sensitive)

    async def _poll(self) -> None:
        while True:
            await asyncio.sleep(min(POLL_INTERVAL, max(self.current.expires - time.time(), 0.01)))
            with contextlib.suppress(SbxError):
                self.context.audit.flush(overdue=True)
            # Catches manual edits, and commands that were interrupted before they asked for a reload.
            with contextlib.suppress(SbxError, OSError):
                if store.stamp(self.context.sandbox) != self._stamp:
                    await self.reload()
            if self.context.audit.unsynced:
                await asyncio.to_thread(self.context.audit.sync)

    @property
    def current(self) -> Policy:
        # By the wall clock, which unlike a timer goes on while the host sleeps.
        if (now := time.time()) >= self._policy.expires:
            self._apply(self._policy.at(now), "expired")
        return self._policy

    def watch(self, callback: Callable[[], None]) -> Callable[[], None]:
        """Call `callback` after every change. Returns a function that unsubscribes it."""
        self._watchers.add(callback)
        return lambda: self._watchers.discard(callback)

    @property
    def sensitive(self) -> tuple[str, ...]:
        return self._policy.sensitive

    @answers(mark_sensitive)
    def mark_sensitive(self, server: str) -> None:
        sandbox = self.context.sandbox
        if server not in self.sensitive or server not in store.sensitive_servers(sandbox):  # or inherited
            marked = tuple(sorted({*self.sensitive, *store.mark_sensitive(sandbox, [server])}))
            self._apply(self._policy.at(time.time(), sensitive=marked), "marked")

    def decide(self, request: Request) -> Decision:
        if self._deny_all:
            reason = f'{request} is denied, since the rules of sandbox "{self._policy.name}" cannot be read'
            return Decision(request, "deny", reason, self._policy.command("policy ls"))
        decision = self.current.decide(request, self._redirects.allowance(request, time.monotonic()))
        # A denial that the user approved comes back as a question, which `approve` answers at once.
        if decision.remedy and request.size == 0 and self.approvals.approved:
            approval = self.approvals.approval_for(_digest_of("egress", _action_of(request, "")))
            if self.approvals.is_approved(approval):
                return replace(decision, effect="ask")
        return decision

    def recheck(self, decision: Decision) -> Decision:
        """Decide whether a request in progress may continue under the current policy."""
        rule = decision.rule
        # A redirect's allowance lasts as long as its download, unless the preset goes.
        redirected = rule is not None and rule.redirect and rule.source in self.current.sources
        fresh = self.current.decide(decision.request, rule if redirected else None)
        if decision.approval and (fresh.effect == "ask" or (fresh.remedy and rule is None)):
            return decision
        if fresh.allowed and not decision.request.method and decision.mode not in ("inspect", fresh.mode):
            return fresh.refused(f"{decision.request} must now be inspected", "connect again")
        if fresh.allowed and decision.private and not fresh.private:
            return fresh.refused(f"{decision.request} may no longer reach a private address", "try again")
        return fresh

    def check_address(self, decision: Decision, address: Address | str) -> Decision:
        policy, request = self.current, decision.request
        # Cached for a second, since every request on a connection repeats the same check.
        if (now := time.monotonic()) > self._checked_until:
            self._checked, self._own, self._checked_until = set(), names.own_addresses(), now + 1
        question = (request.host, request.port, address, decision.private)
        if question in self._checked:
            return decision
        verdict = policy.check_address(decision, address, self._own)
        if verdict.allowed:
            self._checked.add(question)
            if decision.rule and decision.rule.registry and names.classify_address(address) == "private":
                self._redirects.private_hosts.add(request.host)
        return verdict

    def redirected(self, decision: Decision, location: str) -> None:
        self._redirects.offer(decision, location, time.monotonic())

    async def approve(self, decision: Decision, body_digest: str = "") -> Decision:
        if decision.effect != "ask":
            return decision
        request = decision.request
        summary = f"{request}{'?...' if '?' in request.target else ''}"
        summary += "".join(f" {'delete' if r.deletes else 'push'} {r.name}" for r in request.refs or ())
        summary += "".join(f" {each}" for each in (request.operations or ())[:20])
        summary += f" (body {body_digest[:12]})" if request.size != 0 else ""
        action = _action_of(request, body_digest if request.size != 0 else "")
        always = functools.partial(self._stop_asking, decision.rule) if decision.rule else None
        answer = await self.approvals.ask("egress", summary, action, always, decision)
        if answer.reason == _RULES_CHANGED:
            return await self.approve(self.decide(request), body_digest)
        if not answer.approved:
            refusal = decision.refused(f"{request} was not approved: {answer.reason}", "sbx approve")
            return replace(refusal, rule=decision.rule, approval=answer.id)
        approved = replace(decision, effect="allow", reason="", hint="", remedy=None, approval=answer.id)
        return replace(self.recheck(approved), approval=answer.id)

    def _stop_asking(self, rule: Rule) -> None:
        """Ask beats allow, so the only way to stop asking is to change the rule that asks."""
        if rule.effect != "ask":
            hint = f"approve it once, or `{self.current.command('mcp declassify')}`"
            raise SbxError("this sandbox has read sensitive data, so each request needs its own answer", hint)
        if rule.source != "sandbox":
            raise SbxError(
                f"the rule that asks comes from {rule.source}", f"approve it once, or change `{rule}`"
            )
        self._add_rule(replace(rule, effect="allow"), in_place_of=rule.id)

    def _add_rule(self, rule: Rule, in_place_of: str = "") -> None:
        with store.edit(self.context.sandbox) as stored:
            had = {each.id: each for each in stored.rules}
            if in_place_of in had or rule.id not in had:
                with store.Answered.editing(self.context.sandbox) as answered:
                    answered.rules[rule.id] = had.get(in_place_of)
            stored.rules = [each for each in stored.rules if each.id != in_place_of]
            stored.add([rule])
        self.context.audit.record("policy", event="added", rules=[str(rule)])

    def record(self, decision: Decision, **extra: Any) -> int:
        """Audit a final decision. If this raises, the request must not be sent."""
        if decision.effect == "allow":
            self._totals["allowed"] += 1
        else:
            self._totals["denied"] += 1
            if not decision.approval:
                self.approvals.denied(decision)
        return self.context.audit.append("egress", _decision_record(decision) | extra)

    def finished(self, number: int, decision: Decision, **outcome: Any) -> None:
        self._totals["sent"] += outcome.get("sent") or 0
        self._totals["received"] += outcome.get("received") or 0
        fields = {"request": number, "host": str(decision.request.host)}
        fields |= {name: value for name, value in outcome.items() if value is not None}
        if failure := outcome.get("error"):
            fields["error"] = one_line(str(failure), 300)
        if duration := outcome.get("duration"):
            fields["duration"] = int(duration * 10_000) / 10_000
        try:
            self.context.audit.append("egress-result", fields)
        except SbxError as error:
            log.warning("an outcome was not recorded: %s", error)

    @answers(policy_status)
    def status(self) -> PolicyStatus:
        revision = self.current.revision  # first, since a rule that expires can change the items
        items = [each.item for each in self.approvals.listed.values()]
        return PolicyStatus(revision, self._problem, dict(self._totals), items)

    @answers(answer_approval)
    def answer(self, item_id: str, how: How) -> bool:
        if (entry := self.approvals.listed.get(item_id)) is None:
            raise NotFoundError(
                f"no request has the id {item_id!r} any more", "`sbx approve` lists the requests"
            )
        item = entry.item
        if how == "once" and not item.digest:
            raise _not_once(item, self.current)
        if how != "always":
            return self.approvals.answer(item, how)
        if entry.always:
            entry.always()
        elif item.remedy:
            self._add_rule(item.remedy)
        else:
            hint = item.hint or f"sbx approve {item.id} --once"
            raise SbxError(f"no rule can be added for this: {item.reason or item.summary}", hint)
        was_waiting = self.approvals.answer(item, how)
        self._load()
        return was_waiting


def _not_once(item: Item, policy: Policy) -> SbxError:
    if item.remedy is None:
        return SbxError(f"an approval cannot overrule this: {item.reason}", item.hint)
    asking = policy.command(f"policy {replace(item.remedy, effect='ask')}")
    return SbxError(
        "this cannot be approved once: it stands for several requests, or its body was never read",
        f"`sbx approve {item.id} --always`, or `{asking}` to be asked next time",
    )
