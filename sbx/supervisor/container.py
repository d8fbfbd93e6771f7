"""The project's container: having it up, and telling the guest what its programs need."""

import asyncio
import contextlib
import json
import os
from pathlib import PurePosixPath
from typing import Any

from sbx.agents import profile, records
from sbx.errors import SbxError
from sbx.project import devcontainer
from sbx.state.container import Container, Source
from sbx.state.sandbox import SandboxRecord
from sbx.supervisor.service import Context, Service
from sbx.text import one_line
from sbx.tree import nofollow
from sbx.workspace.record import Workspace, shared_folders

# Where the guest's code is.
CODE = "/run/sbx/lib"
# Folders in a home that many programs share.
_COMMON = (".config", ".local", ".local/share", ".local/state", ".cache")


def _top(path: str) -> str:
    """The part of a path below the home folder that is one program's own."""
    above = [str(each) for each in reversed(PurePosixPath(path).parents)][1:]
    return next((each for each in above if each not in _COMMON), path)


def _git_links(sandbox: SandboxRecord) -> dict[str, str]:
    """By the relative path in a mounted project's `.git` file, the git folder that it stands for."""
    found = Workspace.of(sandbox).repositories if sandbox.workspace == "mount" else []
    if not found or not (nofollow.read(f"{sandbox.project}/.git") or b"").startswith(b"gitdir: .."):
        return {}
    return {os.path.relpath(found[0].git_dir, sandbox.project): found[0].git_dir}


def furnishing(sandbox: SandboxRecord) -> dict[str, Any]:
    """For guest/container.py. Agents keep their settings and logins in the guest's home, which lasts."""
    folders, files, unset = set[str](), set[str](), []
    for name in records.prepared(sandbox):
        with contextlib.suppress(SbxError):
            agent = profile.load(name)
            for path in agent.home_files:
                (files if _top(path) == path else folders).add(_top(path))
            if agent.personal and agent.personal.variable:
                unset.append(agent.personal.variable)
    # In a mount, these include the git folder of a linked worktree or a submodule.
    mounts = [each.guest for each in shared_folders(sandbox) if each.guest != sandbox.guest_root]
    home = {"folders": sorted(folders), "files": sorted(files)}
    return {
        "root": sandbox.guest_root,
        "mounts": mounts,
        "git_links": _git_links(sandbox),
        "unset": unset,
    } | home


def bring_up_command(sandbox: SandboxRecord, source: Source, rebuild: bool) -> list[str]:
    """Run it as root, in CODE."""
    lock = devcontainer.lock_file(source)
    # An archive's path is the host's own business.
    wanted = {
        "kind": source.kind,
        "source": "" if source.kind == "archive" else source.name,
        "rebuild": rebuild,
        "lock": lock,
        # The guest lacks one that is ignored or hidden, and must not take that for having none.
        "host_has_lock": bool(rebuild and lock and devcontainer.has_lock(sandbox.project, lock)),
    }
    program = ["/usr/bin/python3", "-E", "-s", "-S", "-m", "sbx.guest.devcontainer"]
    return [*program, json.dumps(furnishing(sandbox) | wanted)]


def last_words(said: bytes) -> str:
    return one_line(said.decode(errors="replace").strip().rpartition("\n")[2], 500)


class ContainerService(Service):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._starting = asyncio.Lock()

    async def opened(self) -> None:
        if self.context.fresh_boot and Container.of(self.context.sandbox).built:
            try:
                await self.entry()
            except SbxError as error:
                self.context.notice(f"warning: {error.message}; {error.hint}")

    async def entry(self) -> dict[str, Any]:
        """The guest's arguments for a program that belongs in the container, which is started if need be."""
        context, stored = self.context, Container.of(self.context.sandbox)
        if not stored.source:
            return {}
        outside = "`sbx shell --vm` opens a shell outside it"
        if not stored.built:
            raise SbxError("the project's container is not built yet", f"`sbx run` builds it; {outside}")
        async with self._starting:
            if not await context.guest.ask(bool, "container_running"):
                context.notice("Starting the project's container")
                done = await context.guest.run(
                    bring_up_command(context.sandbox, stored.source, rebuild=False),
                    user="root",
                    cwd=CODE,
                    env=context.environment(),
                    timeout=context.settings.hooks.setup_timeout,
                )
                context.audit.record("hook", hook="container", status=done.status)
                if done.status:
                    raise SbxError(
                        f"the project's container did not start: {last_words(done.stderr)}",
                        f"`sbx upgrade --rebuild` builds it anew; {outside}",
                    )
        return {"inside": furnishing(context.sandbox)}
