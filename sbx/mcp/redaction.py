"""Removes secrets from messages, and shortens messages for the log."""

import hashlib
from typing import Any

import msgspec

from sbx.mcp.servers import is_credential
from sbx.secrets.scrub import Scrubber
from sbx.text import one_line

_ITEMS = 12
_DEPTH = 4


def scrubbed(value: Any, scrubber: Scrubber) -> Any:
    encoded = msgspec.json.encode(value)
    # Encoding changes the look of a secret that holds a quote or a backslash.
    suspect = b'\\"' in encoded or b"\\\\" in encoded or scrubber.finds(encoded)
    return _masked(value, scrubber) if suspect else value


def _masked(value: Any, scrubber: Scrubber) -> Any:
    if isinstance(value, dict):
        return {scrubber.scrub_text(key): _masked(item, scrubber) for key, item in value.items()}
    if isinstance(value, list):
        return [_masked(item, scrubber) for item in value]
    if isinstance(value, str) or scrubber.finds(msgspec.json.encode(value)):
        return scrubber.scrub_text(str(value))
    return value


def digest(value: Any) -> tuple[str, int]:
    """SHA-256 and size of the value as compact JSON with sorted keys."""
    data = msgspec.json.encode(value, order="sorted")
    return hashlib.sha256(data).hexdigest(), len(data)


def excerpt(value: Any, scrubber: Scrubber, limit: int = 200, *, guess: bool = True) -> str:
    """Shorten each part separately, so that one long argument cannot hide the others.

    Known secrets are masked. `guess` also masks what only looks like one: good for a log, not an approval.
    """
    short = _shortened(scrubbed(value, scrubber), limit // 3, _DEPTH, guess)
    return one_line(short if isinstance(short, str) else msgspec.json.encode(short).decode(), limit)


def _shortened(value: Any, limit: int, depth: int, guess: bool) -> Any:
    if isinstance(value, str):
        if guess and "://" in value[:limit] and "?" in value[:limit]:
            value = value.partition("?")[0] + "?..."
        return value if len(value) <= limit else value[:limit] + "..."
    if not isinstance(value, dict | list):
        return value
    if not depth:
        return "..."
    if isinstance(value, list):
        return [_shortened(item, limit, depth - 1, guess) for item in value[:_ITEMS]] + ["..."] * (
            len(value) > _ITEMS
        )
    return {
        key[:limit]: "***"
        if guess and is_credential(key[:limit])
        else _shortened(value[key], limit, depth - 1, guess)
        for key in list(value)[:_ITEMS]
    } | ({"...": "..."} if len(value) > _ITEMS else {})
