"""The real `sbx` command, with folders of its own."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pexpect
import pytest

from sbx.environment import setups

REPOSITORY = Path(__file__).resolve().parents[2]
# Images, templates and agent layers take minutes to make, so they are kept between runs.
CACHE = Path(os.environ.get("SBX_TEST_CACHE") or Path.home() / ".cache" / "sbx-tests")
# With this as its PYTHONPATH, sbx runs the machine that KVM users get. scripts/test-like-kvm asks for that.
LIKE_KVM = f"{REPOSITORY}{os.pathsep}{REPOSITORY}/tests/support/like_kvm"

# What package clients need to reach their registries. No credential of this machine gets through.
_KEPT = ("PATH", "LANG", "SSL_CERT_FILE", "SSL_CERT_DIR", "HTTPS_PROXY", "HTTP_PROXY", "NO_PROXY")
_KEPT_PREFIXES = ("PIP_", "NPM_CONFIG_", "npm_config_", "PYENV_")


def environment(top, cache):
    kept = {key: value for key, value in os.environ.items() if key in _KEPT or key.startswith(_KEPT_PREFIXES)}
    return kept | {
        "HOME": str(top / "home"),
        "TERM": "xterm-256color",
        "PYTHONPATH": str(REPOSITORY),
        "PYTHON_KEYRING_BACKEND": "keyring.backends.fail.Keyring",
        "XDG_CONFIG_HOME": str(top / "config"),
        "XDG_DATA_HOME": str(top / "data"),
        "XDG_STATE_HOME": str(top / "state"),
        "XDG_CACHE_HOME": str(cache),
        "SBX_RUNTIME_DIR": str(top / "run"),
        "GIT_CONFIG_NOSYSTEM": "1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


@contextlib.contextmanager
def using(sbx):
    """Makes code in this process use the folders of an `Sbx`."""
    with pytest.MonkeyPatch.context() as patch:
        for key in os.environ.keys() - sbx.env.keys() - {"PYTEST_CURRENT_TEST"}:
            patch.delenv(key)
        for key, value in sbx.env.items():
            patch.setenv(key, value)
        patch.chdir(sbx.project)
        yield


def heed_signals():
    """A shell's background jobs ignore SIGINT, and nohup's SIGHUP. sbx would inherit and honour that."""
    for each in (signal.SIGINT, signal.SIGHUP):
        signal.signal(each, signal.SIG_DFL)


def wait_for(condition, timeout=90, every=0.2):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s: {condition}"
        time.sleep(every)
    return value


class Sbx:
    """Call it with arguments. Commands start in `project`, which is an empty folder at first."""

    def __init__(self, cache=None):
        # Not under pytest's tmp_path: socket paths hold only 108 bytes. /tmp is often in memory.
        self.top = Path(tempfile.mkdtemp(prefix="sbxt-", dir="/var/tmp"))
        self.home = self.top / "home"
        self.project = self.top / "shop"
        self.data = self.top / "data" / "sbx"
        self.config_dir = self.top / "config" / "sbx"
        for folder in (self.home, self.project, self.config_dir):
            folder.mkdir(parents=True)
        (self.home / ".gitconfig").write_text(
            "[user]\nname = Test User\nemail = user@example.test\n[init]\ndefaultBranch = main\n"
        )
        self.env = environment(self.top, cache or self.top / "cache")
        if cache and os.environ.get("SBX_TEST_LIKE_KVM"):
            self.env["PYTHONPATH"] = LIKE_KVM
        self.command = [sys.executable, "-P", "-m", "sbx"]

    def __call__(self, *args, check=True, input=None, cwd=None, env=None, text=True, timeout=1100):
        done = subprocess.run(
            [*self.command, *map(str, args)],
            input=("" if text else b"") if input is None else input,
            capture_output=True,
            text=text,
            cwd=cwd or self.project,
            env=self.env | (env or {}),
            timeout=timeout,
        )
        if check:
            assert done.returncode == 0, f"sbx {args}: {done.returncode}\n{done.stdout}\n{done.stderr}"
        return done

    def json(self, *args, **how):
        return json.loads(self(*args, "--json", **how).stdout)

    def attempt(self, script, name=None, user=None, **how):
        """Run a shell script in the guest, whatever its status."""
        flags = [*(["-n", name] if name else []), *(["-u", user] if user else [])]
        return self("exec", *flags, "--", "bash", "-ec", script, **{"check": False} | how)

    def sh(self, script, name=None, user=None, **how):
        """The output of a shell script that must succeed in the guest."""
        return self.attempt(script, name, user, check=True, **how).stdout.strip()

    def popen(self, *args, **how):
        how.setdefault("preexec_fn", heed_signals)
        return subprocess.Popen([*self.command, *map(str, args)], cwd=self.project, env=self.env, **how)

    def terminal(self, *args, **how):
        how = {
            "timeout": 180,
            "encoding": "utf-8",
            "codec_errors": "replace",
            "preexec_fn": heed_signals,
        } | how
        return pexpect.spawn(
            self.command[0], [*self.command[1:], *map(str, args)], cwd=self.project, env=self.env, **how
        )

    def git(self, *args, cwd=None):
        done = subprocess.run(["git", *args], cwd=cwd or self.project, env=self.env, capture_output=True)
        assert done.returncode == 0, done.stderr
        return os.fsdecode(done.stdout).strip()

    def init_repository(self):
        self.git("init", "-q")
        (self.project / "README.md").write_text("shop\n")
        self.git("add", ".")
        self.git("commit", "-qm", "Start")

    def configure(self, toml):
        (self.config_dir / "config.toml").write_text(toml)

    def set_ups(self):
        """The folder of the project's saved set-ups."""
        return Path(self.env["XDG_CACHE_HOME"], "sbx/set-ups", setups.name_of(str(self.project)))

    def destroy(self):
        shutil.rmtree(self.set_ups(), ignore_errors=True)  # the cache outlasts the tests
        run_dirs = {path.name for path in (self.top / "run").glob("*")}
        for folder in (self.data / "sandboxes").glob("*"):
            if folder.name in run_dirs:
                self("rm", "--force", "--purge", folder.name, check=False, cwd="/")
        shutil.rmtree(self.top, ignore_errors=True)
