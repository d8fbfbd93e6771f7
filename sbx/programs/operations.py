"""Starting programs in a sandbox, and attaching to them. A stopped or suspended sandbox is started."""

import os
import signal
from collections.abc import Iterator, Sequence

import msgspec

from sbx.base import files
from sbx.base.errors import SbxError, UsageError
from sbx.sandbox import store
from sbx.sandbox.record import SandboxRecord
from sbx.sandbox.routing import forwarded, on_stub
from sbx.sandbox.sessions import (
    AttachedSession,
    ExecSpec,
    SessionInfo,
    attach_program,
    exec_program,
    list_programs,
    paste_prompt,
    read_output,
    signal_program,
)
from sbx.workspace import clone

USER = "agent"
# A terminal's rows and columns, or None for pipes.
Size = tuple[int, int] | None


class Command(msgspec.Struct):
    argv: list[str]
    user: str = USER
    # Relative to the workspace, or to the caller's folder in it if `from_here`.
    cwd: str | None = None
    from_here: bool = False
    env: dict[str, str] = {}
    # In seconds. The program and all that it started are then killed.
    timeout: float | None = None
    # Whether that time runs on while the host sleeps.
    counts_sleep: bool = True
    # The agent that it is.
    label: str = ""
    # Whether `sbx log --summary` and `sbx diff --run` take it for a run. A mount then gets a checkpoint.
    is_run: bool = False
    # Whether it runs in the machine itself, even if the sandbox has a container.
    vm: bool = False
    # Whether a run may start if its checkpoint fails. If not, that raises ConfirmationNeededError.
    confirmed: bool = False


@forwarded("programs.agent_command")
def agent_command(name: str | None, agent: str, args: list[str], *, terminal: bool) -> Command:
    """The command that runs an agent which the sandbox is prepared for."""
    from sbx.agents.step import launch

    argv, env = launch(store.require(name), agent, args, terminal)
    return Command(argv, env=env, label=agent)


@on_stub
def start(name: str | None, command: Command, size: Size = None) -> AttachedSession:
    sandbox = store.require(name)
    return AttachedSession(*exec_program.open(sandbox, _spec(sandbox, command, size)))


@on_stub
def start_detached(name: str | None, command: Command, size: Size) -> str:
    """Returns the program's id."""
    sandbox = store.require(name)
    return exec_program(sandbox, _spec(sandbox, command, size, detach=True))


@forwarded("programs.prompt", via="waking")
def prompt(name: str | None, agent: str, text: str | None, arguments: Sequence[str] = ()) -> str:
    """Send the agent a prompt, which begins a turn. Returns the program's id.

    If it is not running, it is started on a terminal of its own, and continues its last conversation.
    It then gets the `arguments`, or else those that it was last given here.
    """
    from sbx.agents import conversation, model_access, profile

    sandbox, found = store.require(name), profile.load(agent)
    text = None if text is None else conversation.as_prompt(found, text)
    with files.locked(sandbox.folder / "prompt.lock"):
        running = [each for each in list_programs(sandbox) if each.label == agent and not each.exit]
        model_access.offer_environment(sandbox)
        if listening := [each for each in running if conversation.is_listening(found, each)]:
            ident, must_paste = listening[-1].id, True
        elif running and text is None and running[-1].terminal:
            return running[-1].id
        elif running:
            raise SbxError(
                f'{agent} is running a single task in "{sandbox.name}", and takes no prompt',
                f"wait for it, or end it: sbx kill -n {sandbox.name} {running[-1].id}",
            )
        else:
            continues = conversation.has_conversation(sandbox, found)
            own, must_paste = conversation.start_args(agent, found, text, continues)
            given = conversation.remembered(sandbox, agent, arguments)
            command = agent_command(sandbox.id, agent, [*given, *own], terminal=True)
            command.env["TERM"], command.is_run = "xterm-256color", True
            ident = start_detached(sandbox.id, command, (24, 80))
    if must_paste and text:
        paste_prompt(sandbox, ident, text, found.pastes)
    return ident


@forwarded("programs.running_agent", via="waking")
def running_agent(name: str | None, agent: str) -> SessionInfo:
    """Its latest run. If none is under way, it is started, and continues its last conversation."""
    return choose(name, prompt(name, agent, None))


