"""A sample of scripts/sweep."""

import pytest

from tests.sweep import Sweep


@pytest.fixture(scope="module")
def sweep(module_sbx):
    return Sweep(module_sbx)


@pytest.mark.parametrize(
    ("operation", "fault", "step"),
    [
        ("create", "SIGKILL", 14),
        ("snapshot", "SIGHUP", 2),
        ("rollback", "SIGINT", 5),
        ("fork", "SIGINT", 6),
        ("fork", "SIGKILL", 8),
        ("undo", "SIGKILL", 1),
        ("prune", "SIGKILL", 1),
        ("rename", "SIGKILL", 1),
        ("cp_in", "SIGINT", 1),
        ("cp_out", "SIGKILL", 2),
        ("pull", "SIGKILL", 8),
        ("pull", "SIGHUP", 8),
        ("push", "SIGHUP", 3),
    ],
)
def test_an_interruption_loses_nothing(sweep, operation, fault, step):
    assert sweep.interrupt(operation, fault, step)
