"""Setting a guest up: its container, packages, `setup`, then the first `start`."""

import os
import re
import shlex
import time
from pathlib import Path
from typing import Any

import msgspec

from sbx.agents import install, profile
from sbx.audit import reader
from sbx.audit.log import note
from sbx.base import events, files
from sbx.base.errors import SbxError, SetupError, UsageError
from sbx.base.process import failure
from sbx.base.text import one_line, some
from sbx.config.options import Options
from sbx.config.settings import load_settings
from sbx.environment import setups
from sbx.policy.store import selector
from sbx.ports.record import published
from sbx.project import devcontainer
from sbx.sandbox import remotes
from sbx.sandbox.record import SandboxRecord
from sbx.sandbox.sessions import run_in_guest
from sbx.sandbox.setup import Booted, Container, GuestHooks, Report, Source, run_start_hooks
from sbx.sandbox.step import Builder, Change, Step
from sbx.tree import nofollow
from sbx.workspace.guest_commands import install_packages, run_shown, shown_output
from sbx.workspace.secret_files import named_like_a_secret

_TOOL = "devcontainer"
_LOCK = "setup.lock"
_LOAD = """set -o pipefail; image=$(docker load -q | sed -n '$s/^Loaded image[ ID]*: //p')
docker tag -- "$image" sbx-loaded"""
# As `docker run` and Compose say it.
_NO_ENV_FILE = re.compile(
    r"(?:docker:(?: --env-file:)?|[Ff]ailed to load .{1,999}?:) "
    r"open (.{1,999}?): (?:no such file|permission denied)"
    r"|env file (.{1,999}?) not found"
)


def wanted_source(sandbox: SandboxRecord, spec: Options) -> Source | None:
    if not (spec.from_ or spec.devcontainer):
        return Container.of(sandbox).source if spec.devcontainer is None else None
    root = Path(sandbox.project)
    source = devcontainer.source_of(spec.from_, root) if spec.from_ else devcontainer.find(root)
    if sandbox.workspace == "none" and source.kind in ("devcontainer", "dockerfile"):
        raise UsageError(
            f"{source.name} is built from the project, which this sandbox does not get",
            "choose another --workspace, or name an image with --from",
        )
    return source


def is_outdated(sandbox: SandboxRecord) -> bool:
    stored = Container.of(sandbox)
    if not (stored.source and stored.built):
        return False
    return stored.inputs != devcontainer.container_inputs(sandbox.project, stored.source)


def choose(sandbox: SandboxRecord, source: Source | None, builder: Builder) -> None:
    stored = Container.of(sandbox)
    # Each build gets today's tool, also in a sandbox that an older sbx made.
    if source and (source != stored.source or not stored.built):
        tool = profile.devcontainer_tool()
        assert tool.install
        install.attach_layer(sandbox, _TOOL, tool, tool.install.version, builder)
    if source != stored.source:
        note(sandbox, "lifecycle", event="container", source=source and source.name)
        Container(source=source).store(sandbox)


class ContainerStep(Step):
    def check(self, change: Change) -> None:
        has, wanted = Container.of(change.sandbox), wanted_source(change.sandbox, change.spec)
        if has.source and has.built and has.source != wanted:
            flag = f"--from {change.spec.from_}" if change.spec.from_ else "--devcontainer"
            raise SbxError(
                f'sandbox "{change.sandbox.name}" has a container from {has.source.name}',
                f"sbx upgrade {change.sandbox.name} {flag if wanted else '--no-devcontainer'}",
            )

    def apply(self, change: Change) -> None:
        choose(change.sandbox, wanted_source(change.sandbox, change.spec), change.builder)

    def ready(self, change: Change) -> None:
        sandbox = change.sandbox
        if not change.new and is_outdated(sandbox):
            events.warn(f"the container's files have changed; `sbx upgrade {sandbox.name}` builds it anew")

    def fork(self, parent: SandboxRecord, child: SandboxRecord, inherit_grants: bool) -> None:
        if (stored := Container.of(parent)).source:
            stored.store(child)

    def describe(self, sandbox: SandboxRecord) -> dict[str, Any]:
        stored = Container.of(sandbox)
        found = stored.source and {"kind": stored.source.kind, "from": stored.source.name}
        return {"container": found and found | (msgspec.to_builtins(stored.built) or {})}

    def overview(self, sandbox: SandboxRecord) -> list[str]:
        stored = Container.of(sandbox)
        if not (stored.source and stored.built):
            return []
        lines = [
            one_line(f"Programs run in a container from {stored.source.name}, in {stored.built.folder}.")
        ]
        if ports := list(map(str, unpublished_ports(sandbox))):
            command = f"sbx port publish {' '.join(ports[:5])}"
            lines.append(f"It asks for port {some(ports)}. `{command}` opens that.")
        return lines


