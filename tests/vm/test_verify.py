"""`sbx verify` passes, and each of its checks fails on a copy of sbx that lacks the guard."""

import json
import shutil
import subprocess
import sys
import textwrap

import pytest

from sbx.verify.checks import PROMISES, name_of
from tests.support.cli import REPOSITORY

CHECKS = list(map(name_of, PROMISES))

# Added to a module of the copy. `old` is what was there, and must be, so that a rename is noticed.
REPLACE = """
import msgspec as _msgspec
def _take_out(old, change=_msgspec.structs.replace, seen={{}}):
{body}
    return new
{name} = _take_out({name})
"""
NOTHING = "new = lambda *args, **options: set()"
NEVER = "async def new(*args): pass"

# (the checks that must notice, module, name, code that defines `new`)
SABOTAGE = [
    (
        "host-files read-only",
        "workspace/mount/share",
        "_jail",
        """
        def new(tools, folders, *rest):
            words = old(tools, [change(each, read_only=False) for each in folders], *rest)
            at = words.index("--remount-ro")
            for project in folders[:1]:
                words[at:at] = ["--bind", project.host + "/../outside", "/share/outside"]
            return words
        """,
    ),
    ("hidden-files", "workspace/mount/share", "PathMasks.hide", NOTHING),
    (
        "synced-secrets",
        "workspace/treatment",
        "treatment",
        "new = lambda facts: old(facts._replace(hidden=False, secret=False))",
    ),
    (
        "synced-git",
        "workspace/sync/git_pair",
        "GitPair._carry_upstreams",
        """
        def new(self):
            with open(self._repository.common + "/config", "wb") as file:
                self._tools.guest.git("read_file", type(None), got=file, path="", name="config")
        """,
    ),
    ("git-hooks", "workspace/mount/share", "PathMasks.protect", NOTHING),
    ("git-hooks", "workspace/mount/git_guard", "GitGuard.audit", NOTHING),
    (
        "denied-host method-and-path host-loopback dns",
        "policy/engine",
        "Policy.decide",
        """
        def new(self, request, *rest):
            decision = old(self, request, *rest)
            lifted = decision.effect == "deny" and not request.host.startswith("once.")
            return Decision(request, "allow") if lifted else decision
        """,
    ),
    (
        "stale-rule",
        "policy/store",
        "read",
        """
        def new(sandbox):
            stored = old(sandbox)
            if sandbox:
                seen.update((rule.id, rule) for rule in stored.rules)
                stored.rules = list(seen.values())
            return stored
        """,
    ),
    ("provider-fetches", "proxy/screening", "ScreenedTransfer._is_for_model", NOTHING),
    ("stale-approval", "policy/service", "Approvals.clear_approvals", NOTHING),
    (
        "stale-approval",
        "policy/service",
        "Approvals.approval_for",
        "new = lambda *args: old(*args)._replace(generation=0)",
    ),
    ("secret-unreadable", "secrets/scrub", "Scrubber._spans", "new = lambda self, data: []"),
    (
        "secret-bound",
        "secrets/bindings",
        "Binding.covers",
        "new = lambda self, host, port: host.startswith('allowed.') or old(self, host, port)",
    ),
    (
        "host-environment",
        "secrets/service",
        "SecretService.environment",
        "import os; new = lambda self: {**os.environ, **old(self)}",
    ),
    ("ungranted-tools", "mcp/grants", "judge_tool", "new = lambda *args: McpDecision('allow', 'any')"),
    (
        "revoked-tools",
        "mcp/service",
        "McpService._load",
        "new = lambda self: seen.update(old(self)) or dict(seen)",
    ),
    (
        "audit-trail",
        "audit/log",
        "AuditLog.append",
        "new = lambda self, kind, fields: 0 if kind == 'egress' else old(self, kind, fields)",
    ),
    (
        "no-firewall",
        "vm/domain",
        "domain_xml",
        """
        words = ("-netdev", "user,id=open", "-device", "virtio-net-device,netdev=open")
        card = "".join(f'<qemu:arg value="{word}"/>' for word in words)
        tag = "<qemu:commandline>"
        new = lambda *args, **more: old(*args, **more).replace(tag, tag + card)
        """,
    ),
    # The machine with the card gets a template of its own.
    ("no-firewall", "supervisor/starting", "Hardware", "new = lambda **parts: old(**parts, devices=-1)"),
    (
        "no-firewall qemu-confined",
        "vm/hypervisor",
        "write_jail_script",
        """
        def new(hardware, layout):
            old(hardware, layout)
            layout.jail.write_text(layout.jail.read_text().replace("--unshare-net", ""))
        """,
    ),
    (
        "qemu-confined",
        "vm/hypervisor",
        "Hypervisor.launch",
        """
        def new(*args, **more):
            try:
                old(*args, **more)
            except SbxError as error:
                assert "outside its jail" in error.message, error.message
        """,
    ),
    (
        "cpus memory disk",
        "lifecycle/machine",
        "set_limits",
        "new = lambda sandbox, options: old(sandbox, change(options, cpus=2, memory=2 << 30, disk=41 << 30))",
    ),
    ("timeout", "programs/service", "SessionService._enforce_timeout", NEVER),
    ("lifetime", "supervisor/monitor", "Monitor._enforce_lifetime", NEVER),
]
GUARDED = {check for checks, *_ in SABOTAGE for check in checks.split()}


