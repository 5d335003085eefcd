"""The public `Engine`, and the subclass that this project itself uses."""

import atexit
import contextlib
import functools
import itertools
import queue
from collections.abc import Callable, Generator, Mapping, Sequence
from os import PathLike
from types import TracebackType
from typing import Any, Self, get_args

import numpy as np

from lookup.engine.adapters import BASE_MODEL, Adapter
from lookup.engine.builder import EngineParts, build_engine
from lookup.engine.defaults import ModelDefaults
from lookup.engine.drafting import Drafting
from lookup.engine.events import Event, Failure, Output, Status, StepReport
from lookup.engine.kv_cache_manager import KVCacheManager
from lookup.engine.params import TREE_MODES, EngineOptions, SamplingParams, Speculation
from lookup.engine.recording import Transcript
from lookup.engine.request import Pooled, Pooling, Request
from lookup.engine.request_images import RequestImages
from lookup.engine.scheduler import Scheduler
from lookup.engine.sequence import SequenceState
from lookup.engine.worker import Worker
from lookup.errors import EngineError, RequestError
from lookup.multimodal.prompt import ImagePrompt
from lookup.progress import Progress, silent
from lookup.runners.base import Runner
from lookup.spec_decode.ngram.index import index_of
from lookup.spec_decode.ngram.texts.outline import index_outline
from lookup.spec_decode.proposers.bigram_table import BigramTable
from lookup.spec_decode.speculator import Speculator
from lookup.text.grammar import Grammars
from lookup.text.tokenizer import Tokenizer

_DEFAULT_OPTIONS = EngineOptions()
_DEFAULT_PARAMS = SamplingParams()
_NO_SPECULATION = Speculation(mode="off")


