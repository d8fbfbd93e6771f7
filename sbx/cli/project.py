"""`init` and `trust`: the project's sbx.toml."""

import contextlib
import os
import sys
from typing import Annotated

import typer

from sbx import api
from sbx.base.errors import SbxError
from sbx.base.text import one_line
from sbx.cli import flags, output
from sbx.cli.flags import Only, Yes

app = typer.Typer()


@app.command(epilog="Example: sbx init claude")
def init(
    agent: Annotated[
        str | None,
        typer.Argument(
            metavar="AGENT", help="The project's default agent.", autocompletion=flags.agent_names
        ),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Overwrite an existing sbx.toml.")] = False,
) -> None:
    """Write an sbx.toml that suits this project."""
    path = api.project.init(agent, force=force)
    output.notice(f"Wrote {path}. Edit it as you like; `sbx trust` then puts it into effect.")


@app.command(epilog="Example: sbx trust")
def trust(
    name: Only = None,
    yes: Yes = False,
    revoke: Annotated[
        bool, typer.Option("--revoke", help="Stop using the file, and take back what it granted.")
    ] = False,
) -> None:
    """Review what sbx.toml grants, and put it into effect.

    The repository and the agent can both edit that file, so sbx uses only the copy that you last trusted.
    With NAME, it is the file of that sandbox's project. It applies to all the sandboxes of the project.
    """
    if name:
        os.chdir(api.undo.project_of(name))
    if revoke:
        output.notice(f"{api.project.revoke()} has no effect now.")
        return
    review = api.project.review()
    _show(review)
    if not review.is_trusted:
        output.confirm("Trust this file?", answered=yes)
    api.project.trust(review)
    output.notice("It is already trusted." if review.is_trusted else "Trusted.")


def offer_trust() -> None:
    """Whatever the answer, the caller goes on. It warns if the file is still untrusted."""
    try:
        review = api.project.review()
    except SbxError as error:
        output.warn(f"{error.message}; {error.hint}")
        return
    with contextlib.redirect_stdout(sys.stderr):
        _show(review)
    if output.agrees("Trust this file?"):
        api.project.trust(review)


def _show(review: "api.project.ProjectReview") -> None:
    path, lines, earlier = str(review.path), review.effects, review.earlier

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
    if review.opens:
        output.result("On the network, this newly opens:")
    for line in review.opens:
        show(" ", line)
    sys.stdout.flush()
