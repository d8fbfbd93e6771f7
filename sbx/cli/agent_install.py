"""Installing an agent: once per version, in a throwaway guest, into a disk image that sandboxes share.

A package's install scripts run in that guest, so the image is hostile. The host only stores it.
"""

import io
import time
from pathlib import Path
from typing import TYPE_CHECKING

from sbx.agents import install_scripts
from sbx.agents.profile import VERSION, Install, Profile
from sbx.cli import output
from sbx.config.options import Options
from sbx.config.units import show_duration, show_size
from sbx.errors import SbxError
from sbx.process import failure
from sbx.state import paths
from sbx.state.files import locked, sync
from sbx.state.sandbox import Sandbox
from sbx.text import one_line

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

_TIMEOUT = 3600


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


def _builder_options(install: Install) -> Options:
    return Options(workspace="none", preset=["packages"], allow=install.allow)


def _run(builder: Sandbox, script: str, what: str, stdout: BoundedFile | None = None) -> bytes:
    from sbx.control.sessions import run_in_guest

    done = run_in_guest(
        builder, ["bash", "-c", script], user="root", cwd="/", stdout=stdout, timeout=_TIMEOUT
    )
    if done.status:
        # npm ends every failure with where its log is, in a guest that is about to go.
        said = [line for line in done.stderr.splitlines() if len(line.split()) > 2 and b"log" not in line]
        hint = "check the package and version in `sbx profile show`, and that this host reaches its registry"
        raise failure(
            what, b"\n".join(said[:3] if b"npm" in done.stderr[:4] else done.stderr.splitlines()), hint
        )
    return done.stdout


def _build(builder: Sandbox, name: str, script: str, path: Path) -> None:
    _run(builder, script, f"installing {name}")
    # The lock is held, so a draft that is there was left by an interrupted build.
    draft = path.with_name(f".{path.name}.draft")
    try:
        draft.unlink(missing_ok=True)
        with BoundedFile(draft, install_scripts.MAX_IMAGE) as file:
            _run(builder, f"cat {install_scripts.IMAGE}", f"copying {name} out", file)
        sync(draft)
        draft.chmod(0o444)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def ensure_layer(name: str, agent: Profile, version: str) -> Path:
    from sbx.cli.creation import throwaway

    assert agent.install
    path = layer_path(name, agent.install, version)
    if path.exists():
        return path
    with locked(
        path.with_name(f".{path.name}.lock"),
        lambda: output.notice(f"Waiting for another sbx to install {name}..."),
    ):
        if not path.exists():
            output.notice(
                f"Installing {name} {version} in a throwaway sandbox. This is done once for each version..."
            )
            began = time.monotonic()
            with throwaway(_builder_options(agent.install), name=f"install-{name}") as builder:
                _build(
                    builder,
                    name,
                    install_scripts.build_script(name, agent.install, version, agent.programs),
                    path,
                )
            size, took = show_size(path.stat().st_size), show_duration(time.monotonic() - began)
            output.notice(f"Installed {name} {version}: {size} in {took}.")
    return path


def latest_versions(wanted: dict[str, Install]) -> dict[str, str]:
    """Asked in a guest: the host needs no npm, and the answer comes from the registry that will be used."""
    from sbx.cli.creation import throwaway

    found = {}
    with throwaway(Options(workspace="none", preset=["packages"]), name="versions") as builder:
        for name, install in wanted.items():
            said = _run(builder, install_scripts.latest_script(install), f"looking up {name}").decode(
                errors="replace"
            )
            if not VERSION.fullmatch(said.strip()):
                raise SbxError(
                    f"the registry gave no version for {name}: {one_line(said, 100)!r}",
                    f"name one: sbx profile update {name} --to VERSION",
                )
            found[name] = said.strip()
    return found
