"""Running the checks in a temporary sandbox."""

import os
from collections.abc import Generator, Sequence
from typing import Any

from sbx import events
from sbx.config.settings import load_settings
from sbx.errors import SbxError, UsageError
from sbx.provision.reconcile import builder
from sbx.verify import child, installation
from sbx.verify.check import Check, CheckResult, name_of, run_check
from sbx.verify.isolation import isolate
from sbx.verify.promises import PROMISES
from sbx.verify.testbed import NAME, Testbed


def chosen(names: Sequence[str]) -> dict[Check, str]:
    known = list(map(name_of, PROMISES))
    for name in names:
        if name not in known:
            raise UsageError(f"there is no check {name!r}", f"there are: {', '.join(known)}")
    return {check: promise for check, promise in PROMISES.items() if not names or name_of(check) in names}


def in_child(names: Sequence[str]) -> list[CheckResult]:
    total, results = len(chosen(names)), list[CheckResult]()

    def take(values: list[Any]) -> None:
        results.append(result := CheckResult(*values))
        events.emit(events.Event("progress", f"[{len(results)}/{total}] {result.check}: {result.verdict}"))

    child.run("sbx.verify", names, take)
    if len(results) != total:
        raise SbxError(f"only {len(results)} of {total} checks ran", "`sbx doctor` checks this host")
    return results


def run(checks: dict[Check, str]) -> Generator[CheckResult, None, None]:
    """This takes away the process's network and environment for good."""
    settings = load_settings()
    with installation.temporary(NAME, shares_cache=True) as folder:
        isolate(folder)
        testbed = Testbed(folder, settings)
        os.chdir(testbed.project)
        with builder(testbed.options, NAME) as testbed.sandbox:
            for check, promise in checks.items():
                yield run_check(check, promise, testbed)
