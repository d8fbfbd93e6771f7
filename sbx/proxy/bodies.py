"""Reading a request's whole body, into memory or onto disk, and parsing it away from the event loop."""

import asyncio
import contextlib
import hashlib
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, TypeVar

from sbx.base.values import show_size
from sbx.http.messages import Body, BufferBudget, MalformedError, ResponseWriter, file_body
from sbx.policy.decision import Decision
from sbx.proxy.decoding import too_large
from sbx.proxy.refusals import DeniedError

MAX_HELD_BYTES = 2 << 30
_READ_TIMEOUT = 20


class SpooledBody:
    """Keeps a body on disk, so that exactly what was approved or signed is sent."""

    def __init__(self, folder: Path, budget: BufferBudget) -> None:
        self._file = tempfile.SpooledTemporaryFile(16 * 1024, dir=str(folder))  # noqa: SIM115
        self._budget = budget
        self.size = 0
        self.digest = ""

    async def fill(self, body: Body, decision: Decision, purpose: str, hint: str) -> None:
        digest = hashlib.sha256()
        while not body.done:
            try:
                async with asyncio.timeout(_READ_TIMEOUT):
                    data = await body.read()
            except TimeoutError:
                reason = f"{decision.request} needs {purpose} of its whole body, which does not end"
                raise DeniedError(decision.refused(reason, hint)) from None
            self.size += len(data)
            self._budget.held_bytes += len(data)
            check_size(decision, self.size, decision.max_request, "body of")
            if self._budget.held_bytes > MAX_HELD_BYTES:
                reason = f"over {show_size(MAX_HELD_BYTES)} would be waiting for {purpose}"
                raise DeniedError(decision.refused(reason, hint), 413)
            digest.update(data)
            self._file.write(data)
        self.digest = digest.hexdigest()

    def start(self) -> bytes:
        return self.rewound().read(1024)

    def rewound(self) -> IO[bytes]:
        self._file.seek(0)
        return self._file

    def replay(self) -> Body:
        return file_body(self.rewound(), self.size, self._budget)

    def close(self) -> None:
        self._budget.held_bytes -= self.size
        self._file.close()


def check_size(decision: Decision, size: int, limit: int | None, what: str) -> None:
    if limit is not None and size > limit:
        reason = f"the {what} {decision.request} is over the limit of {show_size(limit)}"
        raise DeniedError(decision.refused(reason, "`sbx policy ls` shows the rule that sets it"))


_Result = TypeVar("_Result")

# One at a time, since a parsed body can take many times its size.
_PARSER = ThreadPoolExecutor(1, "parser")


async def parse(parser: Callable[[], _Result]) -> _Result:
    return await asyncio.get_running_loop().run_in_executor(_PARSER, parser)


@contextlib.contextmanager
def refusing_unreadable(decision: Decision, hint: str) -> Iterator[None]:
    try:
        yield
    except MalformedError as error:
        refusal = decision.refused(f"{decision.request} is refused: {error}", hint)
        raise DeniedError(refusal, error.status) from None


async def read_whole(
    body: Body, decision: Decision, reply: ResponseWriter, limit: int, reserve: Callable[[int], None]
) -> bytes:
    """`reserve` is told the size of each piece, and may raise."""
    if (decision.request.size or 0) > limit:
        raise too_large(limit)
    await reply.send_continue()
    content = bytearray()
    while data := await body.read():
        content += data
        reserve(len(data))
        check_size(decision, len(content), decision.max_request, "body of")
        if len(content) > limit:
            raise too_large(limit)
    return bytes(content)
