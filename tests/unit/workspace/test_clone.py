import pytest

from sbx.base.errors import SbxError
from sbx.workspace.identity import without_credentials
from tests.support.inline import cli
from tests.support.workspace import LFS_SETTINGS, files_in

STATUS = "git status --porcelain -z --untracked-files=all"
LOCAL = "git -c protocol.file.allow=always"


def everything_in(bench):
    objects = bench.guest("git cat-file --batch-all-objects --batch")
    return objects.encode(errors="replace") + b"".join(
        path.read_bytes() for path in bench.root.rglob("*") if path.is_file()
    )


def test_the_clone_has_the_same_files_index_and_history(bench):
    bench.host(
        r"""
        touch gone folder; git add .; git commit -qm More; git tag -am Release v1; git branch side
        echo staged >>README; git add README; echo unstaged >>README; rm gone folder; mkdir folder
        for n in 'a b' $'new\nline' $'\xff\xfe' -rf '"q"' '*' ':(top)x' folder/é; do echo x >"./$n"; done
        ln -s /etc/passwd link; echo 'exit 0' >tool; chmod +x tool
        """
    )
    before = bench.host("cat .git/index | sha1sum; find .git -type f | sort")
    bench.create()
    assert before == bench.host("cat .git/index | sha1sum; find .git -type f | sort")
    assert files_in(bench.root) == files_in(bench.project)
    for question in (STATUS, "git diff --cached", "git log --format=%H v1 side main", "test -x tool"):
        assert bench.guest(question) == bench.host(question)
    assert bench.guest("git fsck --no-dangling; git branch --show-current") == "sbx/shop"
    assert bench.unsaved() is None
    assert cli("diff").err == "No changes.\n"


def test_no_ignored_file_secret_hook_or_credential_goes_in(bench, capsys):
    bench.host(
        """
        echo .env >.gitignore; echo LEAK1 >.env; git add .gitignore; git commit -qm Ignore; git stash -qa
        git stash apply -q; mkdir -p .git/hooks .git/info ~/.config/git $XDG_CONFIG_HOME/git
        echo LEAK2 >.git/hooks/pre-commit; echo local >.git/info/exclude; echo LEAK3 >local
        echo global >$XDG_CONFIG_HOME/git/ignore; echo LEAK4 >global; echo LEAK5 >id_rsa; echo LEAK6 >notes
        git remote add origin https://user:LEAK7@example.test/shop.git; git remote add disk /srv/LEAK8
        git config http.extraheader LEAK9; git config remote.origin.pushurl https://LEAK0@example.test/x
        git init -q nested; echo fine >.env.example
        """
    )
    bench.create(hide=["notes"])
    assert b"LEAK" not in everything_in(bench)
    assert bench.guest("git remote get-url origin; cat .env.example") == "https://example.test/shop.git\nfine"
    said = capsys.readouterr().err
    assert all(f"not carried: {name}" in said for name in ("id_rsa", "notes", "nested/", "the stashes"))
    assert "the remote disk" in said


@pytest.mark.parametrize(
    ("url", "clean"),
    [
        ("https://token@example.test/a.git", "https://example.test/a.git"),
        ("https://me:p@s/s@example.test:8443/a", "https://example.test:8443/a"),
        ("https://me:p#s?s@example.test/a", "https://example.test/a"),
        ("HTTPS://example.test/a?private_token=x#y", "HTTPS://example.test/a"),
        ("ssh://git:secret@example.test/a", "ssh://git@example.test/a"),
        ("git@example.test:a/b.git", "git@example.test:a/b.git"),
        ("https://example.test/a?token=x@y", None),
        ("me:secret@example.test:a", None),
        ("ext::ssh -i key host", None),
        ("../other", None),
        ("file:///srv/a", None),
    ],
)
def test_addresses_lose_their_credentials(url, clean):
    assert without_credentials(url) == clean


UPSTREAM = (
    "git config uploadpack.allowFilter true; mkdir d; echo 1 >d/f; echo 2 >>list; git add .; git commit -qm 2"
)


@pytest.mark.parametrize(
    "script",
    [
        "git init -q ../it; echo new >../it/file",
        "git worktree add -q --detach ../it",
        "git clone -q --bare . ../bare; git -C ../bare worktree add -q ../it",
        "git clone -q --shared . ../it; cd ../it; git update-index --split-index; git branch sbx",
        f"{UPSTREAM}; git clone -q --depth 1 file://$PWD ../it",
        f"{UPSTREAM}; git clone -q --filter=blob:none --sparse file://$PWD ../it",
        "git init -q --object-format=sha256 ../it; cd ../it; echo a >a; git add a; git commit -qm a",
        "git clone -q . ../it; cd ../it; echo '* text eol=crlf' >.gitattributes; git add .; git commit -qm a;"
        "rm list README .gitattributes; git checkout -q .; printf 'new\\r\\n' >new; git add -N new",
    ],
    ids=["unborn", "worktree", "of-bare", "borrowed", "shallow", "partial", "sha256", "crlf"],
)
def test_every_kind_of_repository_goes_in_and_comes_back(bench, script):
    bench.host(script)
    bench.move_to("it")
    bench.create()
    assert files_in(bench.root) == files_in(bench.project)
    commit = bench.guest("echo work >work; git add work; git commit -qm Work; git rev-parse HEAD")
    branch = cli("pull", "--apply").out.partition(":")[0]
    assert bench.host(f"git fsck --no-dangling; git rev-parse {branch}; cat work") == f"{commit}\nwork"


