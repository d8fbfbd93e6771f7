"""The modules that a go.mod, a go.sum or a go.work names."""

import re

NAMES = ("go.mod", "go.sum", "go.work", "go.work.sum")

# Each line that names a module to download, in any of these files, has a version after it.
_VERSIONED = re.compile(
    r"""(?<![^\s"(>])([a-z0-9-]+\.[a-z0-9.-]+(?:/[\w.~+-]+)*)"?[ \t]+"?v[0-9]""", re.ASCII
)


def modules_in(text: str) -> set[str]:
    """Without a major version, so that an upgrade is the same module."""
    named = _VERSIONED.findall(re.sub("//.*", "", text))
    return {re.sub(r"/v[0-9]+$", "", each) for each in named}
