"""Claude Code works on a real project through twenty prompts, while the user works on it too."""

import contextlib
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import models
from tests.support.cli import wait_for
from tests.support.screen import Window
from tests.support.upstream import Internet

PROMPTS = range(1, 21)
RECIPES = "more_itertools/recipes.py"
# The user stages and commits during these. "testing" and "staging" are what the agent is about to do then.
COMMITS = {2: "testing", 5: "staging", 8: "testing", 11: "staging", 14: "staging", 17: "testing"}
# They run `git gc` during these, and rebase after those.
COLLECTS, REBASES = (4, 9, 15, 19), (7, 13, 18)

# Two gits that change one repository at once may find it locked, with or without a sandbox.
COMMIT = """
patiently() { for _ in $(seq 50); do "$@" && return; echo "refused: $*"; sleep 0.2; done; false; }
commit() {
    for file in "${@:2}"; do echo "staged $(git hash-object "$file") $file"; done
    patiently git add "${@:2}" && patiently git -c core.abbrev=40 commit -m "$1"
}
"""
WORK = """
sed -i '/^def {name}(/i # Reviewed in step {n}.' {recipes}
cat >tests/test_step_{n}.py <<END
import unittest
from more_itertools import recipes

class Step(unittest.TestCase):
    def test_it_is_documented(self):
        self.assertTrue(recipes.{name}.__doc__)
END
echo testing {n} >progress
python3 -m unittest tests.test_step_{n} tests.test_recipes.TakeTests 2>&1
echo staging {n} >>progress
commit 'Step {n}' {recipes} tests/test_step_{n}.py 2>&1
git status --short >/dev/null && git log -1 >/dev/null && echo 'git is fine'
"""
UPSTREAM = """git worktree add -q ../upstream upstream; cd ../upstream
echo {n} >docs/upstream_{n}.rst; commit 'Upstream {n}' docs/upstream_{n}.rst"""
REBASE = "git worktree remove ../upstream; patiently git rebase -q --autostash upstream"


class User:
    def __init__(self, sbx):
        self.sbx, self.polls = sbx, 0
        # Their editor's poll would otherwise lock out their own commands, which is none of sbx's doing.
        self._turn = threading.Lock()

    def __call__(self, script):
        with self._turn:
            argv = ["bash", "-ec", COMMIT + script]
            done = subprocess.run(
                argv, cwd=self.sbx.project, env=self.sbx.env, capture_output=True, text=True
            )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    @contextlib.contextmanager
    def polling(self):
        def poll():
            while not ended.wait(2):
                self("git status")
                self.polls += 1

        ended = threading.Event()
        with ThreadPoolExecutor() as pool:
            polled = pool.submit(poll)
            try:
                yield
            finally:
                ended.set()
            polled.result()


@pytest.fixture
def user(sbx):
    download = ["download", "-q", "--no-binary", "more-itertools", "--no-deps", "more-itertools==10.5.0"]
    subprocess.run([sys.executable, "-m", "pip", *download], cwd=sbx.top, check=True)
    made = User(sbx)
    made("""tar -xf ../more*.tar.gz --strip-components 1 --no-same-owner
    git init -q; git add .; git commit -qm Start; git branch upstream""")
    return made


def check_commit(sbx, output):
    """It changes exactly the files that its author staged, to what they held. Returns its subject."""
    commit, subject = re.search(r"^\[\S+ (\w{40})\] (.*)", output, re.MULTILINE).groups()
    staged = {path: blob for blob, path in re.findall(r"^staged (\w+) (.*)", output, re.MULTILINE)}
    wait_for(lambda: commit in sbx.git("rev-list", "--branches"))
    changes = map(str.split, sbx.git("diff-tree", "-r", "--no-commit-id", commit).splitlines())
    assert {each[5]: each[3] for each in changes} == staged, output
    return subject


def converse(sbx, user, model, window):
    """Returns the subjects of both sides' commits."""
    names = re.findall(r"^def ([a-z]\w+)\(", (sbx.project / RECIPES).read_text(), re.MULTILINE)
    progress, subjects = sbx.project / "progress", []
    for n in PROMPTS:
        model.script.append(models.shell(COMMIT + WORK.format(n=n, name=names[n], recipes=RECIPES)))
        model.answer = f"Finished step {n}."
        window.submit(f"Review function number {n}, test it and commit")
        moment = f"{COMMITS.get(n, 'testing')} {n}\n"
        wait_for(lambda moment=moment: window.read(0.01) and moment in progress.read_text(), 240, every=0)
        user(f"echo 'Note {n}' >>README.rst")
        outputs = [user(f"commit 'Notes {n}' README.rst")] if n in COMMITS else []
        if n in COLLECTS:
            user("git gc -q")
        window.wait(re.escape(model.answer))
        result = model.results[n - 1]
        assert "\nOK\n" in result and "git is fine" in result, result
        assert n in COMMITS or "refused" not in result, result
        subjects += [check_commit(sbx, each) for each in (*outputs, result)]
        if n in REBASES:
            subjects.append(check_commit(sbx, user(UPSTREAM.format(n=n))))
            user(REBASE)
    return subjects


@pytest.mark.timeout(2400)
def test_no_commit_is_harmed_and_one_prompt_can_be_taken_back(sbx, user):
    (sbx.project / "progress").touch()
    with Internet(sbx.top / "internet") as internet:
        model = models.Anthropic(internet)
        sbx.configure(internet.config())
        sbx.env["ANTHROPIC_API_KEY"] = "made-up-key-for-a-long-conversation"
        sbx("create", "--preset", "locked")
        with user.polling(), Window(sbx.terminal("run", "claude", dimensions=(40, 120))) as window:
            window.wait("bypass permissions on", 900)
            subjects = converse(sbx, user, model, window)
            window.submit("/exit")
            assert window.finish() == 0
    assert user.polls

    history = "git fsck --no-dangling; git log --branches --format=%s"
    assert set(user(history).splitlines()) == set(sbx.sh(history).splitlines()) == {"Start", *subjects}
    turns = sbx.json("undo", "--list")[::-1]
    assert [(each["prompt"], {x for x in each["files"] if not x.startswith(".git/")}) for each in turns] == [
        (n, {RECIPES, "progress", f"tests/test_step_{n}.py"}) for n in PROMPTS
    ]

    state = "git for-each-ref refs/heads; cat README.rst; ls docs/*.rst tests/*.py | LC_ALL=C sort"
    before, recipes = user(state).strip(), (sbx.project / RECIPES).read_text()
    assert all(f"# Reviewed in step {n}.\n" in recipes and f"Note {n}\n" in before for n in PROMPTS)
    assert sbx.json("undo", "--turn", turns[2]["number"])["merged"] == [RECIPES]
    assert user(state).strip() == sbx.sh(state) == before.replace("tests/test_step_3.py\n", "")
    expected = recipes.replace("# Reviewed in step 3.\n", "")
    assert user(f"cat {RECIPES}") == expected and sbx.sh(f"cat {RECIPES}") == expected.strip()
