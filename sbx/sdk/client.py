"""`Client` and `Sandbox`: the Python API, as objects. Many threads can use one sandbox at once."""

import atexit
import builtins
import contextlib
import errno
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Literal, ParamSpec, TypedDict, TypeVar, Unpack

import msgspec

from sbx import api
from sbx.base import events, paths
from sbx.base.errors import NotFoundError, OutputLimitError, SbxError, UsageError, explain
from sbx.base.text import one_line
from sbx.base.values import Mode, Port, show_size
from sbx.channel import packets
from sbx.config.options import OptionArguments, Options
from sbx.sandbox import remotes
from sbx.sandbox.client import Closing
from sbx.sandbox.sessions import AttachedSession, Input

if TYPE_CHECKING:
    from sbx.audit.reader import Effect
    from sbx.lifecycle.listing import SandboxInfo
    from sbx.tasks.landing import Landed
    from sbx.tasks.operations import TaskInfo
    from sbx.trials.operations import Review
    from sbx.trials.record import ActionInfo, Attempt, Plan, TrialInfo
    from sbx.verify.operations import Report
    from sbx.vm.operations import SnapshotInfo
    from sbx.workspace.operations import Copied, Diff, PullResult

P = ParamSpec("P")
T = TypeVar("T")

# Of each of stdout and stderr.
OUTPUT_LIMIT = 16 << 20
FILE_LIMIT = 256 << 20
# The guest's user can write to folders on the usual PATH, and these programs may run as root.
_TOOL_VARIABLES = {"PATH": "/usr/bin:/bin", "LC_ALL": "C"}
_WRITE = 'mkdir -p -- "$(dirname -- "$1")" && exec dd of="$1" bs=1M status=none'

Stdin = bytes | str | IO[bytes]


class Output(msgspec.Struct):
    stream: Literal["stdout", "stderr"]
    data: bytes


class ExecResult(msgspec.Struct):
    # 128+N after signal N, and 124 after a timeout.
    status: int
    stdout: bytes
    stderr: bytes
    reason: Literal["exit", "signal", "interrupted", "timeout", "out-of-memory"]

    @property
    def ok(self) -> bool:
        return self.status == 0

    @property
    def timed_out(self) -> bool:
        return self.reason == "timeout"

    @property
    def text(self) -> str:
        return self.stdout.decode(errors="replace")


class RunningCommand(Closing):
    """Iterate over it for the output. Closing it before its end kills it, and all that it started."""

    def __init__(self, session: AttachedSession, stdin: Stdin) -> None:
        self._session = session
        self._output = session.output(Input.of(stdin.encode() if isinstance(stdin, str) else stdin))
        self._reading = threading.Lock()

    def __iter__(self) -> Iterator[Output]:
        return iter(self.read, None)

    def read(self) -> Output | None:
        """Wait for the next piece of output. None once the command has ended."""
        with self._reading:
            if (piece := next(self._output, None)) is None:
                self._session.close()
                return None
        return Output("stderr" if piece[0] == packets.STDERR else "stdout", piece[1])

    def wait(self, limit: int = OUTPUT_LIMIT) -> ExecResult:
        """The result, with the output that was not read yet. More than `limit` bytes kill the command."""
        kept = {"stdout": bytearray(), "stderr": bytearray()}
        for piece in self:
            kept[piece.stream] += piece.data
            if len(kept[piece.stream]) > limit:
                self.close()
                raise OutputLimitError(
                    f"the command wrote more than {show_size(limit)} to {piece.stream}, and was killed",
                    "raise `limit`, or read the output with `stream`",
                    bytes(kept[piece.stream][:limit]),
                )
        if (ended := self._session.exit) is None:
            raise UsageError("the command was closed before it ended", "call `wait` inside the `with` block")
        return ExecResult(ended.status, bytes(kept["stdout"]), bytes(kept["stderr"]), ended.reason)

    def send_signal(self, number: int = signal.SIGTERM) -> None:
        """To its process group. Any thread may call this."""
        self._session.signal(number)

    def close(self) -> None:
        """Any thread may call this."""
        self._session.disconnect()  # wakes a thread that is reading
        with self._reading:
            self._output = iter(())
            self._session.close()


