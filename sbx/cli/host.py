"""`doctor` and `verify`."""

from typing import Annotated

import typer

from sbx import api
from sbx.cli import flags, output
from sbx.cli.flags import Json

app = typer.Typer()


@app.command(epilog="Example: sbx doctor --full")
def doctor(
    quick: Annotated[bool, typer.Option("--quick", help="Start no sandbox.")] = False,
    full: Annotated[
        bool,
        typer.Option("--full", help="Also test suspend, resume, fork and verify, and write a bug report."),
    ] = False,
    as_json: Json = False,
) -> int:
    """Check that sbx works on this host, and suggest fixes.

    It starts a temporary sandbox, unless you pass --quick.
    """
    if quick and full:
        raise api.UsageError("--quick and --full do not go together", "pass one of them")
    report = api.host.full_report() if full else None
    found = report.checks if report else api.host.doctor(quick=quick)
    if as_json:
        output.as_json(found)
    for each in () if as_json else found:
        output.result(f"{each.status:<8} {each.check:<13} {each.detail}")
        if each.hint:
            output.result(f"{'':<22} hint: {each.hint}")
    if report:
        output.notice(f"To report a bug, attach {api.host.save_report(report)}")
    return int(any(each.status == "failed" for each in found))


@app.command(epilog="Example: sbx verify --json")
def verify(
    checks: Annotated[flags.Many, typer.Argument(metavar="CHECK", help="Only these checks.")] = None,
    as_json: Json = False,
) -> None:
    """Test that a sandbox is isolated on this host.

    It tries to escape from a temporary sandbox as root, and checks the result from the host. It uses its own
    files, secret and servers, and none of yours.
    """
    results = api.host.verify(checks or [])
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
        raise api.SbxError(
            f"{len(unmet)} of {len(results)} checks did not pass",
            f"do not rely on these promises on this host; `sbx verify {' '.join(unmet)}` tries them again",
        )
    output.notice(f"All {len(results)} checks passed.")
