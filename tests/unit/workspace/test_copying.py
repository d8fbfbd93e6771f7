import contextlib
import fcntl
import io
import os
import shutil
import subprocess
import tarfile
import types

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from sbx.base.errors import SbxError
from sbx.workspace import copying, writer
from sbx.workspace.guest_scripts import GuestScripts, TransferLimit
from tests.support.inline import cli
from tests.support.workspace import files_in

FOLDER, FILE, LINK, HARD = tarfile.DIRTYPE, tarfile.REGTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE


def archive(*entries):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as tar:
        for name, kind, link in ((".", FOLDER, ""), *entries):
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname, entry.mode, entry.size = kind, link, 0o6777, 4 * (kind == FILE)
            tar.addfile(entry, io.BytesIO(b"evil"))
    return data.getvalue()


def unpack(data, target, tally=None):
    copying.unpack(io.BytesIO(data), str(target), TransferLimit(1 << 20), tally or copying.CopyStats())


@pytest.fixture
def inside(empty):
    empty.create("none")
    empty.root.mkdir()
    return empty


def test_a_folder_makes_the_round_trip(inside):
    inside.host(
        r"""mkdir -p a/empty a/b; echo 1 >$'a/new\nline\xff'; echo 2 >a/b/-x; chmod 750 a/b/-x
        ln a/b/-x a/hard; ln -s ../hard a/b/near; ln -s /etc/passwd a/far; mkfifo a/pipe
        touch -d @1000000 a/$(printf %0200d 0)"""
    )
    assert "a/pipe (it is not a file)" in cli("cp", "a", f":{inside.root}").err
    assert files_in(inside.root) == files_in(inside.project)
    assert "far (it is a link that leads out" in cli("cp", f"shop:{inside.root}/a", "back").err
    inside.host("rm a/far a/pipe")
    about = "find . -printf '%p %m %y %Ts\\n' | grep -av ' [dl] ' | sort; ls -d empty"
    assert inside.host(f"cd back; {about}") == inside.host(f"cd a; {about}")
    assert files_in(inside.project / "back") == files_in(inside.project / "a")


def test_targets_are_named_as_cp_names_them(inside):
    inside.host("mkdir d; echo x >d/f")
    for source, target in (("d/f", "g"), ("d/f", "new/"), ("d", "e"), ("d/", "e"), ("d/.", "new/in")):
        cli("cp", source, f":~/shop/{target}")
    assert set(files_in(inside.root)) == {"g", "new/f", "e/f", "e/d/f", "new/in/f"}
    for source, target in (("g", "h"), ("g", "new/"), ("e/d", "d"), ("e/d/.", "new")):
        cli("cp", f":~/shop/{source}", target)
    assert set(files_in(inside.project)) == {"d/f", "h", "new/g", "d/d/f", "new/f"}


@pytest.mark.parametrize(
    ("args", "status", "said"),
    [
        (("a", "b"), 2, ":PATH"),
        ((":a", ":b"), 2, ":PATH"),
        (("absent", ":/"), 1, "there is no file or folder absent"),
        ((":/absent", "."), 1, "there is no /absent"),
        (("other:a", "."), 1, 'no sandbox "other"'),
        ((":~/shop/big", ".", "--max-size", "1M"), 1, "--max-size"),
    ],
)
def test_mistakes_are_explained(inside, args, status, said):
    inside.guest("truncate -s 2M big")
    assert said in cli("cp", *args, status=status).err
    assert not list(inside.project.iterdir())


def test_a_link_that_a_guest_could_have_made_is_not_followed(empty):
    empty.create("mount")
    empty.root.mkdir()
    empty.guest("echo x >file")
    empty.host("mkdir ../outside sub; echo secret >../outside/key; ln -s ../outside out; ln -s sub near")
    for args in ((":~/shop/file", "out/"), (":~/shop/file", "out/key"), ("out/key", ":~/shop/")):
        assert "a sandbox could have made it" in cli("cp", *args, status=1).err
    cli("cp", ":~/shop/file", "near")
    assert files_in(empty.top / "outside") == {"key": b"secret\n"}
    assert files_in(empty.project / "sub") == files_in(empty.root) == {"file": b"x\n"}


def test_the_guests_git_folder_never_replaces_the_users(inside):
    inside.host("git init -q --template=")
    inside.guest("git init -q --template=; git config core.pager evil; touch file")
    assert "not copied: .git (" in cli("cp", ":~/shop/.", ".").err
    assert inside.host("ls; ! git config core.pager") == "file"
    assert "look at them first" in cli("cp", ":~/shop", "new").err
    assert inside.host("git -C new config core.pager") == "evil"


