"""`Client` and `Sandbox`: the Python API, as objects. Many threads can use one sandbox at once."""

import atexit
import builtins
import contextlib
import errno
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Self, TypedDict, Unpack

from sbx import api, events
from sbx.api.commands import OUTPUT_LIMIT, ExecResult, RunningCommand, Stdin
from sbx.api.trial import Trial
from sbx.config.options import OptionArguments
from sbx.errors import NotFoundError, SbxError, UsageError, explain
from sbx.state import paths, remotes
from sbx.state.sandbox import Mode
from sbx.text import one_line

if TYPE_CHECKING:
    from sbx.api.attempts import Plan
    from sbx.api.copying import Copied
    from sbx.api.host import Report
    from sbx.api.sandboxes import SandboxInfo
    from sbx.api.snapshots import SnapshotInfo
    from sbx.api.work import Diff, PullResult
    from sbx.audit.effects import Effect
    from sbx.state.ports import Port

FILE_LIMIT = 256 << 20
# The guest's user can write to folders on the usual PATH, and these programs may run as root.
_TOOL_VARIABLES = {"PATH": "/usr/bin:/bin", "LC_ALL": "C"}
_WRITE = 'mkdir -p -- "$(dirname -- "$1")" && exec dd of="$1" bs=1M status=none'


class CreateOptions(OptionArguments, total=False):
    name: str
    mode: Mode
    remove: bool
    purge: bool
    use_defaults: bool


class ExecOptions(TypedDict, total=False):
    stdin: Stdin
    env: Mapping[str, str] | None
    # Relative to the workspace.
    cwd: str | None
    user: str
    # In seconds. The command and all that it started are then killed.
    timeout: float | None
    # Run it in the machine itself, even if the sandbox has a container.
    vm: bool


class Client:
    """`on_event` gets notices, warnings and progress, in the thread that does the work.

    `host` is an address or a context, as for `sbx --host`.
    """

    def __init__(self, on_event: events.Handler | None = None, *, host: str | None = None) -> None:
        self._on_event = on_event
        # Settled now, so that `sbx context use` cannot send a program's later calls elsewhere.
        self._host = (remotes.address_of(host) if host else remotes.current()) or remotes.LOCAL

    @contextlib.contextmanager
    def _call(self) -> Iterator[None]:
        try:
            listening = events.listening(self._on_event) if self._on_event else contextlib.nullcontext()
            with listening, remotes.using(self._host):
                yield
        except OSError as error:
            raise explain(error) or error from error

    def create(
        self, workspace: str | os.PathLike[str] | None = None, **options: Unpack[CreateOptions]
    ) -> "Sandbox":
        """Make and start a new sandbox. `workspace` is the project's top folder; without one it is empty."""
        values = dict(options)
        for own in ("name", "mode", "remove", "purge", "use_defaults"):
            values.pop(own, None)
        mode, name, use_defaults = options.get("mode"), options.get("name"), options.get("use_defaults", True)
        if (purge := options.get("purge", False)) and not options.get("remove"):
            raise UsageError("purge=True needs remove=True", "pass both, or call remove(purge=True) later")
        if workspace is None and mode not in (None, "none"):
            raise UsageError(f'mode "{mode}" needs a workspace', "pass the project's folder")
        if workspace is not None and not os.path.isdir(workspace):
            raise NotFoundError(f"there is no folder {os.fspath(workspace)}", "pass the project's folder")
        wanted = api.lifecycle.options_from(values | {"workspace": "none" if workspace is None else mode})
        with self._call(), contextlib.ExitStack() as owner:
            project = paths.empty_dir() if workspace is None else Path(workspace).resolve()
            if not options.get("remove"):
                made = api.lifecycle.create(name, wanted, project=project, use_defaults=use_defaults)
                return Sandbox(self, made.id, made.name)
            made = owner.enter_context(
                api.lifecycle.temporary(name, wanted, project=project, use_defaults=use_defaults, purge=purge)
            )
            return Sandbox(self, made.id, made.name, owner.pop_all())

    def attempt(
        self, workspace: str | os.PathLike[str], plan: "Plan", **options: Unpack[CreateOptions]
    ) -> Trial:
        """As `sbx try`. Returns once the attempts are under way."""
        if not os.path.isdir(workspace):
            raise NotFoundError(f"there is no folder {os.fspath(workspace)}", "pass the project's folder")
        wanted = api.lifecycle.options_from(dict(options))
        with self._call():
            return Trial(self._call, api.attempts.start(plan, wanted, Path(workspace).resolve()).id)

    def trial(self, id: str | None = None) -> Trial:
        """An existing one, by default the latest of the current folder's project."""
        with self._call():
            return Trial(self._call, api.attempts.info(id).id)

    def get(self, name: str | None = None) -> "Sandbox":
        """An existing sandbox, by default that of the current folder's project. It is not started."""
        with self._call():
            found = api.sandboxes.info(name)
        return Sandbox(self, found.id, found.name)

    def list(self) -> "builtins.list[SandboxInfo]":
        with self._call():
            return api.sandboxes.list_all()

    def doctor(self) -> "Report":
        """As `sbx doctor --full`, but it writes no file. A failed check raises nothing."""
        with self._call():
            return api.host.full_report()


