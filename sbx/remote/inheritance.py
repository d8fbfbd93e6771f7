"""What a task on another machine has of its project, whose sandbox is here or on that same machine.

It cannot read their rules in place, so they are sent with the global ones: at every connection, and at every
change. Of secrets and MCP servers it has only those that the settings files or its flags name.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from msgspec.structs import replace

from sbx.base import events, paths
from sbx.base.errors import NotFoundError, SbxError
from sbx.lifecycle.inheritance import ProjectRules
from sbx.mcp.grants import McpGrants
from sbx.mcp.step import save_grant
from sbx.policy import store as rules
from sbx.remote import served
from sbx.remote.connection import Server
from sbx.sandbox import client, following, store
from sbx.sandbox.record import SandboxRecord, TaskRef


class _Host(Protocol):
    address: str

    def server(self, name: str | None) -> Server: ...


def _tasks_on(address: str) -> list[SandboxRecord]:
    return [each for each in store.stubs() if each.host == address and each.task and not each.is_cut_off]


def _last_seen(address: str, project: str) -> Path:
    """The rules of the project's sandbox on that machine. On Kubernetes no task can read them itself."""
    return paths.private(paths.data_dir() / "remote-projects") / f"{following.key_of(address, project)}.json"


def _rules_for(address: str, task: TaskRef, stub: SandboxRecord | None) -> ProjectRules:
    try:
        here = following.sandbox_of(task.project)
        holders = [here, stub and following.stand_in(stub)]
        found = [ProjectRules.of(each) for each in holders if each]
        return ProjectRules.combined([*found, ProjectRules.load_or_new(_last_seen(address, task.project))])
    except SbxError as error:
        events.warn(f'the task "{task.name}" is denied everything: {error.message}')
        return ProjectRules(policy=rules.PolicyFile(rules=rules.all_denied()))


def send(server: Server, new: TaskRef | None = None) -> None:
    tasks = [(new, None)] if new else [(each.task, each) for each in _tasks_on(server.address)]
    if sent := [(task, _rules_for(server.address, task, stub)) for task, stub in tasks if task]:
        server.using(project=paths.empty_dir()).call(served.set_project_rules, sent)


def _primary(address: str, project: str) -> SandboxRecord | None:
    stubs = (each for each in store.stubs() if each.host == address)
    return next((each for each in stubs if each.primary and each.project == project), None)


def _learn(host: _Host, project: str) -> list[SandboxRecord]:
    """Ask for the rules of the project's sandbox there. Returns the tasks that are to get them."""
    tasks = [each for each in _tasks_on(host.address) if each.task and each.task.project == project]
    stub, found = _primary(host.address, project), None
    with contextlib.suppress(NotFoundError):
        server = host.server(stub.id.partition("+")[0] if stub else None)
        found = server.using(project=Path(project)).call(served.project_rules)
    if not found and tasks:
        found = ProjectRules.load_or_new(_last_seen(host.address, project)).after_removal()
    (found or ProjectRules()).save(_last_seen(host.address, project))
    return tasks


def prepare(host: _Host, server: Server, task: TaskRef) -> None:
    """Before its sandbox is made, so that its set-up obeys too."""
    _learn(host, task.project)
    send(server, task)


@contextlib.contextmanager
def passing_on(host: _Host, name: str | None) -> Iterator[None]:
    """If the block changes a project's own sandbox there, its tasks there obey when it ends."""
    changed = []
    for project in {each.task.project for each in _tasks_on(host.address) if each.task}:
        stub = _primary(host.address, project)
        names = [stub.name, stub.id.partition("+")[0]] if stub else []
        if name in names or (name is None and project == str(store.project_root())):
            changed.append(project)
    try:
        yield
    finally:  # a call that fails may have done a part
        for project in changed:
            for task in (tasks := _learn(host, project)):
                client.warm_up(task)
            client.reload_each(tasks)


def grant_servers(stub: SandboxRecord, task: TaskRef, wanted: list[str], flags: list[str]) -> list[str]:
    """Copy the project's grants of the servers that the settings files name. Returns the rest."""
    if task.is_check:
        return []
    usual = {each.partition(":")[0].strip() for each in wanted if each not in flags}
    holders = filter(None, (_primary(str(stub.host), task.project), following.sandbox_of(task.project)))
    settled: set[str] = set()
    for holder in holders:
        theirs = McpGrants.of(holder)
        settled |= usual if holder.created else theirs.amendments.keys() | theirs.grants.keys()
        for name in usual & theirs.grants.keys() - McpGrants.of(stub).grants.keys():
            save_grant(stub, name, replace(theirs.grants[name], approved=[]))
    return [each for each in wanted if each in flags or each.partition(":")[0].strip() not in settled]
