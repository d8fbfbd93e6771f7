"""What msgspec lacks for hand-written files: alternative spellings, and errors in plain words.

msgspec does all validation. `normalize` only respells a file's values, and `explain` only rewords an error.
tomllib keeps no positions, so `line_of` parses the text again.
"""

import bisect
import difflib
import json
import re
import tomllib
import types
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import msgspec

from sbx.base.errors import SbxError
from sbx.base.values import Duration, Size
from sbx.config import formats
from sbx.config.formats import BadValueError, Keys

# The end of a msgspec error, like " - at `$.rule[0].host`". Any key of a dict is written as "[...]".
_PATH = re.compile(r" - at `\$((?:\.[\w-]+|\[\d+\]|\[\.\.\.\])+)`$")
_POSITION = re.compile(r" \(at (?:line (\d+), column \d+|end of document)\)$")
_WORDS: dict[type, str] = {
    str: "text in quotes",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    Size: 'a size, like "4G"',
    Duration: 'a length of time, like "30m"',
}


def fields_of(kind: Any) -> dict[str, Any]:
    """The type of each key of a section. Empty for any other type."""
    fields = msgspec.structs.fields(kind) if is_section(kind) else ()
    return {each.encode_name: _bare(each.type) for each in fields}


def _bare(kind: Any) -> Any:
    return get_args(kind)[0] if get_origin(kind) is Annotated else kind


def is_section(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, msgspec.Struct)


def choices_of(kind: Any) -> list[Any]:
    """The types that a value may have. None is left out, since TOML has no null."""
    kind = _bare(kind)
    if get_origin(kind) in (Union, types.UnionType):
        return [each for member in get_args(kind) for each in choices_of(member) if each is not type(None)]
    return [kind]


def dotted(keys: Keys) -> str:
    names = (key for key in keys if isinstance(key, str))
    return ".".join(key if re.fullmatch(r"[\w-]+", key) else json.dumps(key) for key in names)


def same_key(key: str, names: Iterable[str]) -> str | None:
    return next((name for name in names if name.replace("-", "_") == key.replace("-", "_")), None)


def describe(kind: Any) -> str:
    words = []
    for choice in choices_of(kind):
        if get_origin(choice) is Literal:
            words += [json.dumps(each) for each in get_args(choice)]
        elif get_origin(choice) in (list, set, frozenset, tuple):
            words.append("a list")
        else:
            words.append(_WORDS.get(choice, "a table"))
    return f"{', '.join(words[:-1])} or {words[-1]}" if len(words) > 1 else words[0]


def _container(kind: Any, value: Any) -> Any:
    """The member of the union `kind` that can hold the table or list `value`, if there is one."""
    origins = (
        (dict,) if isinstance(value, dict) else (list, set, frozenset) if isinstance(value, list) else ()
    )
    fits = (each for each in choices_of(kind) if (dict if is_section(each) else get_origin(each)) in origins)
    return next(fits, None)


def _field_name(section: Any, key: str, value: Any) -> str:
    name = same_key(key, section.__struct_encode_fields__) or key
    return name if isinstance(value, dict) else getattr(section, "UNLESS_A_TABLE", {}).get(name, name)


def normalize(value: Any, kind: Any, keys: Keys = ()) -> Any:
    """Respell `-` in keys, one value given for a list, and numbers with or without quotes."""
    container, choices = _container(kind, value), choices_of(kind)
    if is_section(container):
        fields, table = fields_of(container), {}
        for key, item in value.items():
            name, here = _field_name(container, key, item), (*keys, key)
            if name in table:
                raise BadValueError(here, f"{dotted(here)} is set twice", "keep one of the two")
            takes_one = getattr(container, "ONE_OR_MANY", False) and get_origin(fields.get(name)) is list
            item = [item] if takes_one and type(item) in (str, int) else item
            table[name] = normalize(item, fields.get(name), here)
        return table
    if container and isinstance(value, dict):
        return {key: normalize(item, get_args(container)[1], (*keys, key)) for key, item in value.items()}
    if container:
        return [normalize(item, get_args(container)[0], (*keys, at)) for at, item in enumerate(value)]
    if type(value) is int and str in choices and int not in choices:
        return str(value)
    is_number = isinstance(value, str) and choices == [int] and re.fullmatch(r"\d{1,18}", value)
    return int(value) if is_number else value


