"""The server's side of a model's process: starting it, calling it, and noticing its end."""

import contextlib
import itertools
import logging
import multiprocessing
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

from lookup import EngineError, LoadError
from lookup.progress import Progress
from lookup.sharing import Share
from lookup_server.process import child
from lookup_server.process.wire import LOADED, Wire

logger = logging.getLogger(__name__)

STATUS_SECONDS = 1.0
_CLOSING_SECONDS = 60.0

Listener = TypeVar("Listener")


class ModelProcess(ABC, Generic[Listener]):
    """`load` is pickled, and called in the new process with `progress`. Each unfinished request has a listener."""

    def __init__(
        self, kind: type[child.Child[Any]], load: Callable[..., object], progress: Progress, share: Share | None
    ) -> None:
        self._progress = progress
        self._share = share
        self._name: str | None = None  # of the model, once it has loaded
        self._numbers = itertools.count(LOADED + 1)
        self._lock = threading.Lock()
        self._loaded = Future[Any]()
        self._calls: dict[int, Future[Any]] = {LOADED: self._loaded}
        self._listeners: dict[int, Listener] = {}
        self._stopped: str | None = None

        context = multiprocessing.get_context("spawn")
        level = logging.getLogger("lookup").getEffectiveLevel()
        ours, theirs = context.Pipe()
        self._wire = Wire(ours)
        self._process = context.Process(target=child.run, args=(theirs, kind, load, level, share))
        with theirs:
            self._process.start()
        self._reader = threading.Thread(target=self._read, name="lookup-events", daemon=True)
        self._reader.start()

    @property
    def alive(self) -> bool:
        return self._stopped is None

    def close(self) -> None:
        self._wire.send("close", None)
        self._reader.join(_CLOSING_SECONDS)
        self._process.kill()  # in case it hangs
        self._reader.join()

    @abstractmethod
    def _receive(self, *message: Any) -> None:
        """Act on a message about unfinished requests."""

    @abstractmethod
    def _fail_requests(self, reason: str) -> None: ...

    @contextlib.contextmanager
    def _loading(self) -> Iterator[None]:
        """A failed start leaves no process, and raises LoadError."""
        try:
            yield
        except BaseException as error:
            self._process.kill()
            if isinstance(error, EngineError):
                raise LoadError(f"{error} If it was killed, the machine may be out of memory.") from None
            raise

    def _call(self, method: str, listener: Listener | None, *arguments: object) -> tuple[int, Future[Any]]:
        number = next(self._numbers)
        reply = Future[Any]()
        with self._lock:
            if self._stopped:
                raise EngineError(self._stopped)
            self._calls[number] = reply
            if listener:
                self._listeners[number] = listener
                self._note_activity()
        self._wire.send(method, number, *arguments)
        return number, reply

    def _remove_listener(self, number: int) -> Listener | None:
        with self._lock:
            listener = self._listeners.pop(number, None)
            self._note_activity()
        return listener

    def _note_activity(self) -> None:
        """The server keeps the flag, so that a model that dies can't leave it set."""
        if self._share:
            self._share.set_busy(bool(self._listeners))

    def _read(self) -> None:
        for message in self._wire.messages():
            match message:
                case ("progress", stage, done, total):
                    self._progress(stage, done, total)
                case ("reply", number, Exception() as error):
                    self._remove_listener(number)
                    self._calls.pop(number).set_exception(error)
                case ("reply", number, result):
                    self._calls.pop(number).set_result(result)
                case _:
                    self._receive(*message)
        self._process.join()
        status = self._process.exitcode
        reason = f"The engine's process ended with status {status}." if status else "The engine is closed."
        with self._lock:
            self._stopped = reason
        if status and self._name:
            logger.error("%s has stopped. %s", self._name, reason)
        for number, reply in self._calls.items():
            self._remove_listener(number)
            reply.set_exception(EngineError(reason))
        self._fail_requests(reason)