class Sandbox:
    """A call that needs the machine starts or resumes it."""

    def __init__(self, client: Client, id: str, name: str, owner: contextlib.ExitStack | None = None) -> None:
        self.id, self.name = id, name
        self._client, self._call, self._owner = client, client._call, owner
        self.files = Files(self)
        if owner:
            atexit.register(self.close)

    def __repr__(self) -> str:
        return f"<Sandbox {self.name}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """If it was made with `remove=True`, move it and its forks to the trash, or `purge` them."""
        if self._owner:
            with self._call():
                self._owner.close()
            atexit.unregister(self.close)

    def keep(self) -> None:
        """Undo `remove=True`."""
        with self._call():
            api.lifecycle.keep(self.id)

    def info(self) -> "SandboxInfo":
        with self._call():
            return api.sandboxes.info(self.id)

    def exec(
        self, argv: Sequence[str], *, limit: int = OUTPUT_LIMIT, **options: Unpack[ExecOptions]
    ) -> ExecResult:
        """Run a command to its end. A failure or a timeout is a result, not an exception."""
        with self.stream(argv, **options) as command, self._call():
            return command.wait(limit)

    def stream(self, argv: Sequence[str], **options: Unpack[ExecOptions]) -> RunningCommand:
        if isinstance(argv, str) or not argv:
            raise UsageError("a command is a list of words", 'write it like ["sh", "-c", "make test"]')
        if unknown := options.keys() - ExecOptions.__optional_keys__:
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        user, env = options.get("user", api.programs.USER), dict(options.get("env") or {})
        command = api.programs.Command(
            list(argv), user, options.get("cwd"), env=env, timeout=options.get("timeout")
        )
        command.vm = options.get("vm", False)
        with self._call():
            return RunningCommand(api.programs.start(self.id, command), options.get("stdin", b""))

    def fork(
        self,
        copies: int | Sequence[str] = 1,
        *,
        snapshot: str | None = None,
        inherit_grants: bool = False,
        share_memory: bool = False,
    ) -> "list[Sandbox]":
        """Running copies: this many, or with these names. Of all grants they get only the model key."""
        wanted = copies if isinstance(copies, int) else [copies] if isinstance(copies, str) else list(copies)
        with self._call():
            made = api.lifecycle.fork(
                self.id,
                wanted,
                snapshot=snapshot,
                inherit_grants=inherit_grants,
                share_memory=share_memory,
                owner=self._owner,
            )
        for error in filter(None, (each.error for each in made)):
            raise error
        return [Sandbox(self._client, each.id, each.name, self._owner_of(each.id)) for each in made]

    def _owner_of(self, fork: str) -> contextlib.ExitStack | None:
        """A fork of a temporary sandbox can be closed before its parent."""
        if not self._owner:
            return None
        owner = self._owner.enter_context(contextlib.ExitStack())
        owner.callback(api.lifecycle.remove_if_temporary, fork)
        return owner

    def snapshot(self, label: str | None = None) -> "SnapshotInfo":
        with self._call():
            return api.snapshots.take(self.id, label)

    def snapshots(self) -> "list[SnapshotInfo]":
        with self._call():
            return api.snapshots.list_all(self.id)

    def restore(self, label: str) -> "list[Effect]":
        """Go back to a snapshot. Returns what was sent out since, which that cannot undo."""
        with self._call():
            return api.snapshots.restore(self.id, label)

    def start(self) -> None:
        with self._call():
            api.lifecycle.start(self.id)

    def suspend(self) -> None:
        with self._call():
            api.lifecycle.suspend(self.id)

    def stop(self, *, force: bool = False) -> None:
        with self._call():
            api.lifecycle.stop(self.id, force=force)

    def upgrade(self, *, image: str | None = None, rebuild: bool = False) -> None:
        """As `sbx upgrade`. Running programs end."""
        with self._call():
            api.lifecycle.upgrade(
                self.id, api.lifecycle.Options(image=image), rebuild=rebuild, confirmed=True
            )

    def remove(self, *, force: bool = False, purge: bool = False) -> None:
        """To the trash, unless `purge`. Without `force`, unpulled work raises UnsavedWorkError."""
        with self._call():
            api.lifecycle.remove(self.id, force=force, purge=purge)

    def allow(self, *hosts: str) -> None:
        with self._call():
            api.policy.add(self.id, hosts)

    def deny(self, *hosts: str) -> None:
        with self._call():
            api.policy.add(self.id, hosts, deny=True)

    def publish(self, port: int, host_port: int = 0) -> "Port":
        """On the host's loopback, by default at a free port."""
        with self._call():
            return api.ports.publish(self.id, [f"{host_port}:{port}"])[0]

    def diff(self) -> "Diff":
        with self._call():
            return api.work.diff(self.id)

    def pull(
        self, *, apply: bool = False, paths: Sequence[str] = (), confirmed: bool = False
    ) -> "PullResult":
        with self._call():
            return api.work.pull(self.id, apply=apply, paths=paths, confirmed=confirmed)


