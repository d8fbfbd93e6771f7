import json
import re
import shutil

import pytest

from sbx.audit import chain
from sbx.audit.log import AuditLog
from sbx.sandbox import store
from tests.support.cli import REPOSITORY
from tests.support.inline import cli


@pytest.fixture
def sandbox(folders):
    made = store.reserve(None)
    with AuditLog(made.id, made.name) as log:
        get = {"port": 443, "method": "GET", "path": "/"}
        log.record("snapshot", id="s1", label="good")
        log.record("egress", decision="allow", host="api.a.test", **get, secrets=["key"])
        log.record("egress-result", request=2, host="api.a.test", status=200, received=2048, duration=0.5)
        log.record(
            "egress", decision="deny", host="nota.test", **get, reason="\x1b]52;c;x\x07\n\u202efake\x9b"
        )
        log.record("egress", decision="allow", host="b.test", port=443, method="POST", path="/pay")
        log.record("rollback", snapshot="s1")
    return made


def numbers(*flags):
    return [json.loads(line)["n"] for line in cli("log", "--json", *flags).out.splitlines()]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--since 1h", [1, 2, 3, 4, 5, 6]),
        ("--since 2999-01-01", []),
        ("--kind egress --last 3", [3, 4, 5]),
        ("--kind snapshot,rollback", [1, 6]),
        ("--host A.test.", [2, 3]),
        ("--denied", [4]),
        ("--secret key", [2]),
        ("--unfinished", [5]),
    ],
)
def test_filters(sandbox, flags, expected):
    assert numbers(*flags.split()) == expected


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_the_guests_text_stays_text(sandbox, flags):
    (line,) = cli("log", "--denied", *flags).out.splitlines()
    assert line.isprintable()


def test_a_rollback_shows_what_it_did_not_undo(sandbox):
    shown = cli("log").out
    assert "of 2: 200 2K received 0.50s" in shown
    assert shown.endswith("not undone: POST b.test:443/pay, outcome of 1 unknown\n")


def test_the_trail_outlives_its_sandbox(sandbox):
    shutil.rmtree(sandbox.folder)
    assert numbers() == numbers("-n", "shop") == [1, 2, 3, 4, 5, 6]
    store.reserve(None)
    assert (numbers(), len(numbers("-n", sandbox.id))) == ([], 6)
    (trail,) = cli("log", "--list", "--json").json
    assert (trail["id"], trail["removed"]) == (sandbox.id, True)


def test_a_filter_that_matches_nothing_says_so(sandbox):
    assert cli("log", "--kind", "mcp")[1:] == ("", "No record matches.\n")


def test_a_misspelt_kind_is_answered_with_the_kinds_in_the_manual(sandbox):
    done = cli("log", "--kind", "mcp,egres", status=None)
    assert (done.status, done.out) == (2, "")
    assert "no record has the kind 'egres'" in done.err
    table = (REPOSITORY / "docs/audit.md").read_text().partition("| Kind |")[2].partition("\n\n")[0]
    offered = done.err.partition("choose from ")[2].strip().split(", ")
    assert set(offered) == set(re.findall("`([a-z-]+)`", table))


def test_verify(sandbox):
    assert cli("log", "--verify").out.startswith("intact: 6 records")
    (segment,) = chain.segments(chain.trails_dir() / sandbox.id)
    segment.write_bytes(segment.read_bytes().replace(b'"/pay"', b"7").replace(b'["key"]', b"7"))
    done = cli("log", "--verify", status=None)
    assert (done.status, done.out) == (1, "record 2 was changed\nrecord 5 was changed\n")
    assert "path=7" in cli("log", "--kind", "egress").out


@pytest.mark.parametrize(
    ("flags", "status"),
    [("--since yesterdayish", 2), ("--verify --denied", 2), ("-n ../x", 1)],
)
def test_mistakes(sandbox, flags, status):
    done = cli("log", *flags.split(), status=None)
    assert (done.status, "hint:" in done.err) == (status, True)
