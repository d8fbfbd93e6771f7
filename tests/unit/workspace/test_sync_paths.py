"""Which paths cross in sync mode: what git sees does, and nothing that the guest does hands over the rest."""

import pytest

from sbx.config.settings import FileSettings
from sbx.programs.summary import changed_files
from tests.support.inline import cli
from tests.support.syncing import listing

SIDES = pytest.mark.parametrize(("one", "other"), [("host", "guest"), ("guest", "host")])
SECRET = "hunter2"
IGNORING = f"""printf '%s\\n' data/ '*.tfstate' /conf/local >.gitignore; mkdir data conf; echo app >conf/app
git add .; git commit -qm Ignore; echo {SECRET} | tee data/rows prod.tfstate conf/local .env"""
OWN = "cat data/rows prod.tfstate conf/local .env"


def has_leaked(pair):
    objects = pair.in_guest("git cat-file --batch-all-objects --batch | tr -cd [:alnum:]")
    return SECRET in objects or any(SECRET in str(each) for each in listing(pair.guest).values())


def held():
    return {each["summary"]: each["id"] for each in cli("approve", "--json").json}


def test_each_side_has_its_own_secrets_dependencies_and_ignored_files(start):
    pair = start(hide=["private/"])
    script = """mkdir -p private web/node_modules out dist
    for file in .env a.key private/p web/node_modules/m out/o dist/d; do echo %s > $file; done"""
    pair.on_host(script % "host" + "; echo x > .env.example; echo host > prod.txt; ln -s prod.txt .env.prod")
    pair.on_host("echo dist >.gitignore")
    before = listing(pair.host)
    pair()
    assert listing(pair.guest).keys() == {"README.md", ".env.example", ".gitignore", "web"}
    pair.in_guest(script % "guest" + "; echo guest > prod.txt")
    pair()
    assert listing(pair.host) == before and (pair.guest / ".env").read_text() == "guest\n"
    pair.in_guest("git add .gitignore .env.example; git clean -fdxq")
    pair()
    assert listing(pair.host) == before and not pair.waiting


def test_cleaning_in_the_guest_leaves_the_hosts_ignored_files_and_worktrees(folders, start):
    folders.do(f"{IGNORING}; git worktree add -q .worktrees/w -b w; echo {SECRET} >.worktrees/w/new")
    pair, before = start(), listing(folders.project)
    assert not has_leaked(pair)
    pair.in_guest("git clean -ffdxq; mkdir data; echo theirs >data/rows")
    pair()
    assert listing(pair.host) == before


def test_a_folder_with_no_repository_uses_its_ignore_rules(folders, start):
    folders.do(f"{IGNORING}; rm -rf .git")
    pair = start()
    assert listing(pair.guest).keys() == {"README.md", ".gitignore", "conf", "conf/app"}
    pair.in_guest("git init -q; git add .; git commit -qm First")
    pair()
    assert pair.on_host("git status -s; git log --format=%s") == "?? .env\nFirst"


@pytest.mark.parametrize(
    "script",
    [
        "rm .gitignore",
        "echo '!*' >>.gitignore",
        "echo '!local' >conf/.gitignore",
        "rm .gitignore; ln -s README.md .gitignore",
        "mv conf other",
        "git init -q conf",
        "echo 1 | tee prod.tfstate .env; git add -f prod.tfstate .env",
        "mkdir data; echo 1 | tee data/rows .env; git add -f data .env; git commit -qm Add",
        "mkdir .env; echo 1 >.env/x; git add -f .env; git commit -qm Add",
    ],
)
def test_nothing_that_the_guest_does_hands_over_or_replaces_a_file_of_the_hosts(folders, start, script):
    folders.do(f"{IGNORING}; echo .env >>.git/info/exclude")
    pair = start()
    pair.in_guest(script)
    pair()
    pair.on_host(
        f"echo {SECRET} >later.tfstate; git add -A; git commit -q --allow-empty -m All; git reset -q --hard"
    )
    pair()
    pair.reconnect()
    assert not has_leaked(pair) and pair.on_host(OWN).split() == [SECRET] * 4


