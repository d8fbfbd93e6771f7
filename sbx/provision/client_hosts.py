"""Learning the default hosts of package clients, once for each user, in a guest that has no project."""

import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path

import msgspec

from sbx import discovery, events
from sbx.config.options import Options
from sbx.control import client as control
from sbx.control.sessions import run_in_guest
from sbx.errors import SbxError
from sbx.policy import clients, presets, store
from sbx.provision.spec import Builder
from sbx.state.files import locked
from sbx.state.sandbox import SandboxRecord
from sbx.text import one_line

_TIMEOUT = 900


def ensure(sandbox: SandboxRecord, builder: Builder) -> None:
    """Learn what the sandbox's presets lack. A failure is only a warning: those hosts stay closed."""
    try:
        wanted = presets.clients_of(store.chosen_presets(store.read_shared(sandbox), store.read(sandbox)))
        if not clients.unlearned(wanted, time.time()):
            return
        with _alone():
            if missing := clients.unlearned(wanted, time.time()):
                _learn(missing, builder)
    except SbxError as error:
        events.warn(f"the hosts of package clients are not known: {error.message}")
    else:
        control.reload(sandbox)


def learn(names: Sequence[str], builder: Builder) -> dict[str, list[str]]:
    if names:
        with _alone():
            _learn(names, builder)
        control.reload_all()
    return {name: clients.learned()[name].targets for name in names}


def _alone() -> AbstractContextManager[None]:
    def waiting() -> None:
        events.notice("Waiting for another sbx to learn the hosts of package clients...")

    return locked(clients.path().with_name(".client-hosts.lock"), waiting)


def _learn(names: Sequence[str], builder: Builder) -> None:
    events.notice(f"Learning the default hosts of {', '.join(names)}. This is done once...")
    found, why = _read(names, builder)
    have = clients.learned()
    for name in names:
        client = clients.known()[name]
        targets = client.targets(found.get(name, [])) or (have[name].targets if name in have else [])
        have[name] = clients.Learned(client.digest, time.time(), targets)
    clients.LearnedHosts(clients=have).save(clients.path())
    if failed := [name for name in names if not found.get(name)]:
        events.warn(
            f"the hosts of {', '.join(failed)} were not found ({why}); `sbx policy learn` tries again"
        )


def _read(names: Sequence[str], builder: Builder) -> tuple[dict[str, list[str]], str]:
    """The hosts by client, and the likely reason why any is missing."""
    script = Path(discovery.__file__).with_name("read_defaults.py").read_text(encoding="utf-8")
    wanted = msgspec.json.encode({name: clients.known()[name] for name in names}).decode()
    with builder(Options(workspace="none", preset=[presets.DEFAULT]), "clients") as guest:
        try:
            done = run_in_guest(
                guest,
                ["python3", "-c", script, wanted],
                user="root",
                cwd="/",
                timeout=_TIMEOUT,
                helper="learn",
            )
        except SbxError as error:
            return {}, error.message
    said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    why = one_line(said, 200) or "their packages have changed"
    try:
        return msgspec.json.decode(done.stdout, type=dict[str, list[str]]), why
    except msgspec.DecodeError:
        return {}, why