def explain(
    error: msgspec.ValidationError, tree: Any, root: Any, convert: Callable[[Any, Any], object]
) -> tuple[Keys, str, str]:
    """The keys, cause and remedy for an error that `convert` raised on the normalized `tree`."""
    keys, value, kind = _locate(str(error), tree, root, convert)
    name, cause, fields = dotted(keys), _PATH.sub("", str(error)), fields_of(_container(kind, value))
    if isinstance(own := error.__cause__, SbxError):
        below = getattr(own, "keys", ())
        written = [same_key(key, value) or key for key in below[:1]]
        return (*keys, *written, *below[1:]), own.message if fields else f"{name}: {own.message}", own.hint
    if unknown := re.fullmatch(r"Object contains unknown field `(.*)`", cause, re.DOTALL):
        return (*keys, unknown[1]), *unknown_key((*keys, unknown[1]), fields, root)
    if missing := re.fullmatch(r"Object missing required field `(.*)`", cause):
        return keys, f"{dotted((*keys, missing[1]))} is missing", f"add it: {describe(fields[missing[1]])}"
    if not re.fullmatch(r"Expected `[^`]*`, got `[^`]*`|Invalid enum value .*", cause):
        cause = re.sub("`int`|`float`", "a number", cause).replace("`str`", "text")
        return keys, f"{name}: {cause[0].lower()}{cause[1:]}".removeprefix(": "), "correct it"
    literal = json.dumps(value, default=str)[:80]
    shown = "a table" if isinstance(value, dict) else "a list" if isinstance(value, list) else literal
    subject = f"each item of {name}" if keys and isinstance(keys[-1], int) else name
    return keys, f"{subject} must be {describe(kind)}, not {shown}", _fix(value, kind, keys)


def _locate(
    message: str, value: Any, kind: Any, convert: Callable[[Any, Any], object]
) -> tuple[Keys, Any, Any]:
    """Follow the path in a msgspec error. Returns the keys as the file has them, the value and its type."""

    def is_refused(item: Any, kind: Any) -> bool:
        try:
            convert(normalize(item, kind), kind)
        except msgspec.ValidationError:
            return True
        return False

    keys: Keys = ()
    path = _PATH.search(message)
    for step in re.findall(r"\.\.\.|[\w-]+", path[1] if path else ""):
        if step == "0" and not isinstance(value, dict | list):
            value = [value]  # one value, given for a list
        container, found = _container(kind, value), list[Any]()
        if is_section(container):
            found = [key for key, item in value.items() if _field_name(container, key, item) == step]
        elif container and isinstance(value, dict):
            found = [key for key, item in value.items() if is_refused(item, get_args(container)[1])]
        elif container:
            found = [at for at in range(len(value)) if str(at) == step]
        if not found:
            break
        kind = fields_of(container).get(step) if is_section(container) else get_args(container)[-1]
        keys, value = (*keys, found[0]), value[found[0]]
    return keys, value, kind


def unknown_key(keys: Keys, siblings: Iterable[str], root: Any) -> tuple[str, str]:
    """The message and the hint."""
    key, names = str(keys[-1]), sorted(siblings)
    elsewhere = [place for place in settable_keys(root) if same_key(key, place[-1:])]
    if elsewhere:
        table = dotted(elsewhere[0][:-1])
        hint = f"it belongs under [{table}]" if table else "it belongs at the top, above the first [table]"
    elif nearest := difflib.get_close_matches(key.lower().replace("-", "_"), names, 1):
        hint = f"did you mean {dotted((*keys[:-1], nearest[0]))}?"
    else:
        hint = f"the keys here are {', '.join(names)}" if names else "remove it"
    return f"unknown key {dotted(keys)}", hint