class Trial:
    """The attempts at one task, numbered from 1. They go on after this program ends, until `discard`."""

    def __init__(self, client: "Client", id: str) -> None:
        self._call, self.id = client._call, id

    def __repr__(self) -> str:
        return f"<Trial {self.id}>"

    def info(self) -> "TrialInfo":
        return self._call(api.attempts.info, self.id)

    def wait(self) -> "list[Attempt]":
        return self._call(lambda: deque(api.attempts.watch(self.id), maxlen=1))[0].attempts

    def check(self, command: str, *, network: bool = False) -> "list[Attempt]":
        """Judge the same results by another command."""
        self._call(api.attempts.check_again, self.id, command, network=network)
        return self.wait()

    def review(self, number: int) -> "Review":
        return self._call(api.attempts.review, self.id, number)

    def diff(self, number: int, other: int | None = None) -> bytes:
        return self._call(lambda: b"".join(api.attempts.patch(self.id, number, other)))

    def accept(self, number: int, *, branch: str | None = None, force: bool = False) -> str:
        """Returns the branch that has its commit."""
        return self._call(api.attempts.accept, self.id, number, branch=branch, force=force)

    def send(self, digests: Sequence[str]) -> "list[ActionInfo]":
        """Send those of the accepted attempt's actions, each at most once."""
        return self._call(api.attempts.send, self.id, digests)

    def discard(self) -> None:
        self._call(api.attempts.discard, self.id)


class LandOptions(TypedDict, total=False):
    check_network: bool
    # In seconds.
    check_timeout: float
    onto: str | None
    send_back: bool
    pr: bool


class Task:
    """A branch and a sandbox, with an agent at work. It stays after this program ends, until `remove`."""

    def __init__(self, client: "Client", name: str, project: str) -> None:
        self._client, self._call = client, client._call
        self.name, self._project = name, Path(project)

    def __repr__(self) -> str:
        return f"<Task {self.name}>"

    def info(self) -> "TaskInfo":
        return self._call(api.tasks.info, self.name, self._project)

    def wait(self, timeout: float | None = None) -> "TaskInfo":
        """Until its agent has finished or needs you. After a timeout its state is still "working"."""
        return self._call(api.tasks.wait, [self.name], self._project, timeout=timeout)[0]

    def prompt(self, text: str) -> None:
        self._call(api.tasks.send, self.name, text, self._project)

    def diff(self) -> bytes:
        def read() -> bytes:
            with api.tasks.changes(self.name, self._project) as (_, patch):
                return b"".join(patch)

        return self._call(read)

    def land(self, check: str | Literal[False] | None = None, **how: Unpack[LandOptions]) -> "Landed":
        """As `sbx task land`. Raises ConflictError, with a `result`, for a conflict or a failed check."""
        return self._call(api.tasks.land, self.name, self._project, check=check, **how)

    def sandbox(self) -> "Sandbox":
        found = self._call(api.tasks.find, self.name, self._project)
        return Client(self._client._on_event, host=found.host).get(found.sandbox_id)

    def remove(self, *, force: bool = False) -> list[str]:
        """Returns the branches that are kept, for work that has not landed."""
        return self._call(api.tasks.remove, self.name, self._project, force=force)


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


def _project_folder(workspace: str | os.PathLike[str]) -> Path:
    if not os.path.isdir(workspace):
        raise NotFoundError(f"there is no folder {os.fspath(workspace)}", "pass the project's folder")
    return Path(workspace).resolve()


