"""What the commands show while they work."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, SpinnerColumn, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.progress import Progress as Bars

from lookup.progress import Progress


class _CurrentStderr(logging.Handler):
    """Looks up stderr for each line, because a progress bar replaces it to keep log lines above the bar."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            print(self.format(record), file=sys.stderr, flush=True)
        except OSError:
            self.handleError(record)


def configure_logging(level: int | str = logging.INFO) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", handlers=[_CurrentStderr()])
    for package in ("lookup", "lookup_server"):
        logging.getLogger(package).setLevel(level)


@contextmanager
def show_progress() -> Iterator[Progress]:
    """A live bar on a terminal, and a line for each stage anywhere else."""
    console = Console(stderr=True)
    columns = (SpinnerColumn(), TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn())
    bars = Bars(*columns, TimeElapsedColumn(), console=console, transient=True, disable=not console.is_terminal)
    current = None

    def report(stage: str, done: int, total: int | None) -> None:
        nonlocal current
        if stage != current:
            current = stage
            for task in bars.task_ids:
                bars.remove_task(task)
            bars.add_task(stage, total=total)
            if not console.is_terminal or stage.startswith("Fetching"):  # The hub's client draws bars of its own.
                print(f"{stage}...", file=sys.stderr, flush=True)
            else:
                bars.start()
        bars.update(bars.task_ids[0], completed=done, total=total)

    try:
        yield report
    finally:
        if console.is_terminal:
            bars.stop()