@on_stub
def attach(name: str | None, program: str, size: Size = None) -> AttachedSession:
    return AttachedSession(*attach_program.open(store.require(name), program, size))


def _spec(sandbox: SandboxRecord, command: Command, size: Size, detach: bool = False) -> ExecSpec:
    clone.finish(sandbox)
    if command.is_run:
        from sbx.workspace.undo import inventory

        program = command.label or os.path.basename("".join(command.argv[:1]))
        inventory.before_run(sandbox, program, command.confirmed)
    start = guest_folder(sandbox) if command.from_here else sandbox.guest_root
    return ExecSpec(
        argv=command.argv,
        cwd=start if command.cwd is None else os.path.join(start, command.cwd),
        fallback_cwd=sandbox.guest_root if command.cwd is None else None,
        user=command.user,
        env=command.env,
        timeout=command.timeout,
        counts_sleep=command.counts_sleep,
        size=size,
        detach=detach,
        label=command.label,
        is_run=command.is_run,
        inside=not command.vm,
    )


def guest_folder(sandbox: SandboxRecord) -> str:
    """The current folder, if the guest has it. Otherwise the workspace."""
    try:
        here = os.getcwd()
    except FileNotFoundError:
        return sandbox.guest_root
    inside = sandbox.workspace != "none" and f"{here}/".startswith(f"{sandbox.project}/")
    return sandbox.guest_root + here.removeprefix(sandbox.project) if inside else sandbox.guest_root


@forwarded("programs.list_all", via="waking")
def list_all(name: str | None) -> list[SessionInfo]:
    """Oldest first. A stopped sandbox has none, and stays stopped."""
    from sbx.vm.calls import user_programs

    return user_programs(store.require(name))


@forwarded("programs.matching", via="waking")
def matching(name: str | None, wanted: str | None) -> list[SessionInfo]:
    """Those whose id starts with `wanted`, or that are that agent or command."""
    sandbox = store.require(name)
    found = list_all(sandbox.id)
    if wanted is not None:
        found = [
            each
            for each in found
            if each.id.startswith(wanted) or wanted in (each.label, *map(os.path.basename, each.argv[:1]))
        ]
        if not found:
            raise UsageError(f'there is no program "{wanted}" in "{sandbox.name}"', "`sbx ps` lists them")
    return found


@forwarded("programs.choose", via="waking")
def choose(name: str | None, wanted: str | None) -> SessionInfo:
    """The best match to attach to."""
    # Taking over another command's pipes would end that command.
    free = [each for each in matching(name, wanted) if each.terminal or not each.attached]
    if not free:
        raise SbxError(
            f'nothing in "{store.require(name).name}" can be attached to', "`sbx run` starts a program"
        )
    return max(free, key=lambda each: (not each.exit, each.terminal, not each.attached, each.started))


@forwarded("programs.kill")
def kill(name: str | None, wanted: str | None, number: int | None = None, grace: float = 10) -> SessionInfo:
    """End the one running match, and all that it started. With a signal's `number`, only send that."""
    sandbox = store.require(name)
    running = [each for each in matching(sandbox.id, wanted) if not each.exit]
    if not running:
        raise SbxError(f'no such program is running in "{sandbox.name}"', "`sbx ps` lists them")
    if len(running) > 1:
        raise UsageError(f"{len(running)} running programs match", "give an id from `sbx ps`")
    signal_program(sandbox, running[0].id, number or signal.SIGTERM, None if number else grace)
    return running[0]


@forwarded("programs.output")
def output(name: str | None, wanted: str | None, *, follow: bool = False) -> Iterator[bytes]:
    """The latest match's recent output, escape sequences included. Nobody who is attached is disturbed."""
    sandbox = store.require(name)
    if not (found := [each for each in matching(sandbox.id, wanted) if each.terminal or not each.attached]):
        raise SbxError(
            f'"{sandbox.name}" has no saved output of such a program',
            "output is saved for programs with a terminal, as from `sbx run -d`, until the sandbox stops",
        )
    latest, start = max(found, key=lambda each: each.started), 0
    while True:
        piece = read_output(sandbox, latest.id, start, wait=follow)
        yield piece.data
        if piece.ended or not follow:
            return
        start = piece.end
