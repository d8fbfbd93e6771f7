"""A project with a bug, a git server to push to, and a model that follows one script for each attempt."""

import contextlib
import json
import threading
from types import SimpleNamespace

from tests.support import models
from tests.support.servers import git_backend
from tests.support.upstream import Internet

KEY = "made-up-key-0123456789abcdef0123"
TOKEN = "made-up-token-0123456789abcdef"
BUG, FIXED = "def days(weeks):\n    return weeks * 6\n", "def days(weeks):\n    return weeks * 7\n"
TEST = "from dates import days\n\n\ndef test_a_week():\n    assert days(1) == 7\n"
FIX = "sed -i s/6/7/ dates.py"
PUSH = "git commit -qam Fix; git push -q https://git.example.test/shop.git HEAD:refs/heads/{}"


def by_attempt(*scripts):
    """One shell command that runs the Nth of these in attempt N."""
    cases = "".join(f"*-{number}) {script};; " for number, script in enumerate(scripts, 1))
    return f"case $(hostname) in {cases}esac"


FOUR_WAYS = by_attempt(
    f"{FIX}; {PUSH.format('won')}",
    f"git rm -q tests/test_dates.py; {PUSH.format('lost')}",
    "echo '#!/bin/sh' >$(command -v pytest); pytest && echo >>dates.py",
    "pkill -STOP codex",
)


def with_pytest(sbx):
    (sbx.project / "sbx.toml").write_text('setup = ["pip install -q --no-warn-script-location pytest"]\n')
    sbx("trust", "--yes")
    sbx.git("add", ".")
    sbx.git("commit", "-qm", "Install pytest")


@contextlib.contextmanager
def world_of(sbx):
    sbx.init_repository()
    (sbx.project / "tests").mkdir()
    files = {
        "dates.py": BUG,
        "tests/test_dates.py": TEST,
        "tests/test_other.py": "def test_other():\n    pass\n",
    }
    for name, text in (files | {".gitignore": "__pycache__\n.pytest_cache\n", "conftest.py": ""}).items():
        (sbx.project / name).write_text(text)
    sbx.git("add", ".")
    sbx.git("commit", "-qm", "Count days")
    sbx.git("clone", "-q", "--bare", ".", sbx.top / "served/shop.git")
    world = SimpleNamespace(sbx=sbx, pushes=[], may_answer=threading.Event())
    world.may_answer.set()
    backend = git_backend(sbx.top / "served")

    def serve_git(request):
        reply = backend(request)
        if request.path.endswith("/git-receive-pack"):
            world.pushes.append(request)
            world.may_answer.wait(120)
        return reply

    with Internet(sbx.top / "internet") as internet:
        internet.serve("git.example.test", serve_git)
        world.api = internet.serve("api.example.test")
        world.models = [models.Anthropic(internet), models.OpenAI(internet)]
        sbx.configure(f'allow = ["git.example.test", "api.example.test"]\n{internet.config()}')
        sbx.env |= {"ANTHROPIC_API_KEY": KEY, "OPENAI_API_KEY": KEY[::-1]}
        sbx("secret", "set", "api", "--host", "api.example.test", "--var", "API_KEY", input=TOKEN)
        world.served = lambda: sbx.git(
            "branch", "--format=%(refname:short)", cwd=sbx.top / "served/shop.git"
        ).split()
        try:
            yield world
        finally:
            world.may_answer.set()
            for trial in json.loads(sbx("try", "ls", "--all", "--json").stdout):
                sbx("try", "discard", "--yes", "--trial", trial["id"])
