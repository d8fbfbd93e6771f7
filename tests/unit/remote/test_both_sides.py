"""What a sandbox gets from the settings of its client and of the machine that serves it."""

import pytest

from sbx.policy import presets, store
from sbx.policy.store import PolicyFile
from sbx.sandbox import remotes
from sbx.sandbox.record import SandboxRecord


def served(machine, client):
    (folder := remotes.clients_dir() / "client").mkdir(parents=True, exist_ok=True)
    PolicyFile(presets=client).save(folder / "policy.json")
    with store.edit(None) as stored:
        stored.presets = machine
    return SandboxRecord(id="0" * 12, name="shop", project=str(folder / "key/shop"))


@pytest.mark.parametrize(
    ("one", "other", "chosen"),
    [
        (["locked"], ["open"], "locked"),
        (["packages"], ["open"], "packages"),
        (["packages", "lfs"], ["toolchains"], "github-read"),
        (None, ["open"], "open"),
    ],
)
def test_neither_global_preset_opens_what_the_other_shuts(folders, one, other, chosen):
    assert store.load(served(one, other)).presets == store.load(served(other, one)).presets == (chosen,)


def test_a_preset_that_is_left_out_still_denies(folders):
    presets.own_folder().mkdir(parents=True)
    (presets.own_folder() / "firm.toml").write_text(
        'include = ["open"]\ndeny = ["a.test"]\nallow = ["b.test"]'
    )
    for choices in ((["firm"], ["open"]), (["open"], ["firm"])):
        found = [str(rule) for rule in store.load(served(*choices)).rules if ".test" in rule.target]
        assert found == ["deny a.test"]


def test_a_fork_falls_back_to_the_clients_preset(folders):
    store.keep_restrictions(served(None, ["locked"]), stored := PolicyFile(presets=["open"]))
    assert stored.presets == ["locked"]