class Client:
    """`on_event` gets notices, warnings and progress, in the thread that does the work.

    `host` is an address or a context, as for `sbx --host`.
    """

    def __init__(self, on_event: events.Handler | None = None, *, host: str | None = None) -> None:
        self._on_event = on_event
        # Fixed now, so that `sbx context use` cannot send a program's later calls elsewhere.
        self._host = (remotes.address_of(host) if host else remotes.current()) or remotes.LOCAL

    def _call(self, function: Callable[P, T], /, *args: P.args, **options: P.kwargs) -> T:
        """Call it for this client's host and listener."""
        try:
            listening = events.listening(self._on_event) if self._on_event else contextlib.nullcontext()
            with listening, remotes.using(self._host):
                return function(*args, **options)
        except OSError as error:
            raise explain(error) or error from error

    def create(
        self,
        workspace: str | os.PathLike[str] | None = None,
        *,
        name: str | None = None,
        mode: Mode | None = None,
        remove: bool = False,
        purge: bool = False,
        use_defaults: bool = True,
        **options: Unpack[OptionArguments],
    ) -> "Sandbox":
        """Make and start a new sandbox. `workspace` is the project's top folder; without one it is empty."""
        if purge and not remove:
            raise UsageError("purge=True needs remove=True", "pass both, or call remove(purge=True) later")
        if workspace is None and mode not in (None, "none"):
            raise UsageError(f'mode "{mode}" needs a workspace', "pass the project's folder")
        folder = None if workspace is None else _project_folder(workspace)
        wanted = api.lifecycle.options_from({**options, "workspace": mode if folder else "none"})

        def make() -> Sandbox:
            project = folder or paths.empty_dir()
            if not remove:
                made = api.lifecycle.create(name, wanted, project=project, use_defaults=use_defaults)
                return Sandbox(self, made.id, made.name)
            owner = contextlib.ExitStack()
            made = owner.enter_context(
                api.lifecycle.temporary(name, wanted, project=project, use_defaults=use_defaults, purge=purge)
            )
            return Sandbox(self, made.id, made.name, owner)

        return self._call(make)

    def attempt(
        self, workspace: str | os.PathLike[str], plan: "Plan", **options: Unpack[OptionArguments]
    ) -> Trial:
        """As `sbx try`. Returns once the attempts are under way."""
        project = _project_folder(workspace)
        wanted = api.lifecycle.options_from(dict(options))
        return Trial(self, self._call(api.attempts.start, plan, wanted, project).id)

    def new_task(
        self,
        workspace: str | os.PathLike[str],
        name: str,
        prompt: str | None = None,
        *,
        base: str | None = None,
        mode: Mode | None = None,
        **options: Unpack[OptionArguments],
    ) -> Task:
        """As `sbx task new`. Returns once its agent has started."""
        project, wanted = (
            _project_folder(workspace),
            api.lifecycle.options_from({**options, "workspace": mode}),
        )
        made = self._call(api.tasks.new, name, prompt, wanted, base=base, project=project)
        return Task(self, made.name, made.project)

    def task(self, workspace: str | os.PathLike[str], name: str) -> Task:
        """An existing one."""
        found = self._call(api.tasks.info, name, _project_folder(workspace))
        return Task(self, found.name, found.project)

    def tasks(self, workspace: str | os.PathLike[str]) -> "builtins.list[TaskInfo]":
        return self._call(api.tasks.list_all, _project_folder(workspace))

    def trial(self, id: str | None = None) -> Trial:
        """An existing one, by default the latest of the current folder's project."""
        return Trial(self, self._call(api.attempts.info, id).id)

    def get(self, name: str | None = None) -> "Sandbox":
        """An existing sandbox, by default that of the current folder's project. It is not started."""
        found = self._call(api.listing.info, name)
        return Sandbox(self, found.id, found.name)

    def list(self) -> "builtins.list[SandboxInfo]":
        return self._call(api.listing.list_all)

    def doctor(self) -> "Report":
        """As `sbx doctor --full`, but it writes no file. A failed check raises nothing."""
        return self._call(api.verify.full_report)


