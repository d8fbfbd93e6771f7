import pytest

from sbx.config.settings import load_settings
from tests.support.inline import cli

COMMENTED = """\
# My settings
memory = "2G"  # the laptop is small

[network]
# For the office
ca-files = ["old.pem"]
"""


@pytest.fixture
def file(folders):
    return folders.config_dir / "config.toml"


def test_set_changes_one_value_and_keeps_every_comment(file):
    file.write_text(COMMENTED)
    cli("config", "set", "memory", "8G")
    cli("config", "set", "network.ca_files", "a.pem", "b.pem")
    assert file.read_text() == COMMENTED.replace("2G", "8G").replace('"old.pem"', '"a.pem", "b.pem"')


def test_a_new_key_of_the_top_goes_above_the_tables(file):
    file.write_text(COMMENTED)
    cli("config", "set", "cpus", "3")
    assert load_settings().cpus == 3
    assert set(COMMENTED.splitlines()) < set(file.read_text().splitlines())


@pytest.mark.parametrize(
    ("key", "words", "value"),
    [
        ("cpus", ["4"], 4),
        ("memory", ["1.5 GB"], "1536M"),
        ("limits.idle-suspend", ["1h30m"], "90m"),
        ("limits.idle_suspend", ["0"], "0s"),
        ("terminal.title", ["off"], False),
        ("allow", ["a.test"], ["a.test"]),
        ("allow", ['["a.test", "b.test"]'], ["a.test", "b.test"]),
        ("allow", ["[::1]:80"], ["[::1]:80"]),
        ("publish", ["3000"], ["3000"]),
        ("mcp", ["files"], ["files"]),
        ("env.PS1", ["\x1b[1m\x7f"], "\x1b[1m\x7f"),
        ("env.LEVEL", ["007"], "007"),
        ("env.TEXT", ['a "b"\n[network]'], 'a "b"\n[network]'),
        ("network.hosts.api.example.test:443", ["127.0.0.1:8443"], "127.0.0.1:8443"),
    ],
)
def test_what_is_set_reads_back_and_can_be_unset(file, key, words, value):
    default = cli("config", "get", key, "--json").json
    cli("config", "set", key, *words)
    assert cli("config", "get", key, "--json").json == value
    cli("config", "unset", key)
    assert cli("config", "get", key, "--json").json == default


@pytest.mark.parametrize(
    ("args", "said"),
    [
        (["memroy", "8G"], "unknown key memroy\nhint:  did you mean memory?"),
        (["ca_files", "a"], "it belongs under [network]"),
        (["memory", "8"], "error: memory: '8' is not a size"),
        (["accel", "kmv"], 'accel must be "auto", "kvm" or "tcg", not "kmv"'),
        (["cpus", "0"], "error: cpus must be from 1 to 1024, not 0\nhint:  give a number like 4"),
        (["cpus", "1", "2"], "cpus takes one value"),
        (["cpus.count", "1"], "did you mean cpus?"),
        (["network", "x"], "network is a table"),
        (["terminal.title", "maybe"], "must be true or false"),
        (["", "x"], "unknown key"),
        (["env.A", "\udcff"], "not UTF-8"),
    ],
)
def test_a_bad_value_leaves_the_file_alone(file, args, said):
    file.write_text(COMMENTED)
    assert said in cli("config", "set", *args, status=2).err
    assert file.read_text() == COMMENTED


def test_a_linked_file_from_windows_keeps_its_link_and_line_ends(file, folders):
    real = folders.home / "dotfile.toml"
    real.write_bytes(b"\xef\xbb\xbf" + COMMENTED.replace("\n", "\r\n").encode())
    file.symlink_to(real)
    cli("config", "set", "memory", "8G")
    assert file.is_symlink()
    assert real.read_bytes() == COMMENTED.replace("2G", "8G").replace("\n", "\r\n").encode()


def test_a_broken_file_can_be_mended(file):
    file.write_text('memroy = "8G"\ncpus = "many"\n')
    assert "config.toml:1: unknown key memroy" in cli("config", status=1).err
    cli("config", "unset", "memroy")
    cli("config", "set", "cpus", "2")
    assert file.read_text() == "cpus = 2\n"


def test_the_listing_has_defaults_and_masks_passwords(file):
    cli("config", "set", "network.upstream_proxy", "http://me:hunter2@proxy.test:3128")
    listed = cli("config", "ls", "--json").json
    assert listed["network.upstream_proxy"] == "http://me:***@proxy.test:3128"
    assert listed["hooks.timeout"] == "30s"
    assert "hunter2" not in cli("config").out


def test_edit_checks_what_the_editor_wrote(file, monkeypatch):
    monkeypatch.setenv("EDITOR", "echo 'cpus = 0' >")
    assert "config.toml:1: cpus must be from 1 to 1024" in cli("config", "edit", status=1).err
    assert cli("config", "path").out == f"{file}\n"
