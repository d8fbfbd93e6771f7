"""A place where sandboxes run, and a call that is bound for it."""

import atexit
import contextlib
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from sbx.config.options import Options
from sbx.control import wire
from sbx.policy import store as rules
from sbx.remote import lending, served, ssh
from sbx.remote.calling import Server
from sbx.state import paths

# Takes a server, the options, the agents that it needs, and perhaps the one part of a trial to run.
Start = Callable[[Server, Options, list[str], tuple[str, int] | None], Any]


class Placement(NamedTuple):
    server: Server
    name: str | None
    options: Options


class Host:
    """One machine, reached by ssh."""

    def __init__(self, address: str) -> None:
        self.address = address
        self._servers: dict[str, Server] = {}
        self._locks: dict[str, threading.Lock] = {}
        atexit.register(self.close)

    def close(self) -> None:
        for each in list(self._servers.values()):
            each.connection.close()

    def _connected(self, key: str, connect: Callable[[], Server]) -> Server:
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._servers or self._servers[key].connection.closed:
                send_rules(server := connect())
                self._servers[key] = server
            return self._servers[key]

    def server(self, name: str | None, wake: bool = True) -> Server:
        """The one that has this sandbox. Without `wake`, NotRunningError is raised if none runs."""
        return self._connected("", lambda: ssh.connect(self.address))

    def whole(self, what: str) -> Server:
        """For what concerns a machine, or several sandboxes on one."""
        return self.server(None)

    def servers(self) -> list[Server]:
        """All that run."""
        return [self.server(None)]

    def forward(self, call: "Call", **context: Any) -> Any:
        return self.server(call.target).using(**context).call(call.function, **call.arguments)

    def forward_with_loans(self, call: "Call") -> Any:
        return lending.for_trial(self.server(None), call.target).call(call.function, **call.arguments)

    def attempt(self, trial: str | None, number: int) -> tuple[Server, str | None]:
        """The server that has it, and the trial's id there."""
        return self.server(None), trial

    def start_trial(self, wanted: "Wanted", agents: list[str], start: Start) -> Any:
        """`agents` has one name for each attempt."""
        return start(self.server(None), wanted.options, agents, None)

    @contextlib.contextmanager
    def placing(self, wanted: "Wanted") -> Iterator[Placement]:
        """Where to make a sandbox, or where it is. A temporary one lives as long as the block."""
        yield Placement(self.server(wanted.name), wanted.name, wanted.options)

    def placed(self, placement: Placement) -> None:
        """The sandbox exists now."""


def send_rules(server: Server) -> None:
    server.using(project=paths.empty_dir()).call(served.set_global_rules, rules.read(None))


class Wanted(NamedTuple):
    name: str | None
    options: Options
    # The options with the user's settings and the project's.
    settled: Options
    project: Path
    kind: Literal["ensure", "create", "temporary"]


class Call(NamedTuple):
    host: Host
    function: Callable[..., Any]
    # Only those that were given.
    arguments: dict[str, Any]

    @property
    def target(self) -> str | None:
        """The sandbox that it is about, by its first argument."""
        first = next(iter(self.arguments.values()), None)
        return first if isinstance(first, str) else getattr(first, "sandbox_id", getattr(first, "id", None))

    def changed(self, **arguments: Any) -> "Call":
        return self._replace(arguments=self.arguments | arguments)

    def there(self, **context: Any) -> Any:
        return self.host.forward(self, **context)

    def as_result(self, plain: object) -> Any:
        """Plain values, as the type that the function returns."""
        return wire.convert(plain, wire.types_of(self.function)["return"])

    def here(self) -> Any:
        return self.function(**self.arguments)
