"""Audit records as lines for people."""

import json
import shlex
import time
from typing import Any

from sbx.config.units import show_size
from sbx.policy.names import authority
from sbx.text import one_line

_HIDDEN = ("n", "time", "kind", "generation", "hash", "count", "until", "last", "rotated", "not_undone")
_EFFECTS_SHOWN = 20


def moment(when: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(when))


def _value(value: Any) -> str:
    return shlex.quote(value) if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def act_of(record: dict[str, Any], place_only: bool = False) -> str:
    place = authority(record["host"], record.get("port")) if "host" in record else "(several hosts)"
    act = record.get("method") or record.get("mode") or "connect"
    return place if place_only else " ".join([act, place + record.get("path", ""), *record.get("refs", ())])


def _egress(record: dict[str, Any]) -> str:
    words = [f"{'audit' if record.get('audited') else record.get('decision'):5}", act_of(record)]
    words += [f"secret={name}" for name in record.get("secrets", ())]
    if record.get("approval"):
        words.append(f"approval={record['approval']}")
    if record.get("reason"):
        words.append(f"-- {record['reason']}")
    elif record.get("source"):
        words.append(f"({record['source']})")
    return " ".join(words)


def _result(record: dict[str, Any]) -> str:
    words = [f"of {record['request']}:"] if record.get("request") else [record.get("host", "")]
    words += [str(record[name]) for name in ("status", "error") if record.get(name)]
    words += [f"{show_size(record[name])} {name}" for name in ("sent", "received") if record.get(name)]
    return " ".join(words + ([f"{record['duration']:.2f}s"] if "duration" in record else []))


def lines(record: dict[str, Any]) -> list[str]:
    kind = record["kind"]
    fields = (f"{name}={_value(value)}" for name, value in record.items() if name not in _HIDDEN)
    try:
        text = _egress(record) if kind == "egress" else _result(record) if kind == "egress-result" else ""
    except (TypeError, ValueError):
        text = ""  # an edited record is still shown, as it stands
    text = text or " ".join(fields)
    if "count" in record:
        text += f" [{record['count']} {'condensed' if record.get('rotated') else 'more, folded'}]"
    found = [f"{moment(record['time'])} {record['n']:>6} {kind:<13} {text}"]
    if kind == "egress" and record.get("hint"):
        found.append(f"{'hint:':>40} {record['hint']}")
    if "not_undone" in record:
        found += [f"{'not undone:':>40} {each}" for each in effect_lines(record["not_undone"])]
    return [one_line(line) for line in found]


def not_undone_lines(sandbox_id: str, snapshot_id: str) -> list[str]:
    """For the user who has just gone back to a snapshot."""
    from sbx.audit.effects import not_undone

    effects = effect_lines(not_undone(sandbox_id, snapshot_id))
    heading = ["Going back did not undo what the sandbox had sent out since:"] if effects else []
    return heading + [f"  {one_line(each)}" for each in effects]


def effect_lines(effects: list[Any]) -> list[str]:
    shown = [
        each.what
        + (f" ({each.count} times)" if each.count > 1 else "")
        + (f", outcome of {each.unknown} unknown" if each.unknown else "")
        for each in effects[:_EFFECTS_SHOWN]
    ]
    more = len(effects) - len(shown)
    return shown + ([f"and {more} more; `sbx log --kind rollback --json` has all"] if more else [])
