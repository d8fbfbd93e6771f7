"""Checking that this host can run sandboxes, and that they hold.

The doctor makes the same checks as start-up, but goes on after a failure.
"""

import os
import pwd
import socket
import tempfile
from collections.abc import Callable, Sequence
from ipaddress import ip_address
from pathlib import Path
from urllib.parse import urlsplit

import msgspec

from sbx.base import files, paths, process
from sbx.base.arch import native
from sbx.base.errors import SbxError, explain
from sbx.base.values import show_size
from sbx.config.options import Options
from sbx.config.settings import guest_arch, load_settings, settings_path
from sbx.http.names import FAKE_IP_RANGE, authority, canonical_host
from sbx.http.routes import Routes, context_for
from sbx.images import mirror
from sbx.images import store as images
from sbx.lifecycle.reconcile import builder
from sbx.mcp.jail import Network
from sbx.sandbox import store
from sbx.sandbox.routing import forwarded
from sbx.sandbox.sessions import run_in_guest
from sbx.supervisor import unit
from sbx.verify import report, run
from sbx.verify.checks import CheckResult
from sbx.verify.report import Diagnosis, StepResult
from sbx.vm import host
from sbx.vm.records import SAVES_SHARES


class Report(msgspec.Struct):
    # For the user. These can name folders and servers.
    checks: list[Diagnosis]
    # For a bug report. It holds no secret, and no name of a user, machine or project.
    text: str

    @property
    def ok(self) -> bool:
        return all(each.status != "failed" for each in self.checks)


class _CaveatError(SbxError):
    """Sandboxes run, but not at their best."""


def _settings() -> str:
    load_settings()
    return str(settings_path()) if settings_path().exists() else "the defaults"


def _folders() -> str:
    for folder in (paths.config_dir, paths.cache_dir, paths.log_dir):
        folder()
    paths.check_run_dir(paths.runtime_dir() / store.new_id())
    for error in store.scan()[1].values():
        raise _CaveatError(error.message, error.hint)
    return str(paths.data_dir())


def _qemu() -> str:
    host.check_programs(guest_arch())
    version = host.qemu_version()
    if tuple(map(int, version.split("."))) < SAVES_SHARES:
        raise _CaveatError(
            f"QEMU {version} cannot save the memory of a sandbox with shared folders, so those start cold",
            "upgrade QEMU; on Debian 12 it is in bookworm-backports",
        )
    return version


def _libvirt() -> str:
    host.check_libvirt()
    if os.geteuid() == 0 and not any(each.pw_name in ("libvirt-qemu", "qemu") for each in pwd.getpwall()):
        raise SbxError("as root, libvirt needs its own account to exist", "useradd --system libvirt-qemu")
    from sbx.vm.hypervisor import probe

    return probe()


def _acceleration() -> str:
    setting = load_settings().accel
    if host.choose_accel(setting, guest_arch()) == "tcg":
        hint = "sbx config set accel auto" if setting == "tcg" else host.how_to_enable()
        hint = hint if guest_arch() == native() else "sbx config unset arch"
        raise _CaveatError(host.TCG_NOTICE, hint)
    return "KVM"


def _namespaces() -> str:
    host.check_namespaces()
    return "allowed"


def _mcp_jails() -> str:
    try:
        Network(outside=True).close()
    except SbxError as error:
        raise _CaveatError(
            f"MCP servers that use the network cannot start: {error.message}", error.hint
        ) from None
    return "a jail gets a network of its own"


def _image() -> str:
    if (image := images.default_image()).is_complete:
        if days := image.manifest.days_if_old:
            raise _CaveatError(f"its kernel and system are {days} days old", "sbx image update")
        return "built"
    host.check_builder()
    mirror.require()
    return "will be built on first use"


