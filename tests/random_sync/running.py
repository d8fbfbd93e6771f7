"""Running seeds, each in a process of its own."""

import json
import os
import select
import shutil
import signal
import tempfile
import traceback
from pathlib import Path
from typing import NamedTuple

from tests.random_sync.forking import Child
from tests.random_sync.ledger import Ledger
from tests.random_sync.local import EngineError
from tests.random_sync.play import Play


class Outcome(NamedTuple):
    seed: int
    failures: list
    log: list
    # Where its folders were kept.
    kept: str | None


def _give_up(number, frame):
    raise EngineError("the seed ran out of time")


def _play(seed, driver_type, templates, keep):
    top, ledger = Path(tempfile.mkdtemp(prefix=f"sbx-seed-{seed}-", dir=templates[0].parents[1])), Ledger()
    driver = driver_type(top, ledger)
    os.environ.clear()
    os.environ.update(driver.env)
    signal.signal(signal.SIGALRM, _give_up)
    signal.alarm(driver.TIME_LIMIT)
    try:
        Play(seed, driver, ledger).run(templates)
    except EngineError as error:
        ledger.fail("engine", str(error))
    except Exception:
        ledger.fail("harness", traceback.format_exc())
    finally:
        signal.alarm(0)
        keep = keep and bool(ledger.failures)
        driver.close(keep)
        if not keep or driver.top != top:
            shutil.rmtree(top, ignore_errors=True)
    return Outcome(seed, ledger.failures, ledger.log, str(driver.top) if keep else None)


def outcomes(seeds, jobs, driver_type, templates, keep):
    """In the order in which they end."""
    waiting, running = list(reversed(seeds)), {}

    def start(seed):
        report = templates[0].parent / f"{len(waiting)}.json"
        child = Child(lambda: report.write_text(json.dumps(_play(seed, driver_type, templates, keep))))
        running[child.handle] = child, seed, report

    try:
        while waiting or running:
            while waiting and len(running) < jobs:
                start(waiting.pop())
            for handle in select.select(list(running), [], [])[0]:
                child, seed, report = running.pop(handle)
                child.end()
                if report.exists():
                    yield Outcome(*json.loads(report.read_text()))
                    report.unlink()
                else:
                    yield Outcome(seed, [("harness", "its process died")], [], None)
    finally:
        for child, _, _ in running.values():
            child.kill(signal.SIGINT)  # so that it ends its own children
        for child, _, _ in running.values():
            child.has_ended(60)
            child.end()
