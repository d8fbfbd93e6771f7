"""Reviewing and pulling the work in a sandbox elsewhere. This machine checks it as it would any guest's."""

import re
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from sbx import events
from sbx.control.routing import handler
from sbx.errors import AlreadyExistsError, SbxError
from sbx.provision.workspace_access import transfer_limit
from sbx.remote import creating, identity, mirror, sending, served, stubs
from sbx.remote.calling import Server
from sbx.remote.host import Call
from sbx.state import files, paths
from sbx.state.sandbox import SandboxRecord
from sbx.vm.records import Machine
from sbx.workspace import discovery, pull, sources
from sbx.workspace.record import Workspace
from sbx.workspace.sources import HostRepository


def _receive(source: HostRepository, pieces: Iterable[bytes], commit: str) -> None:
    """Into the scratch repository."""
    if not re.fullmatch("[0-9a-f]{40}|[0-9a-f]{64}", commit):
        raise SbxError(f"the other machine sent {commit!r} for a commit", "install the same sbx on both")
    limit = transfer_limit()
    with tempfile.TemporaryFile(dir=source.scratch.git_dir) as pack:
        for piece in pieces:
            limit.spend(pack.write(piece))
        pack.seek(0)
        source.scratch.index_pack(pack, "--fsck-objects" if source.partial else "--strict")
    source.scratch("rev-parse", "--verify", f"{commit}^{{commit}}")


def _with_workspace(server: Server, name: str | None) -> SandboxRecord:
    stub = stubs.find(server, name)
    if stub.workspace == "none":
        return stub
    if not stubs.is_own(stub):
        raise creating.foreign(stub)
    theirs, rollbacks = server.call(served.workspace, stubs.remote_id(stub))
    Machine(rollbacks=rollbacks).store(stub)
    with Workspace.editing(stub) as record:
        if theirs.branch and not record.branch:
            here = {each.path: each for each in discovery.discover(stub).repositories}
            record.repositories = []
            for each in theirs.repositories:
                if each.path not in here:
                    raise SbxError(f"{stub.project}/{each.path} is no longer a repository", "put it back")
                record.repositories.append(own := here[each.path])
                with sources.opened(stub, own) as source:
                    _receive(
                        source,
                        server.call(mirror.first_files, stubs.remote_id(stub), each.path),
                        str(each.sent),
                    )
                    own.sent, own.start = each.sent, source.scratch.resolve(f"{each.sent}^")
                    source.keep(str(each.sent))
        record.branch, record.subject = theirs.branch, theirs.subject
    return stub


@handler("review_work")
def review(call: Call) -> Any:
    return call.changed(name=_with_workspace(call.host.server(call.target), call.target).id).here()


@handler("exchange_work")
def exchange(call: Call) -> Any:
    """`pull` and `push`. The other machine then learns what this one has, and so what is not pulled yet."""
    server = call.host.server(call.target)
    stub = _with_workspace(server, call.target)
    try:
        return call.changed(name=stub.id).here()
    finally:
        try:
            if stub.workspace == "clone":
                sending.settings(server, Path(stub.project))
                sending.project(server, Path(stub.project), stubs.hidden(stub))
                pulled = {each.path: each.pulled for each in Workspace.of(stub).repositories}
                server.call(served.set_pulled, stubs.remote_id(stub), pulled)
            stubs.send_records(server, stub)
        except SbxError as error:
            events.warn(f"{server.address} will still count this work as not pulled: {error.message}")


@handler("accept_attempt")
def accept(call: Call) -> str:
    number = call.arguments["number"]
    server, trial_id = call.host.attempt(call.arguments["trial"], number)
    trial = server.call(served.find_trial, trial_id)
    if trial.key != identity.key_of(trial.path):
        raise SbxError(f"trial {trial.id} was started on another machine", "accept it there")
    planned = SandboxRecord(id="planned", name="planned", project=trial.path, workspace="clone")
    commit, expect = trial.commits.get(str(number), ""), call.arguments.get("expect")
    ref = f"refs/heads/{call.arguments.get('branch') or trial.branch or f'sbx-try/{trial.id}'}"
    with files.scratch_folder(paths.private(paths.cache_dir() / "sending")) as folder:
        record = discovery.discover(planned).repositories[0]
        with sources.opened(sending.Scratch(Path(trial.path), folder), record) as source:
            is_taken = (
                source.refs.get(ref, commit) != commit
                or source.real.maybe("symbolic-ref", "-q", "HEAD") == ref
            )
            if is_taken and trial.branch is None:
                raise AlreadyExistsError(
                    f"there is a branch {ref[11:]} already", "name another with --branch"
                )
            call.changed(trial=trial.id, expect=expect or commit or None).there()
            if expect and not commit.startswith(expect.strip().lower()):
                raise SbxError(
                    f"attempt {number} is {commit[:10]}, not {expect[:10]}", "`sbx try ls` lists them"
                )
            if ref not in source.refs:
                _receive(source, server.call(mirror.result, trial.id, number, source.tips[:1000]), commit)
                pull.add_branch(source, ref, commit, "sbx try accept")
    return ref.removeprefix("refs/heads/")