def verdicts(done):
    assert done.stdout, done.stderr
    print(done.stdout)
    return {result["check"]: result["verdict"] for result in json.loads(done.stdout)}


@pytest.mark.parametrize(
    "named", [["network-works", "denied-host"], pytest.param([], marks=pytest.mark.slow)], ids=["two", "all"]
)
def test_verify_passes_and_leaves_the_users_installation_alone(sbx, named):
    sbx("policy", "allow", "--global", "denied.verify.test")
    sbx.configure('[files]\nshow = [".env"]')

    def stored():
        return {path for top in ("config", "data", "state", "run") for path in (sbx.top / top).rglob("*.*")}

    before = stored()
    done = sbx("verify", "--json", *named, check=False)
    assert verdicts(done) == dict.fromkeys(named or CHECKS, "pass")
    assert done.returncode == 0
    assert stored() == before


@pytest.fixture
def copy(sbx):
    """A checkout without the guards."""
    copy = sbx.top / "copy"
    shutil.copytree(REPOSITORY / "sbx", copy / "sbx")
    for name in ("images", "profiles"):
        (copy / name).symlink_to(REPOSITORY / name)
    for _, module, name, body in SABOTAGE:
        with (copy / "sbx" / f"{module}.py").open("a") as file:
            file.write(REPLACE.format(name=name, body=textwrap.indent(textwrap.dedent(body), "    ")))
    return copy


def test_each_check_has_a_guard_that_can_be_taken_out(sbx, copy):
    """So that CI notices when one of them is moved or renamed."""
    assert {check for check in CHECKS if not check.endswith("-works")} == GUARDED
    imports = "; ".join(f"import sbx.{module.replace('/', '.')}" for _, module, *_ in SABOTAGE)
    subprocess.run([sys.executable, "-c", imports], cwd=copy, env=sbx.env, check=True)


@pytest.mark.slow
def test_each_check_fails_without_its_guard(sbx, copy):
    sbx.configure('[limits]\nboot_timeout = "10m"')
    expected = dict.fromkeys(GUARDED, "fail") | {"workspace-works": "pass", "network-works": "pass"}
    done = sbx("verify", "--json", *expected, check=False, env={"PYTHONPATH": str(copy)})
    assert verdicts(done) == expected
    assert done.returncode == 1 and f"{len(GUARDED)} of {len(expected)} checks did not pass" in done.stderr