def unpublished_ports(sandbox: SandboxRecord) -> list[int]:
    """Those that the container asks for. The guest says which, so only the user may open them."""
    built, present = Container.of(sandbox).built, {each.guest_port for each in published(sandbox)}
    return [port for port in built.ports if port not in present] if built else []


def build(sandbox: SandboxRecord, timeout: float | None) -> None:
    """Does nothing if it has none, or has it built."""
    stored = Container.of(sandbox)
    if not stored.source or stored.built:
        return
    from sbx.environment.service import CODE, bring_up_command, last_line

    source, inputs = stored.source, devcontainer.container_inputs(sandbox.project, stored.source)
    events.notice(f"Building the container from {one_line(source.name)}")
    if source.kind == "archive":
        _load(sandbox, source.name, timeout)
    argv = bring_up_command(sandbox, source, rebuild=True)
    with shown_output() as shown:
        done = run_in_guest(
            sandbox, argv, user="root", cwd=CODE, stderr=shown, timeout=timeout, helper="container"
        )
    try:
        report = msgspec.json.decode(done.stdout, type=Report)
    except msgspec.DecodeError:
        why = last_line(done.stderr)
        raise _env_file_failure(sandbox, done.stderr) or _failure(source, why, done.stderr) from None
    Container(source=source, built=report, inputs=inputs).store(sandbox)


def _env_file_failure(sandbox: SandboxRecord, said: bytes) -> SbxError | None:
    if not (found := _NO_ENV_FILE.search(said.decode(errors="replace"))):
        return None
    path = os.path.normpath(os.path.join(sandbox.guest_root, found[found.lastindex or 0]))
    if not ((inside := nofollow.below(path, sandbox.guest_root)) and inside.isprintable()):
        return None
    message = f"the container needs the env file {inside}, which the sandbox does not get"
    if remotes.origin_of(sandbox.project):
        return SbxError(message, "another machine takes no --env-file, so have initializeCommand write it")
    given, steps = shlex.quote(f"./{inside}" if inside.startswith("-") else inside), []
    if nofollow.read(f"{sandbox.project}/{inside}") is None:
        message = f"the container needs the env file {inside}, which the project does not have"
        steps.append("create it")
    if sandbox.workspace == "mount":
        steps.append("make a sandbox with `--workspace sync`")
    if not named_like_a_secret(os.path.basename(inside)):
        steps.append(f"`sbx hide add {given}`")
    steps.append(f"run with `--env-file {given}`, which copies it with placeholders for its secrets")
    return SbxError(message, ", then ".join(steps))


def _failure(source: Source, why: str, said: bytes) -> SbxError:
    if b"No module named sbx.guest.devcontainer" in said:
        return SbxError("the sandbox was booted by an older sbx", "`sbx restart`, and run again")
    if b'"/bin/sh"' in said and b"no such file" in said:
        return SbxError(
            f"{source.name} has no shell, so no agent can run in it", "use an image that has /bin/sh"
        )
    if "Lockfile does not exist" in why:
        return SbxError(
            f"the project has {devcontainer.lock_file(source)}, but the sandbox did not get it",
            "commit it, or stop ignoring or hiding it; without it, Features are not pinned",
        )
    if "Lockfile does not match" in why:
        return SbxError(
            f"the Features of {source.name} are not those that {devcontainer.lock_file(source)} pins",
            "update that file with `devcontainer upgrade`, and review the change",
        )
    return SbxError(
        f"the container was not built: {why}",
        "see its output above, and `sbx log --denied`; `sbx run` tries again",
    )


