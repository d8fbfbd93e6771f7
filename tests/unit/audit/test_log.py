import errno
import os
import shutil
import threading
from pathlib import Path

import pytest

from sbx.audit import chain, reader
from sbx.audit.log import AuditLog
from sbx.audit.reader import verify
from sbx.base.errors import SbxError


def read(*args, **how):
    return list(reader.records("abc", *args, **how))


def traffic(log, decision="allow", host="a.test", **more):
    return log.record("egress", decision=decision, host=host, port=443, method="GET", **more)


def test_records_are_numbered_and_private(log, folder):
    log.generation = 3
    assert [log.record("lifecycle", event="start", n=99), log.record("command")] == [1, 2]
    assert read()[0].items() >= {"n": 1, "n_": 99, "generation": 3, "event": "start"}.items()
    assert {path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir())} == {0}


def test_text_cannot_forge_a_record_or_fill_the_trail(log, folder):
    forged = '"}\n{"n":2,"time":1,"kind":"policy'
    log.record("command", argv=[forged])
    log.record("command", argv=["\udcff" + "x" * 10**6] * 50)
    assert [each["kind"] for each in read()] == ["command", "command"]
    assert read()[0]["argv"] == [forged]
    assert chain.segments(folder)[0].stat().st_size < 20_000
    assert not verify("abc").problems


def test_many_writers_make_one_chain(folders):
    def write():
        with AuditLog("abc", "shop") as own:
            for _ in range(50):
                own.record("command")

    writers = [threading.Thread(target=write) for _ in range(4)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, writers))
    assert (verify("abc").records, verify("abc").problems) == (200, [])


@pytest.mark.parametrize(
    ("tamper", "problem"),
    [
        (lambda lines: [lines[0], lines[1].replace(b"deny", b"okay"), *lines[2:]], "record 2 was changed"),
        (lambda lines: [lines[0], *lines[3:]], "records 2 to 3 are missing"),
        (lambda lines: lines[1:], "record 1 is missing"),
        (lambda lines: lines[:3], "record 4 is missing from the end"),
        (lambda lines: [], "records 1 to 4 are missing from the end"),
        (lambda lines: [*lines[:2], *lines[1:]], "record 2 is repeated or out of order"),
        (lambda lines: [lines[0], b"junk\n", *lines[1:]], "the line after record 1 is not a record"),
    ],
)
def test_verify_finds_an_edit_or_a_gap_and_later_records_do_not_hide_it(log, folder, tamper, problem):
    for _ in range(4):
        traffic(log, "deny")
    (segment,) = chain.segments(folder)
    segment.write_bytes(b"".join(tamper(segment.read_bytes().splitlines(keepends=True))))
    assert verify("abc").problems == [problem]
    with AuditLog("abc", "shop") as later:
        later.record("command")
    assert verify("abc").problems == [problem.removesuffix(" from the end")]


def test_a_trail_deleted_under_its_writer_shows_the_gap(log, folder):
    log.record("command")
    shutil.rmtree(folder)
    log.record("command")
    assert verify("abc").problems == ["record 1 is missing"]


def test_a_writer_that_died_half_way_is_no_damage(log, folder):
    log.record("command")
    head = (folder / "head").read_bytes()
    log.record("command")
    log.close()
    (folder / "head").write_bytes(head)
    with chain.segments(folder)[0].open("ab") as file:
        file.write(b'{"n":3,"time":17')
    assert not verify("abc").problems
    with AuditLog("abc", "shop") as later:
        assert later.record("command") == 3
    assert (verify("abc").records, verify("abc").problems) == (3, [])


def test_a_full_disk_is_an_error_even_in_a_flood_and_leaves_the_chain_whole(log, monkeypatch):
    while traffic(log, "deny"):
        continue
    real = os.write

    def full(handle, data):
        if not data.startswith(b'{"n"'):
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(handle, data[:20])

    with monkeypatch.context() as patch:
        patch.setattr(os, "write", full)
        for attempt in (lambda: log.record("command"), lambda: traffic(log, "deny")):
            with pytest.raises(SbxError, match="cannot be written: No space"):
                attempt()
    log.record("command")
    assert not verify("abc").problems
    assert [each["count"] for each in read() if "count" in each] == [1]