class Sandbox(Closing):
    """A call that needs the machine starts or resumes it."""

    def __init__(self, client: Client, id: str, name: str, owner: contextlib.ExitStack | None = None) -> None:
        self.id, self.name = id, name
        self._client, self._call, self._owner = client, client._call, owner
        self.files = Files(self)
        if owner:
            atexit.register(self.close)

    def __repr__(self) -> str:
        return f"<Sandbox {self.name}>"

    def close(self) -> None:
        """If it was made with `remove=True`, move it and its forks to the trash, or `purge` them."""
        if self._owner:
            self._call(self._owner.close)
            atexit.unregister(self.close)

    def keep(self) -> None:
        """Undo `remove=True`."""
        self._call(api.lifecycle.keep, self.id)

    def info(self) -> "SandboxInfo":
        return self._call(api.listing.info, self.id)

    def exec(
        self, argv: Sequence[str], *, limit: int = OUTPUT_LIMIT, **options: Unpack[ExecOptions]
    ) -> ExecResult:
        """Run a command to its end. A failure or a timeout is a result, not an exception."""
        with self.stream(argv, **options) as command:
            return self._call(command.wait, limit)

    def stream(self, argv: Sequence[str], **options: Unpack[ExecOptions]) -> RunningCommand:
        if isinstance(argv, str) or not argv:
            raise UsageError("a command is a list of words", 'write it like ["sh", "-c", "make test"]')
        if unknown := options.keys() - ExecOptions.__optional_keys__:
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        given: dict[str, Any] = dict(options)
        stdin, env = given.pop("stdin", b""), given.pop("env", None)
        command = api.programs.Command(list(argv), env=dict(env or {}), **given)
        return RunningCommand(self._call(api.programs.start, self.id, command), stdin)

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
        made = self._call(
            api.lifecycle.fork,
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
        return self._call(api.snapshots.take, self.id, label)

    def snapshots(self) -> "list[SnapshotInfo]":
        return self._call(api.snapshots.list_all, self.id)

    def restore(self, label: str) -> "list[Effect]":
        """Go back to a snapshot. Returns what was sent out since, which that cannot undo."""
        return self._call(api.snapshots.restore, self.id, label)

    def start(self) -> None:
        self._call(api.lifecycle.start, self.id)

    def suspend(self) -> None:
        self._call(api.lifecycle.suspend, self.id)

    def stop(self, *, force: bool = False) -> None:
        self._call(api.lifecycle.stop, self.id, force=force)

    def upgrade(self, *, image: str | None = None, rebuild: bool = False) -> None:
        """As `sbx upgrade`. Running programs end."""
        self._call(api.changes.upgrade, self.id, Options(image=image), rebuild=rebuild, confirmed=True)

    def remove(self, *, force: bool = False, purge: bool = False) -> None:
        """To the trash, unless `purge`. Without `force`, unpulled work raises UnsavedWorkError."""
        self._call(api.lifecycle.remove, self.id, force=force, purge=purge)

    def allow(self, *hosts: str) -> None:
        self._call(api.policy.add, self.id, hosts)

    def deny(self, *hosts: str) -> None:
        self._call(api.policy.add, self.id, hosts, deny=True)

    def publish(self, port: int, host_port: int = 0) -> Port:
        """On the host's loopback, by default at a free port."""
        return self._call(api.ports.publish, self.id, [f"{host_port}:{port}"])[0]

    def diff(self) -> "Diff":
        return self._call(api.workspace.diff, self.id)

    def pull(
        self, *, apply: bool = False, paths: Sequence[str] = (), confirmed: bool = False
    ) -> "PullResult":
        return self._call(api.workspace.pull, self.id, apply=apply, paths=paths, confirmed=confirmed)


class Files:
    """Files in the guest. A relative path starts at the workspace."""

    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox, self._call = sandbox, sandbox._call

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
        return self._call(api.workspace.copy_in, self._sandbox.id, os.fspath(source), target, user=user)

    def download(
        self, source: str, target: str | os.PathLike[str], *, user: str = api.programs.USER
    ) -> "Copied":
        return self._call(api.workspace.copy_out, self._sandbox.id, source, os.fspath(target), user=user)


def _checked(result: ExecResult, path: str) -> ExecResult:
    if result.ok:
        return result
    said = result.stderr.decode(errors="replace").strip()
    for number in errno.errorcode:
        if said.endswith(f": {os.strerror(number)}"):
            raise OSError(number, os.strerror(number), path)
    raise SbxError(f"in the sandbox: {one_line(said) or f'status {result.status}'}", "check the path")