def _load(sandbox: SandboxRecord, path: str, timeout: float | None) -> None:
    try:
        archive = nofollow.opened(path)  # a guest could have put a link to another of the host's files there
    except OSError as error:
        raise SbxError(f"cannot read {path}: {error.strerror}", "name the file itself, not a link") from None
    with archive:
        done = run_in_guest(
            sandbox, ["bash", "-ec", _LOAD], cwd="/", stdin=archive, timeout=timeout, helper="load"
        )
    if done.status:
        raise failure(f"loading {path}", done.stderr, "make it with `docker save -o FILE.tar IMAGE`")


def set_up_began(sandbox: SandboxRecord) -> bool:
    return (sandbox.folder / _LOCK).exists()


class HookStep(Step):
    def apply(self, change: Change) -> None:
        sandbox, wanted = change.sandbox, change.defaults
        if wanted and (wanted.packages or wanted.setup or wanted.start or GuestHooks.file(sandbox).exists()):
            with GuestHooks.editing(sandbox) as hooks:
                hooks.packages, hooks.setup, hooks.start = wanted.packages, wanted.setup, wanted.start

    def started(self, change: Change) -> None:
        lock = change.sandbox.folder / _LOCK
        hooks, stored = GuestHooks.of(change.sandbox), Container.of(change.sandbox)
        missing = set(hooks.packages) - set(hooks.installed) or set(hooks.setup) - set(hooks.done)
        is_due = missing or (hooks.start and not hooks.ready) or (stored.source and not stored.built)
        if is_due or files.is_locked(lock):
            with files.locked(lock, lambda: events.notice("Waiting for set-up")):
                _set_up(change)

    def fork(self, parent: SandboxRecord, child: SandboxRecord, inherit_grants: bool) -> None:
        if GuestHooks.file(parent).exists():
            GuestHooks.of(parent).store(child)

    def describe(self, sandbox: SandboxRecord) -> dict[str, Any]:
        hooks = GuestHooks.of(sandbox)
        return {"packages": hooks.packages, "setup": hooks.setup, "start": hooks.start}


def _report_blocked(sandbox: SandboxRecord, since: float) -> bool:
    requests = reader.records(sandbox.id, ["egress"], since)
    lines = reader.summarize_denials(requests, profile.needless_requests(), selector(sandbox))
    for line in lines:
        events.notice(line)
    return bool(lines)


def _set_up(change: Change) -> None:
    sandbox, timeout = change.sandbox, load_settings().hooks.setup_timeout
    if change.is_warm:
        setups.mark_done(change)
    hooks, began = GuestHooks.of(sandbox), time.time()
    is_installing = False
    try:
        build(sandbox, timeout)
        if packages := [name for name in hooks.packages if name not in hooks.installed]:
            is_installing = True
            install_packages(sandbox, packages, timeout)
            is_installing = False
            with GuestHooks.editing(sandbox) as stored:
                stored.installed += packages
        for command in (each for each in hooks.setup if each not in hooks.done):
            run_shown(sandbox, command, user="agent", cwd=sandbox.guest_root, timeout=timeout)
            with GuestHooks.editing(sandbox) as stored:
                stored.done.append(command)
    except SbxError as error:
        remedy = "fix `packages` or `setup` in sbx.toml (then `sbx trust`) or in your settings"
        if _report_blocked(sandbox, began):
            remedy = f"allow what was blocked, as shown above or with `allow` in sbx.toml; or {remedy}"
        container, shell = Container.of(sandbox), f"sbx shell {sandbox.name}"
        if container.source and not container.built:
            shell += " --vm"
        kept = "" if sandbox.temporary else f"; the sandbox is kept, so you can `{shell}`"
        kind = SetupError if error.code == SbxError.code and not is_installing else SbxError
        raise kind(f"set-up failed: {error.message}", (error.hint or remedy) + kept) from None
    _report_blocked(sandbox, began)  # installers often go on without a download
    if not change.is_warm:
        setups.save(change)
    change.set_up_lock.close()
    if not hooks.ready:
        with GuestHooks.editing(sandbox) as stored:
            stored.ready = True
        with Booted.editing(sandbox) as booted:
            booted.settings["start"] = hooks.start
        for problem in run_start_hooks(sandbox):
            events.warn(problem)
