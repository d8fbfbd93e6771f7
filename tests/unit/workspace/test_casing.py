"""Only root can mount a filesystem that folds case, so lookups are folded here. The test host uses FAT."""

import os

import pytest

from sbx.base.errors import SbxError
from sbx.config.settings import FileSettings
from sbx.workspace import mounts
from sbx.workspace.mount.guard import guarded_paths


@pytest.fixture
def fold(monkeypatch):
    lexists = os.path.lexists

    def make(folder):
        def folded(path):
            parent, name = os.path.split(path)
            return (
                name.lower() in map(str.lower, os.listdir(parent)) if parent == str(folder) else lexists(path)
            )

        monkeypatch.setattr(os.path, "lexists", folded)

    return make


@pytest.mark.parametrize("names", [[], ["2024"], ["README"], ["é", ".env"]])
def test_a_folder_is_tried_whatever_it_holds_and_is_left_as_it_was(tmp_path, fold, names):
    for name in names:
        (tmp_path / name).touch()
    mounts.check_case(str(tmp_path))
    fold(tmp_path)
    with pytest.raises(SbxError, match="ignores the case") as refused:
        mounts.check_case(str(tmp_path))
    assert "--clone" in refused.value.hint
    assert sorted(os.listdir(tmp_path)) == sorted(names)


def test_two_names_that_differ_in_case_and_a_single_file_are_no_sign_of_folding(tmp_path):
    for name in ("makefile", "MAKEFILE"):
        (tmp_path / name).touch()
    assert mounts.check_case(str(tmp_path)) is mounts.check_case(str(tmp_path / "makefile")) is None


def test_a_mount_is_refused_and_a_clone_is_not(bench, folders, fold):
    fold(folders.project)
    with pytest.raises(SbxError, match="ignores the case"):
        bench.create("mount")
    assert bench.create("clone").workspace == "clone"


def test_a_folder_further_down_is_found_too(bench, folders, fold):
    bench.host("mkdir windows; touch windows/.env")
    sandbox = bench.create("mount")
    fold(folders.project / "windows")
    with pytest.raises(SbxError, match="windows cannot be shared"):
        guarded_paths(sandbox, FileSettings())
