"""What a call does when the user has chosen another host. A call without a mark is about this machine.

The handlers are in `sbx.remote`, which is slow to import, so a mark gives the name that its handler is
registered under. Those for Kubernetes have a table of their own.
"""

import functools
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar, cast

import msgspec

from sbx.base.errors import SbxError, UsageError
from sbx.sandbox import remotes

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")


class Route(msgspec.Struct, frozen=True):
    """As a decorator, it marks an operation."""

    # Its name on the wire, if it can be sent. The first word is its module's name in `sbx.api`.
    name: str | None
    # The handler that gets the call on the client.
    via: str = "forward"
    # On Kubernetes, the handler that sends it. Without one, it goes to the pod of the sandbox it names.
    cluster: str | None = None
    # What to call it in the error, if it is not possible on Kubernetes.
    machine_only: str | None = None
    # What to call it in the error, and the hint, if it is not possible on any other host.
    refusal: tuple[str, str] | None = None

    def __call__(self, function: F) -> F:
        @functools.wraps(function)
        def call(*args: Any, **options: Any) -> Any:
            if address := remotes.current():
                if self.refusal:
                    raise UsageError(f"{self.refusal[0]} does not work on {address}", self.refusal[1])
                from sbx.remote.handlers import dispatch

                token = _handling.set(True)
                try:
                    with remotes.using(remotes.LOCAL):
                        return dispatch(address, call, args, options)
                finally:
                    _handling.reset(token)
            if sys.platform != "linux" and not _handling.get():
                raise SbxError(
                    "sandboxes run only on Linux",
                    "use a Linux machine or VM: sbx context use ssh://HOST",
                )
            return function(*args, **options)

        return _declare(cast(F, call), self)


# By their names on the wire, the only functions that `sbx serve` runs.
SERVED: dict[str, Callable[..., Any]] = {}
HANDLERS: dict[str, Callable[..., Any]] = {}
CLUSTER_HANDLERS: dict[str, Callable[..., Any]] = {}

# Whether this is the part of a call to another host that runs here.
_handling = ContextVar("handling", default=False)


def register(table: dict[str, Any], name: str, value: T) -> T:
    if table.setdefault(name, value) is not value:
        raise RuntimeError(f"the name {name} is declared twice")
    return value


def route_of(function: Callable[..., Any]) -> Route:
    return cast(Route, vars(function)["route"])


def _declare(function: F, route: Route) -> F:
    vars(function)["route"] = route
    if route.name:
        register(SERVED, route.name, function)
    return function


def on_client(via: str) -> Route:
    """It runs here, once its handler has fetched what it needs."""
    return Route(None, via)


def local_only(what: str, hint: str) -> Route:
    return Route(None, refusal=(what, hint))


def for_clients(name: str) -> Callable[[F], F]:
    """Handlers call it on the other machine, with `Server.call`. It is no call of the user's."""
    return lambda function: _declare(function, Route(name))


def handler(name: str) -> Callable[[F], F]:
    """It takes the `Call`."""
    return lambda function: register(HANDLERS, name, function)


def cluster_handler(name: str) -> Callable[[F], F]:
    """It takes the cluster and the `Call`."""
    return lambda function: register(CLUSTER_HANDLERS, name, function)


# It runs on the other machine.
forwarded = Route
# It runs here, on the sandbox's stub.
on_stub = on_client("on_stub")
