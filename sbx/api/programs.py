"""Starting programs in a sandbox, and attaching to them. A stopped or suspended sandbox is started."""

import os

import msgspec

from sbx.channel.packets import REPLAY, STDERR, STDIN
from sbx.control import client, messages
from sbx.control.messages import Exit, SessionInfo
from sbx.control.sessions import AttachedSession, Input
from sbx.errors import SbxError, UsageError
from sbx.provision import power
from sbx.state import store
from sbx.state.sandbox import SandboxRecord

__all__ = ["REPLAY", "STDERR", "STDIN", "AttachedSession", "Exit", "Input", "SessionInfo"]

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
    # The agent that it is.
    label: str = ""


def agent_command(name: str | None, agent: str, args: list[str], *, terminal: bool) -> Command:
    """The command that runs an agent which the sandbox is prepared for."""
    from sbx.provision.steps.agents import launch

    argv, env = launch(store.require(name), agent, args, terminal)
    return Command(argv, env=env, label=agent)


def start(name: str | None, command: Command, size: Size = None) -> AttachedSession:
    sandbox = store.require(name)
    return AttachedSession(sandbox, _request(sandbox, command, size))


def start_detached(name: str | None, command: Command, size: Size) -> str:
    """Returns the program's id."""
    sandbox = store.require(name)
    return client.start_and_send(sandbox, _request(sandbox, command, size, detach=True)).id


def attach(name: str | None, program: str, size: Size = None) -> AttachedSession:
    return AttachedSession(store.require(name), messages.Attach(program, size))


def _request(sandbox: SandboxRecord, command: Command, size: Size, detach: bool = False) -> messages.Exec:
    start = guest_folder(sandbox) if command.from_here else sandbox.guest_root
    return messages.Exec(
        argv=command.argv,
        cwd=start if command.cwd is None else os.path.join(start, command.cwd),
        fallback_cwd=sandbox.guest_root if command.cwd is None else None,
        user=command.user,
        env=command.env,
        timeout=command.timeout,
        size=size,
        detach=detach,
        label=command.label,
    )


def guest_folder(sandbox: SandboxRecord) -> str:
    """The current folder, if the guest has it. Otherwise the workspace."""
    try:
        here = os.getcwd()
    except FileNotFoundError:
        return sandbox.guest_root
    inside = sandbox.workspace != "none" and f"{here}/".startswith(f"{sandbox.project}/")
    return here if inside else sandbox.guest_root


def list_all(name: str | None) -> list[SessionInfo]:
    """Oldest first. A stopped sandbox has none, and stays stopped."""
    return power.programs(store.require(name))


def choose(name: str | None, wanted: str | None) -> SessionInfo:
    """The best one to attach to, of those whose id starts with `wanted` or that are that agent."""
    sandbox = store.require(name)
    found = power.programs(sandbox)
    if wanted is not None:
        found = [each for each in found if each.id.startswith(wanted) or each.label == wanted]
        if not found:
            raise UsageError(f'there is no program "{wanted}" in "{sandbox.name}"', "`sbx ps` lists them")
    # Taking over another command's pipes would end that command.
    free = [each for each in found if each.terminal or not each.attached]
    if not free:
        raise SbxError(f'nothing in "{sandbox.name}" can be attached to', "`sbx run` starts a program")
    return max(free, key=lambda each: (not each.exit, each.terminal, not each.attached, each.started))
