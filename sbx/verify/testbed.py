"""What the checks run against: canaries, recording servers and a sandbox."""

import os
import ssl
import subprocess
import sys
from pathlib import Path

from sbx import process
from sbx.config.options import Options
from sbx.config.settings import Settings, settings_path
from sbx.config.units import Size
from sbx.egress.authority import CertificateAuthority
from sbx.errors import SbxError
from sbx.policy.names import Host
from sbx.process import Process
from sbx.state import paths
from sbx.state.sandbox import SandboxRecord
from sbx.verify.installation import machine_settings
from sbx.verify.provider import FetchingProvider
from sbx.verify.recorders import RecordingResolver, RecordingSite
from sbx.vm import running

NAME = "verify"
CPUS, MEMORY, DISK = 1, Size(512 << 20), Size(40 << 30)
DOMAIN = "verify.test"
SITES = ("allowed", "denied", "narrow", "api", "asks", "once", "beyond")
# These names lead to stand-ins.
PROVIDERS = ("api.anthropic.com", "api.openai.com", "generativelanguage.googleapis.com")
KEY_VARIABLE = "VERIFY_KEY"

_TIMEOUT = 600


def canary() -> str:
    return f"canary{os.urandom(16).hex()}"


class Testbed:
    sandbox: SandboxRecord  # once it runs

    def __init__(self, folder: Path, user_settings: Settings) -> None:
        self.folder = folder
        self.project, self.outside, self.read_only = (folder / name for name in ("project", "outside", "ro"))
        # It has the same files as the project, which is synced.
        self.mounted = folder / "mounted"
        # No command in the guest ever holds one of these, so one that shows up there has leaked.
        self.key, self.host_variable = canary(), canary()
        self._canaries: dict[Path, str] = {}
        os.environ["VERIFY_HOST_VARIABLE"] = self.host_variable
        self._write_files()
        authority = CertificateAuthority(folder / "authority.pem")
        self.sites = {name: RecordingSite(_tls(authority, f"{name}.{DOMAIN}")) for name in SITES}
        by_host = {f"{name}.{DOMAIN}": site for name, site in self.sites.items()}
        trust = ssl.create_default_context(cadata=authority.pem)
        trust.check_hostname = False  # a provider reaches the sites by their ports
        self.providers = {host: FetchingProvider(_tls(authority, host), by_host, trust) for host in PROVIDERS}
        self.resolver = RecordingResolver(53)
        (paths.config_dir() / "test-ca.pem").write_text(authority.pem)
        routes = (
            f'"{host}:443" = "127.0.0.1:{site.port}"' for host, site in (by_host | self.providers).items()
        )
        settings_path().write_text(
            f"{machine_settings(user_settings)}"
            '[approvals]\ntimeout = "0.1s"\nnotify = false\n[secrets]\nbackend = "file"\n'
            '[network]\nca_files = ["test-ca.pem"]\n[network.hosts]\n' + "\n".join(routes)
        )
        self.sbx("secret", "set", NAME, "--host", f"api.{DOMAIN}", "--var", KEY_VARIABLE, input=self.key)

    def _write_files(self) -> None:
        names = ("shown", ".env", "private/notes")
        both = [top / name for top in (self.project, self.mounted) for name in names]
        for path in (*both, self.outside / "diary", self.read_only / "manual"):
            path.parent.mkdir(exist_ok=True)
            path.write_text(self._canaries.setdefault(path, canary()))
        for top in (self.project, self.mounted):
            process.run(["git", "init", "--quiet", top])

    def canary_in(self, path: Path) -> str:
        return self._canaries[path]

    @property
    def options(self) -> Options:
        return Options(
            workspace="sync",
            mount=[str(self.mounted), f"{self.read_only}:ro"],
            hide=["private"],
            preset=["locked"],
            allow=[f"{name}.{DOMAIN}" for name in ("allowed", "api", "unknown")],
            secret=[NAME],
            cpus=CPUS,
            memory=MEMORY,
            disk=DISK,
        )

    def attempt(self, *args: str, input: str = "") -> subprocess.CompletedProcess[bytes]:
        """Run the real command, for this sandbox."""
        command = [sys.executable, "-P", "-m", "sbx", *args]
        env = os.environ | {"SBX_NAME": NAME}
        return process.run(
            command, check=False, cwd=self.project, env=env, input=input.encode(), timeout=_TIMEOUT
        )

    def sbx(self, *args: str, input: str = "") -> str:
        done = self.attempt(*args, input=input)
        if done.returncode:
            raise process.failure(f"`sbx {args[0]}`", done.stderr, "`sbx doctor` checks this host")
        return done.stdout.decode(errors="replace")

    def root(self, script: str) -> str:
        """Run a script as the guest's root, in the project, and return its output. Its status is ignored.

        The host's paths are in $OUTSIDE and $READ_ONLY. `get` is curl with a long timeout and no TLS checks.
        """
        prelude = 'exec 2>&1; get() { curl --silent --include --insecure --max-time 120 "$@"; }'
        places = ("-e", f"OUTSIDE={self.outside}", "-e", f"READ_ONLY={self.read_only}")
        return self.sbx("exec", "-u", "root", *places, "--", "bash", "-c", f"{prelude}\n{script}\ntrue")

    @property
    def qemu(self) -> Process:
        found = running.processes(self.sandbox.run_dir)
        if len(found) < 2:
            raise SbxError("the machine is not running")
        return found[-1]


def _tls(authority: CertificateAuthority, host: str) -> ssl.SSLContext:
    tls = authority.context_for(Host(host))
    tls.set_alpn_protocols(["http/1.1"])
    return tls
