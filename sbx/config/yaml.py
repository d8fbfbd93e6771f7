"""Parsing YAML within the limits. An alias counts as all that it stands for."""

from typing import Any

import yaml

from sbx.config import formats

# The parser is written in Python, and takes seconds for each megabyte.
MAX_SIZE = 256 << 10


def loads(text: str, loader: Any = yaml.SafeLoader) -> Any:
    """Raises ValueError."""
    if len(text) > MAX_SIZE:
        raise ValueError("it is larger than 256K")
    values = 0
    # By anchor: how many values it stands for, and how deep they go.
    anchored: dict[str, tuple[int, int]] = {}
    # For each open list or mapping: its anchor, the count before it, and the greatest depth inside it.
    opened: list[list[Any]] = []

    class Limited(loader):  # type: ignore[misc]
        def get_event(self) -> Any:
            """Sees each of the parser's events before any value is built from it."""
            nonlocal values
            event = super().get_event()
            count, depth = 1, len(opened)
            if isinstance(event, yaml.AliasEvent):
                if any(event.anchor == each[0] for each in opened):
                    raise ValueError(f"a value holds itself (at line {event.start_mark.line + 1})")
                count, height = anchored.get(event.anchor, (1, 0))
                depth += height
            elif isinstance(event, yaml.CollectionStartEvent):
                depth += 1
                opened.append([event.anchor, values, depth])
            elif isinstance(event, yaml.CollectionEndEvent):
                anchor, before, depth = opened.pop()
                anchored[anchor], count = (values - before, depth - len(opened)), 0
            values += count
            if opened:
                opened[-1][2] = max(opened[-1][2], depth)
            formats.check(depth, values, text, event.start_mark.index)
            return event

    try:
        return yaml.load(text, Limited)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        raise ValueError("it is not YAML" + (f" (at line {mark.line + 1})" if mark else "")) from None
