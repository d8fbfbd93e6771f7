"""Makes top.svg from real tasks of Claude Code in real guests. Only the model is a stand-in.

From the top of the checkout: .venv/bin/python -m docs.draw_top
"""

from pathlib import Path

from docs.draw_run import draw
from tests.support import models
from tests.support.cli import CACHE, Sbx, wait_for
from tests.support.screen import Window
from tests.support.upstream import Internet

ROWS, COLUMNS = 24, 100
SERVE = "setsid -f python3 -m http.server 3000 >/dev/null 2>&1"
COMMIT = "git add . && git commit -qm Work"
# Each task's name and prompt, what its agent runs and answers, and the agent's own arguments.
TASKS = (
    (
        "dates",
        "Fix the failing date tests",
        f"seq 20 > dates.py; seq 31 > test_dates.py; {COMMIT}",
        "Weeks were counted as five days. All tests pass now.",
        ["--", "-p"],
    ),
    (
        "login",
        "Add a login page",
        f"seq 148 > login.html; {COMMIT}; curl -s https://fonts.example.com; {SERVE}; sleep 10",
        "The page is up. Should it also offer single sign-on?",
        [],
    ),
    (
        "billing",
        "Charge cards at checkout",
        f"seq 86 > billing.py; {SERVE}; curl -d amount=100 https://pay.example.com/v1/charges",
        "The payment went through.",
        [],
    ),
)


def is_at_rest(sbx, name):
    return any(it["name"] == name and it["state"] in ("waiting", "done") for it in sbx.json("task", "ls"))


def main():
    sbx = Sbx(CACHE)
    try:
        (sbx.project / "dates.py").write_text("".join(f"{number}\n" for number in range(8, 28)))
        sbx.init_repository()
        with Internet(sbx.top / "internet") as internet:
            model = models.Anthropic(internet)
            sbx.configure(internet.config())
            sbx("secret", "set", "anthropic", input="made-up-key-for-the-picture")
            sbx("policy", "allow", "--global", "pay.example.com", "--ask")
            for name, prompt, command, model.answer, arguments in TASKS:
                model.script, model.results = [models.shell(command)], []
                sbx(
                    "task",
                    "new",
                    name,
                    prompt,
                    "--agent",
                    "claude",
                    "--cpus",
                    1,
                    "--memory",
                    "1G",
                    *arguments,
                )
                if name != TASKS[-1][0]:
                    wait_for(lambda: model.results and is_at_rest(sbx, name), timeout=900, every=5)  # noqa: B023
                    sbx("suspend", f"shop-{name}")
            wait_for(lambda: "pay.example.com" in sbx("approve").stdout, timeout=900, every=5)
            with Window(sbx.terminal("top", dimensions=(ROWS, COLUMNS))) as window:
                window.wait(r"\A(?=[\s\S]*\+86)(?=[\s\S]*\+148)(?=[\s\S]*\+38)(?=[\s\S]*3000\.billing)")
                window.child.send("jj")
                window.wait(r"^>! login[\s\S]*l land")
                print(window.text)
                picture = draw(
                    window.screen, ROWS, "sbx top: real agents in real sandboxes, with a scripted model"
                )
        Path(__file__).with_name("top.svg").write_text(picture)
    finally:
        sbx.destroy()


if __name__ == "__main__":
    main()
