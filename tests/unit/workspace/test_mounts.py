import socket

import pytest

from sbx.base.errors import SbxError
from sbx.sandbox.record import Mount
from sbx.workspace import mounts
from sbx.workspace.secret_files import SecretFilter, named_like_a_secret
from sbx.workspace.step import ShareStep
from tests.support.cli import REPOSITORY
from tests.support.inline import change_of


def test_the_spellings_of_a_mount(folders):
    for name in ("data", "a:b,c"):
        (folders.home / name).mkdir()
    data, odd = f"{folders.home}/data", f"{folders.home}/a:b,c"
    assert mounts.parse("../home/data/") == Mount(data, data)
    assert mounts.parse("~/data:ro") == Mount(data, data, read_only=True)
    assert mounts.parse("~/data:/mnt//x/:rw") == Mount(data, "/mnt/x")
    assert mounts.parse(f"{odd}:/x:ro") == Mount(odd, "/x", read_only=True)
    assert mounts.parse(odd) == Mount(odd, odd)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("/:/x", "the whole host"),
        ("~:/x", "your home folder"),
        ("..:/x", "holds your home folder"),
        ("~/.ssh", "credentials"),
        ("~/innocent", "credentials"),
        ("~/.config", "credentials"),
        ("../data/sbx", "sbx's own folders"),
        ("../run", "sbx's own folders"),
        ("~/app.sock", "a socket"),
        ("~/absent", "no such file"),
        ("~/plain:readonly", "neither an absolute path nor `ro`"),
        ("~/plain:/etc", "the guest needs /etc"),
    ],
)
def test_what_may_not_be_shared(empty, text, said):
    empty.host("cd; mkdir -p .ssh .config plain; ln -s .ssh innocent; mkdir ../run")
    with socket.socket(socket.AF_UNIX) as daemon, pytest.raises(SbxError, match=said):
        daemon.bind(f"{empty.top}/home/app.sock")
        empty.create("none", mount=[text])


def test_the_home_folder_is_no_project(empty):
    empty.move_to("home")
    with pytest.raises(SbxError, match="your home folder"):
        empty.create("mount")


def test_an_existing_sandbox_is_never_silently_less_strict_than_asked(bench):
    sandbox = bench.create("mount", hide=["./a"])
    ShareStep().check(change_of(sandbox, new=False, workspace="mount", hide=["/a"]))
    for asked in ({"workspace": "clone"}, {"git": "ro"}, {"hide": ["b"]}, {"mount": [".:/x"]}):
        with pytest.raises(SbxError, match="was made without"):
            ShareStep().check(change_of(sandbox, new=False, **asked))


def test_hiding_a_tracked_file_is_not_promised(bench, capsys):
    bench.create("mount", hide=["README"])
    assert "cannot hide what is committed of README" in capsys.readouterr().err


def test_the_names_of_secrets():
    secret = [
        ".env",
        ".env.production",
        ".envrc",
        "prod.env",
        "id_rsa",
        "TLS.KEY",
        "example.com.key",
        ".netrc",
    ]
    public = [".env.example", ".env.local.sample", "id_rsa.pub", "environment.py", "keys.md"]
    assert list(filter(named_like_a_secret, secret + public)) == secret


@pytest.mark.parametrize("glob", ["secrets", "secrets/", "./secrets", "/p/secrets", "secrets/**", "**/*.txt"])
def test_the_spellings_of_a_glob(glob):
    secrecy = SecretFilter("/p", [glob])
    assert secrecy.hidden_by_glob("secrets/a.txt") and not secrecy.hidden_by_glob("src/a.py")


def test_sharing_sbxs_own_code_for_writing_is_warned_of(bench, capsys):
    bench.create("none", mount=[f"{REPOSITORY}/sbx:/code:ro"])
    assert capsys.readouterr().err == ""
    bench.create("none", mount=[f"{REPOSITORY}/sbx:/code"])
    assert "holds sbx itself" in capsys.readouterr().err
