"""Admission: applying the current rules and grants to a frozen guest, then letting it run and connect.

Every boot, resume and adoption goes through it. The time from one admission to its release is a generation.
"""

import asyncio
import logging
import os
import re
import time
from collections.abc import Awaitable, Callable
from typing import Any

from sbx.channel.mux import Stream
from sbx.config.settings import load_settings
from sbx.errors import SbxError, explain
from sbx.state import store
from sbx.supervisor.guest import Guest
from sbx.supervisor.service import Context, Service

log = logging.getLogger(__name__)

_MAX_HOST_LENGTH = 255


class Admission:
    def __init__(self, context: Context) -> None:
        self.context = context
        # The current grants are applied, so services can take requests.
        self.bound = False
        self._binding = False
        self._egress = asyncio.Event()
        self._outdated = False
        self._reloading = asyncio.Lock()

    def reread(self) -> None:
        self.context.sandbox = store.by_id(self.context.sandbox.id)
        self.context.settings = load_settings()

    async def prepare(self, adopting: bool) -> None:
        self._outdated = False
        for service in self.context.services:
            await service.prepare(adopting)

    async def bind(self, guest: Guest, generation: int, machine_id: str) -> None:
        """Give the frozen guest its identity and the current grants."""
        context = self.context
        context.guest = guest
        context.generation = context.audit.generation = generation
        self._binding = True
        hostname = re.sub(r"[^A-Za-z0-9]+", "-", context.sandbox.name).strip("-")
        seed = os.urandom(64).hex()
        await guest.call("admit", now=time.time(), seed=seed, hostname=hostname, machine_id=machine_id)
        for service in context.services:
            await service.bind()

    async def open(self) -> None:
        while self._outdated:
            self._outdated = False
            await self._reload()
        self.bound = True
        await self.context.guest.call("thaw")
        self._egress.set()

    async def announce(self) -> None:
        for service in self.context.services:
            await service.opened()

    async def reload(self) -> None:
        """Apply the stored changes. During an admission, that happens just before the guest is thawed."""
        if self.bound:
            await self._reload()
        else:
            self._outdated = True

    async def _reload(self) -> None:
        async with self._reloading:
            errors: list[Exception] = []
            try:
                self.reread()
            except SbxError as error:
                errors.append(error)  # carry on, so that a revocation still takes effect
            errors += await self._each(lambda service: service.reload())
        if errors:
            raise errors[0]

    async def release(self) -> None:
        self.bound = self._binding = False
        self._egress.clear()
        await self.context.cancel_tasks()
        await self._each(lambda service: service.release(), backwards=True)

    async def stopped(self) -> None:
        await self._each(lambda service: service.stopped(), backwards=True)

    async def _each(
        self, step: Callable[[Service], Awaitable[None]], backwards: bool = False
    ) -> list[Exception]:
        errors = []
        for service in self.context.services[:: -1 if backwards else 1]:
            try:
                await step(service)
            except Exception as error:
                log.error("%s: %s", type(service).__name__, error, exc_info=not explain(error))
                errors.append(error)
        return errors

    def accept(self, stream: Stream, header: dict[str, Any]) -> None:
        """A connection from the guest. A name and a port are all that it can ask for."""
        host, port = header.get("host"), header.get("port")
        named = isinstance(host, str) and 0 < len(host) <= _MAX_HOST_LENGTH
        if self._binding and named and type(port) is int and 0 < port < 65536:
            self.context.spawn(self._connect(stream, str(host), port))
        else:
            stream.abort()

    async def _connect(self, stream: Stream, host: str, port: int) -> None:
        try:
            await self._egress.wait()
            for service in self.context.services:
                if service.claims(host, port):
                    await service.connect(stream, host, port)
                    stream.close()
                    break
        except (ConnectionError, EOFError):
            pass
        finally:
            stream.abort()