def test_an_unfinished_merge_is_carried_as_files_and_named(bench, capsys):
    bench.host(
        "git checkout -qb side; echo a >README; git commit -qam a; git checkout -q main; echo b >README;"
        "git commit -qam b; ! git merge side"
    )
    bench.create()
    assert files_in(bench.root) == files_in(bench.project)
    assert "the unfinished merge" in capsys.readouterr().err


def test_submodules_go_in_and_come_back(bench, capsys):
    bench.host(
        f"""git clone -q . ../lib; {LOCAL} submodule -q add ../lib lib; {LOCAL} submodule -q add ../lib unused
        git commit -qm Sub; git submodule -q deinit unused; echo dirty >>lib/README"""
    )
    bench.create()
    assert "not carried: unused" in capsys.readouterr().err
    assert files_in(bench.root) == files_in(bench.project)
    assert bench.guest(STATUS) == bench.host(STATUS)
    assert bench.unsaved() is None
    commit = bench.guest("cd lib; echo all: >Makefile; git add .; git commit -qm Inner; git rev-parse HEAD")
    assert "lib/Makefile  runs on build" in cli("pull", "--apply").out
    assert bench.host("git -C lib rev-parse sbx/shop; cat lib/Makefile") == f"{commit}\nall:"
    assert bench.unsaved() is None


def test_large_files_travel_both_ways(bench, folders):
    with (folders.home / ".gitconfig").open("a") as settings:
        settings.write(LFS_SETTINGS)
    bench.host(
        "echo '*.bin filter=lfs -text' >.gitattributes; seq 500 | tee a.bin >b.bin; seq 9 >lost.bin;"
        "git add .; git commit -qm Large; seq 600 >b.bin; touch a.bin; git show :lost.bin >lost.bin;"
        "find .git/lfs/objects -size -2 -type f -delete"
    )
    bench.create()
    assert files_in(bench.root) == files_in(bench.project)
    assert bench.guest("git status --porcelain") == " M b.bin"
    bench.guest("seq 700 >a.bin; git commit -qm Larger a.bin")
    cli("pull", "--apply")
    assert files_in(bench.root) == files_in(bench.project)
    assert bench.host("git cat-file --filters sbx/shop:a.bin | wc -l") == "700"
    bench.host("seq 800 >c.bin; git add *.bin; git commit -qm Host")
    cli("push")
    assert bench.guest("wc -l <c.bin; git status --porcelain") == "800"


def test_nothing_that_the_repository_configures_is_run(bench, capsys):
    bench.host(
        """
        echo 'README filter=x diff=x merge=x' >.gitattributes; git add .; git commit -qm Attributes
        mkdir .git/hooks; printf '#!/bin/sh\\ntouch %s/ran\\n' "$PWD/.." >.git/trap; chmod +x .git/trap
        echo changed >>README
        for hook in reference-transaction post-{index-change,checkout}; do cp .git/trap .git/hooks/$hook; done
        for key in core.{fsmonitor,pager,alternateRefsCommand,sshCommand} filter.x.{clean,smudge} \
            gpg.program diff.{external,x.textconv} merge.x.driver; do git config $key "$PWD/.git/trap"; done
        git config commit.gpgsign true
        """
    )
    bench.create()
    assert "its changes need the filter x" in capsys.readouterr().err
    bench.guest("echo 21 >>list")
    for command in (["diff"], ["pull", "--apply"], ["push"]):
        cli(*command)
    bench.create("mount", "mounted")
    assert "+21" in cli("diff", "-n", "mounted").out
    assert not (bench.top / "ran").exists()


def test_a_folder_that_is_no_repository_is_refused(empty):
    with pytest.raises(SbxError, match="clone mode needs a git repository"):
        empty.create()


def test_a_pointer_to_someone_elses_repository_is_refused(bench):
    bench.host('mkdir ../it; echo "gitdir: $PWD/.git" >../it/.git')
    bench.move_to("it")
    for mode in ("clone", "mount"):
        with pytest.raises(SbxError, match="does not name it as a work tree"):
            bench.create(mode)


def test_sync_merges_and_keeps_uncommitted_work(bench):
    bench.host("echo carried >>README; git branch side")
    bench.create()
    bench.guest("echo own >own; git add own; git commit -qm Own; echo 21 >>list; echo loose >loose")
    bench.host("sed -i 1d list; git commit -qam Host; git branch -f side; git tag v2")
    assert cli("push").out == "shop: merged host/main\n"
    assert bench.guest("git status --porcelain; sed -n '1p;$p' list") == " M list\n?? loose\n2\n21"
    assert bench.guest("git rev-parse HEAD^2 main side v2").split() == [bench.host("git rev-parse HEAD")] * 4
    assert [each["path"] for each in cli("diff", "--json").json["repositories"][0]["files"]] == [
        *("list", "loose", "own")
    ]
    assert "already" in cli("push").out


def test_a_sync_that_conflicts_changes_no_file(bench):
    bench.create()
    before = bench.guest("echo guest >README; git rev-parse HEAD")
    commit = bench.host("echo host >README; git commit -qam Host; git rev-parse HEAD")
    assert "git merge host/main" in cli("push", status=1).err
    assert bench.guest("git rev-parse HEAD host/main; cat README") == f"{before}\n{commit}\nguest"
