"""Running the checks in a temporary sandbox."""

import os
import shutil
from collections.abc import Iterator, Sequence

from sbx import events
from sbx.config.settings import load_settings
from sbx.errors import UsageError
from sbx.image.store import DEFAULT
from sbx.provision.reconcile import builder
from sbx.provision.steps.machine import ensure_image
from sbx.state import files, paths
from sbx.verify.check import Check, CheckResult, name_of, run_check
from sbx.verify.isolation import isolate
from sbx.verify.promises import PROMISES
from sbx.verify.testbed import NAME, Testbed, use_temporary_home


def chosen(names: Sequence[str]) -> dict[Check, str]:
    known = list(map(name_of, PROMISES))
    for name in names:
        if name not in known:
            raise UsageError(f"there is no check {name!r}", f"there are: {', '.join(known)}")
    return {check: promise for check, promise in PROMISES.items() if not names or name_of(check) in names}


def run(checks: dict[Check, str]) -> Iterator[CheckResult]:
    """This takes away the process's network and environment for good."""
    settings, folder = load_settings(), paths.data_dir().resolve() / NAME
    ensure_image(DEFAULT)  # while there is a network
    with files.locked(folder.with_suffix(".lock"), lambda: events.notice("Waiting for another `sbx verify`")):
        # A run that was killed leaves this behind. Its machine ends by itself.
        shutil.rmtree(folder, ignore_errors=True)
        try:
            isolate(paths.private(folder))
            use_temporary_home(folder)
            testbed = Testbed(folder, settings)
            os.chdir(testbed.project)
            with builder(testbed.options, NAME) as testbed.sandbox:
                for check, promise in checks.items():
                    yield run_check(check, promise, testbed)
        finally:
            shutil.rmtree(folder, ignore_errors=True)
