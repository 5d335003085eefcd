"""The engine's side. It ends with a non-zero status as soon as the engine or the server has died."""

import logging
import os
import signal
import threading
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any, NoReturn

from lookup import EngineError, LoadError, RequestError, SamplingParams, StepReport
from lookup.errors import first_line
from lookup.footprint import release_startup_memory
from lookup_server.cli.console import configure_logging
from lookup_server.process.wire import LOADED, Wire, flatten

if TYPE_CHECKING:
    from lookup.engine.engine import InternalEngine

logger = logging.getLogger(__name__)


def run(connection: Connection, load: Callable[..., "InternalEngine"], log_level: int) -> NoReturn:
    for number in (signal.SIGINT, signal.SIGTERM):  # A terminal signals both processes, and the server drains.
        signal.signal(number, signal.SIG_IGN)
    configure_logging(log_level)
    Child(Wire(connection)).run(load)


class Child:
    def __init__(self, wire: Wire) -> None:
        self._wire = wire
        self._exit_status = 1
        self._engine: InternalEngine | None = None
        self._reports: list[StepReport] = []
        self._events: list[tuple[int, Any]] = []

    def run(self, load: Callable[..., "InternalEngine"]) -> NoReturn:
        threading.Thread(target=self._listen, name="lookup-commands", daemon=True).start()
        try:
            engine = load(progress=lambda *stage: self._wire.send("progress", *stage))
        except LoadError as error:
            self._wire.send("reply", LOADED, error)
            os._exit(1)
        self._engine = engine
        engine.start_serving(self._reports.append, self._send_step)
        release_startup_memory()
        self._wire.send("reply", LOADED, (engine.status(), engine.tokenizer.constructor_arguments))
        engine.wait()
        engine.close()
        os._exit(self._exit_status)  # A thread may be inside a grammar's compiler.

    def _send_step(self) -> None:
        self._wire.send("step", self._reports, self._events)
        self._reports.clear()
        self._events.clear()

    def _listen(self) -> None:
        for method, call, *arguments in self._wire.messages():
            if method == "close":
                self._exit_status = 0
                break
            assert self._engine
            if method == "cancel":
                [request_id] = arguments
                self._engine.cancel(request_id)
            elif method == "status":
                self._wire.send("reply", call, self._engine.status())
            else:
                prompt, params, beside = arguments
                # Compiling or tokenizing these would hold up other commands.
                if params.grammar or params.prediction or params.outline:
                    threading.Thread(target=self._submit, args=(call, prompt, params, beside), daemon=True).start()
                else:
                    self._submit(call, prompt, params, beside)
        if not self._engine:
            os._exit(1)
        self._engine.stop()

    def _submit(self, call: int, prompt: Sequence[int], params: SamplingParams, beside: int | None) -> None:
        assert self._engine
        result: int | Exception
        try:
            result = self._engine.submit(
                prompt, params, lambda event: self._events.append((call, flatten(event))), beside=beside
            )
        except (RequestError, EngineError) as error:
            result = error
        except Exception as error:
            logger.exception("A request could not be started")
            result = EngineError(f"The request could not be started: {first_line(error)}")
        self._wire.send("reply", call, result)
