"""A sample of scripts/sweep."""

import pytest

from tests.sweep import Sweep


@pytest.fixture(scope="module")
def sweep(module_sbx):
    return Sweep(module_sbx)


@pytest.mark.parametrize(
    ("operation", "fault", "step"),
    [
        pytest.param("create", "SIGKILL", 14, marks=pytest.mark.slow),
        pytest.param("snapshot", "SIGHUP", 2, marks=pytest.mark.slow),
        ("rollback", "SIGINT", 5),
        pytest.param("fork", "SIGINT", 6, marks=pytest.mark.slow),
        pytest.param("fork", "SIGKILL", 8, marks=pytest.mark.slow),
        pytest.param("undo", "SIGKILL", 1, marks=pytest.mark.slow),
        pytest.param("prune", "SIGKILL", 1, marks=pytest.mark.slow),
        ("rename", "SIGKILL", 1),
        ("cp_in", "SIGINT", 1),
        ("cp_out", "SIGKILL", 2),
        ("pull", "SIGKILL", 8),
        pytest.param("pull", "SIGHUP", 8, marks=pytest.mark.slow),
        ("push", "SIGHUP", 3),
    ],
)
def test_an_interruption_loses_nothing(sweep, operation, fault, step):
    assert sweep.interrupt(operation, fault, step)
