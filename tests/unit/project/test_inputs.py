"""What a saved set-up and a container depend on."""

import os

import pytest

from sbx.base.errors import SbxError
from sbx.project import devcontainer
from sbx.sandbox.setup import Source

FILES = {
    ".devcontainer/devcontainer.json": '{"build": {"dockerfile": "../ci/Dockerfile"}}',
    "ci/Dockerfile": "COPY install.sh /\n",
    "ci/install.sh": "cat ci/tools.list",
    "ci/tools.list": "",
    "web/package-lock.json": "",
    "scripts/deps": "",
    "src/app.py": "",
    "node_modules/left/package.json": "",
}
SOURCE = Source("devcontainer", ".devcontainer/devcontainer.json")


@pytest.fixture
def root(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    return tmp_path


@pytest.mark.parametrize("name", FILES)
def test_a_change_counts_if_set_up_is_likely_to_read_the_file(root, name):
    def digests():
        return devcontainer.set_up_inputs(
            str(root), ["./scripts/deps"], SOURCE
        ), devcontainer.container_inputs(str(root), SOURCE)

    before = digests()
    (root / name).write_text(FILES[name] + " ")
    changed = [now != then for now, then in zip(digests(), before, strict=True)]
    assert changed == [not name.startswith(("src", "node_modules")), name.startswith((".dev", "ci"))]


def test_a_link_or_a_pipe_is_not_read(root, tmp_path_factory):
    (private := tmp_path_factory.mktemp("home") / "private").write_text("one")
    (root / "uv.lock").symlink_to(private)
    os.mkfifo(root / "package.json")
    before = devcontainer.set_up_inputs(str(root), [f"cat {private}"], None)
    private.write_text("two")
    assert devcontainer.set_up_inputs(str(root), [f"cat {private}"], None) == before


def test_from_names_an_image_or_a_file(root):
    (root / "saved.TAR").touch()
    kinds = {
        "python:3.13": "image",
        "ci/Dockerfile": "dockerfile",
        "saved.TAR": "archive",
        SOURCE.name: SOURCE.kind,
    }
    assert {given: devcontainer.source_of(given, root).kind for given in kinds} == kinds
    for wrong in ("Dockerfile", "missing.tar", "--privileged", "a b", __file__):
        with pytest.raises(SbxError):
            devcontainer.source_of(wrong, root)


def test_a_lock_file_beside_the_devcontainer_file_counts(tmp_path):
    source = Source("devcontainer", ".devcontainer.json")
    (tmp_path / source.name).write_text("{}")
    before = devcontainer.container_inputs(str(tmp_path), source)
    (tmp_path / ".devcontainer-lock.json").write_text("{}")
    assert devcontainer.container_inputs(str(tmp_path), source) != before