def _network() -> str:
    settings = load_settings().network
    routes = Routes(settings, os.environ)
    context_for(settings)
    # Any public name would do. This is one that the host looks up anyway.
    if not (name := urlsplit(mirror.find().main).hostname):
        return "not checked, since no Debian mirror is known"
    proxy = routes.proxy_for(canonical_host(name), 443, plain_http=False)
    try:
        addresses = [str(each[4][0]) for each in socket.getaddrinfo(name, 443, socket.AF_INET)]
    except OSError:
        addresses = []
    for address in addresses:
        if ip_address(address) in FAKE_IP_RANGE and not routes.is_made_up(address):
            raise _CaveatError(
                f"{name} resolves to {address}, which a VPN made up, so sandboxes can reach nothing",
                f"sbx config set network.fake_ip_ranges {FAKE_IP_RANGE}",
            )
    if proxy:
        return f"through {proxy.scheme}://{authority(proxy.host, proxy.port)}"
    if not addresses:
        raise _CaveatError(
            f"{name} does not resolve", "if you need a proxy: sbx config set network.upstream_proxy URL"
        )
    return "direct"


def _session() -> str:
    if not unit.available():
        raise _CaveatError(
            "no systemd runs for you, so sandboxes have no limits on the host and may end with your session",
            "log in directly or by ssh, not with su; on Debian and Ubuntu, install dbus-user-session",
        )
    if unit.lingers():
        return "each sandbox is a systemd unit, and runs on after you log out"
    return (
        "each sandbox is a systemd unit, and suspends when you log out (not after `loginctl enable-linger`)"
    )


def _sandbox() -> str:
    """Only the real thing shows that libvirt, QEMU, the file server and their jails work together here."""
    if not images.default_image().is_complete:
        raise _CaveatError("none was started, since there is no image yet", "sbx image build && sbx doctor")
    with tempfile.TemporaryDirectory(prefix="sbx-doctor-", dir="/tmp") as shared:
        Path(shared, ".env").write_text("hidden")
        options = Options(workspace="none", mount=[f"{shared}:/workspace"], preset=["locked"])
        with builder(options, "doctor") as sandbox:
            done = run_in_guest(sandbox, ["sh", "-c", "cat .env >seen; docker info"], timeout=300)
        if done.status:
            raise process.failure(
                "`docker info` in a sandbox", done.stderr, "`sbx image update` rebuilds its image"
            )
        if Path(shared, "seen").read_text():
            raise SbxError(
                "a sandbox could read a hidden file", "use only --clone on this host, and report this"
            )
    return "one started, wrote to a shared folder, and ran Docker"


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
    "mcp": _mcp_jails,
    "image": _image,
    "network": _network,
    "git": _git,
    "space": _space,
    "session": _session,
}


def _run(name: str, check: Callable[[], str]) -> Diagnosis:
    try:
        return Diagnosis(name, "ok", check())
    except (SbxError, OSError) as error:
        told = explain(error) or SbxError(str(error))
        is_caveat = isinstance(error, _CaveatError)
        return Diagnosis(name, "warning" if is_caveat else "failed", told.message, told.hint)


@forwarded("verify.doctor", machine_only="Checking the host")
def doctor(*, quick: bool = False) -> list[Diagnosis]:
    """Unless it is `quick`, this also starts a temporary sandbox."""
    found = [_run(name, check) for name, check in _CHECKS.items()]
    if not quick and all(each.status != "failed" for each in found):
        found.append(_run("sandbox", _sandbox))
    return found


@forwarded("verify.full_report", machine_only="Checking the host")
def full_report() -> Report:
    """Check the host, then create, warm start, suspend, resume, fork and verify temporary sandboxes."""
    found, steps = doctor(quick=True), list[StepResult]()
    if all(each.status != "failed" for each in found):
        try:
            run.run_child(report.__name__, [], StepResult, steps.append)
        except SbxError as error:
            # Building the image can fail with the address of a mirror, so the report does not quote this.
            found.append(Diagnosis("sandbox", "failed", error.message, error.hint))
    text = report.write_up(found, steps)
    for each in steps:
        status = "warning" if each.status == "skipped" else each.status
        found.append(Diagnosis(each.step, status, each.outcome))
    return Report(found, text)


def save_report(made: Report) -> Path:
    """On this machine, whichever one it is about. It replaces the last one."""
    files.write_atomic(path := paths.log_dir() / "doctor-report.txt", made.text.encode())
    return path


@forwarded("verify.verify", machine_only="Checking the host")
def verify(checks: Sequence[str] = ()) -> list[CheckResult]:
    """Try to cross the boundary, as root in a temporary sandbox. By default all checks run."""
    return run.in_child(checks)
