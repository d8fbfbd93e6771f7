"""sbx init, sbx trust"""

from pathlib import Path
from typing import Annotated

import typer

from sbx.cli import names, output
from sbx.cli.common import Yes
from sbx.errors import SbxError
from sbx.state import store

app = typer.Typer()


@app.command(epilog="Example: sbx init claude")
def init(
    agent: Annotated[
        str | None,
        typer.Argument(metavar="[AGENT]", help="The project's default agent.", autocompletion=names.agents),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace an sbx.toml that is there.")] = False,
) -> None:
    """Look at the project and write a short sbx.toml for it."""
    import os

    from sbx.agents import profile
    from sbx.project import file, survey
    from sbx.state.files import write_atomic

    root = store.project_root()
    path = root / file.NAME
    if os.path.lexists(path) and not force:
        raise SbxError(f"{path} already exists", "edit it, or pass --force to replace it")
    if agent is not None:
        profile.load(agent)
    write_atomic(path, survey.generate(root, agent).encode(), 0o666)
    output.notice(f"Wrote {path}. Edit it as you like; `sbx trust` then puts it into effect.")


@app.command(epilog="Example: sbx trust")
def trust(
    yes: Yes = False,
    revoke: Annotated[
        bool, typer.Option("--revoke", help="Stop obeying the file, and take back its grants.")
    ] = False,
) -> None:
    """Review what sbx.toml grants, and put it into effect.

    The repository and the agent can both edit that file. sbx obeys only the copy that you last trusted.
    """
    from sbx.cli.retrust import update_sandboxes
    from sbx.project import file
    from sbx.project import trust as record
    from sbx.project.effects import effects

    root = store.project_root()
    before = record.load(root)
    if revoke:
        record.revoke(root)
        update_sandboxes(root, "", yes)
        output.notice(f"{root / file.NAME} has no effect now.")
        return
    text = file.read_text(root)
    if text is None:
        remedy = "`sbx trust --revoke` drops the copy that you trusted" if before else "`sbx init` writes one"
        raise SbxError(f"there is no {root / file.NAME}", remedy)
    wanted = record.Trusted.of(text, root)
    _check_names(text, root)
    lines = effects(wanted.contents(root))
    try:
        earlier = effects(before.contents(root)) if before else None
    except SbxError:  # trusted under a version of sbx that knew other keys
        earlier = None
    _show(f"{root / file.NAME}", lines, earlier if wanted != before else None)
    if wanted != before:
        output.confirm("Trust this file?", answered=yes)
        record.save(root, wanted)
    update_sandboxes(root, text, yes)
    output.notice("Trusted." if wanted != before else "It is already trusted.")


def _check_names(text: str, root: Path) -> None:
    """A misspelt agent or preset would otherwise show only at the next `run`."""
    from sbx.agents import profile
    from sbx.config.reader import BadValueError, located
    from sbx.policy import presets
    from sbx.project import file

    contents = file.parse(text, root)
    for key, check in (("agent", profile.load), ("preset", presets.checked)):
        try:
            if value := getattr(contents, key):
                check(value)
        except SbxError as error:
            raise located(text, BadValueError((key,), error.message, error.hint), root / file.NAME) from None


def _show(path: str, lines: list[str], earlier: list[str] | None) -> None:
    import sys

    from sbx.text import one_line

    def show(mark: str, line: str) -> None:
        output.result(f"{mark} {one_line(line, len(line))}")  # whole: the end of a command matters too

    output.result(f"{one_line(path)}:" if lines or earlier else f"{one_line(path)} sets nothing.")
    for line in lines:
        if earlier is None or line in earlier:
            show(" ", line)
    if earlier is not None:
        changes = [("-", line) for line in earlier if line not in lines]
        changes += [("+", line) for line in lines if line not in earlier]
        output.result(
            "Changed since you last trusted it:" if changes else "Only its comments or order changed."
        )
        for mark, line in changes:
            show(mark, line)
    sys.stdout.flush()
