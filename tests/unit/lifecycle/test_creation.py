import pytest

from sbx.base.errors import SbxError
from sbx.config.options import Options
from sbx.lifecycle.reconcile import builder
from sbx.sandbox import store
from tests.support.inline import cli, stopped_sandbox


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        (["--cpus", "7"], "sbx resize -n shop --cpus 7"),
        (["--memory", "1 GiB"], "sbx resize -n shop --memory 1G"),
        (["--disk", "50G"], "sbx resize -n shop --disk 50G"),
        (["--image", "rust"], "sbx upgrade shop --image rust"),
        (["--hide", "a b"], "sbx hide add 'a b' -n shop"),
        (["--clone"], "make another"),
    ],
)
def test_a_flag_that_cannot_apply_is_an_error_with_the_remedy(folders, flags, remedy):
    stopped_sandbox()
    assert remedy in cli("create", *flags, status=1).err


@pytest.mark.parametrize(
    "flags",
    [
        ["--cpus", "0"],
        ["--memory", "4096"],
        ["--memory", "1M"],
        ["--memory", "100T"],
        ["--disk", "1G"],
        ["-e", "1=2"],
        ["-e", "NOT_SET_HERE"],
        ["--clone", "--workspace", "none"],
        ["--max-lifetime", "soon"],
    ],
)
def test_a_bad_flag_is_a_usage_error_and_leaves_nothing(folders, flags):
    assert "hint:" in cli("create", *flags, status=2).err
    assert store.scan() == ([], {})


def test_a_failed_creation_keeps_the_rules_that_were_set_before_it(folders):
    cli("policy", "allow", "example.test")
    folder = store.lookup(None).folder
    before = {file.name: file.read_text() for file in folder.glob("*.json")}
    assert 'no image "absent"' in cli("create", "--image", "absent", status=1).err
    assert {file.name: file.read_text() for file in folder.glob("*.json")} == before
    assert "example.test" in "".join(before.values())
    assert cli("ls", "--json").json == []


def test_a_mounted_sandbox_is_not_forked_and_the_way_is_named(folders):
    stopped_sandbox(workspace="mount")
    assert "sbx create --clone" in cli("fork", "a", status=1).err


def test_a_fork_takes_no_name_that_is_in_use(folders):
    stopped_sandbox()
    assert 'the name "shop" is taken' in cli("fork", "a", "shop", status=1).err
    assert [each.name for each in store.scan()[0]] == ["shop"]


def test_rm_without_a_terminal_names_the_flag_and_removes_nothing(folders):
    sandbox = stopped_sandbox()
    assert "--yes" in cli("rm", status=1).err
    assert sandbox.folder.exists()


def test_a_name_that_is_missing_does_not_keep_the_others_from_going(folders):
    sandbox = stopped_sandbox()
    assert 'no sandbox "absent"' in cli("rm", "-f", "absent", "shop", status=1).err
    assert not sandbox.folder.exists()


def test_a_stopped_sandbox_is_resized_without_starting_but_its_disk_never_shrinks(folders):
    stopped_sandbox()
    cli("resize", "--cpus", "1", "--memory", "1g", "--disk", "60G")
    assert "cannot shrink" in cli("resize", "--disk", "50G", status=1).err
    (listed,) = cli("ls", "--json").json
    assert [listed[key] for key in ("state", "cpus", "memory", "disk")] == ["stopped", 1, 1 << 30, 60 << 30]


@pytest.mark.parametrize("temporary", [True, False])
def test_an_installation_that_lost_its_power_is_removed_by_the_next(folders, temporary):
    stopped_sandbox("install-claude", temporary=temporary)
    with pytest.raises(SbxError), builder(Options(image="missing"), "install-claude"):
        pass
    assert [each.name for each in store.sandboxes()] == ([] if temporary else ["install-claude"])
