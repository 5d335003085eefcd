"""`lookup train-drafter`: the model writes, a head learns from that, and the engine is timed with the head."""

import dataclasses
import gc
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from lookup.engine.builder import open_model
from lookup.engine.engine import Engine, InternalEngine
from lookup.engine.params import EngineOptions
from lookup.errors import LoadError, RequestError, UnsupportedError
from lookup.models.checkpoint import Checkpoint
from lookup.models.digest import weights_digest
from lookup.models.drafters.discovery import find_shipped_drafter
from lookup.models.drafters.self_taught import Origin, find_cached_head, heads_folder
from lookup.models.spec import Model
from lookup.progress import Progress, silent
from lookup.runners.base import RunnerOptions
from lookup.runners.select import NATIVE
from lookup.training.acceptance import Acceptance
from lookup.training.folder import HeadFolder, open_folder
from lookup.training.layout import TAPS_KEY, new_config
from lookup.training.speed import Speed, measure_speed
from lookup.training.trainer import Trainer
from lookup.training.writing import AT_ONCE, Prompt, Writer

logger = logging.getLogger(__name__)

_WRITING_SHARE = 0.67  # of the time. The rest trains.
_TIMING_SHARE = 0.08
_MAX_TIMING_SECONDS = 40
_LEAST_WORK_SHARE = 0.5  # of the time, that writing and training get however slowly the model loads
_LEAST_ROUND_SHARE = 0.05  # of their time. A shorter round of writing and training is not begun.
_GPU_KV_CACHE_GIB = 4.0  # The head needs the device's memory too.


@dataclass(frozen=True)
class Outcome:
    folder: Path
    is_served: bool  # whether the model uses the head with no flag
    improved: bool  # Otherwise the folder has an earlier run's head.
    written_tokens: int
    kept_tokens: int  # with those of earlier runs
    acceptance: Acceptance
    speed: Speed | None  # None if no held-out answer takes a decoding step


def train_drafter(
    model: str | None,
    options: EngineOptions,
    seconds: float,
    *,
    prompts: Sequence[Prompt] = (),
    output: Path | None = None,
    progress: Progress = silent,
) -> Outcome:
    """The time counts from when the model has been downloaded. Raises LoadError."""
    if prompts and output is None:
        raise LoadError(
            "--prompts needs --output. A head holds traces of what it learned from, and one in the cache would serve "
            "every tenant."
        )
    checkpoint, runner_options = open_model(model, options, progress)
    start = time.monotonic()
    target = _native_model(checkpoint, options, runner_options.device)
    origin = Origin(checkpoint.name, weights_digest(checkpoint.weight_files), from_prompts=bool(prompts))
    path = output or heads_folder() / origin.weights_digest
    shipped = None if output else find_shipped_drafter(checkpoint, progress, options.revision)
    if shipped:
        logger.warning("%s has a drafter of its own. Only --draft-model will load the new one.", checkpoint.name)
    is_on_gpu = runner_options.device.type != "cpu"
    options = dataclasses.replace(
        options,
        runner=runner_options.device.type if options.runner == "auto" else options.runner,  # type: ignore[arg-type]
        local_path=checkpoint.path,
        max_num_seqs=AT_ONCE,
        kv_cache_gib=options.kv_cache_gib or (_GPU_KV_CACHE_GIB if is_on_gpu else None),
        language_model_only=True,
        bigram_table=False,
    )

    with open_folder(path, new_config(target, runner_options.max_model_len), origin) as folder:
        trainer = Trainer(folder, target, runner_options.device)
        writing = dataclasses.replace(options, speculation="off")  # A full batch has no compute to spare for drafts.
        taps = tuple(folder.config[TAPS_KEY])
        with InternalEngine(checkpoint.name, writing, progress=progress, recorded_layers=taps) as engine:
            trainer.require_memory()
            loading_seconds = time.monotonic() - start
            timing_seconds = min(_TIMING_SHARE * seconds, _MAX_TIMING_SECONDS)
            work_seconds = max(seconds - 2 * loading_seconds - timing_seconds, _LEAST_WORK_SHARE * seconds)
            try:
                writer = Writer(engine, target.hidden, folder.texts, folder.held_out, prompts)
                _work(writer, trainer, folder, work_seconds, runner_options, progress)
            except RequestError as error:
                raise LoadError(f"{checkpoint.name} can't ask itself questions: {error}") from error
            except torch.OutOfMemoryError as error:
                raise LoadError("The head doesn't fit beside the model. Try a lower --kv-cache-gib.") from error
        written_tokens = writer.tokens
        del engine, writer
        gc.collect()  # The next engine needs that one's memory.

        with Engine(checkpoint.name, dataclasses.replace(options, draft_model=path), progress=progress) as timed:
            progress("Timing it on held-out prompts", 0, None)
            timing_seconds = min(start + seconds - time.monotonic(), _MAX_TIMING_SECONDS)
            speed = measure_speed(timed, folder.held_out, time.monotonic() + timing_seconds)
        assert trainer.best
        return Outcome(
            folder=path,
            is_served=not (output or shipped) and find_cached_head(checkpoint) is not None,
            improved=trainer.improved,
            written_tokens=written_tokens,
            kept_tokens=folder.texts.taught_tokens,
            acceptance=trainer.best,
            speed=speed,
        )


def _native_model(checkpoint: Checkpoint, options: EngineOptions, device: torch.device) -> Model:
    reason = "that runner was asked for" if options.runner == "transformers" else f"the device is {device}"
    if options.runner != "transformers" and device.type in NATIVE:
        try:
            return checkpoint.describe()
        except UnsupportedError as error:
            reason = f"the native runners do not implement {error}"
    raise LoadError(
        f"{checkpoint.name} can't have a trained drafter: it runs on the transformers runner, since {reason}. "
        "Only the cpu and the cuda runner give a model's hidden states, and run a head."
    )


def _work(
    writer: Writer, trainer: Trainer, folder: HeadFolder, seconds: float, options: RunnerOptions, progress: Progress
) -> None:
    """One round of writing and training, or several if the disk is small or the head learns quickly."""
    start = time.monotonic()
    deadline = start + seconds

    def showing(stage: str) -> Callable[[], object]:
        return lambda: progress(stage, int(time.monotonic() - start), int(seconds) + 1)

    def untrained_seconds() -> float:
        """That it took to write what the head has not learned, perhaps in a run that was cut short."""
        return sum(file.seconds for file in folder.texts.files if file.number > trainer.trained_files)

    while (left := deadline - time.monotonic()) > _LEAST_ROUND_SHARE * seconds:
        writing_seconds = _WRITING_SHARE * (left + untrained_seconds()) - untrained_seconds()
        if not folder.held_out.files:
            writing_seconds = max(writing_seconds, left / 4)
        torch.set_num_threads(1)  # The engine has the cores.
        is_disk_full = writer.write(time.monotonic() + writing_seconds, showing("Writing answers"))
        if not (folder.texts.files and folder.held_out.files):
            continue
        logger.info("Training on %d tokens of the model's own text.", folder.texts.taught_tokens)
        stop = time.monotonic() + untrained_seconds() * (1 - _WRITING_SHARE) / _WRITING_SHARE
        torch.set_num_threads(options.threads)
        trainer.train(min(stop, deadline) if is_disk_full else deadline, showing("Training the head"))
    if not trainer.best:
        raise LoadError(
            f"That was too little time to train and to test a head. The model's {writer.tokens} new tokens are kept. "
            "Run the command again with more --minutes."
        )