def test_a_flood_becomes_a_count_and_hides_nothing_else(log):
    for _ in range(3000):
        traffic(log, "deny")
    assert traffic(log, "deny", host="other.test")
    assert traffic(log, "allow", secrets=["key"])
    log.flush()
    flood = [each for each in read() if each["host"] == "a.test" and each["decision"] == "deny"]
    assert len(flood) < 250
    assert sum(each.get("count", 1) for each in flood) == 3000


def test_a_flood_of_different_names_is_bounded_too():
    folder = chain.FloodCounter(0)
    written = sum(
        not folder.count_if_flooding("egress", {"decision": "deny", "host": f"{n}.test"}, 0)
        for n in range(9000)
    )
    assert written <= chain.MAX_KEYS + chain.DENIED[0]
    assert written + sum(folder.counts.values()) == 9000
    assert len(folder.counts) < 110


def test_a_flood_of_reads_leaves_every_write_on_record(monkeypatch):
    monkeypatch.setattr(chain, "OVERALL", (100, 1))
    folder, read = chain.FloodCounter(0), {"decision": "allow", "host": "a.test", "method": "GET"}
    assert [folder.count_if_flooding("egress", read, 0) for _ in range(200)][-1]
    for act in (read | {"method": "POST"}, read | {"secrets": ["key"]}):
        assert not any(folder.count_if_flooding("egress", act, 0) for _ in range(10))


@pytest.fixture
def small(folders, log):
    folders.configure('[audit]\nmax_size = "1M"\n')
    return log


def fill(log, count=1500):
    for _ in range(count):
        traffic(log, path="/" + "x" * 900)


def test_rotation_keeps_to_the_cap_and_traffic_pushes_no_evidence_out(small, folder):
    small.record("policy", event="added", rules=["allow a.test"])
    traffic(small, host="once.test", secrets=["key"])
    fill(small)
    assert sum(path.stat().st_size for path in folder.iterdir()) <= 1 << 20
    assert read(["policy"])[0]["rules"] == ["allow a.test"]
    assert read(["egress"])[0].items() >= {"host": "once.test", "secrets": ["key"], "count": 1}.items()
    assert sum(each.get("count", 1) for each in read(["egress"])) == 1501
    assert verify("abc").condensed > 0
    assert not verify("abc").problems
    assert [each["n"] for each in read(last=200)] == [each["n"] for each in read()][-200:]
    assert [each["n"] for each in read(after=1400)] == list(range(1401, verify("abc").last + 1))


@pytest.mark.parametrize("target", [chain.SUMMARY_FILE, "*01.jsonl"])
def test_rotation_does_not_launder_an_edit(small, folder, target):
    fill(small, 1000 if target == chain.SUMMARY_FILE else 10)
    file = next(folder.glob(target))
    file.write_bytes(file.read_bytes().replace(b"a.test", b"b.test", 1))
    assert verify("abc").problems
    fill(small, 1000)
    assert verify("abc").problems


def test_a_rotation_that_was_cut_short_raises_no_alarm(small, monkeypatch):
    def killed(path, unlink=Path.unlink, **how):
        if path.suffix == ".jsonl":
            raise KeyboardInterrupt
        unlink(path, **how)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "unlink", killed)
        fill(small)
    assert verify("abc").condensed > 0
    assert not verify("abc").problems
    fill(small, 200)
    assert not verify("abc").problems


def test_following_crosses_segments(small):
    small.record("command")
    following = reader.records("abc", ["command"], follow=True)
    assert next(following)["n"] == 1
    fill(small, 200)
    last = small.record("command")
    assert next(following)["n"] == last
