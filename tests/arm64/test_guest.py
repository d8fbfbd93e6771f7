"""An arm64 guest on this host, emulated if that is x86-64."""

import pytest

from sbx.base.arch import ARM64, native
from tests.support.machines import recall, start_keeper

pytestmark = pytest.mark.timeout(3600)

# Linux 6.7 gives a user namespace a table of interpreters of its own, so the host's stays as it is.
# The rule matches an ELF header whose machine is 0xb7.
WITH_QEMU_USER = r"""
mount -t binfmt_misc none /proc/sys/fs/binfmt_misc
printf %s ':arm64:M:18:\xb7\x00::/usr/bin/qemu-aarch64:F' >/proc/sys/fs/binfmt_misc/register
exec "$@"
"""


@pytest.fixture(scope="module")
def sbx(module_sbx):
    module_sbx.configure('arch = "arm64"\ncpus = 1\n[limits]\nboot_timeout = "15m"\n')
    plain = module_sbx.command
    if native() != ARM64:
        module_sbx.command = [
            "unshare",
            "--map-root-user",
            "--mount",
            "sh",
            "-ec",
            WITH_QEMU_USER,
            "-",
            *plain,
        ]
    module_sbx("image", "build", timeout=3000)
    module_sbx.command = plain
    module_sbx.init_repository()
    module_sbx("create", "--clone")
    return module_sbx


def test_it_runs_docker(sbx):
    script = """
    mkdir -p /tmp/root/bin; cp /usr/bin/busybox /tmp/root/bin/uname
    tar -c -C /tmp/root . | docker import - tiny >/dev/null
    docker run --rm tiny uname -m; uv --version; cat README.md
    """
    machine, uv, readme = sbx.sh(script).splitlines()
    assert machine == "aarch64" and "aarch64" in uv and readme == "shop"


def test_a_program_survives_a_suspend_and_a_fork(sbx):
    start_keeper(sbx, "shop")
    sbx("suspend")
    assert "cannot be used" not in sbx("resume").stderr
    assert recall(sbx, "shop") == ("first", "first", 1)
    sbx("fork", "--share-memory", "copy")
    assert recall(sbx, "copy") == ("first", "first", 2)
    sbx("rm", "--force", "--purge", "copy")


def test_an_agents_own_build_is_added_to_the_running_machine(sbx):
    sbx("secret", "set", "openai", input="made-up-key-for-arm64")
    assert "codex" in sbx("run", "codex", "--", "--version").stdout
    assert "aarch64" in sbx.sh("file -L $(ls /opt/sbx/layers/codex/node_modules/*/codex/vendor/*/bin/codex)")


def test_every_promise_holds(sbx):
    sbx("suspend")
    assert "FAIL" not in sbx("verify", timeout=3000).stdout