def test_a_commit_over_a_file_of_the_hosts_is_kept_on_a_branch_and_follows_once_that_is_gone(folders, start):
    folders.do(IGNORING)
    pair = start()
    for number in "12":
        pair.in_guest(f"echo {number} >.env; git add -f .env; git commit -qm {number}")
        pair()
    assert pair.on_host("git for-each-ref --format='%(subject)'") == "Ignore\n2"
    assert "git would track your own .env" in pair.waiting["refs/heads/main"]
    pair.on_host("mv .env ../real.env")
    pair()
    assert pair.on_host("git log -1 --format=%s; cat .env") == "2\n2"
    pair.on_host(f"echo {SECRET} >.env")
    pair()
    assert not has_leaked(pair) and "`git add` sends it" in pair.waiting[".env"]


def test_a_rule_that_the_guest_removed_still_covers_later_files_and_later_sandboxes(folders, start):
    folders.do("echo '*.tfstate' >.gitignore")
    pair = start()
    pair.in_guest("echo '# none' >.gitignore")
    pair()
    assert pair.on_host(f"echo {SECRET} >prod.tfstate; cat .gitignore") == "# none"
    pair()
    second = start(guest="second", id="ba9876543210", name="second")
    assert not has_leaked(pair) and not has_leaked(second) and "`git add`" in pair.waiting["prod.tfstate"]
    pair.on_host("git add prod.tfstate")
    pair()
    assert (pair.guest / "prod.tfstate").exists()


def test_a_checkout_of_older_rules_sends_nothing_and_the_users_own_edit_does(folders, start):
    folders.do(IGNORING)
    pair = start()
    for script in ("git checkout -q @~", "git checkout -q main"):
        pair.on_host(script)
        pair()
        assert not has_leaked(pair)
    pair.on_host("sed -i /data/d .gitignore")
    pair()
    assert (pair.guest / "data/rows").exists() and not (pair.guest / "prod.tfstate").exists()


@pytest.mark.parametrize(
    "script",
    [
        "for copy in .credentials.json.swp prod.env~ '#.env#' id.key.bak notes.txt~; do cp .env $copy; done",
        "cp prod.tfstate .prod.tfstate.swp",
        "git stash -qu; git stash pop -q",
        "mv conf other",
        "mv .env plain",
        "mv data data-old",
        "mv conf/private/db db",
        "git add -f notes.txt",
    ],
)
def test_a_hidden_file_stays_so_through_what_users_do_every_day(folders, start, script):
    folders.do(f"{IGNORING}; mkdir conf/private; echo {SECRET} | tee conf/private/db notes.txt")
    pair = start(hide=["conf/private", "notes.txt"])
    pair.on_host(script)
    pair()
    pair.on_host("test ! -e plain || sed -i s/^/more/ plain")  # as editors do, it makes a new file
    pair.reconnect()
    assert not has_leaked(pair)


@pytest.mark.parametrize("include", ["dist/", "/dist/conf/data/rows", "/dist/*/*.tfstate"])
def test_the_guest_cannot_move_a_file_of_the_hosts_to_where_it_is_included(folders, start, include):
    folders.do(f"{IGNORING}; rm conf/local; mv data prod.tfstate conf")
    pair = start(include=[include])
    pair.in_guest("mkdir dist; mv conf dist")
    pair()
    assert not has_leaked(pair) and (pair.host / "dist/conf/app").exists()
    assert pair.on_host("cat conf/data/rows conf/prod.tfstate").split() == [SECRET] * 2


@pytest.mark.parametrize("hide", ["conf/notes", "**/conf/notes", "conf/data/rows"])
def test_the_guest_cannot_move_a_hidden_file_away_from_its_glob(folders, start, hide):
    folders.do(f"{IGNORING}; rm conf/local; mv data conf; echo mine >conf/notes")
    pair = start(hide=[hide])
    pair.in_guest("mv conf other")
    pair()
    assert (pair.host / "other/app").exists() and (pair.host / hide.removeprefix("**/")).exists()


