import time

import pytest

from sbx.programs.summary import changed_files
from sbx.workspace.review import reason
from tests.support.inline import cli

RISKY = """
    .github/workflows/ci.yml .gitlab-ci.yml .husky/pre-commit .pre-commit-config.yaml lefthook.yml
    setup.py Makefile sub/makefile .envrc .vscode/tasks.json .idea/workspace.xml .claude/settings.json
    web/package.json .mcp.json
    AGENTS.md sbx.toml package-lock.json Cargo.lock uv.lock go.sum .gitmodules tucked/HEAD build.rs
"""


def test_what_runs_on_the_host_is_known_by_name():
    assert [path for path in RISKY.split() if not reason(path)] == []
    plain = ("src/app.py", "README.md", "docs/Makefile-notes.md", "package.json.md", "my.envrc", "lock.py")
    assert [path for path in plain if reason(path)] == []


@pytest.mark.parametrize(
    ("path", "link", "flagged"),
    [
        ("a/link", "../b", False),
        ("link", "../b", True),
        ("link", "/etc/passwd", True),
        ("link", "other/../..", True),
        ("link", ".git/config", True),
        (".github", "plain", True),
    ],
)
def test_links(path, link, flagged):
    assert bool(reason(path, link)) == flagged


@pytest.mark.parametrize("mode", ["clone", "mount"])
def test_diff_flags_risks_and_obeys_no_control(bench, mode):
    bench.host("echo old >old.sh; chmod +x old.sh; git add .; git commit -qm Old")
    time.sleep(0.03)
    bench.create(mode)
    (bench.guest if mode == "clone" else bench.host)(
        r"""
        echo all: >Makefile; echo '* -diff' >.gitattributes; git add .; git commit -qm $'Build\e[2J'
        printf 'x\e]52;c;AA\a \xe2\x80\xae y\n' >$'a\e[1mb\nc'; ln -s ~ home; touch tool; chmod +x tool
        echo new >old.sh
        """
    )
    shown = cli("diff").out
    assert r"Build\x1b[2J" in shown and r"+x\x1b]52;c;AA\x07 \u202e y" in shown and "+all:" in shown
    assert shown.replace("\n", "").replace("\t", "").isprintable()
    flags = {each["path"] for each in cli("diff", "--json").json["flags"]}
    assert flags == {"Makefile", ".gitattributes", "home", "tool"}
    assert "home  is a link that leaves the project" in cli("pull").out
    assert (
        "Makefile"
        not in cli("diff", "--stat", "--base", "HEAD" if mode == "mount" else "sbx/shop").out.split("Look")[0]
    )


def test_a_risk_that_is_only_in_a_commit_is_flagged(bench):
    bench.create()
    bench.guest("echo all: >Makefile; git add .; git commit -qm Build; rm Makefile")
    assert "Makefile  runs on build" in cli("pull").out


def test_in_a_mount_neither_the_index_nor_gitignore_hides_a_change(bench):
    bench.host("echo secret >id_rsa")
    sandbox, since = bench.create("mount"), time.time()
    bench.host(
        "git update-index --assume-unchanged README; echo sly >README; mkdir .vscode;"
        "echo '*' >.vscode/.gitignore; touch -d 2001-01-01 .vscode/tasks.json"
    )
    shown = cli("diff").out
    assert "+sly" in shown and "secret" not in shown
    assert "  .vscode/tasks.json  is obeyed by editors" in changed_files(sandbox, since)
    assert changed_files(sandbox, time.time() + 1) == []


def test_a_deleted_file_is_not_said_to_run(bench):
    bench.host("touch Makefile .gitattributes; git add .; git commit -qm Build")
    bench.create()
    bench.guest("rm Makefile .gitattributes")
    for said in (cli("pull", "--apply").out, cli("diff", "--turn", "1").out):
        assert "runs on build" not in said and ".gitattributes  changes what git does" in said
