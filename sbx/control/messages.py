"""Every request that a supervisor takes, with the type of its reply, and how they are encoded.

`sbx exec` imports this, so it must not import asyncio or anything else that is slow to load.
Encoding uses the json module because, unlike msgspec's, it carries file names that are not UTF-8.
"""

import json
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Generic, Literal, TypeVar, get_args

import msgspec

from sbx.errors import NotRunningError, SbxError, UsageError, from_code
from sbx.vm.snapshots import Snapshot

if TYPE_CHECKING:
    from sbx.policy.approvals import Item  # noqa: F401 (used in a quoted type)

# Increase it when an operation's name, arguments or reply change. A supervisor that receives another
# number exits, and the client starts one of its own version, which adopts the running machine.
PROTOCOL = 6
# The exit status of a program that reached its timeout, as with timeout(1).
TIMED_OUT = 124
FLUSH_TIMEOUT = 20
# Begins the label of a program that sbx runs for its own work. No agent's name can hold a colon.
HELPER = "sbx:"

Reply = TypeVar("Reply")
T = TypeVar("T")


class Exit(msgspec.Struct):
    """How a program ended, as reported by the guest."""

    status: Annotated[int, msgspec.Meta(ge=0, le=255)]
    reason: Literal["exit", "signal", "interrupted", "timeout", "out-of-memory"] = "exit"
    peak_memory: Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)] = 0
    cpu_seconds: Annotated[float, msgspec.Meta(ge=0, lt=1e12)] = 0


class SessionInfo(msgspec.Struct):
    """A program that was started with `Exec`, as reported by the guest."""

    id: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{8}\Z")]
    label: str
    argv: list[str]
    user: str
    started: float
    terminal: bool
    attached: bool
    exit: Exit | None


class SessionId(msgspec.Struct):
    id: str


class OutputPiece(msgspec.Struct):
    """Part of what a program printed, as reported by the guest."""

    data: bytes
    # How much the program had printed up to the end of `data`.
    end: int
    ended: bool


class PolicyStatus(msgspec.Struct, Generic[T]):
    revision: int
    problem: str  # why the stored rules cannot be read, or ""
    totals: dict[str, int]  # requests "allowed" and "denied", bytes "sent" and "received"
    items: list[T]


class ControlRequest(msgspec.Struct, Generic[Reply], forbid_unknown_fields=True):
    op: ClassVar[str]

    @classmethod
    def reply_type(cls) -> Any:
        return get_args(vars(cls)["__orig_bases__"][0])[0]


class Start(ControlRequest[None]):
    """Boot or resume. A running sandbox picks up its stored settings, disk size and layers."""

    op = "start"


class Adopt(ControlRequest[None]):
    """Take over a machine that is running, but never start one."""

    op = "adopt"


class Stop(ControlRequest[None]):
    op = "stop"
    force: bool = False
    # Before a forced stop, give the guest FLUSH_TIMEOUT seconds to put its writes on the disk.
    flush: bool = False


class Suspend(ControlRequest[None]):
    op = "suspend"


class Reload(ControlRequest[None]):
    """Apply the stored rules, grants and settings."""

    op = "reload"


class TakeSnapshot(ControlRequest[Snapshot]):
    op = "snapshot"
    label: str | None = None


class RemoveSnapshot(ControlRequest[None]):
    op = "snapshot-rm"
    label: str
    purge: bool = False


class UndoRemoveSnapshot(ControlRequest[str]):
    """The reply is the label that it has now."""

    op = "snapshot-rm-undo"
    label: str


class RestoreSnapshot(ControlRequest[tuple[Snapshot, Snapshot]]):
    """The reply is the restored snapshot, and a new one of the state that it replaced."""

    op = "go-back"
    label: str


class SeedForks(ControlRequest[Snapshot]):
    """Copy a snapshot, or else the current state, to the sandboxes with these ids."""

    op = "seed"
    children: list[str]
    label: str | None = None
    share_memory: bool = False


class SaveSetUp(ControlRequest[None]):
    """Put a snapshot of the running sandbox into this empty folder."""

    op = "save-set-up"
    folder: str


class ReplaceState(ControlRequest[None]):
    """Continue from the snapshot in this folder. It is refused if the sandbox has run since `generation`."""

    op = "replace-state"
    folder: str
    generation: int = 0


class SealDisk(ControlRequest[str]):
    """Merge all changes to the image into one disk layer, and stop. The reply is the layer's file name."""

    op = "seal-disk"


class Exec(ControlRequest[SessionId]):
    """Start a program. After the reply, the connection carries its input and output."""

    op = "exec"
    argv: Annotated[list[str], msgspec.Meta(min_length=1)]
    cwd: str
    user: str = "agent"
    env: dict[str, str] = {}
    fallback_cwd: str | None = None  # used if `cwd` does not exist
    timeout: float | None = None
    size: tuple[int, int] | None = None  # rows and columns of a terminal; None for pipes
    detach: bool = False
    label: str = ""
    is_run: bool = False  # started by `sbx run`
    inside: bool = False  # in the project's container, if there is one


class Attach(ControlRequest[SessionId]):
    op = "attach"
    id: str
    size: tuple[int, int] | None = None


