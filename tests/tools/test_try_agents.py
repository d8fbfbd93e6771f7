"""`sbx try` with real agents. tests/vm has the rest, with a shell for an agent."""

import pytest

from tests.support import models
from tests.support.trials import FIXED, FOUR_WAYS, KEY, with_pytest, world_of


@pytest.mark.timeout(2400)
def test_of_four_attempts_only_the_one_that_fixes_the_bug_passes(sbx):
    with world_of(sbx) as world:
        with_pytest(sbx)
        for model in world.models:
            model.script = [models.shell(FOUR_WAYS)]
        before = sbx.git("status", "--porcelain"), sbx.git("rev-parse", "HEAD")
        agents = ("--agent", "claude", "--agent", "codex", "-n", 2, "-j", 2)
        trial = sbx.json(
            "try", *agents, "--check", "pytest -q", "--timeout", "3m", "Fix the tests", timeout=2300
        )
        fixes, deletes, fakes, hangs = trial["attempts"]
        assert [each["check"] for each in trial["attempts"]] == ["passed", "failed", "failed", None]
        assert deletes["result"]["protected"] == ["tests/test_dates.py"] and fakes["result"]["added"] == 1
        assert hangs["ending"] == "timeout"
        assert fixes["tokens"] >= 30 and deletes["tokens"] >= 30
        assert [each.keys for each in world.models] == [{KEY}, {KEY[::-1]}]

        (action,) = sbx.json("try", "show", 1)["actions"]
        accepted = sbx.json("try", "accept", 1, "--send", action["digest"])
        assert sbx.git("rev-parse", accepted["branch"]) == fixes["result"]["commit"]
        assert sbx.git("show", f"{accepted['branch']}:dates.py") == FIXED.strip()
        assert (sbx.git("status", "--porcelain"), sbx.git("rev-parse", "HEAD")) == before
        assert (world.served(), len(world.pushes)) == (["main", "won"], 1)