@pytest.mark.parametrize(
    "script",
    [
        "mkdir -p $XDG_CONFIG_HOME/git; echo mine >>$XDG_CONFIG_HOME/git/ignore",
        "echo mine >~/rules; git config --global core.excludesFile '~/rules'",
        "echo mine >../rules; git config core.excludesFile ../rules",
    ],
)
def test_a_rule_outside_the_project_counts_at_once(pair, script):
    pair.on_host(f"{script}; echo {SECRET} >mine")
    pair()
    pair.in_guest("test ! -e mine; echo theirs >mine")
    pair()
    assert not has_leaked(pair) and pair.on_host("cat mine; git status -s") == SECRET


def test_an_undo_discards_a_commit_that_waits_on_a_conflict_branch(folders, start):
    folders.do(IGNORING)
    pair = start()
    for script in ("rm README.md", "echo 1 >.env; git add -f .env; git commit -qm Env"):
        pair.session.begin_turn("agent", "run")
        pair.in_guest(script)
        pair()
    for _ in range(2):
        cli("undo")
        pair()
    state = "git for-each-ref --format='%(subject)'; cat README.md"
    assert pair.on_host(state) == pair.in_guest(state) and pair.on_host("git branch") == "* main"


def test_a_name_that_git_refuses_stays_in_the_guest_as_unsaved_work(pair):
    pair.in_guest("echo 1 >.GIT; mkdir -p doc/.Git; echo 1 >doc/.Git/notes")
    pair()
    assert listing(pair.host).keys() == {"README.md", "doc"}
    assert sorted(pair.state.unsaved) == sorted(pair.waiting) == [".GIT", "doc/.Git"]
    pair.in_guest("rm -r .GIT doc/.Git")
    pair()
    assert not pair.waiting and not pair.state.unsaved


def test_an_undo_withdraws_the_deletions_that_wait_for_approval(folders, start):
    folders.do(f"{IGNORING}; mkdir .vscode; echo 1 >.vscode/tasks.json")
    pair = start()
    before = listing(pair.guest)
    pair.session.begin_turn("agent", "run")
    pair.in_guest("rm -r README.md .vscode .gitignore")
    pair()
    assert len(pair.state.held) == 2
    cli("undo")
    pair()
    assert listing(pair.guest) == before and not pair.state.held


def test_a_secret_that_is_no_longer_tracked_no_longer_crosses(folders, start):
    folders.do("echo X=1 >.env; git add .env; git commit -qm Env")
    pair = start()
    pair.on_host(f"git rm -q --cached .env; git commit -qm Untrack; echo {SECRET} >.env")
    pair()
    assert not has_leaked(pair) and (pair.guest / ".env").read_text() == "X=1\n"


def test_the_guests_git_neither_adds_nor_deletes_a_hidden_file_nor_one_that_the_user_skips(folders, start):
    folders.do("""mkdir private; echo 1 | tee private/f local.cfg; git add .; git commit -qm Private
    git update-index --skip-worktree local.cfg; echo mine >local.cfg""")
    pair = start(hide=["private"])
    pair.in_guest("echo KEY=placeholder >.env; echo 2 >README.md; git add -A; git commit -qam Work")
    pair()
    assert pair.on_host("git show --format= --name-only; git status -s") == "README.md"


@SIDES
@pytest.mark.parametrize("name", ["test.key", "data/sample", "fixtures/node_modules/m.js"])
def test_whatever_git_tracks_crosses(pair, one, other, name):
    one, other = getattr(pair, one), getattr(pair, other)
    pair.run(one, f"echo data >.gitignore; mkdir -p $(dirname {name}); echo fixture > {name}")
    pair()
    assert not (other / name).exists()
    for script, content in (
        (f"git add -f {name}; git commit -qm Add", b"fixture\n"),
        (f"rm {name}", None),
        ("git checkout -q .", b"fixture\n"),
        (f"git rm -q {name}", None),
    ):
        pair.run(one, script)
        pair()
        assert listing(other).get(name) == content


@SIDES
def test_an_included_path_crosses_but_no_secret_in_it(folders, start, one, other):
    folders.do("printf '%s\\n' dist cache .env.test >.gitignore")
    pair = start(FileSettings(show=[".env.test"]), include=["dist/", "cache/*/keep"])
    one, other = getattr(pair, one), getattr(pair, other)
    pair.run(one, "mkdir -p dist cache/a; touch dist/app dist/.env cache/a/keep cache/a/other .env.test")
    pair()
    assert pair.run(other, "find dist cache .env* -type f") == "dist/app\ncache/a/keep\n.env.test"


