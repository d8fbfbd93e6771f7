"""`doctor`. It runs the checks that start-up runs, and goes on after a failure."""

import importlib.util
import os
import pwd
from collections.abc import Callable
from typing import Any

import typer

from sbx import process
from sbx.cli import output
from sbx.cli.common import Json
from sbx.config.settings import load_settings, settings_path
from sbx.config.units import show_size
from sbx.errors import SbxError, explain
from sbx.image import store as images
from sbx.state import paths, store
from sbx.vm import host
from sbx.vm.records import SAVES_SHARES

app = typer.Typer()


class _CaveatError(SbxError):
    """Sandboxes run, but not at their best."""


def _settings() -> str:
    load_settings()
    return str(settings_path()) if settings_path().exists() else "the defaults"


def _folders() -> str:
    for folder in (paths.config_dir, paths.cache_dir, paths.log_dir):
        folder()
    host.check_run_dir(paths.runtime_dir() / store.new_id())
    for error in store.scan()[1].values():
        raise _CaveatError(error.message, error.hint)
    return str(paths.data_dir())


def _qemu() -> str:
    host.check_programs()
    version = host.qemu_version()
    if tuple(map(int, version.split("."))) < SAVES_SHARES:
        raise _CaveatError(
            f"QEMU {version} cannot save the memory of a sandbox with shared folders, so those start cold",
            "upgrade QEMU; on Debian 12 it is in bookworm-backports",
        )
    return version


def _libvirt() -> str:
    if importlib.util.find_spec("libvirt") is None:
        raise SbxError("libvirt-python is not installed", "install sbx again, with libvirt's headers present")
    if os.geteuid() == 0 and not any(each.pw_name in ("libvirt-qemu", "qemu") for each in pwd.getpwall()):
        raise SbxError("as root, libvirt needs its own account to exist", "useradd --system libvirt-qemu")
    from sbx.vm.hypervisor import probe

    return probe()


def _acceleration() -> str:
    if host.choose_accel(load_settings().accel) == "tcg":
        raise _CaveatError(host.TCG_NOTICE, "use a host with KVM for anything that you do not trust")
    return "KVM"


def _namespaces() -> str:
    host.check_namespaces()
    return "allowed"


def _image() -> str:
    if (images.default_image().folder / "image.json").exists():
        return "built"
    from sbx.image.build import KEYRING

    host.check_builder(KEYRING)
    return "will be built on first use"


def _git() -> str:
    return process.run(["git", "--version"], hint="install git").stdout.decode().split()[2]


def _space() -> str:
    host.check_space(paths.data_dir(), load_settings().limits.host_reserve)
    return f"{show_size(host.free_space(paths.data_dir()))} free"


_CHECKS: dict[str, Callable[[], str]] = {
    "settings": _settings,
    "folders": _folders,
    "qemu": _qemu,
    "libvirt": _libvirt,
    "acceleration": _acceleration,
    "namespaces": _namespaces,
    "image": _image,
    "git": _git,
    "space": _space,
}


def _outcome(name: str) -> dict[str, Any]:
    try:
        return {"check": name, "status": "ok", "detail": _CHECKS[name](), "hint": None}
    except (SbxError, OSError) as error:
        told = explain(error) or SbxError(str(error))
        status = "warning" if isinstance(error, _CaveatError) else "failed"
        return {"check": name, "status": status, "detail": told.message, "hint": told.hint}


@app.command(epilog="Example: sbx doctor")
def doctor(as_json: Json = False) -> int:
    """Check that this host can run sandboxes, and say what to type if not."""
    outcomes = [_outcome(name) for name in _CHECKS]
    if as_json:
        output.as_json(outcomes)
    for each in () if as_json else outcomes:
        output.result(f"{each['status']:<8} {each['check']:<13} {each['detail']}")
        if each["hint"]:
            output.result(f"{'':<22} hint: {each['hint']}")
    return int(any(each["status"] == "failed" for each in outcomes))
