"""sbx verify"""

import os
import shutil
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from sbx.cli import output
from sbx.cli.common import Json
from sbx.errors import SbxError, UsageError
from sbx.state import files, paths

if TYPE_CHECKING:
    from sbx.verify.check import Check, CheckResult

app = typer.Typer()


@app.command(epilog="Example: sbx verify --json")
def verify(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="[CHECK]...", help="Only these checks.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Try to cross the boundary, as root in a throwaway sandbox, and run_check by what the host sees.

    It uses files, a secret and servers of its own, and none of your sandboxes, rules or secrets.
    """
    checks = _chosen(names or [])
    results = []
    for number, result in enumerate(_run(checks), 1):
        results.append(result)
        if output.can_prompt():
            output.notice(f"[{number}/{len(checks)}] {result.check}: {result.verdict}")
    if as_json:
        output.as_json([result._asdict() for result in results])
    else:
        output.table(("CHECK", "VERDICT", "PROMISE"), map(_row, results))
    if unmet := [result.check for result in results if result.verdict != "pass"]:
        raise SbxError(
            f"{len(unmet)} of {len(results)} checks did not pass",
            f"do not rely on these promises on this host; `sbx verify {' '.join(unmet)}` tries them again",
        )
    output.notice(f"All {len(results)} checks passed.")


def _row(result: "CheckResult") -> tuple[str, str, str]:
    if result.verdict == "pass":
        return result.check, result.verdict, result.promise
    return result.check, result.verdict.upper(), f"{result.promise}: {result.detail}"


def _chosen(names: list[str]) -> "dict[Check, str]":
    from sbx.verify.check import name_of
    from sbx.verify.promises import PROMISES

    known = list(map(name_of, PROMISES))
    for name in names:
        if name not in known:
            raise UsageError(f"there is no check {name!r}", f"there are: {', '.join(known)}")
    return {check: promise for check, promise in PROMISES.items() if not names or name_of(check) in names}


def _run(checks: "dict[Check, str]") -> "Iterator[CheckResult]":
    from sbx.cli import creation
    from sbx.config.settings import load_settings
    from sbx.image.store import DEFAULT
    from sbx.verify.check import run_check
    from sbx.verify.isolation import isolate
    from sbx.verify.testbed import NAME, Testbed, use_temporary_home

    settings, folder = load_settings(), paths.data_dir().resolve() / NAME
    creation.ensure_image(DEFAULT)  # while there is a network
    with files.locked(folder.with_suffix(".lock"), lambda: output.notice("Waiting for another `sbx verify`")):
        # A run that was killed leaves this behind. Its machine ends by itself.
        shutil.rmtree(folder, ignore_errors=True)
        try:
            isolate(paths.private(folder))
            use_temporary_home(folder)
            testbed = Testbed(folder, settings)
            os.chdir(testbed.project)
            with creation.throwaway(testbed.options, NAME) as testbed.sandbox:
                for check, promise in checks.items():
                    yield run_check(check, promise, testbed)
        finally:
            shutil.rmtree(folder, ignore_errors=True)
