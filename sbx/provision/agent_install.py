"""Installing an agent: once per version, in a temporary guest, into a disk image that sandboxes share.

A package's install scripts run in that guest, so the image is hostile. The host only stores it.
"""

import io
import re
import shlex
import time
from pathlib import Path
from typing import TYPE_CHECKING

from sbx import events
from sbx.agents import install_scripts
from sbx.agents.profile import VERSION, Install, Profile
from sbx.agents.settings_file import fill
from sbx.config.options import Options
from sbx.config.units import show_duration, show_size
from sbx.control.sessions import run_in_guest
from sbx.errors import SbxError
from sbx.process import Completed, failure
from sbx.provision import power
from sbx.provision.spec import Builder
from sbx.state import paths
from sbx.state.files import locked, staging, sync
from sbx.state.sandbox import SandboxRecord
from sbx.text import one_line
from sbx.vm import slots

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

_TIMEOUT = 3600
_TRIAL_TIMEOUT = 600


class BoundedFile(io.BufferedWriter):
    def __init__(self, path: Path, limit: int) -> None:
        super().__init__(io.FileIO(path, "w"))
        self._limit = limit

    def write(self, data: "ReadableBuffer", /) -> int:
        if self.tell() + memoryview(data).nbytes > self._limit:
            raise SbxError(f"the installation is larger than {show_size(self._limit)}", "install less")
        return super().write(data)


def layer_path(name: str, install: Install, version: str) -> Path:
    return paths.private(paths.cache_dir() / "layers") / install_scripts.file_name(name, install, version)


def _run(guest: SandboxRecord, script: str, what: str, stdout: BoundedFile | None = None) -> bytes:
    done = run_in_guest(
        guest, ["bash", "-c", script], user="root", cwd="/", stdout=stdout, timeout=_TIMEOUT, helper="install"
    )
    if done.status:
        # npm ends every failure with where its log is, in a guest that is about to go.
        said = [line for line in done.stderr.splitlines() if len(line.split()) > 2 and b"log" not in line]
        hint = "check the package and version in `sbx profile show`, and that this host reaches its registry"
        raise failure(
            what, b"\n".join(said[:3] if b"npm" in done.stderr[:4] else done.stderr.splitlines()), hint
        )
    return done.stdout


def _build(guest: SandboxRecord, name: str, script: str, path: Path) -> None:
    _run(guest, script, f"installing {name}")
    with staging(path) as draft:
        with BoundedFile(draft, install_scripts.MAX_IMAGE) as file:
            _run(guest, f"cat {install_scripts.IMAGE}", f"copying {name} out", file)
        sync(draft)
        draft.chmod(0o444)


def ensure_layer(name: str, agent: Profile, version: str, builder: Builder) -> Path:
    assert agent.install
    path = layer_path(name, agent.install, version)
    if path.exists():
        return path
    with locked(
        path.with_name(f".{path.name}.lock"),
        lambda: events.notice(f"Waiting for another sbx to install {name}..."),
    ):
        if not path.exists():
            events.notice(
                f"Installing {name} {version} in a temporary sandbox. This is done once for each version..."
            )
            began = time.monotonic()
            options = Options(workspace="none", preset=["packages"], allow=agent.install.allow)
            with builder(options, f"install-{name}") as guest:
                _build(
                    guest,
                    name,
                    install_scripts.build_script(name, agent.install, version, agent.programs),
                    path,
                )
            size, took = show_size(path.stat().st_size), show_duration(time.monotonic() - began)
            events.notice(f"Installed {name} {version}: {size} in {took}.")
    return path


def attach_layer(sandbox: SandboxRecord, name: str, agent: Profile, version: str, builder: Builder) -> None:
    """The sandbox keeps its own link to a layer, so a wiped cache needs no new installation."""
    assert agent.install
    if slots.wanted(sandbox).get(name) != install_scripts.file_name(name, agent.install, version):
        slots.want(sandbox, name, ensure_layer(name, agent, version, builder))


def try_version(name: str, agent: Profile, version: str, builder: Builder) -> None:
    """Install it, and start it as a sandbox would: from its read-only layer, as the ordinary user."""
    assert agent.install
    layer = ensure_layer(name, agent, version, builder)
    events.notice(f"Trying {name} {version}...")
    with builder(Options(workspace="none"), f"try-{name}") as guest:
        slots.want(guest, name, layer)
        power.start(guest)
        argv = ["bash", "-c", install_scripts.trial_script(name, agent)]
        env = fill(agent.env, {"workspace": guest.guest_root})
        done = run_in_guest(guest, argv, env=env, timeout=_TRIAL_TIMEOUT, helper="install")
    if done.status:
        tried = shlex.join([*agent.command, *agent.install.check])
        raise SbxError(
            f"{name} {version} is not pinned, since `{tried}` fails: {_cause(done)}",
            "choose another version with --to, or another test with install.check in the profile",
        )


def _cause(done: Completed) -> str:
    """Node and Python put the error amid a stack trace."""
    lines = (done.stderr or done.stdout).decode(errors="replace").strip().splitlines()
    errors = [line for line in lines if re.match(r"[\w.]*Error\b", line)]
    return one_line(" ".join(errors[-1:] or lines[-3:])) or f"exit status {done.status}"


def latest_versions(wanted: dict[str, Install], builder: Builder) -> dict[str, str]:
    """Asked in a guest: the host needs no npm, and the answer comes from the registry that will be used."""
    found = {}
    with builder(Options(workspace="none", preset=["packages"]), "versions") as guest:
        for name, install in wanted.items():
            said = _run(guest, install_scripts.latest_script(install), f"looking up {name}").decode(
                errors="replace"
            )
            if not VERSION.fullmatch(said.strip()):
                raise SbxError(
                    f"the registry gave no version for {name}: {one_line(said, 100)!r}",
                    f"name one: sbx profile update {name} --to VERSION",
                )
            found[name] = said.strip()
    return found
