"""The time to Claude Code's prompt: a task on a prepared project, and a worktree with its own set-up."""

import json
import time

from tests.support import models
from tests.support.cli import CACHE, Sbx
from tests.support.screen import Window
from tests.support.upstream import Internet

ROUNDS = 3
PACKAGES = {
    "express": "4.21.2",
    "react": "18.3.1",
    "react-dom": "18.3.1",
    "vite": "5.4.11",
    "eslint": "9.17.0",
}
FILES = {
    ".gitignore": "node_modules\n.venv\n",
    "package.json": json.dumps({"private": True, "dependencies": PACKAGES}),
    "requirements.txt": "flask==3.1.0\nsqlalchemy==2.0.36\npytest==8.3.4\n",
    "sbx.toml": """\
memory = "1G"
setup = ["npm install --no-package-lock --no-audit", "uv venv && uv pip install -r requirements.txt"]
start = "python3 -m http.server 8000 &"
""",
} | {
    f"src/part{number // 20}/file{number}.js": f"export const n = {number};\n" * 100 for number in range(500)
}


def to_prompt(sbx, *args):
    began = time.perf_counter()
    with Window(sbx.terminal("run", "claude", *args, dimensions=(40, 120))) as window:
        window.wait("bypass permissions on", timeout=3000)
        return time.perf_counter() - began


def measure(report):
    sbx, tasks = Sbx(CACHE), []
    try:
        with Internet(sbx.top / "internet") as internet:
            models.Anthropic(internet)
            sbx.configure(internet.config())
            sbx.env["ANTHROPIC_API_KEY"] = "made-up-key-0123456789abcdef0123"
            for name, text in FILES.items():
                (sbx.project / name).parent.mkdir(parents=True, exist_ok=True)
                (sbx.project / name).write_text(text)
            sbx.init_repository()
            sbx("trust", "--yes")
            sbx("create", "claude", timeout=3000)
            sbx("stop")
            for number in range(ROUNDS):
                tasks.append(to_prompt(sbx, "--task", f"task{number}"))
                sbx("task", "rm", "--force", f"task{number}")
            # Last, since it drops the saved set-up.
            sbx.git("worktree", "add", "-q", str(other := sbx.top / "other"))
            main, sbx.project = sbx.project, other
            own = to_prompt(sbx, "--no-cache")
            sbx.project = main
        report.compare(
            "A task, to its agent's prompt", tasks, "a worktree with its own set-up", [own], target=0.2
        )
    finally:
        sbx.destroy()
