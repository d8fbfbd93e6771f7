"""Putting settings into an agent's own JSON or TOML file without undoing what was changed there. No I/O.

The caller stores a digest of each value that sbx wrote. sbx updates or removes a value only while it still
matches its digest. The files come from the guest, so they are untrusted.
"""

import hashlib
import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from sbx.config import formats

Table = dict[str, Any]
Keys = tuple[str, ...]

GATEWAY = "http://mcp.sbx.internal/"
# tomlkit is slow on large files.
_MAX_TOML = 256 * 1024
_FIELD = re.compile(r"\{(\w+)\}")
_ABSENT = object()
# In place of a digest.
_FORCED = "forced"


def parse(path: str, data: bytes) -> Table:
    """Raises ValueError. JSON may have comments and trailing commas, as most agents allow."""
    text = data.decode("utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")
    if path.endswith(".toml"):
        if len(data) > _MAX_TOML:
            raise ValueError("it is too large")
        return formats.parse_toml(text)
    table = formats.parse_jsonc(text)
    if not isinstance(table, dict):
        raise ValueError("it does not hold an object")
    return table


def loses_comments(path: str, data: bytes) -> bool:
    """Whether `render` would drop anything from this file, which `parse` accepts."""
    if path.endswith(".toml") or not data.strip():
        return False
    try:
        json.loads(data)
    except ValueError:
        return True
    return False


def render(path: str, before: bytes, table: Table) -> bytes:
    if not path.endswith(".toml"):
        return json.dumps(table, indent=2, default=str).encode() + b"\n"
    rendered = (_edited_toml(path, before, table) if before else _new_toml(table)).encode()
    if digest(parse(path, rendered)) != digest(table):
        raise ValueError("its layout cannot take the change")
    return rendered


def _new_toml(table: Table) -> str:
    import tomli_w

    try:
        return tomli_w.dumps(table)
    except TypeError as error:
        raise ValueError(str(error)) from None


def _edited_toml(path: str, before: bytes, table: Table) -> str:
    """tomlkit keeps the file's comments and layout."""
    import tomlkit
    from tomlkit.exceptions import TOMLKitError

    try:
        document = tomlkit.parse(before.decode("utf-8-sig"))
        _update(document, parse(path, before), table)
        return tomlkit.dumps(document)
    except (TOMLKitError, KeyError) as error:
        raise ValueError(str(error)) from None


def _update(document: Any, old: Table, new: Table) -> None:
    for key in old.keys() - new.keys():
        del document[key]
    for key, value in new.items():
        if key in old and value == old[key]:
            continue
        if value and isinstance(value, dict) and isinstance(old.get(key), dict):
            _update(document[key], old[key], value)
        else:
            document[key] = value


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:32]


def fill(template: Any, fields: Mapping[str, str]) -> Any:
    """Replace each {field}, in keys and values alike. Other braces stay."""
    if isinstance(template, str):
        return _FIELD.sub(lambda match: fields.get(match[1], match[0]), template)
    if isinstance(template, dict):
        return {fill(key, fields): fill(value, fields) for key, value in template.items()}
    return [fill(each, fields) for each in template] if isinstance(template, list) else template


def leaves(table: Table, above: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    for key, value in table.items():
        if isinstance(value, dict) and value:
            yield from leaves(value, (*above, key))
        else:
            yield (*above, key), value


def _holder(table: Table, keys: Keys, create: bool) -> Table | None:
    """The table at `keys`. None if it is absent, or something else is in its place."""
    for key in keys:
        inner = table.setdefault(key, {}) if create else table.get(key)
        if not isinstance(inner, dict):
            return None
        table = inner
    return table


def offer(
    table: Table,
    wanted: Mapping[Keys, Any],
    digests: Mapping[str, str],
    insist: bool,
    forced: Collection[Keys] = (),
) -> dict[str, str]:
    """Change `table`, and return the new digests. With `insist`, a deleted setting is written again.

    Settings in `forced` are written, and later removed, whatever the guest has made of them.
    """
    names = {json.dumps(keys): keys for keys in wanted}
    for keys, value in list(leaves(table)) if digests.keys() - names.keys() else ():
        name = json.dumps(keys)
        if name in digests and name not in names and digests[name] in (digest(value), _FORCED):
            _remove(table, keys)
    written = {}
    for name, keys in names.items():
        current = (_holder(table, keys[:-1], create=False) or {}).get(keys[-1], _ABSENT)
        ours = insist or name not in digests if current is _ABSENT else digest(current) == digests.get(name)
        ours = ours or keys in forced or digests.get(name) == _FORCED
        holder = _holder(table, keys[:-1], create=True) if ours else None
        if holder is not None:
            holder[keys[-1]] = wanted[keys]
            written[name] = _FORCED if keys in forced else digest(wanted[keys])
        elif name in digests:
            written[name] = digests[name]
    return written


def _remove(table: Table, keys: Keys) -> None:
    if len(keys) > 1:
        _remove(table[keys[0]], keys[1:])
    if len(keys) == 1 or not table[keys[0]]:
        del table[keys[0]]


def _gateway_url(entry: Any) -> str | None:
    texts = [value for _, value in leaves(entry)] if isinstance(entry, dict) else []
    return next((text for text in texts if isinstance(text, str) and text.startswith(GATEWAY)), None)


def list_servers(table: Table, keys: Keys, template: Table, granted: Mapping[str, str]) -> None:
    """Make the entries that point to the MCP gateway match `granted`. Other entries are left alone."""
    servers = _holder(table, keys, create=bool(granted))
    if servers is None:
        return
    for name, entry in list(servers.items()):
        if _gateway_url(entry) not in (None, *granted.values()):
            del servers[name]
    listed = set(map(_gateway_url, servers.values()))
    for name, url in granted.items():
        if url not in listed:
            servers.setdefault(f"sbx-{name}" if name in servers else name, fill(template, {"url": url}))
