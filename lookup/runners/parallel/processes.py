"""Rank 0's side of the workers' processes: starting them, calling them, and noticing their end."""

import contextlib
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from lookup.errors import EngineError
from lookup.runners.parallel.devices import Place, pinned
from lookup.runners.parallel.group import RankGroup
from lookup.runners.parallel.messages import LOADED, READY, Job, send

_CAUSE_SECONDS = 2.0  # A broken collective waits this long to learn which rank has failed, and why.
# Unlike multiprocessing's, this start doesn't import the caller's `__main__`.
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[4:]; from lookup.runners.parallel.lifeline import main; main(*sys.argv[1:4])"
)


class Workers:
    """The ranks from 1 on. They work only together, so when one fails the others are ended."""

    def __init__(self) -> None:
        self.failure: str | None = None
        self.group: RankGroup | None = None
        self._on_failure: Callable[[EngineError], object] = lambda error: None
        self._changed = threading.Condition()
        self._reports: list[int] = []
        self._processes: list[subprocess.Popen[bytes]] = []
        self._connections: list[Connection] = []
        self._watchers: list[threading.Thread] = []

    def start(self, job: Job, place: Place) -> None:
        ours, theirs = multiprocessing.Pipe()
        arguments = [str(os.getpid()), str(theirs.fileno()), f"rank={job.rank}", *map(str, sys.path)]
        with theirs, pinned(place.cpus):
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM, *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # A terminal's Ctrl-C is for rank 0, which may want to finish its requests.
            )
        self._processes.append(process)
        self._connections.append(ours)
        watcher = threading.Thread(target=self._watch, args=(job.rank, process, ours), name="lookup-ranks", daemon=True)
        watcher.start()
        self._watchers.append(watcher)
        with contextlib.suppress(OSError):  # The watcher reports it.
            send(ours, job)

    def connect(self, place: Place) -> RankGroup:
        """The folder exists only for the moment in which the ranks meet, and only this user can open it."""
        self._wait_for(READY)
        with tempfile.TemporaryDirectory(prefix="lookup-ranks-") as folder:
            self.send(Path(folder))
            self.group = RankGroup(0, len(self._processes) + 1, Path(folder), place.device)
        return self.group

    def wait_until_loaded(self) -> None:
        self._wait_for(LOADED)

    def send(self, message: object) -> None:
        self.require_alive()
        data = pickle.dumps(message)
        for connection in self._connections:
            try:
                connection.send_bytes(data)
            except OSError as error:
                raise EngineError(self._await_failure() or "A rank has closed its connection.") from error

    def require_alive(self) -> None:
        if self.failure:
            raise EngineError(self.failure)

    def watch(self, on_failure: Callable[[EngineError], object]) -> None:
        with self._changed:
            self._on_failure = on_failure
            if self.failure:
                on_failure(EngineError(self.failure))

    def cause(self) -> str | None:
        """After an error on rank 0: the failure of another rank that explains it, if there is one."""
        return self._await_failure() if self.group and self.group.is_broken else self.failure

    def fail(self, reason: str) -> None:
        """From any thread. The first reason stays."""
        with self._changed:
            if self.failure:
                return
            self.failure = reason
            self._changed.notify_all()
            self._on_failure(EngineError(reason))
        for process in self._processes:
            process.kill()
        if group := self.group:
            group.abort()

    def resident_memory(self) -> int:
        total = 0
        for process in self._processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                total += psutil.Process(process.pid).memory_info().rss
        return total

    def close(self) -> None:
        """A worker has nothing to save, so it is killed."""
        with self._changed:
            self.failure = self.failure or "The engine is closed."
            self._changed.notify_all()
        for process in self._processes:
            process.kill()
        for watcher in self._watchers:
            watcher.join()
        for connection in self._connections:
            connection.close()

    def _wait_for(self, report: int) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.failure or self._reports.count(report) == len(self._processes))
        self.require_alive()

    def _await_failure(self) -> str | None:
        with self._changed:
            return self._changed.wait_for(lambda: self.failure, _CAUSE_SECONDS)

    def _watch(self, rank: int, process: "subprocess.Popen[bytes]", connection: Connection) -> None:
        with contextlib.suppress(EOFError, OSError):
            while isinstance(report := connection.recv(), int):
                with self._changed:
                    self._reports.append(report)
                    self._changed.notify_all()
            self.fail(f"Rank {rank} has failed: {report}")
        self.fail(_ending(rank, process.wait()))


def _ending(rank: int, status: int) -> str:
    if status == -signal.SIGKILL:
        return f"The process of rank {rank} was killed. The machine may be out of memory."
    return f"The process of rank {rank} ended with status {status}."