class Files:
    """Files in the guest. A relative path starts at the workspace."""

    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox

    def read(self, path: str, *, user: str = api.programs.USER, limit: int = FILE_LIMIT) -> bytes:
        """Raises what `open` would, such as FileNotFoundError, and OutputLimitError for a larger file."""
        argv = ["/bin/dd", f"if={path}", "bs=1M", "status=none"]
        return _checked(self._sandbox.exec(argv, user=user, env=_TOOL_VARIABLES, limit=limit), path).stdout

    def write(self, path: str, data: Stdin, *, user: str = api.programs.USER) -> None:
        """Makes the folders above it. Raises what `open` would, such as PermissionError."""
        argv = ["/bin/sh", "-c", _WRITE, "write", path]
        _checked(self._sandbox.exec(argv, stdin=data, user=user, env=_TOOL_VARIABLES), path)

    def upload(
        self, source: str | os.PathLike[str], target: str, *, user: str = api.programs.USER
    ) -> "Copied":
        """Copy a file or a folder from the host, as `sbx cp` does."""
        with self._sandbox._call():
            return api.copying.copy_in(self._sandbox.id, os.fspath(source), target, user=user)

    def download(
        self, source: str, target: str | os.PathLike[str], *, user: str = api.programs.USER
    ) -> "Copied":
        with self._sandbox._call():
            return api.copying.copy_out(self._sandbox.id, source, os.fspath(target), user=user)


def _checked(result: ExecResult, path: str) -> ExecResult:
    if result.ok:
        return result
    said = result.stderr.decode(errors="replace").strip()
    for number in errno.errorcode:
        if said.endswith(f": {os.strerror(number)}"):
            raise OSError(number, os.strerror(number), path)
    raise SbxError(f"in the sandbox: {one_line(said) or f'status {result.status}'}", "check the path")
