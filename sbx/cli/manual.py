"""sbx completion, sbx man"""

import os
from pathlib import Path
from typing import Annotated, Literal

import typer

from sbx.errors import SbxError, UsageError

app = typer.Typer()

Install = Annotated[bool, typer.Option("--install", help="Put it where it is found without further set-up.")]


def _home(variable: str, default: str) -> Path:
    return Path(os.environ.get(variable) or Path.home() / default)


@app.command(epilog="Example: sbx completion --install")
def completion(
    shell: Annotated[
        Literal["bash", "zsh", "fish"] | None, typer.Argument(metavar="[SHELL]", help="By default your own.")
    ] = None,
    install: Install = False,
) -> None:
    """Print or install tab completion for bash, zsh or fish."""
    from sbx.cli import output
    from sbx.manual.completions import FILE_NAMES
    from sbx.state import paths

    chosen = shell or Path(os.environ.get("SHELL", "")).name
    if chosen not in FILE_NAMES:
        raise UsageError("your shell is not one that sbx completes in", "name one: bash, zsh or fish")
    script = (paths.shipped("completions") / FILE_NAMES[chosen]).read_text()
    if not install:
        print(script, end="")
        return
    data = _home("XDG_DATA_HOME", ".local/share")
    folder, names = {
        "bash": (data / "bash-completion/completions", ["sbx", "sbx-vm"]),
        "zsh": (data / "zsh/site-functions", ["_sbx"]),
        "fish": (_home("XDG_CONFIG_HOME", ".config") / "fish/completions", ["sbx.fish", "sbx-vm.fish"]),
    }[chosen]
    for name in names:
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


def _page_names(incomplete: str) -> list[str]:
    from sbx.state import paths

    return sorted(page.stem.removeprefix("sbx-") for page in paths.shipped("man").glob("sbx-*.1"))


@app.command(epilog="Example: sbx man policy")
def man(
    command: Annotated[
        str | None,
        typer.Argument(metavar="[COMMAND]", help="The command to read about.", autocompletion=_page_names),
    ] = None,
    install: Install = False,
) -> None:
    """Read the manual, or install it for `man`."""
    import shutil

    from sbx.cli import output
    from sbx.process import clean_path
    from sbx.state import paths

    pages = paths.shipped("man")
    if install:
        folder = _home("XDG_DATA_HOME", ".local/share") / "man" / "man1"
        folder.mkdir(parents=True, exist_ok=True)
        for page in pages.glob("*.1"):
            shutil.copyfile(page, folder / page.name)
        output.notice(
            f"Wrote the pages to {folder}. If `man sbx` finds nothing, add {folder.parent} to MANPATH."
        )
        return
    if command is not None and command not in _page_names(""):
        raise UsageError(f"there is no page for {command!r}", "`sbx man` lists the commands")
    reader = shutil.which("man", path=clean_path())
    if reader is None:
        raise SbxError("man is not installed", f"install it, or use `sbx {command or ''} --help`")
    os.execv(reader, ["man", "-l", str(pages / (f"sbx-{command}.1" if command else "sbx.1"))])