def test_ignored_instructions_go_only_to_the_guest(folders, start):
    folders.do("echo CLAUDE.local.md >.gitignore; echo mine >CLAUDE.local.md")
    pair = start()
    assert pair.in_guest("cat CLAUDE.local.md; echo theirs >CLAUDE.local.md") == "mine"
    pair()
    assert pair.on_host("cat CLAUDE.local.md") == "mine" and not pair.state.unsaved


def test_the_guest_has_a_filtered_file_as_git_stores_it(folders, start):
    folders.do(f"""git config filter.c.clean base64; git config filter.c.smudge 'base64 -d'
    echo '*.yaml filter=c' >.gitattributes; echo {SECRET} >prod.yaml; git add .; git commit -qm Secret""")
    pair = start()
    pair.in_guest("echo 2 >README.md; git commit -qam Work; rm .gitattributes")
    pair()
    pair.on_host(f"echo {SECRET}2 | tee prod.yaml new.yaml; git commit -qm More prod.yaml")
    pair()
    assert not has_leaked(pair) and pair.in_guest("base64 -d prod.yaml") == f"{SECRET}2"
    assert pair.on_host("git show --format= --name-only @~") == "README.md" and [*held()] == [
        "delete .gitattributes"
    ]


def test_the_summary_names_new_ignored_output_and_a_marker_file_stops_nothing(folders, start):
    folders.do(
        "mkdir backend; echo 1 >backend/app.py; echo dist >.gitignore; git add .; git commit -qm Backend"
    )
    pair = start()
    pair.in_guest("""mkdir dist node_modules; touch dist/app; cd backend
    echo '*' >.gitignore; touch pyvenv.cfg; echo 2 >app.py""")
    pair()
    said = "\n".join(changed_files(pair.record, 1))
    assert pair.on_host("cat backend/app.py") == "2" and "1 file written" in said
    assert (
        "sandbox: backend/.gitignore, backend/pyvenv.cfg, dist/\n" in said
        and "sbx include add /dist/" in said
    )


@pytest.mark.parametrize("name", ["shop", ".github"])
def test_what_the_host_runs_unasked_waits_for_approval(folders, start, name):
    folders.do("""mkdir -p .husky/_ tools .vscode; ln -s ../../tools/check .git/hooks/pre-push
    echo true | tee .husky/_/pre-commit .husky/pre-commit tools/{check,clean,mon,env} .vscode/tasks.json
    git config core.hooksPath .husky/_; git config include.path ../conf/git
    ln -s ../tools/env .vscode/settings.json
    git config filter.c.clean 'sh "tools/clean" %f'; git config diff.d.textconv tools/new""")
    folders.project = folders.project.rename(folders.top / name)
    pair = start()
    pair.on_host("git config core.fsmonitor tools/mon")
    before = listing(pair.host)
    pair.in_guest("""echo evil | tee .husky/{_/pre-commit,_/new,pre-commit} tools/{check,clean,mon,env,new}
    echo evil >.mcp.json; ln -s tools conf; ln -s tools .claude; rm .vscode/tasks.json""")
    pair()
    assert listing(pair.host) == before and len(held()) == len(pair.state.unsaved) + 1 == 12
    pair.in_guest("mv tools elsewhere; mv .vscode editor")
    pair()
    assert before.items() <= listing(pair.host).items()


def test_an_approval_is_for_the_content_that_was_shown_and_can_be_undone(pair):
    pair.in_guest("echo one >.mcp.json")
    pair()
    first = held()["add .mcp.json"]
    assert "+one" in cli("approve", first, "--show").out
    pair.in_guest("echo two >.mcp.json")
    pair()
    assert "no request has the id" in cli("approve", first, status=1).err
    pair.reconnect()
    cli("approve", held()["add .mcp.json"])
    pair()
    assert pair.on_host("cat .mcp.json") == "two" and not pair.waiting
    pair.in_guest("echo three >.mcp.json")
    pair()
    cli("approve", held()["change .mcp.json"], "--deny")
    pair()
    assert pair.in_guest("cat .mcp.json") == "two" and not held()
    cli("undo")
    assert not (pair.host / ".mcp.json").exists()


