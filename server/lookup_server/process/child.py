"""A model's side. It ends with a non-zero status as soon as the model or the server has died."""

import logging
import os
import signal
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeVar

from lookup import EngineError, LoadError, RequestError, SamplingParams, StepReport
from lookup.errors import first_line
from lookup.footprint import release_startup_memory
from lookup.pooling.base import Pooler, PoolingRequest, PoolingResult
from lookup.sharing import Share, adopt
from lookup_server.cli.console import configure_logging
from lookup_server.process.wire import LOADED, Wire, flatten

if TYPE_CHECKING:
    from lookup.engine.engine import InternalEngine

logger = logging.getLogger(__name__)

_WATCH_SECONDS = 1.0

Model = TypeVar("Model", "InternalEngine", Pooler)


def run(
    connection: Connection, kind: "type[Child[Any]]", load: Callable[..., Any], log_level: int, share: Share | None
) -> NoReturn:
    for number in (signal.SIGINT, signal.SIGTERM):  # A terminal signals every process, and the server drains.
        signal.signal(number, signal.SIG_IGN)
    configure_logging(log_level)
    if share:
        adopt(share)
    kind(Wire(connection)).run(load)


class Child(ABC, Generic[Model]):
    def __init__(self, wire: Wire) -> None:
        self._wire = wire
        self._exit_status = 1
        self._model: Model | None = None

    def run(self, load: Callable[..., Model]) -> NoReturn:
        threading.Thread(target=self._listen, name="lookup-commands", daemon=True).start()
        try:
            model = load(progress=lambda *stage: self._wire.send("progress", *stage))
        except LoadError as error:
            self._wire.send("reply", LOADED, error)
            os._exit(1)
        self._model = model
        self._serve(model)
        model.close()
        os._exit(self._exit_status)  # A thread may be inside a grammar's compiler.

    @abstractmethod
    def _serve(self, model: Model) -> None:
        """Tell the server that the model has loaded, and return once it has been stopped or has died."""

    @abstractmethod
    def _submit(self, model: Model, call: int, *arguments: Any) -> None: ...

    @abstractmethod
    def _stop(self, model: Model) -> None: ...

    def _report_loaded(self, description: object) -> None:
        release_startup_memory()
        self._wire.send("reply", LOADED, description)

    def _listen(self) -> None:
        for method, call, *arguments in self._wire.messages():
            if method == "close":
                self._exit_status = 0
                break
            assert self._model
            if method == "cancel":
                [request_id] = arguments
                self._model.cancel(request_id)
            elif method == "status":
                self._wire.send("reply", call, self._model.status())
            else:
                self._submit(self._model, call, *arguments)
        if not self._model:
            os._exit(1)
        self._stop(self._model)

    def _reply(self, call: int, submit: Callable[[], int]) -> None:
        result: int | Exception
        try:
            result = submit()
        except (RequestError, EngineError) as error:
            result = error
        except Exception as error:
            logger.exception("A request could not be started")
            result = EngineError(f"The request could not be started: {first_line(error)}")
        self._wire.send("reply", call, result)


class EngineChild(Child["InternalEngine"]):
    def __init__(self, wire: Wire) -> None:
        super().__init__(wire)
        self._reports: list[StepReport] = []
        self._events: list[tuple[int, Any]] = []

    def _serve(self, model: "InternalEngine") -> None:
        model.start_serving(self._reports.append, self._send_step)
        self._report_loaded((model.status(), model.tokenizer.constructor_arguments))
        model.wait()

    def _submit(self, model: "InternalEngine", call: int, *arguments: Any) -> None:
        prompt: Sequence[int]
        params: SamplingParams
        prompt, params, beside = arguments

        def submit() -> int:
            return model.submit(
                prompt, params, lambda event: self._events.append((call, flatten(event))), beside=beside
            )

        # Compiling or tokenizing these would hold up other commands.
        if params.grammar or params.prediction or params.outline:
            threading.Thread(target=self._reply, args=(call, submit), daemon=True).start()
        else:
            self._reply(call, submit)

    def _stop(self, model: "InternalEngine") -> None:
        model.stop()

    def _send_step(self) -> None:
        self._wire.send("step", self._reports, self._events)
        self._reports.clear()
        self._events.clear()


class PoolerChild(Child[Pooler]):
    def __init__(self, wire: Wire) -> None:
        super().__init__(wire)
        self._stopped = threading.Event()

    def _serve(self, model: Pooler) -> None:
        self._report_loaded(model.status())
        # A dying engine fails its requests before it is known to be dead, so their errors can't show it.
        while not self._stopped.wait(_WATCH_SECONDS) and model.status().alive:
            pass

    def _submit(self, model: Pooler, call: int, *arguments: Any) -> None:
        request: PoolingRequest
        [request] = arguments

        def on_done(outcome: PoolingResult | Exception) -> None:
            if not isinstance(outcome, PoolingResult | RequestError | EngineError):
                outcome = EngineError(first_line(outcome))  # Another library's error may not survive pickling.
            self._wire.send("done", call, outcome)

        # Tokenizing would hold up other commands.
        threading.Thread(target=self._reply, args=(call, lambda: model.submit(request, on_done)), daemon=True).start()

    def _stop(self, model: Pooler) -> None:
        self._stopped.set()