def settable_keys(kind: Any, above: tuple[str, ...] = ()) -> list[tuple[str, ...]]:
    """Every key below a section that holds a value."""
    found = []
    for name, field in fields_of(kind).items():
        keys = (*above, name)
        found += settable_keys(field, keys) if is_section(field) else [keys]
    return found


def _fix(value: Any, kind: Any, keys: Keys) -> str:
    choices = choices_of(kind)
    words = [str(each) for choice in choices if get_origin(choice) is Literal for each in get_args(choice)]
    if nearest := difflib.get_close_matches(str(value).lower(), words, 1):
        return f'did you mean "{nearest[0]}"?'
    if isinstance(value, str) and _container(kind, []):
        return f"write {dotted(keys[-1:])} = [{json.dumps(value)}]"
    if describe(kind) == "a table":
        return f'write [{dotted(keys)}] on a line, and key = "value" lines below it'
    if str in choices and not isinstance(value, dict | list):
        return "put it in quotes"
    return f"change it to {describe(kind)}"


def line_of(text: str, keys: Sequence[str | int]) -> int:
    """The line that sets `keys`. If none does, the first line that sets the longest prefix of them."""
    ends = [*formats.statement_ends(text), len(text)]

    def follow(end: int) -> tuple[int, Any]:
        """How many of the keys the text before `end` sets, and the value that those lead to."""
        value: Any = tomllib.loads(text[:end])
        for depth, key in enumerate(keys):
            if not _contains(value, key):
                return depth, value
            value = value[key]
        return len(keys), value

    depth, value = follow(len(text))
    at = bisect.bisect_left(ends, depth, key=lambda end: follow(end)[0])
    is_list_item = depth and isinstance(keys[depth - 1], int) and isinstance(value, str | int)
    start = ends[at - 1] + 1 if at else 0
    first, lines = 1 + text.count("\n", 0, start), text[start : ends[at]].split("\n")
    spellings = (f'"{value}"', f"'{value}'") if isinstance(value, str) else (str(value).lower(),)
    code = ((number, line) for number, line in enumerate(lines, first) if not line.lstrip().startswith("#"))
    mentions = (number for number, line in code if any(each in line for each in spellings))
    return next(mentions, first) if is_list_item else first


def _contains(value: Any, key: str | int) -> bool:
    if isinstance(key, int):
        return isinstance(value, list) and key < len(value)
    return isinstance(value, dict) and key in value


def syntax_error(text: str, error: Exception, source: Path | str) -> SbxError:
    message = str(error)
    position = _POSITION.search(message)
    # Without a line number the text ended too early, in its last statement.
    last_start = 1 + max(formats.statement_ends(text.rstrip()), default=-1)
    number = int(position[1]) if position and position[1] else 1 + text.count("\n", 0, last_start)
    cause = _POSITION.sub("", message)
    if "overwrite" in cause or "twice" in cause:
        return SbxError(f"{source}:{number}: this is set a second time", "keep one of the two")
    line = text.split("\n")[number - 1]
    return SbxError(f"{source}:{number}: {cause[0].lower()}{cause[1:]}", _remedy(line, cause))


def _remedy(line: str, cause: str) -> str:
    if re.search("[\u2018\u2019\u201c\u201d\u201e]", line):
        return 'replace the curly quotes with straight ones (")'
    if odd := re.search("[\u00a0\u2000-\u200b\u202f\u3000\ufeff]", line):
        return f"remove the invisible character U+{ord(odd[0]):04X}"
    if "Unescaped" in cause or "hex value" in cause:
        return "put text that holds a backslash in single quotes"
    if "Unclosed array" in cause:
        return "put a comma between items, and end the list with ]"
    if match := re.fullmatch(r"\s*([\w.-]+)\s*([=:])\s*([^\"'\[{#]+?)\s*(#.*)?", line):
        key, value = match[1], match[3]
        if value.lower() in ("true", "false") or re.fullmatch(r"[1-9]\d*", value):
            return f"write {key} = {value.lower()}"
        return f'write {key} = "{value}"'
    return 'a line is key = "text", key = 4, key = ["a", "b"] or [table]'
