import asyncio

import pytest

from sbx.base.errors import SbxError
from sbx.supervisor.starting import Admission
from tests.support.channel import channel_pair
from tests.support.hostile import Recorder, admitted

DESTINATION = {"host": "example.test", "port": 443}


async def turns():
    for _ in range(20):
        await asyncio.sleep(0)


def test_a_connection_waits_until_todays_grants_are_bound():
    async def main():
        admission, recorder = await admitted(opened=False)
        channel_pair(admission.accept)[1].open(DESTINATION)
        await turns()
        assert recorder.dialled == []
        await admission.open()
        await turns()
        assert recorder.dialled == [("example.test", 443)]

    asyncio.run(main())


def test_the_end_of_a_generation_ends_its_streams_and_admits_no_more():
    class Holding(Recorder):
        async def connect(self, stream, host, port):
            self.dialled.append(host)
            await asyncio.Event().wait()

    async def main():
        admission, recorder = await admitted(Holding)
        guest = channel_pair(admission.accept)[1]
        early = guest.open(DESTINATION)
        await turns()
        await admission.release()
        late = guest.open(DESTINATION)
        for stream in (early, late):
            with pytest.raises(ConnectionResetError):
                await stream.read()
        assert len(recorder.dialled) == 1

    asyncio.run(main())


class Reloading(Recorder):
    async def reload(self):
        self.dialled.append("reloaded")


def test_a_change_during_an_admission_acts_before_the_first_connection(monkeypatch):
    monkeypatch.setattr(Admission, "reread", lambda _: None)

    async def main():
        admission, recorder = await admitted(Reloading, opened=False)
        channel_pair(admission.accept)[1].open(DESTINATION)
        await admission.reload()
        await admission.open()
        await turns()
        return recorder.dialled

    assert asyncio.run(main()) == ["reloaded", ("example.test", 443)]


def test_a_revocation_acts_even_when_the_settings_are_broken(monkeypatch):
    def broken(_):
        raise SbxError("config.toml is broken")

    monkeypatch.setattr(Admission, "reread", broken)

    async def main():
        admission, recorder = await admitted(Reloading)
        with pytest.raises(SbxError, match="broken"):
            await admission.reload()
        return recorder.dialled

    assert asyncio.run(main()) == ["reloaded"]
