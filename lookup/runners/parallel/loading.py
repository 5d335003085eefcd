"""Starts the workers, and loads a model on all the ranks at once."""

import dataclasses
import logging
import os
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from lookup.errors import LoadError
from lookup.models.checkpoint import Checkpoint
from lookup.models.drafters.discovery import DrafterFiles
from lookup.models.drafters.spec import Drafter
from lookup.models.quantize import QUANTIZERS
from lookup.models.spec import Model
from lookup.models.transforms.shard import check_size, shard, shard_drafter, working_sizes
from lookup.progress import Progress
from lookup.runners.base import Runner, RunnerOptions
from lookup.runners.parallel.devices import Place, pin_thread, place_ranks
from lookup.runners.parallel.messages import DrafterJob, Job
from lookup.runners.parallel.processes import Workers
from lookup.runners.parallel.runner import ParallelRunner

logger = logging.getLogger(__name__)


class ParallelLoader:
    """Constructing it refuses a size that can't work. `load` is a native runner's, which every rank calls."""

    def __init__(
        self,
        load: Callable[..., Runner],
        checkpoint: Checkpoint,
        model: Model,
        options: RunnerOptions,
        progress: Progress,
        *,
        size: int,
        files: DrafterFiles | None,
        adapters: Mapping[str, str | os.PathLike[str]],
        images: bool,
    ) -> None:
        check_size(model, size)
        self._places = place_ranks(options.device, options.threads, size, working_sizes(model))
        self._checkpoint = checkpoint
        self._model = model
        self._progress = progress
        self._files = files
        self._job = Job(
            rank=0,
            size=size,
            load=load,
            name=checkpoint.name,
            path=checkpoint.path,
            quantization=next((key for key, each in QUANTIZERS.items() if each is checkpoint.quantize_to), None),
            options=options,
            adapters=dict(adapters),
            images=images,
            drafter=None,
        )

    def __call__(self, drafter: Drafter | None) -> Runner:
        """Each attempt has workers of its own, and one that fails leaves none."""
        job = self._job
        share = shard(self._model, 0, job.size)
        if drafter:
            drafter = shard_drafter(drafter, self._model, share, 0, job.size)
        if drafter and self._files and drafter.kind == "assistant":
            job = dataclasses.replace(job, drafter=DrafterJob(self._files.name, self._files.path))
        own, *others = self._places
        workers = Workers()
        try:
            self._progress("Starting the ranks", 0, None)
            for rank, place in enumerate(others, 1):
                workers.start(dataclasses.replace(job, rank=rank, options=self._options(place)), place)
            local = _run_pinned(partial(self._load_own_share, workers, share, drafter), own)
            runner = ParallelRunner(local, workers, own, shares_drafter=job.drafter is not None)
        except BaseException as error:
            cause = workers.cause() if isinstance(error, Exception) else None
            workers.close()
            if cause:
                raise LoadError(cause) from error
            raise
        logger.info("The model is divided among %d ranks: %s.", job.size, "; ".join(map(_describe, self._places)))
        return runner

    def _options(self, place: Place) -> RunnerOptions:
        return dataclasses.replace(self._job.options, device=place.device, threads=place.threads)

    def _load_own_share(self, workers: Workers, share: Model, drafter: Drafter | None) -> Runner:
        def progress(stage: str, done: int, total: int | None) -> None:
            workers.require_alive()
            self._progress(stage, done, total)

        own = self._places[0]
        options = dataclasses.replace(self._options(own), ranks=workers.connect(own))
        runner = self._job.load(self._checkpoint, share, options, progress, drafter)
        try:
            workers.wait_until_loaded()
        except BaseException:
            runner.close()
            raise
        return runner


def _run_pinned(load: Callable[[], Runner], place: Place) -> Runner:
    """On a new thread, so that torch's helper threads are new and pinned too, and the caller's stay as they are."""
    if not place.cpus:
        return load()
    executor = ThreadPoolExecutor(1, "lookup-load", initializer=pin_thread, initargs=(place.cpus,))
    try:
        return executor.submit(load).result()
    finally:
        executor.shutdown(wait=False)  # After Ctrl-C, the load ends at its next report of progress.


def _describe(place: Place) -> str:
    if place.device.type != "cpu":
        return str(place.device)
    cpus = f" on the CPUs {','.join(map(str, sorted(place.cpus)))}" if place.cpus else ""
    return f"{place.threads} thread{'s' * (place.threads > 1)}{cpus}"
