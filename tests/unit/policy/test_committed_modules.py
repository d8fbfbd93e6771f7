"""Which Go modules count as the user's, with real repositories."""

import asyncio
import time

import pytest

from sbx.audit.log import AuditLog
from sbx.base.errors import SbxError
from sbx.config.settings import Settings
from sbx.lifecycle import removal
from sbx.policy import package_hosts
from sbx.policy import store as rules
from sbx.policy.presets import Registries
from sbx.policy.service import PolicyService
from sbx.policy.store import pass_on
from sbx.sandbox import store
from sbx.vm.service import Context
from sbx.workspace import discovery
from tests.support.rules import request

GO_MOD = """module shop.test/shop

go 1.24
require one.test/cart/v2 v2.0.0 // not comment.test/a v1
require (
\t"two.test/Bag" v1.0.0\r
)
replace old.test/a => three.test/a v1.0.0
"""


def commit(sbx, files):
    for name, text in files.items():
        (sbx.project / name).parent.mkdir(parents=True, exist_ok=True)
        (sbx.project / name).write_text(text)
    sbx.git("add", ".")
    sbx.git("commit", "-qm", "Depend")


def summed(*modules):
    return {"go.sum": "".join(f"{each} v1.0.0/go.mod h1:ab//c=\n" for each in modules)}


def made(sbx, name, mode="sync"):
    sandbox = store.reserve(name)
    sandbox.project, sandbox.workspace, sandbox.created = str(sbx.project), mode, time.time()
    sandbox.store()
    discovery.discover(sandbox).store(sandbox)
    return sandbox


def modules(sandbox):
    package_hosts.ensure_go_modules(sandbox)
    return rules.load(sandbox).go_modules


@pytest.fixture
def shop(folders):
    folders.git("init", "-q")
    commit(folders, summed("own.test/a"))
    return folders


@pytest.mark.parametrize("digest", ["sha1", "sha256"])
def test_every_go_file_of_the_commit_counts_and_no_working_file(folders, digest):
    folders.git("init", "-q", f"--object-format={digest}")
    commit(folders, {"tools/lint/go.mod": GO_MOD, "notes": "note.test/a v1", **summed("four.test/a")})
    (folders.project / "go.sum").write_text(summed("out.test/a")["go.sum"])
    folders.git("add", ".")
    assert modules(made(folders, "one")) == ("four.test/a", "one.test/cart", "three.test/a", "two.test/Bag")


def test_a_sandbox_of_an_earlier_release_trusts_only_what_it_began_with(shop, monkeypatch):
    sandbox = made(shop, "old")
    commit(shop, summed("own.test/a", "out.test/a"))
    monkeypatch.setattr(package_hosts, "find", lambda _: Registries(urls={"go": ["https://mods.test"]}))
    service = PolicyService(Context(sandbox, Settings(), AuditLog(sandbox.id, sandbox.name)))
    asyncio.run(service.prepare(False))
    asked = (request(f"GET mods.test/{host}/a/@v/list") for host in ("own.test", "out.test"))
    assert [service.decide(each).allowed for each in asked] == [True, False]


@pytest.mark.parametrize("removed", [False, True])
@pytest.mark.parametrize(("mode", "trusted"), [("sync", False), ("mount", False), ("clone", True)])
def test_what_an_earlier_guest_could_have_committed_does_not_count(shop, mode, trusted, removed):
    first = made(shop, "first", mode)
    commit(shop, summed("own.test/a", "new.test/a"))
    if removed:
        removal.remove(first, purge=True)
    assert modules(made(shop, "second")) == ("new.test/a",) * trusted + ("own.test/a",)


def test_a_commit_between_two_sandboxes_counts(shop):
    removal.remove(made(shop, "first"), purge=True)
    commit(shop, summed("new.test/a"))
    assert modules(made(shop, "second")) == ("new.test/a",)


def test_a_fork_has_its_parents(shop):
    parent, child = made(shop, "parent", "clone"), store.reserve("child")
    modules(parent)
    pass_on(parent, child, False)
    assert modules(child) == ("own.test/a",)


@pytest.mark.parametrize("forged", [":go.sum", "^{tree}", ""])
def test_an_overwritten_object_is_not_believed(shop, forged):
    sandbox = made(shop, "old", "mount")
    commit(shop, summed("out.test/a"))
    names = (shop.git("rev-parse", each + forged) for each in ("HEAD~", "HEAD"))
    real, other = (shop.project / ".git/objects" / name[:2] / name[2:] for name in names)
    real.unlink()
    real.write_bytes(other.read_bytes())
    with pytest.raises(SbxError):
        package_hosts.ensure_go_modules(sandbox)
    assert rules.load(sandbox).go_modules == ()