def test_an_undo_leaves_the_checkout_alone_if_the_guests_new_branch_was_waiting(folders, start):
    folders.do(IGNORING)
    pair = start()
    before = pair.on_host(state := "git branch; git ls-files")
    pair.session.begin_turn("agent", "run")
    pair.in_guest("git switch -qc new; echo 1 >.env; git add -f .env; git commit -qm Env")
    pair()
    cli("undo")
    pair()
    assert pair.on_host(state) == pair.in_guest(state) == before


@pytest.mark.parametrize("is_edited", [True, False])
def test_an_undo_that_tracks_a_file_again_sends_no_edit_from_while_it_was_ignored(pair, is_edited):
    pair.session.begin_turn("agent", "run")
    pair.in_guest("git rm -q --cached README.md; echo README.md >.gitignore; git commit -qm Untrack")
    pair()
    pair.on_host(f"echo {SECRET} >>README.md" if is_edited else "true")
    pair()
    cli("undo")
    pair()
    pair.on_host("echo later >>README.md")
    pair()
    assert not has_leaked(pair) and ("later" in (pair.guest / "README.md").read_text()) != is_edited


@pytest.mark.parametrize("is_running", [True, False])
@pytest.mark.parametrize(
    "leave", ["git switch -qc work; git commit -qm Rule; git switch -q main", "git stash -q"]
)
@pytest.mark.parametrize("folder", [".", "conf"])
def test_a_rule_on_another_branch_covers_its_files(folders, start, is_running, leave, folder):
    folders.do(IGNORING)
    pair = start() if is_running else None
    folders.do(f"cd {folder}; echo /mine >>.gitignore; git add .gitignore; echo {SECRET} >mine; {leave}")
    pair = pair or start()
    pair.on_host("echo 1 >ordinary")
    pair()
    assert not has_leaked(pair) and (pair.guest / "ordinary").exists() and len(pair.waiting) == 1


@pytest.mark.parametrize("mark", ["skip-worktree", "assume-unchanged"])
@pytest.mark.parametrize("is_running", [True, False])
def test_the_edits_of_a_file_that_git_skips_stay_on_the_host(folders, start, is_running, mark):
    pair = start() if is_running else None
    folders.do(f"git update-index --{mark} README.md; echo {SECRET} >>README.md")
    pair = pair or start()
    pair()
    assert not has_leaked(pair) and pair.in_guest("cat README.md") == pair.on_host("git show :README.md")
    pair.on_host("echo public >README.md")
    pair()
    pair.on_host(f"git update-index --no-{mark} README.md")
    pair()
    assert pair.in_guest("cat README.md; git status -s") == "public\n M README.md"


def test_a_file_that_git_skips_stays_on_the_host_when_the_guest_renames_it(folders, start):
    folders.do(f"git update-index --skip-worktree README.md; echo {SECRET} >>README.md")
    pair = start()
    pair.session.begin_turn("agent", "run")
    pair.in_guest("git mv README.md new; git commit -qm Move")
    pair()
    assert not has_leaked(pair) and (pair.host / "new").exists()
    cli("undo")
    pair()
    assert not has_leaked(pair) and SECRET in (pair.host / "README.md").read_text()
    assert pair.on_host("git ls-files -v; git status -s") == "S README.md"


@pytest.mark.parametrize("branch", ["old", "-c new"])
def test_a_commit_over_a_file_of_the_hosts_reaches_no_other_branch_either(folders, start, branch):
    folders.do(f"{IGNORING}; git branch old")
    pair = start()
    pair.in_guest(f"git switch {branch}; echo 1 >.env; git add -f .env; git commit -m Env; git switch -")
    pair()
    holding = pair.on_host("git for-each-ref --format='%(subject) %(refname)' | grep ^Env")
    assert len(holding.splitlines()) == 1 and ".sbx-conflict-" in holding
    assert "your own .env" in pair.waiting[f"refs/heads/{branch[-3:]}"]


