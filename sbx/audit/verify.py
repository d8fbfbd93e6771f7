"""Checking a trail's chain."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import msgspec

from sbx.audit import chain, condense
from sbx.errors import SbxError
from sbx.state.files import locked

_MAX_PROBLEMS = 50


class Verdict(msgspec.Struct):
    records: int = 0
    condensed: int = 0
    last: int = 0
    hash: str = chain.START
    problems: list[str] = []

    def report(self, problem: str) -> None:
        if len(self.problems) < _MAX_PROBLEMS:
            self.problems.append(problem)


def verify(sandbox_id: str) -> Verdict:
    folder, verdict = chain.trails_dir() / sandbox_id, Verdict()
    with contextlib.ExitStack() as files:
        # Writers wait only while the files are opened; what they add later is not looked at.
        with locked(folder / "head"):
            head = chain.read_head((folder / "head").read_bytes())
            digests = _start_from_condensed(folder, verdict)
            left = [path for path in chain.segments(folder) if int(path.stem) > verdict.condensed]
            present = [(files.enter_context(path.open("rb")), path.stat().st_size) for path in left]
        vouched, ending = "", verdict.hash if head and head.n == verdict.last else None
        for file, size in present:
            for line in _lines(file, size):
                if not line.endswith(b"\n") and head and verdict.last >= head.n:
                    break  # its writer died before the act that it announced
                _check(line, verdict)
                if b',"kind":"rotation",' in line[:80]:
                    vouched = (chain.parse(line) or {}).get("condensed", "")
                if head and verdict.last == head.n:
                    ending = verdict.hash
    if vouched not in digests:
        verdict.report(f"{condense.FILE} was changed or removed")
    if head is None:
        verdict.report("the note of where the chain ends is missing or damaged")
    elif verdict.last < head.n:
        verdict.report(f"{_span(verdict.last + 1, head.n)} missing from the end")
    elif ending != head.hash:
        verdict.report(f"record {head.n} is not the one that was written last")
    return verdict


def _start_from_condensed(folder: Path, verdict: Verdict) -> tuple[str | None, ...]:
    """Returns the digests that the chain may vouch for."""
    try:
        old = condense.load(folder)
    except SbxError as error:
        verdict.report(error.message)
        return (condense.digest(folder),)
    verdict.condensed = verdict.last = old.through
    verdict.hash = old.hash
    verdict.problems += old.damaged
    return condense.digest(folder), old.before


def _lines(file: BinaryIO, size: int) -> Iterator[bytes]:
    for line in file:
        if size <= 0:
            return
        size -= len(line)
        yield line


def _check(line: bytes, verdict: Verdict) -> None:
    expected = verdict.last + 1
    number = expected
    if not (line.startswith(b'{"n":%d,' % expected) and chain.follows(line, verdict.hash)):
        record = chain.parse(line)
        if record is None:
            verdict.report(f"the line after record {verdict.last} is not a record")
            return
        number = record["n"]
        if number < expected:
            verdict.report(f"record {number} is repeated or out of order")
            return
        missing = f"{_span(expected, number - 1)} missing"
        verdict.report(missing if number > expected else f"record {number} was changed")
    verdict.records += 1
    verdict.last, verdict.hash = number, chain.claimed_hash(line)


def _span(first: int, last: int) -> str:
    return f"record {first} is" if first == last else f"records {first} to {last} are"
