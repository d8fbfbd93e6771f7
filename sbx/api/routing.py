"""What a call does when the user has chosen another host. A call without a mark is about this machine."""

import functools
import importlib
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar, cast

from sbx.errors import SbxError, UsageError
from sbx.state import remotes

F = TypeVar("F", bound=Callable[..., Any])

# Whether this is the part of a call to another host that runs here.
_handling = ContextVar("handling", default=False)


def _marking(elsewhere: Callable[..., Any]) -> Callable[[F], F]:
    def mark(function: F) -> F:
        @functools.wraps(function)
        def call(*args: Any, **options: Any) -> Any:
            if address := remotes.current():
                token = _handling.set(True)
                try:
                    with remotes.using(remotes.LOCAL):
                        return elsewhere(address, call, args, options)
                finally:
                    _handling.reset(token)
            if sys.platform != "linux" and not _handling.get():
                raise SbxError(
                    "sandboxes run on Linux, and this machine is none",
                    "use a Linux machine or VM: sbx context use ssh://HOST",
                )
            return function(*args, **options)

        call.is_routed = True  # type: ignore[attr-defined]
        return cast(F, call)

    return mark


def routed(handler: str) -> Callable[[F], F]:
    """`handler` is a function in `sbx.remote`, which is slow to import and gets the call instead."""

    def elsewhere(*call: Any) -> Any:
        from sbx.remote.calls import bind

        module, _, name = handler.partition(".")
        return getattr(importlib.import_module(f"sbx.remote.{module}"), name)(bind(*call))

    return _marking(elsewhere)


def local_only(what: str, hint: str) -> Callable[[F], F]:
    def refuse(address: str, *_: object) -> None:
        raise UsageError(f"{what} does not work on {address}", hint)

    return _marking(refuse)


# It runs on the other machine.
forwarded = routed("calls.forward")
# The same, for a call that may start the sandbox.
waking = routed("calls.waking")
# It runs here, on the sandbox's stub.
on_stub = routed("calls.on_stub")
