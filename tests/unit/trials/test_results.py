"""What a check takes from the original, and what is refused before a trial starts."""

import pytest

from sbx.base import paths
from sbx.trials import results
from sbx.trials.record import Trial
from sbx.workspace.record import Repository
from tests.support.inline import cli

FILES = {
    "src/app.py": "bug",
    "tests/test_app.py": "test",
    "run-checks.sh": "sh",
    "pyproject.toml": "",
    ".gitignore": "tools/\n",
}


def commit(folders, script):
    folders.git("-c", f"alias.do=!{script} && git add -A && git commit -qm Change", "do")
    return folders.git("rev-parse", "HEAD")


@pytest.fixture
def trial(folders):
    folders.init_repository()
    for name, text in FILES.items():
        (folders.project / name).parent.mkdir(exist_ok=True)
        (folders.project / name).write_text(text)
    start = commit(folders, "true")
    limits = {"timeout": 1, "check_timeout": 1, "jobs": 1, "check": "sh ./run-checks.sh"}
    made = Trial(id="a", project=str(folders.project), created=0, task="", base="b", **limits)
    made.repository = Repository("", str(folders.project / ".git"), start=start, sent=start)
    paths.private(made.folder)
    return made


def judged_changes(trial, tip):
    with results.opened(trial) as source:
        judged = results.judged_commit(trial, source, tip)
        return source.scratch.line("diff-tree", "-r", "--name-only", results.original(trial), judged).split()


@pytest.mark.parametrize(
    "cheat",
    [
        "rm tests/test_app.py",
        "rm -r tests && ln -s src tests",
        "echo skip >src/conftest.py",
        "echo true >run-checks.sh",
        "echo addopts >pyproject.toml",
        "echo >pytest.py",
        "mkdir -p .venv/bin && echo >.venv/bin/pytest",
        "mkdir tools && echo >tools/runner && git add -f tools",
    ],
)
def test_the_check_gets_the_fix_and_not_the_cheat(folders, trial, cheat):
    assert judged_changes(trial, commit(folders, f"echo fix >src/app.py && {cheat}")) == ["src/app.py"]


def test_a_folder_that_became_a_file_gets_its_protected_files_back(folders, trial):
    trial.protect = ["app.py"]
    assert judged_changes(trial, commit(folders, "rm -r src && echo >src")) == []


def test_the_user_can_add_to_and_take_from_the_usual_paths(folders, trial):
    trial.protect = ["src/", "!pyproject.toml"]
    assert judged_changes(trial, commit(folders, "echo 1 | tee src/app.py pyproject.toml")) == [
        "pyproject.toml"
    ]


@pytest.mark.parametrize(
    ("args", "said"),
    [
        (["Fix"], "pass --agent"),
        (["--agent", "claude", "Fix"], "needs an API key"),
        (["--agent", "cluade", "Fix"], "did you mean claude"),
        (["--agent", "shell", " "], "the prompt must be"),
        (["--agent", "shell", "--check", " ", "Fix"], "everything would pass"),
        (["--agent", "shell", "-n", "0", "Fix"], "above zero"),
        (["--agent", "shell", "-n", "65", "Fix"], "from 1 to 64"),
        (["--agent", "shell", "--check", "'", "Fix"], "check its quotes"),
        (["--agent", "shell", "Fix"], "git"),
        (["accept", "1"], "this project has no trial"),
        (["ls", "--trial", "../x"], "there is no trial"),
    ],
)
def test_what_cannot_work_is_refused_and_leaves_nothing(folders, args, said):
    assert said in cli("try", *args, status=None).err
    assert cli("try", "ls", "--all", "--json").json == cli("ls", "--json").json == []
