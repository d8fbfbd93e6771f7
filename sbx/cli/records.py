"""Audit records as lines for people."""

import json
import shlex
import time
from typing import TYPE_CHECKING, Any

from sbx.api import one_line, show_size

if TYPE_CHECKING:
    from sbx.audit.chain import Record
    from sbx.audit.reader import Effect

_HIDDEN = ("n", "time", "kind", "generation", "hash", "count", "until", "last", "rotated", "not_undone")
_EFFECTS_SHOWN = 20


def moment(when: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(when))


def _value(value: Any) -> str:
    return shlex.quote(value) if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _egress(record: "Record") -> str:
    from sbx.audit.reader import describe_request

    words = [
        f"{'audit' if record.get('audited') else record.get('decision'):5}",
        describe_request(record),
    ]
    words += [f"secret={name}" for name in record.get("secrets", ())]
    words += [f"fetches={_value(place)}" for place in record.get("fetches", ())]
    if record.get("approval"):
        words.append(f"approval={record['approval']}")
    if record.get("reason"):
        words.append(f"-- {record['reason']}")
    elif record.get("source"):
        words.append(f"({record['source']})")
    return " ".join(words)


def _result(record: "Record") -> str:
    words = [f"of {record['request']}:"] if record.get("request") else [record.get("host", "")]
    words += [str(record[name]) for name in ("status", "error") if record.get(name)]
    words += [f"{show_size(record[name])} {name}" for name in ("sent", "received") if record.get(name)]
    return " ".join(words + ([f"{record['duration']:.2f}s"] if "duration" in record else []))


def lines(record: "Record") -> list[str]:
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


def mcp_lines(call: "Record") -> list[str]:
    words = [moment(call["time"]), f"{call['sandbox']}#{call['generation']}", call.get("server")]
    if call["kind"] == "mcp-server":
        words += [call.get("event"), call.get("tool"), call.get("reason")]
    else:
        method = call.get("method")
        words += [method != "tools/call" and method, call.get("tool"), call.get("decision")]
        words += ["rule" in call and f"({call['rule']})", call.get("outcome")]
        words.append("count" in call and f"x{call['count']}")
        if "duration" in call:
            words.append(f"{call['duration'] * 1000:.0f}ms")
            words.append(f"{show_size(call['sent'])}/{show_size(call['received'])}")
        words += [call.get("digest", "")[:12], call.get("arguments"), call.get("error")]
    return [one_line("  ".join(str(word) for word in words if word))]


def effect_lines(effects: "list[Effect]") -> list[str]:
    shown = [
        each.what
        + (f" ({each.count} times)" if each.count > 1 else "")
        + (f", outcome of {each.unknown} unknown" if each.unknown else "")
        for each in effects[:_EFFECTS_SHOWN]
    ]
    more = len(effects) - len(shown)
    return shown + ([f"and {more} more; `sbx log --kind rollback --json` has all"] if more else [])
