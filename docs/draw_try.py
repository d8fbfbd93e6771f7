"""Makes try.svg from real runs of Claude Code and Codex in real guests. Only the models are stand-ins.

From the top of the checkout: .venv/bin/python -m docs.draw_try
"""

from pathlib import Path

from docs.draw_run import draw_session
from tests.support import models
from tests.support.cli import CACHE, Sbx
from tests.support.trials import FOUR_WAYS, with_pytest, world_of

TRY = (
    "sbx try -n 2 --agent claude --agent codex --check 'pytest -q' --timeout 4m 'Fix the failing date tests'"
)
COMMANDS = (TRY, "sbx try diff 1", "sbx try accept 1 --branch fix-dates </dev/null")


def main():
    sbx = Sbx(CACHE)
    try:
        with world_of(sbx) as world:
            with_pytest(sbx)
            for model in world.models:
                model.script = [models.shell(FOUR_WAYS)]
            title = "sbx try: real agents in real sandboxes, with scripted models"
            picture = draw_session(sbx, COMMANDS, title, timeout=2000)
        Path(__file__).with_name("try.svg").write_text(picture)
    finally:
        sbx.destroy()


if __name__ == "__main__":
    main()
