"""Where a worker's process starts. It watches rank 0 from before the slow imports, and never outlives it."""

import contextlib
import os
import shutil
import signal
import threading
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

_WATCH_SECONDS = 0.25


class Lifeline:
    def __init__(self, parent: int) -> None:
        self.folder: Path | None = None  # in which the ranks meet. Rank 0 removes it, unless it is killed first.
        self._parent = parent

    def watch(self) -> NoReturn:
        """The connection's end would not do: a fork of rank 0 keeps it open, and nothing reads it during a load."""
        while os.getppid() == self._parent:
            time.sleep(_WATCH_SECONDS)
        if self.folder:
            shutil.rmtree(self.folder, ignore_errors=True)
        os._exit(1)


def main(parent: str, descriptor: str, title: str) -> NoReturn:
    """`title` only tells the ranks apart in a list of processes."""
    for number in (signal.SIGINT, signal.SIGTERM):  # A service manager signals every process, and the server drains.
        signal.signal(number, signal.SIG_IGN)
    lifeline = Lifeline(int(parent))
    threading.Thread(target=lifeline.watch, daemon=True).start()
    from lookup.runners.parallel.worker import serve

    connection = Connection(int(descriptor))
    with contextlib.suppress(EOFError, ConnectionError):
        serve(connection, lifeline)
    lifeline.watch()  # until rank 0 kills this process, or is found to have died
