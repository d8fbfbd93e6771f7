"""Git's ignore rules, without git. A test compares the two.

The guest has only the standard library, and must not start a program for each folder that it looks at. A
guest can write these rules, so no pattern may take long to fail.
"""

import functools
import re
from collections.abc import Iterable

_CLASSES = {
    "alnum": "a-zA-Z0-9",
    "alpha": "a-zA-Z",
    "blank": r" \t",
    "digit": "0-9",
    "lower": "a-z",
    "punct": r"!-/:-@\[-`{-~",
    "space": r"\s",
    "upper": "A-Z",
    "xdigit": "0-9a-fA-F",
}
_TOKEN = re.compile(r"\\.|\*+|\[[!^]?+\]?+(?:\[:\w+:\]|\\.|[^\]\\])*+\]|.", re.DOTALL)
_MEMBER = re.compile(r"\[:(\w+):\]|\\?(.)(?:-\\?(.))?", re.DOTALL)
_NOTHING = "(?!)"


def rules_in(text: str) -> list[str]:
    """The lines of a .gitignore that say something, without the spaces at their end."""
    found = []
    for line in text.removeprefix("\ufeff").split("\n"):
        line = line.removesuffix("\r")
        bare = line.rstrip(" ")
        is_escaped = (len(bare) - len(bare.rstrip("\\"))) % 2 == 1
        if bare and not bare.startswith("#"):
            found.append(line[: len(bare) + is_escaped])
    return found


def is_valid(rule: str) -> bool:
    """Git takes a rule with an open bracket or a lone backslash at its end, but it never matches."""
    return _NOTHING not in _name(rule)


def literal(path: str) -> str:
    """The rule for exactly this path."""
    return "/" + re.sub(r"([\\*?\[ ])", r"\\\1", path).replace("\n", "?")


def _one_of(token: str) -> str:
    is_negated, members = token[1] in "!^", ""
    for name, first, last in _MEMBER.findall(token[1 + is_negated : -1]):
        if name:
            members += _CLASSES.get(name, "")
        else:
            members += re.escape(first) + (f"-{re.escape(last)}" if last >= first else "")
    return f"(?!/)[{'^' * is_negated}{members}]" if members else _NOTHING


def _name(pattern: str) -> str:
    """Each star but the last takes its first match for good, as in `fnmatch`."""
    parts = [""]
    for token in _TOKEN.findall(pattern):
        if token[0] == "*":
            parts.append("")
        elif token in ("[", "\\"):
            return _NOTHING
        else:
            parts[-1] += (
                "[^/]" if token == "?" else _one_of(token) if token[0] == "[" else re.escape(token[-1])
            )
    middle = "".join(f"(?>[^/]*?{part})" for part in parts[1:-1])
    return parts[0] + middle + (f"[^/]*{parts[-1]}" if parts[1:] else "")


def _is_any_depth(step: str) -> bool:
    return len(step) > 1 and not step.strip("*")


def _path(pattern: str) -> str:
    if _is_any_depth(pattern[1:]):
        return ".+"
    *steps, last = pattern.removeprefix("/").split("/")
    parts = [""]
    for step in steps:
        if _is_any_depth(step):
            parts.append("")
        else:
            parts[-1] += f"{_name(step)}/"
    parts[-1] += ".+" if _is_any_depth(last) and steps else _name(last)
    middle = "".join(f"(?>(?:[^/]+/)*?{part})" for part in parts[1:-1])
    return parts[0] + middle + (f"(?:[^/]+/)*{parts[-1]}" if parts[1:] else "")


class Rules:
    """Paths are relative to the folder that the rules are for."""

    def __init__(self, rules: Iterable[str]) -> None:
        self.rules = list(rules)
        # For files and for folders: one expression for the rules that go by name, and one for the others.
        self._expressions = [self._compile(is_folder) for is_folder in (False, True)]

    def _compile(self, is_folder: bool) -> list[tuple[re.Pattern[str], list[int]]]:
        choices: tuple[dict[int, str], dict[int, str]] = ({}, {})
        for at, rule in reversed(list(enumerate(self.rules))):
            pattern = rule.removeprefix("!")
            if is_folder or not pattern.endswith("/"):
                has_path = "/" in (pattern := pattern.removesuffix("/"))
                choices[has_path][at] = f"{(_path if has_path else _name)(pattern)}\\Z()"
        return [(re.compile("|".join(each.values()) or _NOTHING, re.DOTALL), list(each)) for each in choices]

    def verdict(self, path: str, is_folder: bool) -> bool | None:
        """True if the last rule that matches the path itself ignores it. None if no rule matches."""
        (names, of_names), (paths, of_paths) = self._expressions[is_folder]
        by_name, by_path = names.match(path, path.rfind("/") + 1), paths.match(path)
        if not (by_name or by_path):
            return None
        last = max(
            places[(found.lastindex or 0) - 1]
            for found, places in ((by_name, of_names), (by_path, of_paths))
            if found
        )
        return not self.rules[last].startswith("!")

    def top_match(self, path: str, is_folder: bool) -> str | None:
        """The highest folder above the path that the rules ignore, or else the path if they ignore that."""
        at = 0 if self.rules else -1
        while at >= 0 and (at := path.find("/", at + 1)) >= 0:
            if self.verdict(path[:at], True):
                return path[:at]
        return path if self.rules and self.verdict(path, is_folder) else None

    def covers(self, path: str, is_folder: bool) -> bool:
        return self.top_match(path, is_folder) is not None

    def includes(self, path: str, is_folder: bool) -> bool:
        """For rules that choose what is sent, which takes the folders on the way too."""
        if not self.rules:
            return False
        return self.covers(path, is_folder) or (is_folder and self.leads_to_match(path))

    def leads_to_match(self, folder: str) -> bool:
        """Whether a rule spells out a way through this folder. One that matches at any depth does not."""
        names = folder.split("/")
        for rule in self.rules:
            steps = rule.strip("/").split("/")
            if rule[0] != "!" and steps[1:] and not _is_any_depth(steps[0]):
                deep = next((at for at, step in enumerate(steps) if _is_any_depth(step)), None)
                pairs = zip(steps[:deep], names, strict=False)
                if (deep or len(names) < len(steps)) and all(re.fullmatch(_name(x), y) for x, y in pairs):
                    return True
        return False


@functools.lru_cache(maxsize=512)
def parse(text: str) -> Rules:
    return Rules(rules_in(text))
