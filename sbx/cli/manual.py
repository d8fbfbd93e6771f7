"""sbx completion, sbx man"""

import os
import shutil
from pathlib import Path
from typing import Annotated, Literal

import typer

from sbx import api
from sbx.cli import names, output

app = typer.Typer()

_SCRIPTS = {"bash": "sbx.bash", "zsh": "_sbx", "fish": "sbx.fish"}

Install = Annotated[bool, typer.Option("--install", help="Install it in your home folder.")]


def _home(variable: str, default: str) -> Path:
    return Path(os.environ.get(variable) or Path.home() / default)


@app.command(epilog="Example: sbx completion --install")
def completion(
    shell: Annotated[
        Literal["bash", "zsh", "fish"] | None,
        typer.Argument(metavar="SHELL", help="bash, zsh or fish. Default: your shell."),
    ] = None,
    install: Install = False,
) -> None:
    """Print or install tab completion for bash, zsh or fish."""
    chosen = shell or Path(os.environ.get("SHELL", "")).name
    if chosen not in _SCRIPTS:
        raise api.UsageError("sbx has no tab completion for your shell", "name one: bash, zsh or fish")
    script = (api.installation.completion_scripts() / _SCRIPTS[chosen]).read_text()
    if not install:
        print(script, end="")
        return
    data = _home("XDG_DATA_HOME", ".local/share")
    folder, files = {
        "bash": (data / "bash-completion/completions", ["sbx", "sbx-vm"]),
        "zsh": (data / "zsh/site-functions", ["_sbx"]),
        "fish": (_home("XDG_CONFIG_HOME", ".config") / "fish/completions", ["sbx.fish", "sbx-vm.fish"]),
    }[chosen]
    for name in files:
        target = folder / name
        # Docker's command is called sbx too.
        if target.exists() and "sbx-vm" not in target.read_text(errors="replace"):
            output.warn(f"{target} belongs to another sbx, and is left alone")
            continue
        folder.mkdir(parents=True, exist_ok=True)
        target.write_text(script)
        output.notice(f"Wrote {target}")
    advice = {
        "bash": f"bash-completion loads it in new shells. Or add to ~/.bashrc: . {folder}/sbx-vm",
        "zsh": f"Add to ~/.zshrc, above compinit: fpath=({folder} $fpath)",
        "fish": "New shells load it.",
    }
    output.notice(advice[chosen])


@app.command(epilog="Example: sbx man policy")
def man(
    command: Annotated[
        str | None,
        typer.Argument(metavar="COMMAND", help="The command to read about.", autocompletion=names.man_pages),
    ] = None,
    install: Install = False,
) -> None:
    """Read the manual, or install it for `man`."""
    pages = api.installation.man_pages()
    if install:
        folder = _home("XDG_DATA_HOME", ".local/share") / "man" / "man1"
        folder.mkdir(parents=True, exist_ok=True)
        for page in pages.glob("*.1"):
            shutil.copyfile(page, folder / page.name)
        output.notice(
            f"Wrote the pages to {folder}. If `man sbx` finds nothing, add {folder.parent} to MANPATH."
        )
        return
    if command is not None and command not in names.man_pages():
        raise api.UsageError(f"there is no page for {command!r}", "`sbx man` lists the commands")
    reader = api.installation.find_program("man")
    if reader is None:
        raise api.SbxError("man is not installed", f"install it, or use `sbx {command or ''} --help`")
    os.execv(reader, ["man", "-l", str(pages / (f"sbx-{command}.1" if command else "sbx.1"))])
