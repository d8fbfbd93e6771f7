"""The contents of completions/ and man/. scripts/manuals runs this to rewrite them."""

from pathlib import Path

from sbx.cli.main import build
from sbx.cli.parser import parser_for
from sbx.manual import completions, pages
from sbx.manual.outline import Command, outline

FOLDERS = ("completions", "man")


def command_line() -> Command:
    return outline(parser_for(build(), []), "sbx")


def generated() -> dict[str, str]:
    """By path in the repository."""
    root = command_line()
    files = {
        f"completions/{name}": completions.script(shell, root)
        for shell, name in completions.FILE_NAMES.items()
    }
    return files | {f"man/{name}": text for name, text in pages.pages(root).items()}


if __name__ == "__main__":
    fresh = generated()
    for stale in [path for folder in FOLDERS for path in Path(folder).glob("*")]:
        stale.unlink()
    for name, text in fresh.items():
        Path(name).write_text(text)