class Engine:
    """Loads a model, by hub name or folder, and answers requests from any thread until it is closed.

    With no model named, it takes a SmolLM2 that suits the device. `on_step` is called on the engine's thread after
    every step, and must not raise. Raises LoadError.
    """

    def __init__(
        self,
        model: str | PathLike[str] | None = None,
        options: EngineOptions = _DEFAULT_OPTIONS,
        *,
        progress: Progress = silent,
        on_step: Callable[[StepReport], object] | None = None,
    ) -> None:
        self._start(build_engine(None if model is None else str(model), options, progress, on_step), options)

    def _start(self, parts: EngineParts, options: EngineOptions) -> None:
        self._parts = parts
        self._max_images = options.max_images
        self._ids = itertools.count()
        limit = None if options.max_queue is None else options.max_num_seqs + options.max_queue
        self._worker = Worker(parts.loop, parts.runner, parts.bigram_table, limit)
        if parts.history_file:
            parts.history_file.start()
        atexit.register(self.close)  # An interpreter that exits in the middle of a step can crash.

    def render(self, messages: Sequence[Mapping[str, Any]], **template_variables: Any) -> list[int]:
        """A conversation as token ids, through the chat template. Raises RequestError.

        The list also carries any images of the messages, so pass it on as it is.
        """
        return self._parts.tokenizer.render(messages, template_variables)

    def encode(self, text: str) -> list[int]:
        """Plain text as token ids, with no chat template."""
        return self._parts.tokenizer.encode(text)

    def decode(self, token_ids: Sequence[int]) -> str:
        return self._parts.tokenizer.decode(token_ids)

    def submit(
        self,
        prompt: Sequence[int] | np.ndarray,
        params: SamplingParams,
        on_event: Callable[[Event], object],
        *,
        beside: int | None = None,
    ) -> int:
        """Start a request and return its id. Raises RequestError, QueueFullError, or EngineError once closed.

        A grammar is compiled and a prediction tokenized here, while the caller waits. A request `beside` an earlier
        one's id joins that one's request group, which counts as one request for fair scheduling.

        `on_event` is called on the engine's thread, so it should only hand the event on. Events end when every
        choice has had an Output with a `finish_reason`, or with a Failure.
        """
        parts = self._parts
        tokens = parts.defaults.prompt(prompt)
        resolved = parts.defaults.resolve(params, len(tokens))
        adapter = self._adapter(params.adapter)
        images = self._images(prompt, tokens, params) if isinstance(prompt, ImagePrompt) and prompt.images else None
        prediction = None
        if params.prediction and resolved.speculation.mode in TREE_MODES:
            guess = params.prediction.encode(errors="replace").decode()  # A guess need not be valid Unicode.
            prediction = index_of(np.array(parts.tokenizer.encode_fragment(guess), np.int32))
        outline = None
        if params.outline and resolved.speculation.mode in TREE_MODES:
            outline = index_outline(params.outline, parts.tokenizer)
        if resolved.speculation.mode == "drafter" and not parts.runner.drafter:
            raise RequestError("No trained drafter is loaded. Start the server with --draft-model.", "speculation.mode")
        matcher = None if params.grammar is None else parts.grammars.compile(params.grammar)
        new_text = functools.partial(
            parts.tokenizer.stream, tokens, resolved.stop_strings, params.skip_special_tokens, params.reasoning_markers
        )
        request_id = next(self._ids)
        request = Request(
            id=request_id,
            group=request_id if beside is None else beside,
            prompt=tokens,
            params=params,
            resolved=resolved,
            on_event=functools.partial(self._worker.deliver, request_id),
            new_text=new_text,
            matcher=matcher,
            prediction=prediction,
            outline=outline,
            adapter=adapter,
            images=images,
        )
        self._worker.submit([SequenceState(request, choice) for choice in range(params.n)], on_event)
        return request_id

    def _adapter(self, name: str | None) -> Adapter:
        adapters = self._parts.adapters
        if name is None:
            return BASE_MODEL
        if name not in adapters:
            known = f"The adapters are: {', '.join(adapters)}." if adapters else "Load it with --lora-modules."
            raise RequestError(f"There is no adapter named {name!r:.100}. {known}", "adapter")
        return adapters[name]

    def _images(self, prompt: ImagePrompt, tokens: np.ndarray, params: SamplingParams) -> RequestImages:
        parts = self._parts
        if not parts.loop.encoder:
            raise RequestError(f"{parts.model} is running without a vision tower, and takes no images.", "prompt")
        if len(prompt.images) > self._max_images:
            raise RequestError(
                f"The prompt has {len(prompt.images)} images. The limit is {self._max_images}.", "prompt"
            )
        tenant = params.cache_salt if params.cache_prompt else None
        images = RequestImages(prompt, tokens, parts.loop.encoder, tenant, whole=parts.runner.sees_whole_images)
        if images.longest_whole_block > (limit := parts.loop.scheduler.max_step_nodes):
            raise RequestError(
                f"An image has {images.longest_whole_block} tokens, and this runner takes {limit} at once. "
                "Ask for fewer with --mm-processor-kwargs.",
                "prompt",
            )
        size = parts.runner.pool_size
        at_once = min(size.kv_cache_spec.window - 1 + images.longest_whole_block, len(tokens))
        if size.window_slots and at_once > size.window_slots:
            raise RequestError(
                f"The KV cache has no room for an image of {images.longest_whole_block} tokens beside its sliding "
                "window. Raise --kv-cache-gib.",
                "prompt",
            )
        return images

    def cancel(self, request_id: int) -> None:
        """End a request's unfinished choices with the reason "abort". Harmless if there are none."""
        self._worker.cancel(request_id)

    def generate(
        self, prompt: Sequence[int] | np.ndarray, params: SamplingParams = _DEFAULT_PARAMS
    ) -> Generator[Output, None, None]:
        """`submit` as an iterator, which raises EngineError for a Failure. Closing it cancels the request."""
        events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        request_id = self.submit(prompt, params, events.put)
        unfinished = params.n
        try:
            while unfinished:
                event = events.get()
                if isinstance(event, Failure):
                    raise EngineError(event.message)
                unfinished -= event.finish_reason is not None
                yield event
        finally:
            if unfinished:
                self.cancel(request_id)

    def status(self) -> Status:
        """What is loaded, and how busy it is now."""
        parts = self._parts
        runner = self._parts.runner
        scheduler = self._parts.loop.scheduler
        windows = scheduler.pool.windows
        states = scheduler.pool.states
        return Status(
            model=parts.model,
            device=str(runner.device),
            runner=runner.name,
            dtype=runner.quantization or str(runner.dtype).removeprefix("torch."),
            speculation=parts.speculation,
            has_chat_template=parts.tokenizer.has_chat_template,
            max_model_len=parts.max_model_len,
            kv_slots=runner.capacity,
            kv_bytes=runner.pool_size.bytes,
            alive=self._worker.alive,
            running=len(scheduler.kv_manager.running),
            waiting=scheduler.admission.waiting,
            kv_slots_used=scheduler.pool.used,
            device_memory_bytes=runner.memory_used(),
            base_table_filled=self._worker.bigram_table_filled,
            window_slots=runner.pool_size.window_slots,
            window_slots_used=windows.used if windows else 0,
            states=runner.pool_size.states,
            states_used=states.used if states else 0,
            state_snapshots=states.only_cached if states else 0,
            drafter=runner.drafter.drafter.name if runner.drafter else None,
            drafter_kind=runner.drafter.drafter.kind if runner.drafter else None,
            sees_images=parts.loop.encoder is not None,
            adapters=tuple(parts.adapters),
        )

    def close(self) -> None:
        """Fail the unfinished requests, save the history, and stop the engine's threads."""
        atexit.unregister(self.close)
        self._worker.stop()
        self._worker.join()
        if self._parts.history_file:
            self._parts.history_file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.close()