@pytest.mark.parametrize("platform", ["linux", "darwin"])
def test_a_copy_into_the_project_can_be_undone(inside, monkeypatch, platform):
    inside.host("echo mine >file")
    inside.guest(
        "echo theirs >file; git init -q --template= sub; cd sub; touch a; git add a; git commit -qm A"
    )
    if platform != "linux":
        for module in (writer, writer):
            monkeypatch.setattr(module, "sys", types.SimpleNamespace(platform=platform))
        monkeypatch.delattr(os, "O_TMPFILE")
        monkeypatch.delattr(fcntl, "F_SETSIG")
    cli("cp", ":~/shop/file", "file")
    cli("cp", ":~/shop/sub", "deep/er")
    assert inside.host("cat file; git -C deep/er log --format=%s") == "theirs\nA"
    assert [each["before"] for each in cli("undo", "--list", "--json").json] == ["cp", "cp"]
    cli("undo", "--to", 1)
    assert inside.host("ls -A; cat file") == "file\nmine"


NAMES = st.lists(st.sampled_from(["a", "b", "out", "..", ".", "", "kept"]), min_size=1, max_size=3).map(
    "/".join
)


@settings(suppress_health_check=list(HealthCheck))
@given(
    st.lists(
        st.tuples(NAMES, st.sampled_from([FOLDER, FILE, LINK, HARD, tarfile.CHRTYPE]), NAMES), max_size=5
    )
)
def test_no_entry_lands_outside_the_target(tmp_path_factory, entries):
    top = tmp_path_factory.mktemp("cp")
    (top / "target").mkdir()
    (top / "kept").write_text("kept")
    (top / "target/out").symlink_to("..")
    (top / "target/kept").symlink_to("../kept")
    rooted = [(f"{top}{name}" if name.startswith("/") else name, *rest) for name, *rest in entries]
    with contextlib.suppress(SbxError, OSError):
        unpack(archive(*rooted), top / "target")
    assert sorted(os.listdir(top)) == ["kept", "target"]
    assert (top / "kept").read_text() == "kept" and (top / "kept").stat().st_nlink == 1
    assert not any(path.lstat().st_mode & 0o6000 for path in top.rglob("*"))


def test_a_folder_swapped_for_a_link_in_mid_copy_is_not_followed(tmp_path):
    (tmp_path / "outside").mkdir()

    def swap(tally):
        if tally.files == 1 and not (tmp_path / "target/d").is_symlink():
            (tmp_path / "target/d").rename(tmp_path / "target/moved")
            (tmp_path / "target/d").symlink_to("../outside")

    with pytest.raises(SbxError, match="a link is in the way"):
        data = archive(("d", FOLDER, ""), ("d/1", FILE, ""), ("d/2", FILE, ""))
        unpack(data, tmp_path / "target", copying.CopyStats(swap))
    assert not list((tmp_path / "outside").iterdir())


def test_a_source_swapped_for_a_link_in_mid_copy_is_not_read(tmp_path):
    for name in ("source/a", "source/b/file", "outside/file"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("SECRET" if name == "outside/file" else "plain")

    def swap(tally):
        if not (tmp_path / "source/b").is_symlink():
            (tmp_path / "source/b").rename(tmp_path / "moved")
            (tmp_path / "source/b").symlink_to("../outside")

    copying.pack(f"{tmp_path}/source", stream := io.BytesIO(), copying.CopyStats(swap))
    assert b"../outside" in stream.getvalue() and b"SECRET" not in stream.getvalue()


def test_an_archive_that_is_cut_short_leaves_no_half_file(tmp_path):
    data = archive(("whole", FILE, ""), ("half", FILE, ""))
    with pytest.raises(EOFError):
        unpack(data[: data.rindex(b"evil") + 2], tmp_path)
    assert os.listdir(tmp_path) == ["whole"]


def test_neither_headers_nor_empty_entries_are_free(tmp_path):
    with pytest.raises(SbxError, match="overlong header"):
        unpack(archive(("a" * (2 << 20), FILE, "")), tmp_path)
    with pytest.raises(SbxError, match="limit of 1M"):
        unpack(archive(*[("a", FOLDER, "")] * 300), tmp_path)


@pytest.mark.parametrize(
    ("program", "steps"),
    [("mkdir", '$real "$@"; kill 0'), ("tar", "kill 0"), ("rm", "kill 0; sleep 5")],
)
def test_a_signal_at_any_step_leaves_no_folder_behind(tmp_path, program, steps):
    (tools := tmp_path / "tools").mkdir()
    (target := tmp_path / "target").mkdir()
    once = f'if [[ $* == *.sbx-* && ! -e $0.sent ]]; then : >$0.sent; {steps}; fi; exec $real "$@"'
    (tools / program).write_text(f"#!/bin/bash\nreal={shutil.which(program)}\n{once}")
    (tools / program).chmod(0o755)

    def run(job, argv, stdin, stdout):
        env = {"PATH": f"{tools}:/usr/bin:/bin"}
        subprocess.run(argv, env=env, input=stdin, start_new_session=True, capture_output=True)
        return 0, b"", b""

    GuestScripts(run, "/").call("copy_in", str(target), "file", "file", "file")
    assert (tools / f"{program}.sent").exists() and list(target.iterdir()) == []
