"""A trial on a cluster. Each attempt has a pod of its own, which runs it as a trial of one."""

import contextlib
import contextvars
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast

from msgspec.structs import replace

from sbx.base.errors import NotFoundError, SbxError, UsageError
from sbx.remote import loans, served
from sbx.remote.cluster import trash
from sbx.remote.cluster.manifests import ATTEMPT, ID, NAME, OUTCOME, TRIAL, TRIED, Object
from sbx.remote.cluster.namespace import instance_of, is_awake, notes
from sbx.remote.cluster.pods import Pods, sized
from sbx.remote.connection import key_of, place_of
from sbx.remote.host import Call, Start, Wanted
from sbx.sandbox import store, wire
from sbx.sandbox.routing import cluster_handler
from sbx.trials import operations as attempts
from sbx.trials import record
from sbx.trials.record import TrialInfo

# The first of these that any attempt is in is the trial's state.
_STATES = ("unprepared", "preparing", "interrupted", "running", "finished")


def start(pods: Pods, wanted: Wanted, agents: list[str], start_one: Start) -> Any:
    """All of them or none."""
    trial, (size, options), parts = record.new_id(), sized(wanted), list[Object]()
    base = record.base_name(place_of(wanted.project), trial)

    def begin(at: int) -> Any:
        return start_one(pods.server_of(parts[at]), options, [agents[at]], (trial, at + 1))

    pool = ThreadPoolExecutor(len(agents))
    try:
        for number in range(1, len(agents) + 1):
            marks = {TRIAL: trial, ATTEMPT: str(number), TRIED: key_of(wanted.project)}
            parts.append(pods.namespace.create(marks | {NAME: f"{base}-{number}"}, size, leased=False))
        started = [pool.submit(contextvars.copy_context().run, begin, at) for at in range(len(parts))]
        return _joined([each.result() for each in started])
    except BaseException:
        for each in parts:
            pods.delete(each)
        raise
    finally:
        pool.shutdown(wait=False)


def _parts(pods: Pods, trial: str | None) -> list[Object]:
    found = pods.namespace.workloads(having=TRIAL)
    found.sort(key=lambda each: each["metadata"]["creationTimestamp"])
    if trial is None:
        key = key_of(store.project_root())
        if not (own := [each for each in found if notes(each)[TRIED] == key]):
            raise NotFoundError("this project has no trial", "start one with `sbx try TASK`")
        trial = notes(own[-1])[TRIAL]
    if not (found := [each for each in found if notes(each)[TRIAL] == trial.lower()]):
        raise NotFoundError(f"there is no trial {trial}", "`sbx try ls --all` lists them")
    return sorted(found, key=lambda each: int(notes(each)[ATTEMPT]))


def part_of(pods: Pods, trial: str | None, number: int) -> Object:
    for each in _parts(pods, trial):
        if notes(each)[ATTEMPT] == str(number):
            return each
    raise NotFoundError(f"there is no attempt {number}", "`sbx try ls` lists them")


def _joined(infos: list[TrialInfo]) -> TrialInfo:
    accepted = next((each for each in infos if each.accepted), infos[0])
    state = next(state for state in _STATES if any(each.state == state for each in infos))
    return replace(accepted, state=state, attempts=[attempt for each in infos for attempt in each.attempts])


def _noted(pods: Pods, part: Object, info: TrialInfo) -> TrialInfo:
    """A finished attempt is listed without its pod, which goes when this command ends."""
    outcome = wire.encode(info).decode() if info.state == "finished" else None
    wanted = {ID: info.attempts[0].sandbox_id, OUTCOME: outcome}
    if any(notes(part).get(key) != value for key, value in wanted.items()):
        pods.namespace.change(part, {"annotations": wanted})
        part["metadata"]["annotations"] |= wanted
    if outcome:
        pods.woken[instance_of(part)] = part
    return info


def _info(pods: Pods, part: Object) -> TrialInfo:
    if OUTCOME in notes(part) and not is_awake(part):
        return cast(TrialInfo, wire.decode(notes(part)[OUTCOME].encode(), TrialInfo))
    return _noted(pods, part, pods.server_of(part).call(attempts.info, notes(part)[TRIAL]))


def _with_loans(pods: Pods, call: Call, part: Object) -> Any:
    trial = notes(part)[TRIAL]
    return call.changed(trial=trial).on(loans.for_trial(pods.server_of(part), trial))


@cluster_handler("watch_trial")
def _watch(pods: Pods, call: Call) -> Iterator[Any]:
    parts = _parts(pods, call.target)
    infos = [_info(pods, each) for each in parts]
    going = {
        at: _with_loans(pods, call, parts[at]) for at, each in enumerate(infos) if each.state != "finished"
    }
    while going:
        for at, updates in list(going.items()):
            infos[at] = _noted(pods, parts[at], next(updates))
            if infos[at].state == "finished":
                going.pop(at).close()
        if going:
            yield _joined(infos)
    yield _joined(infos)


@cluster_handler("accept")
def _accept(pods: Pods, call: Call) -> Any:
    parts, chosen = _parts(pods, call.target), part_of(pods, call.target, call.arguments["number"])
    infos = [_info(pods, each) for each in parts]
    if (earlier := _joined(infos).accepted) not in (None, call.arguments["number"]):
        raise SbxError(f"attempt {earlier} was accepted already", "a trial brings home only one")
    branch = _with_loans(pods, call, chosen)
    for part, info in zip(parts, infos, strict=True):
        if info.state != "finished":
            pods.server_of(part).call(served.cancel_trial, notes(part)[TRIAL])
    for part in _parts(pods, call.target):
        _info(pods, part)
    return branch


@cluster_handler("discard_trial")
def _discard(pods: Pods, call: Call) -> None:
    """Each volume goes to the trash, also if its pod cannot be reached."""
    for part in _parts(pods, call.target):
        size = None
        with contextlib.suppress(SbxError):
            if sandbox_id := notes(part).get(ID):
                server = pods.server_of(part)
                pods.keep_trail(server, sandbox_id)
                server.call(call.function, notes(part)[TRIAL])
                size = server.call(served.removed_size, sandbox_id)
        trash.put(pods, part, size)


@cluster_handler("list_trials")
def _list_all(pods: Pods, call: Call) -> list[TrialInfo]:
    trials = dict.fromkeys(notes(each)[TRIAL] for each in pods.namespace.workloads(having=TRIAL))
    return [_joined([_info(pods, each) for each in _parts(pods, trial)]) for trial in trials]


@cluster_handler("trial_info")
def _whole_info(pods: Pods, call: Call) -> TrialInfo:
    return _joined([_info(pods, each) for each in _parts(pods, call.target)])


@cluster_handler("send_actions")
def _send(pods: Pods, call: Call) -> Any:
    return _with_loans(pods, call, part_of(pods, call.target, _whole_info(pods, call).accepted or 1))


@cluster_handler("check_again")
def _check_again(pods: Pods, call: Call) -> None:
    for each in _parts(pods, call.target):
        _with_loans(pods, call, each)
        pods.namespace.change(each, {"annotations": {OUTCOME: None}})


@cluster_handler("attempt")
def _about_attempt(pods: Pods, call: Call) -> Any:
    if call.arguments.get("other") is not None:
        raise UsageError(
            "two attempts on Kubernetes cannot be compared", "look at each with `sbx try diff N`"
        )
    part = part_of(pods, call.target, call.arguments["number"])
    return call.changed(trial=notes(part)[TRIAL]).on(pods.server_of(part))
