import asyncio

import pytest

from sbx.base.errors import SbxError
from sbx.secrets.bindings import Binding
from sbx.secrets.grants import SecretGrant
from sbx.secrets.store import Secret
from sbx.secrets.vault import Vault


@pytest.fixture
def fetched(monkeypatch):
    values = []

    def read(secret):
        values.append(f"value-number-{len(values)}.")
        return values[-1]

    monkeypatch.setattr("sbx.secrets.store.read", read)
    return values


def holding(from_env=None, **secret):
    vault, grant = (
        Vault(),
        SecretGrant(Secret(name="key", binding=Binding(), **secret), "placeholder", from_env),
    )
    vault.update([grant])
    return vault, grant


def test_requests_at_the_same_time_share_one_fetch(fetched):
    vault, grant = holding(command="print it")

    async def several():
        return await asyncio.gather(*(vault.value(grant) for _ in range(5)))

    assert asyncio.run(several()) == fetched * 5


def test_an_expired_value_is_fetched_again_and_only_recent_ones_are_masked(fetched):
    vault, grant = holding(command="print it", ttl=0)
    assert [asyncio.run(vault.value(grant)) for _ in range(20)] == fetched
    assert [vault.scrubber.finds(each.encode()) for each in fetched] == [False] * 4 + [True] * 16


def test_a_value_that_is_revoked_while_it_is_fetched_is_not_given_out(fetched):
    vault, grant = holding(backend="file")

    async def race():
        waiting = asyncio.create_task(vault.value(grant))
        await asyncio.sleep(0)
        assert vault.update([]) == {"key"}
        await waiting

    with pytest.raises(SbxError, match="just changed"):
        asyncio.run(race())
    assert vault.cached("key") is None


def test_a_later_commands_variable_replaces_the_supervisors_own(monkeypatch):
    vault, grant = holding("SOME_KEY")
    with pytest.raises(SbxError, match="no value"):
        asyncio.run(vault.value(grant))
    monkeypatch.setenv("SOME_KEY", "the-first-value")
    assert asyncio.run(vault.value(grant)) == "the-first-value"
    assert [vault.offer("key", value) for value in ("the-first-value", "the-second-value")] == [False, True]
    assert asyncio.run(vault.value(grant)) == "the-second-value"
