import pytest

from sbx.base import files


def test_a_staged_folder_replaces_what_a_killed_writer_left(tmp_path):
    (tmp_path / ".target.draft/stale").mkdir(parents=True)
    with files.staging_folder(tmp_path / "target") as temporary:
        (temporary / "new").touch()
        assert not (tmp_path / "target").exists()
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["new", "target"]


def test_a_failed_block_leaves_the_target_as_it_was(tmp_path):
    target = tmp_path / "target"
    target.write_text("old")
    with pytest.raises(ValueError), files.staging(target) as temporary:
        temporary.write_text("new")
        raise ValueError
    assert list(tmp_path.iterdir()) == [target] and target.read_text() == "old"
