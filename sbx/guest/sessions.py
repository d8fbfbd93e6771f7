"""The programs that the host has started, and the operations on them."""

import asyncio
import base64
import os
import signal
from typing import Any

from sbx.channel.mux import Stream
from sbx.guest import container, spawn
from sbx.guest.operations import answer, in_background, operation
from sbx.guest.session import Program

_KEPT_ENDED = 20
_CLEAN_UP_TIMEOUT = 20
# Of a command line, in characters. The list of all programs has to fit in one packet.
_MAX_LISTED = 64 << 10

_sessions: dict[str, Program] = {}


async def _run(session: Program) -> None:
    await session.run()
    session.group.release()
    unseen = [each for each in _sessions.values() if each.outcome and not each.client]
    for each in unseen[:-_KEPT_ENDED]:
        del _sessions[each.id]


async def _serve_client(session: Program, stream: Stream, replay: bool) -> None:
    try:
        await answer(stream, _describe(session))
        await session.serve_client(stream, replay)
    finally:
        if session.outcome:
            _sessions.pop(session.id, None)
            if session.outcome["reason"] == "interrupted" and not session.is_terminal:
                session.kill("interrupted")
        elif not session.persistent and stream.lost:
            session.persistent = True  # the channel went, not the user: a crash or a resume
        elif not session.persistent:
            _sessions.pop(session.id, None)
            if session.label.startswith("sbx:"):  # sbx's scripts remove their temporary files on SIGTERM
                in_background(session.end(signal.SIGTERM, _CLEAN_UP_TIMEOUT))
            else:
                session.kill("interrupted")


@operation("exec", streaming=True)
async def execute(
    stream: Stream,
    argv: list[str],
    user: str,
    cwd: str,
    env: dict[str, str],
    fallback_cwd: str | None = None,
    size: list[int] | None = None,
    detach: bool = False,
    label: str = "",
    id: str = "",
    inside: dict[str, Any] | None = None,
) -> None:
    """`inside` is what `container.furnish` wants, for a program in the project's container."""
    if fallback_cwd and not os.path.isdir(cwd):
        cwd = fallback_cwd if os.path.isdir(fallback_cwd) else "/"
    if inside:
        launch = spawn.in_container(
            argv, await asyncio.to_thread(container.entry, inside, argv[0], user, cwd, env)
        )
    else:
        launch = spawn.in_guest(argv, user, cwd, env, label)
    session = Program(id or os.urandom(4).hex(), argv, user, launch, size)
    session.label = label
    _sessions[session.id] = session
    in_background(_run(session))
    if not detach:
        await _serve_client(session, stream, replay=False)
        return
    session.persistent = True
    if not session.is_terminal:
        session.close_input()
    await answer(stream, _describe(session))


def _find(ident: str) -> Program:
    if ident not in _sessions:
        raise LookupError(f"there is no program {ident}")
    return _sessions[ident]


@operation("keep")
async def keep(id: str) -> None:
    _find(id).persistent = True


async def _redraw(session: Program, rows: int, columns: int) -> None:
    """Programs repaint when their size changes, and many ignore a signal that changes nothing."""
    session.resize(rows, columns - 1)
    await asyncio.sleep(0.2)
    session.resize(rows, columns)


@operation("attach", streaming=True)
async def attach(stream: Stream, id: str, size: list[int] | None = None) -> None:
    session = _find(id)
    if size and session.is_terminal:
        in_background(_redraw(session, *size))
    await _serve_client(session, stream, replay=True)


def _describe(session: Program) -> dict[str, Any]:
    return {
        "id": session.id,
        "label": session.label,
        "argv": session.argv if sum(map(len, session.argv)) <= _MAX_LISTED else [session.argv[0], "..."],
        "user": session.user,
        "started": session.started,
        "terminal": session.is_terminal,
        "attached": session.client is not None,
        "exit": session.outcome,
    }


@operation("sessions")
async def sessions() -> list[dict[str, Any]]:
    return [_describe(session) for session in _sessions.values()]


@operation("wait")
async def wait(id: str) -> dict[str, Any] | None:
    session = _find(id)
    await session.ended.wait()
    return session.outcome


@operation("kill")
async def kill(id: str, reason: str) -> None:
    if session := _sessions.get(id):
        session.kill(reason)


@operation("signal")
async def send_signal(id: str, number: int, grace: float | None) -> bool:
    session = _find(id)
    if grace is None:
        session.signal(number)
    else:
        await session.end(number, grace)
    return session.ended.is_set()


@operation("output")
async def output(id: str, start: int, wait: bool) -> dict[str, Any]:
    session = _find(id)
    kept = session.scrollback
    for _ in range(25 * wait):
        if kept.total > start or session.outcome:
            break
        await asyncio.sleep(0.2)
    data = base64.b64encode(kept.since(start)).decode()
    return {"data": data, "end": kept.total, "ended": session.ended.is_set()}
