"""Reading a request's whole body into memory, and parsing it away from the event loop."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

from sbx.egress.checker import DeniedError
from sbx.egress.payloads import too_large
from sbx.egress.spool import check_size
from sbx.http.messages import Body, MalformedError, ResponseWriter
from sbx.policy.decision import Decision

_Result = TypeVar("_Result")
_Arguments = TypeVarTuple("_Arguments")

# One at a time, since a parsed body can take many times its size.
_PARSER = ThreadPoolExecutor(1, "parser")


async def parse(parser: Callable[[*_Arguments], _Result], *arguments: *_Arguments) -> _Result:
    return await asyncio.get_running_loop().run_in_executor(_PARSER, parser, *arguments)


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