class InternalEngine(Engine):
    """An engine whose parts are in reach, for the server, the benchmarks and the tests. It is not public API.

    `tokenizer`, `defaults` and `grammars` are for any thread. Use the others from `on_step`, or while it is idle.
    One that `pools` can `pool`, and loads nothing for speculation or images. One with `recorded_layers` keeps each
    token's residuals after so many layers, for `take_transcript`.
    """

    def __init__(
        self,
        model: str | PathLike[str] | None = None,
        options: EngineOptions = _DEFAULT_OPTIONS,
        *,
        progress: Progress = silent,
        on_step: Callable[[StepReport], object] | None = None,
        pools: bool = False,
        recorded_layers: tuple[int, ...] = (),
    ) -> None:
        self._pools = pools
        name = None if model is None else str(model)
        self._start(build_engine(name, options, progress, on_step, pools, recorded_layers), options)

    def take_transcript(self, request_id: int) -> Transcript | None:
        """Of a request that has ended. None if it was cancelled while it waited."""
        assert self._parts.loop.recorder
        return self._parts.loop.recorder.transcripts.pop(request_id, None)

    def pool(
        self,
        tokens: Sequence[int] | np.ndarray,
        pooling: Pooling,
        salt: str,
        on_done: Callable[[np.ndarray | Exception], object],
        beside: int | None = None,
    ) -> int:
        """`submit` for the last token's hidden state, or the mean of all. The tokens may fill the whole context.

        `on_done` gets the fp32 vector, not normalized, or an EngineError. It is not called after a `cancel`.
        """
        if not self._pools:
            raise EngineError("This engine was not started with pools=True.")
        if pooling not in get_args(Pooling):
            raise RequestError(f"pooling must be last or mean, not {pooling!r:.40}.", "pooling")
        parts = self._parts
        prompt = parts.defaults.prompt(tokens, needs_answer=False)
        pooled = Pooled(pooling)

        def on_event(event: Event) -> None:
            if isinstance(event, Failure):
                on_done(EngineError(event.message))
            elif event.finish_reason != "abort":
                on_done((pooled.total / (len(prompt) if pooling == "mean" else 1)).astype(np.float32))

        # The mean needs every token's hidden state, and the prefix cache has none.
        params = SamplingParams(
            max_tokens=0, speculation=_NO_SPECULATION, cache_salt=salt, cache_prompt=pooling == "last"
        )
        request_id = next(self._ids)
        request = Request(
            id=request_id,
            group=request_id if beside is None else beside,
            prompt=prompt,
            params=params,
            resolved=parts.defaults.resolve(params, len(prompt)),
            on_event=functools.partial(self._worker.deliver, request_id),
            new_text=functools.partial(parts.tokenizer.stream, prompt[:0], (), True),
            pooled=pooled,
        )
        self._worker.submit([SequenceState(request, choice=0)], on_event)
        return request_id

    @property
    def tokenizer(self) -> Tokenizer:
        return self._parts.tokenizer

    @property
    def defaults(self) -> ModelDefaults:
        return self._parts.defaults

    @property
    def grammars(self) -> Grammars:
        return self._parts.grammars

    @property
    def runner(self) -> Runner:
        return self._parts.runner

    @property
    def scheduler(self) -> Scheduler:
        return self._parts.loop.scheduler

    @property
    def kv_manager(self) -> KVCacheManager:
        return self._parts.loop.scheduler.kv_manager

    @property
    def drafting(self) -> Drafting:
        return self._parts.loop.drafting

    @property
    def speculator(self) -> Speculator:
        return self._parts.loop.drafting.speculator

    @property
    def bigram_table(self) -> BigramTable | None:
        return self._parts.bigram_table

    @property
    def alive(self) -> bool:
        return self._worker.alive

    def stop(self) -> None:
        self._worker.stop()

    def wait(self) -> None:
        """Block until the engine has been stopped, or has died."""
        self._worker.join()

    def start_serving(self, on_step: Callable[[StepReport], object], after_events: Callable[[], object]) -> None:
        """`after_events` is called on the engine's thread once each step's events are all out."""
        self._parts.loop.on_step = on_step
        self._parts.loop.after_events = after_events
        # The first grammar indexes the vocabulary under the GIL, which would pause the streams.
        with contextlib.suppress(RequestError):  # A request with a grammar is told why there are none.
            self._parts.grammars.compile('start: "a"')
