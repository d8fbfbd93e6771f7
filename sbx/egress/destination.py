"""Where the requests of one guest connection go."""

from collections.abc import Callable
from dataclasses import dataclass

from sbx.egress.gate import Gate
from sbx.egress.pool import ConnectionPool
from sbx.policy.decision import Decision, Programs
from sbx.policy.names import Host


@dataclass
class Approved:
    """A held request that the user has approved."""

    id: str
    # Called just before it is sent.
    on_send: Callable[[], None]
    # Why the server's answer did not come.
    failure: str | None = None


class Destination:
    """The host and port of one guest connection, with its upstream connections."""

    def __init__(self, gate: Gate, host: Host, port: int, *, tls: bool, http2: bool) -> None:
        self.gate = gate
        self.host = host
        self.port = port
        self.tls = tls
        self.pool = ConnectionPool(gate.checker, gate.budget, tls=tls, http2=http2)
        # Set when the connection itself is denied. Every request on it gets this denial.
        self.refusal: Decision | None = None
        self.programs: Programs = ()
        self.approved: Approved | None = None
        self.requests = 0
