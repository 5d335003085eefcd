"""Runs any number of inputs, a bounded window of them at a time, and keeps their order."""

import contextlib
import itertools
import queue
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, Protocol, TypeVar

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from lookup.errors import EngineError, RequestError

Result = TypeVar("Result", covariant=True)


class Work(Protocol[Result]):
    """One input's request."""

    def start(self, post: Callable[[Any], None]) -> None:
        """Any thread may then `post` the request's events."""

    def receive(self, event: Any) -> Result | None:
        """Called on the caller's thread. It returns the result with the last event."""

    def cancel(self) -> None: ...


@contextlib.contextmanager
def naming(field: str, index: int) -> Iterator[None]:
    """Makes an error say which input it is about."""
    try:
        yield
    except (RequestError, EngineError) as error:
        error.args = (f"{field}[{index}]: {error}",)
        raise


def run_all(
    works: Iterable[Work[Result]], *, field: str, window: int, total: int | None, show_bar: bool
) -> list[Result]:
    """An error or an interrupt cancels the requests that have started."""
    events: queue.SimpleQueue[tuple[int, Any]] = queue.SimpleQueue()
    waiting = enumerate(works)
    started: dict[int, Work[Result]] = {}
    results: dict[int, Result] = {}

    def post(index: int, event: Any) -> None:
        events.put((index, event))

    console = Console(stderr=True)
    bar = Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=console, redirect_stdout=False)
    task = bar.add_task(f"Processing {field}", total=total)
    with bar if show_bar else contextlib.nullcontext():
        try:
            while True:
                for index, work in itertools.islice(waiting, window - len(started)):
                    with naming(field, index):
                        work.start(partial(post, index))
                    started[index] = work
                if not started:
                    return [results[index] for index in range(len(results))]
                index, event = events.get()
                with naming(field, index):
                    result = started[index].receive(event)
                if result is not None:
                    results[index] = result
                    del started[index]
                    bar.advance(task)
        finally:
            for work in started.values():
                work.cancel()
