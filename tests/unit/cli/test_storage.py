import os

import pytest

from sbx.base import files, paths
from sbx.images import store as images
from sbx.images.store import guest_archive
from sbx.vm import domain
from tests.support.inline import cli, stopped_sandbox

MEGABYTE = 1 << 20


def megabyte_in(folder, name="data"):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(b"x" * MEGABYTE)
    return folder / name


@pytest.fixture
def needed(folders):
    sandbox = stopped_sandbox()
    (sandbox.folder / "image").symlink_to("../../images/old")
    current = images.default_image()
    software = domain.software_key(guest_archive())
    agent = megabyte_in(paths.cache_dir() / "layers", "claude-1-old.img")
    os.link(agent, paths.private(sandbox.folder / "layers") / agent.name)
    return [
        agent,
        megabyte_in(images.pinned_dir() / "old"),
        megabyte_in(current.folder),
        megabyte_in(domain.templates_dir() / f"{current.digest}-{software}-size"),
        megabyte_in(sandbox.folder / "snapshots" / "one"),
    ]


@pytest.fixture
def unneeded(folders):
    return [
        megabyte_in(images.pinned_dir() / "older"),
        megabyte_in(images.cached_dir() / "older"),
        megabyte_in(domain.templates_dir() / f"{images.default_image().digest}-stale-size"),
        megabyte_in(paths.cache_dir() / "layers", "claude-0-old.img"),
    ]


def test_prune_frees_only_what_nothing_needs(needed, unneeded):
    assert cli("prune", "--older-than", "1h", "--json").json == []
    assert len(cli("prune", "--dry-run", "--json").json) == len(unneeded)
    assert all(each.exists() for each in unneeded)
    assert sum(each["size"] for each in cli("prune", "--json").json) == len(unneeded) * MEGABYTE
    assert [each.exists() for each in needed + unneeded] == [True] * len(needed) + [False] * len(unneeded)


def test_prune_takes_a_temporary_sandbox_only_when_its_command_is_gone_and_it_holds_no_work(folders):
    in_use, _ = stopped_sandbox("in-use", temporary=True), stopped_sandbox("left", temporary=True)
    for workspace in ("clone", "sync"):
        stopped_sandbox(workspace, temporary=True, workspace=workspace)
    with files.locked(in_use.owner_lock):
        assert [each["name"] for each in cli("prune", "--json").json] == ["left"]


def test_df_counts_a_shared_file_once(needed):
    sizes = {each["kind"]: each["size"] // MEGABYTE for each in cli("df", "--json").json}
    assert [sizes[kind] for kind in ("images", "templates", "agents", "sandbox", "snapshots")] == [
        2,
        1,
        1,
        0,
        1,
    ]
