"""Threads with room for llguidance, which recurses along chains of rules. A full stack would kill the process."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from lookup.errors import RequestError

_LEAST_BYTES = 128 * 2**20
_BYTES_PER_LINK = 32 * 2**10  # Only the pages that are reached take memory.
_LOCK = threading.Lock()  # The size is a setting of the whole process.

Result = TypeVar("Result")


def start_deep_thread(work: Callable[[], object], name: str, size: int = _LEAST_BYTES) -> threading.Thread:
    thread = threading.Thread(target=work, name=name, daemon=True)
    with _LOCK:
        before = threading.stack_size(size)
        try:
            thread.start()
        finally:
            threading.stack_size(before)
    return thread


def with_stack_for(grammar: str, work: Callable[[], Result]) -> Result:
    """Wait for `work`, on a stack that holds a chain of all the grammar's references and rules."""
    links = grammar.count("$ref") + grammar.count("\n")
    outcome = Future[Result]()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    try:
        start_deep_thread(run, "lookup-grammar", max(_LEAST_BYTES, links * _BYTES_PER_LINK))
    except RuntimeError:
        raise RequestError(f"The grammar has too many rules and references: {links}.", "grammar") from None
    return outcome.result()
