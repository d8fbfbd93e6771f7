"""Makes top.svg from real tasks in real guests. Their agent is `shell`, which runs its prompt.

From the top of the checkout: .venv/bin/python -m docs.draw_top
"""

from pathlib import Path

from docs.draw_run import draw
from tests.support.cli import CACHE, Sbx
from tests.support.screen import Window

ROWS, COLUMNS = 22, 100
SERVE = "(python3 -m http.server 3000 >/dev/null 2>&1 &)"
COMMIT = "git add . && git commit -qm Work"
# For each task: its script, and what its two lines on the screen then show.
TASKS = {
    "fix-dates": (
        f"seq 20 >dates.py; seq 31 >test_dates.py; {COMMIT}; echo 'Weeks now have seven days.'",
        r"done .*\+44",
    ),
    "login": (
        f"seq 148 >login.html; {COMMIT}; curl -so/dev/null https://fonts.test; {SERVE};"
        " read -ep 'The page is up. Add single sign-on too? '",
        r"waiting .*\+148.*\n.*sign-on.*http",
    ),
    "billing": (
        f"seq 86 >billing.py; {SERVE}; echo 'Sending a test payment';"
        " while :; do curl -so/dev/null -d amount=100 https://pay.test/v1/charges; done",
        r"\+86 .* 1\n.*http",
    ),
}


def main():
    sbx = Sbx(CACHE)
    try:
        (sbx.project / "dates.py").write_text("".join(f"{number}\n" for number in range(14, 28)))
        sbx.init_repository()
        sbx.configure('cpus = 1\nmemory = "1G"\nagent = "shell"\n')
        sbx("policy", "allow", "--global", "pay.test", "--ask")
        with Window(sbx.terminal("top", dimensions=(ROWS, COLUMNS))) as window:
            for name, (script, shown) in TASKS.items():
                with sbx.popen("task", "new", name, script):
                    window.wait(rf"^ . {name} .*{shown}", timeout=1000)
                if name != "billing":  # one machine at a time
                    sbx("suspend", f"shop-{name}")
            window.child.send("jjjj")
            window.wait(r"^>! .*POST[\s\S]*o allow once")
            print(window.text)
            title = "sbx top: three real tasks of the shell agent, and a request that waits for approval"
            Path(__file__).with_name("top.svg").write_text(draw(window.screen, ROWS, title))
    finally:
        sbx.destroy()


if __name__ == "__main__":
    main()