class ListSessions(ControlRequest[list[SessionInfo]]):
    op = "sessions"


# The requests below never start a sandbox. They raise NotRunningError instead.


class SignalSession(ControlRequest[bool]):
    """Signal a program. With `grace`, kill all that it started after that many seconds or when it ends.

    The reply is whether it has ended.
    """

    op = "signal"
    id: str
    number: int
    grace: float | None = None


class ReadOutput(ControlRequest[OutputPiece]):
    """What a program printed after its first `start` bytes, as far as the guest has kept it."""

    op = "output"
    id: str
    start: int = 0
    wait: bool = False  # for a few seconds, if there is nothing new


class PrepareAgent(ControlRequest[list[str]]):
    """Update an agent's files in the guest. The reply says which personal files were skipped, and why."""

    op = "agent_ready"
    agent: str
    personal: str | None = None  # the host folder with the user's own settings for it
    briefing: str = ""  # for the agent's instructions file


class ListAgentLogins(ControlRequest[list[str]]):
    """The agents that have a login stored in the guest."""

    op = "agent_logins"


class BeginSignIn(ControlRequest[None]):
    """Let one sign-in of an agent through. With `for_host`, the guest gets only placeholders."""

    op = "sign-in.begin"
    agent: str
    for_host: bool = False


class FinishSignIn(ControlRequest[bytes | None]):
    """The reply is None if nobody signed in. With `for_host`, it is the secret and its tokens, as JSON."""

    op = "sign-in.finish"
    agent: str


class RunStartHooks(ControlRequest[list[str]]):
    """The reply describes each command that failed."""

    op = "start-hooks"


class GetPolicyStatus(ControlRequest["PolicyStatus[Item]"]):
    op = "policy.status"

    @classmethod
    def reply_type(cls) -> Any:
        from sbx.policy.approvals import Item  # slow to import

        return PolicyStatus[Item]


class AnswerApproval(ControlRequest[Literal["released", "stored"]]):
    """The reply is "released" if the guest's request was still waiting for the answer."""

    op = "policy.answer"
    id: str
    how: Literal["once", "always", "deny"]


class ListPortProblems(ControlRequest[dict[str, tuple[str, str]]]):
    """The error message and hint for each published port that is not being served."""

    op = "ports"


class OfferSecrets(ControlRequest[None]):
    """Pass on the values of secrets that come from the client's environment."""

    op = "secrets.offer"
    values: dict[str, str]


class SendAction(ControlRequest[None]):
    """Send a held action, which the user has approved."""

    op = "send-action"
    digest: str


class CheckWorkspace(ControlRequest[None]):
    """Disable the git hooks and config that the guest has written."""

    op = "workspace_check"
    at_rest: bool = False
    # Also look for changes that caused no event, such as a write through a hard link elsewhere.
    rescan: bool = False


# These come from the client that a sandbox on this machine belongs to.


class KeepSession(ControlRequest[None]):
    """Let a program run on without its client, whose connection is lost."""

    op = "keep"
    id: str


class Dial(ControlRequest[None]):
    """After the reply, the connection carries one to this port in the guest."""

    op = "dial"
    port: int


class AcceptMcp(ControlRequest[list[str]]):
    """Wait for the guest's next connection to the MCP gateway, which this one then carries.

    The reply is the sensitive servers that the sandbox has read from.
    """

    op = "mcp.accept"


class MarkSensitive(ControlRequest[None]):
    op = "mcp.mark"
    server: str


class AskApproval(ControlRequest[tuple[str | None, bool]]):
    """The reply is why a tool call is refused, if it is, and whether the answer was "always"."""

    op = "mcp.ask"
    summary: str
    action: dict[str, Any]
    may_be_always: bool


REQUESTS = {kind.op: kind for kind in ControlRequest.__subclasses__()}


class Envelope(msgspec.Struct):
    """The same in every protocol version."""

    protocol: int
    op: str
    args: dict[str, Any]

    def request(self) -> ControlRequest[Any]:
        try:
            return msgspec.convert(self.args, REQUESTS[self.op])
        except (msgspec.ValidationError, UnicodeError) as error:
            raise UsageError(
                f"the `{self.op}` request is malformed: {error}", "check its arguments"
            ) from None


def packet_too_large(op: str) -> UsageError:
    return UsageError(f"the `{op}` request is too large", "pass large data as input or in a file")


def encode_request(request: ControlRequest[Any]) -> bytes:
    args = msgspec.structs.asdict(request)
    return json.dumps({"protocol": PROTOCOL, "op": request.op, "args": args}).encode()


def encode(value: object) -> bytes:
    return json.dumps(msgspec.to_builtins(value)).encode()


def decode(payload: bytes, kind: type[T]) -> T:
    return msgspec.convert(json.loads(payload), kind)


def encode_error(error: SbxError) -> bytes:
    # Older versions neither send nor read "code", and know NotRunningError as "leaving".
    leaving = isinstance(error, NotRunningError)
    return encode({"code": error.code, "message": error.message, "hint": error.hint, "leaving": leaving})


def decode_error(payload: bytes) -> SbxError:
    error = json.loads(payload)
    code = NotRunningError.code if error.get("leaving") else error.get("code", SbxError.code)
    return from_code(code, error["message"], error["hint"])