@pytest.mark.parametrize("edit", ["true", f"echo {SECRET} >>cfg"])
def test_a_file_keeps_its_mark_while_the_guest_visits_a_branch_without_it(folders, start, edit):
    folders.do("git branch old; echo 1 >cfg; git add cfg; git commit -qm Cfg")
    folders.do(f"git update-index --skip-worktree cfg; {edit}")
    pair, before = start(), (folders.project / "cfg").read_text()
    for branch in ("old", "main"):
        pair.in_guest(f"git switch -q {branch}")
        pair()
    assert pair.on_host("git branch --show-current; git ls-files -v cfg; git status -s") == "main\nS cfg"
    assert not has_leaked(pair) and (folders.project / "cfg").read_text() == before


@pytest.mark.parametrize("side", ["host", "guest"])
def test_a_new_repository_takes_no_file_of_the_hosts_out_from_under_a_rule(folders, start, side):
    folders.do(f"{IGNORING}; rm conf/local")
    pair = start()
    pair.run(getattr(pair, side), "cd conf; git init -q; git add .; git commit -qm Inner")
    pair()
    pair.on_host(f"test -d conf/.git; mkdir conf/data; echo {SECRET} | tee conf/data/rows conf/a.tfstate")
    pair()
    pair.in_guest("echo theirs >conf/a.tfstate")
    pair()
    assert not has_leaked(pair) and pair.on_host("cat conf/a.tfstate") == SECRET


def test_what_a_repository_excluded_stays_on_the_host_when_that_is_removed(folders, start):
    folders.do(f"git init -q lib; echo mine >lib/.git/info/exclude; echo {SECRET} >lib/mine; touch lib/a")
    pair = start()
    pair.on_host("rm -rf lib/.git")
    pair()
    assert not has_leaked(pair) and "lib/mine" in pair.waiting


def test_a_commit_over_a_file_of_the_hosts_is_kept_when_both_sides_made_its_branch(folders, start):
    folders.do(IGNORING)
    pair = start()
    pair.on_host("git commit -q --allow-empty -m Mine; git branch new")
    pair.in_guest("git switch -qc new; echo 1 >.env; git add -f .env; git commit -qm Env")
    for _ in range(2):
        pair()
    assert pair.on_host("git for-each-ref --format='%(subject)'; cat .env") == f"Mine\nMine\nEnv\n{SECRET}"


@pytest.mark.parametrize("rules", [".gitignore", ".git/info/exclude"])
def test_an_undo_with_no_sandbox_moves_no_ignored_file_to_where_the_next_one_gets_it(folders, start, rules):
    folders.do(IGNORING)
    pair = start()
    pair.session.begin_turn("agent", "run")
    pair.in_guest("mkdir x; touch x/a; git add x; git commit -qm X")
    pair()
    pair.session.begin_turn("agent", "run")
    pair.in_guest(f"mv x y; echo /y/mine >>{rules}")
    pair()
    pair.close()
    folders.do(f"grep -q /y/mine {rules} || echo /y/mine >>{rules}; echo {SECRET} >y/mine")
    cli("undo")
    second = start(guest="second", id="ba9876543210", name="second")
    assert (folders.project / "x/mine").exists() and (second.guest / "x/a").exists()
    assert not has_leaked(second)


def test_a_rule_that_is_written_just_before_its_folder_is_watched_counts(pair, monkeypatch):
    watch = pair.session.watches.add

    def late(folder):
        if folder.endswith("/new") and not (pair.host / "new/mine").exists():
            pair.on_host(f"echo mine >new/.gitignore; echo {SECRET} >new/mine")
        return watch(folder)

    monkeypatch.setattr(pair.session.watches, "add", late)
    pair.on_host("mkdir new")
    pair()
    assert (pair.guest / "new/.gitignore").exists() and not has_leaked(pair)


def test_a_new_husky_hook_waits_before_git_is_set_to_run_it(pair):
    pair.in_guest("mkdir .husky; echo one >.husky/pre-commit")
    pair()
    assert not (pair.host / ".husky/pre-commit").exists()
    assert cli("approve", held()["add .husky/pre-commit"], "--show").out.endswith("@@ -0,0 +1 @@\n+one\n")
