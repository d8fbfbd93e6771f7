"""The working files that the host runs or obeys without being asked to."""

import contextlib
import os
import re
import shlex
from collections.abc import Iterable, Iterator

from sbx.tree import ignoring

# Written as in a .gitignore, in lower case. Instructions such as CLAUDE.md run nothing, and are only flagged.
_SETTINGS = ignoring.parse(
    "\n".join(
        """.claude .codex .gemini .cursor .qwen .factory .goose .opencode .continue .roo .kiro .windsurf .amp
        .mcp.json opencode.json opencode.jsonc .aider.conf.yml **/.github/hooks **/.github/copilot
        .vscode .idea .zed .helix *.code-workspace *.sublime-project .exrc .nvim.lua .nvimrc .lvimrc .lazy.lua
        .dir-locals.el .envrc .envrc.* .direnv .autoenv* .mise.toml .mise.*.toml mise.toml mise.*.toml .mise
        .pre-commit-config.yaml .pre-commit-config.yml lefthook*.yml lefthook*.yaml lefthook*.toml .lefthook*
        """.split()  # noqa: SIM905
    )
)
# These name places and patterns, not programs.
_RUNS_NOTHING = re.compile(
    r"(safe|remote|branch|submodule|url|maintenance|user|color|lfs)\..*|core\.worktree"
)


def is_setting(path: str, is_link: bool) -> bool:
    """Whether an agent, an editor, direnv or a hook manager reads it. A link can stand for a folder."""
    path = path.lower()
    return _SETTINGS.covers(path, False) or (is_link and _SETTINGS.covers(f"{path}/hooks", False))


def named_by_git(work_tree: str, settings: Iterable[tuple[str, str, str]]) -> Iterator[str]:
    """The paths in git's settings, which come as the file that has each, its key and its value."""
    for origin, key, value in settings:
        if not value or _RUNS_NOTHING.fullmatch(key) or (key.startswith("alias.") and value[0] != "!"):
            continue
        if key == "core.hookspath":
            yield (hooks := os.path.normpath(os.path.join(work_tree, os.path.expanduser(value))))
            # Husky's hooks are stubs for the scripts beside their folder.
            yield from [os.path.dirname(hooks)] if hooks.endswith("/_") else []
        elif key.startswith(("include.", "includeif.")):
            yield os.path.join(os.path.dirname(origin), os.path.expanduser(value))
        else:
            for word in _words(value):
                path = os.path.join(work_tree, os.path.expanduser(word))
                if os.path.isfile(path) or ("/" in word and not os.path.isdir(path)):
                    yield path


def _words(command: str) -> set[str]:
    """A path may be quoted, follow `--option=`, or start at a variable or a command's output."""
    words = {command, *re.split(r"""[\s"'=;|&<>()!]+""", command)}
    with contextlib.suppress(ValueError):
        words.update(shlex.split(command))
    relative = (re.sub(r"\A(\$\{?\w+\}?)?/", "", word) for word in words)
    return {word for word in (*words, *relative) if word and "\0" not in word}


def with_targets(paths: Iterable[str]) -> set[str]:
    """The paths, and where they and the links directly in them lead."""
    found = set(map(os.path.normpath, paths))
    for path in list(found):
        with contextlib.suppress(OSError):
            found.update(entry.path for entry in list(os.scandir(path)) if entry.is_symlink())
    return found | set(map(os.path.realpath, found))
