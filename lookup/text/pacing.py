"""Lets a server pause or stop the work that prepares a request. Such work calls `pace` between its pieces."""

from collections.abc import Callable
from contextvars import ContextVar

# It may block until the request's next turn, and raises if the result is no longer wanted.
PACER: ContextVar[Callable[[float], None]] = ContextVar("pacer", default=lambda seconds: None)


def pace(expected_seconds: float = 0.0) -> None:
    """`expected_seconds` is about the most that the next piece can take, if it is one long call."""
    PACER.get()(expected_seconds)
