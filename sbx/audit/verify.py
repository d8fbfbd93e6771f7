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


class VerifyResult(msgspec.Struct):
    records: int = 0
    condensed: int = 0
    last: int = 0
    hash: str = chain.START
    problems: list[str] = []

    def report(self, problem: str) -> None:
        if len(self.problems) < _MAX_PROBLEMS:
            self.problems.append(problem)


def verify(sandbox_id: str) -> VerifyResult:
    folder, result = chain.trails_dir() / sandbox_id, VerifyResult()
    with contextlib.ExitStack() as files:
        # Writers wait only while the files are opened; what they add later is not looked at.
        with locked(folder / "head"):
            head = chain.read_head((folder / "head").read_bytes())
            digests = _start_from_condensed(folder, result)
            left = [path for path in chain.segments(folder) if int(path.stem) > result.condensed]
            present = [(files.enter_context(path.open("rb")), path.stat().st_size) for path in left]
        recorded_digest, ending = "", result.hash if head and head.n == result.last else None
        for file, size in present:
            for line in _lines(file, size):
                if not line.endswith(b"\n") and head and result.last >= head.n:
                    break  # the writer crashed mid-record, before the action ran
                _check(line, result)
                if b',"kind":"rotation",' in line[:80]:
                    recorded_digest = (chain.parse(line) or {}).get("condensed", "")
                if head and result.last == head.n:
                    ending = result.hash
    if recorded_digest not in digests:
        result.report(f"{condense.FILE} was changed or removed")
    if head is None:
        result.report("the note of where the chain ends is missing or damaged")
    elif result.last < head.n:
        result.report(f"{_span(result.last + 1, head.n)} missing from the end")
    elif ending != head.hash:
        result.report(f"record {head.n} is not the one that was written last")
    return result


def _start_from_condensed(folder: Path, result: VerifyResult) -> tuple[str | None, ...]:
    """Returns the summary digests that the chain may validly hold."""
    try:
        old = condense.load(folder)
    except SbxError as error:
        result.report(error.message)
        return (condense.digest(folder),)
    result.condensed = result.last = old.through
    result.hash = old.hash
    result.problems += old.damaged
    return condense.digest(folder), old.before


def _lines(file: BinaryIO, size: int) -> Iterator[bytes]:
    for line in file:
        if size <= 0:
            return
        size -= len(line)
        yield line


def _check(line: bytes, result: VerifyResult) -> None:
    expected = result.last + 1
    number = expected
    if not (line.startswith(b'{"n":%d,' % expected) and chain.follows(line, result.hash)):
        record = chain.parse(line)
        if record is None:
            result.report(f"the line after record {result.last} is not a record")
            return
        number = record["n"]
        if number < expected:
            result.report(f"record {number} is repeated or out of order")
            return
        missing = f"{_span(expected, number - 1)} missing"
        result.report(missing if number > expected else f"record {number} was changed")
    result.records += 1
    result.last, result.hash = number, chain.claimed_hash(line)


def _span(first: int, last: int) -> str:
    return f"record {first} is" if first == last else f"records {first} to {last} are"
