"""Secrets that a client lends to this machine. Their values are never written here."""

import contextlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar

import msgspec

from sbx.secrets.services import Binding


class Terms(msgspec.Struct):
    binding: Binding
    # When the user last set it.
    updated: float


class Loan(msgspec.Struct):
    terms: Terms
    value: str


# For a process that serves only one client.
inherited: dict[str, Loan] = {}
_held: ContextVar[Mapping[str, Loan]] = ContextVar("loans", default=inherited)


def held() -> Mapping[str, Loan]:
    return _held.get()


@contextlib.contextmanager
def holding(loans: Mapping[str, Loan]) -> Iterator[None]:
    token = _held.set(loans)
    try:
        yield
    finally:
        _held.reset(token)
