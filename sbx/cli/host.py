"""`doctor`, `verify`, `completion` and `man`: setting sbx up on this host."""

import os
import shutil
from pathlib import Path
from typing import Annotated, Literal

import typer

from sbx import api
from sbx.base import paths
from sbx.base.errors import SbxError, UsageError
from sbx.base.process import clean_path
from sbx.base.values import Flag
from sbx.cli import flags, output
from sbx.cli.flags import Json, Word

app = typer.Typer()


@app.command(epilog="Example: sbx doctor --full")
def doctor(
    quick: Annotated[bool, Flag("Start no sandbox.")] = False,
    full: Annotated[
        bool, Flag("Also test suspend, resume, fork and verify, and write a bug report.")
    ] = False,
    as_json: Json = False,
) -> int:
    """Check that sbx works on this host, and suggest fixes.

    It starts a temporary sandbox, unless you pass --quick.
    """
    if quick and full:
        raise UsageError("--quick and --full do not go together", "pass one of them")
    report = api.verify.full_report() if full else None
    found = report.checks if report else api.verify.doctor(quick=quick)
    if as_json:
        output.as_json(found)
    for each in () if as_json else found:
        output.result(f"{each.status:<8} {each.check:<13} {each.detail}")
        if each.hint:
            output.result(f"{'':<22} hint: {each.hint}")
    if report:
        output.notice(f"To report a bug, attach {api.verify.save_report(report)}")
    return int(any(each.status == "failed" for each in found))


@app.command(epilog="Example: sbx verify --json")
def verify(
    checks: Annotated[flags.Many, Word("CHECK", "Only these checks.")] = None,
    as_json: Json = False,
) -> None:
    """Test that a sandbox is isolated on this host.

    It tries to escape from a temporary sandbox as root, and checks the result from the host. It uses its own
    files, secret and servers, and none of yours.
    """
    results = api.verify.verify(checks or [])
    if as_json:
        output.as_json([result._asdict() for result in results])
    else:
        rows = [
            (each.check, "pass", each.promise)
            if each.verdict == "pass"
            else (each.check, each.verdict.upper(), f"{each.promise}: {each.detail}")
            for each in results
        ]
        output.table(("CHECK", "VERDICT", "PROMISE"), rows)
    if unmet := [result.check for result in results if result.verdict != "pass"]:
        raise SbxError(
            f"{len(unmet)} of {len(results)} checks did not pass",
            f"do not rely on that isolation on this host; `sbx verify {' '.join(unmet)}` repeats them",
        )
    output.notice(f"All {len(results)} checks passed.")


_SCRIPTS = {"bash": "sbx.bash", "zsh": "_sbx", "fish": "sbx.fish"}

Install = Annotated[bool, Flag("Install it in your home folder.", name="--install")]


def _home(variable: str, default: str) -> Path:
    return Path(os.environ.get(variable) or Path.home() / default)


@app.command(epilog="Example: sbx completion --install")
def completion(
    shell: Annotated[
        Literal["bash", "zsh", "fish"] | None, Word("SHELL", "bash, zsh or fish. Default: your shell.")
    ] = None,
    install: Install = False,
) -> None:
    """Print or install tab completion for bash, zsh or fish."""
    chosen = shell or Path(os.environ.get("SHELL", "")).name
    if chosen not in _SCRIPTS:
        raise UsageError("sbx has no tab completion for your shell", "name one: bash, zsh or fish")
    script = (paths.shipped("completions") / _SCRIPTS[chosen]).read_text()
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
    command: Annotated[str | None, Word("COMMAND", "The command to read about.", "MANUAL")] = None,
    install: Install = False,
) -> None:
    """Read the manual, or install it for `man`."""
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
    if command is not None and command not in flags.man_pages():
        raise UsageError(f"there is no page for {command!r}", "`sbx man` lists the commands")
    reader = shutil.which("man", path=clean_path())
    if reader is None:
        raise SbxError("man is not installed", f"install it, or use `sbx {command or ''} --help`")
    os.execv(reader, ["man", "-l", str(pages / (f"sbx-{command}.1" if command else "sbx.1"))])
