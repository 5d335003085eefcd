"""Finds each model's task, and divides the cores and the memory among several."""

import dataclasses
import multiprocessing
import re
from collections.abc import Iterable, MutableSequence, Sequence
from dataclasses import dataclass
from typing import cast

import torch

from lookup import EngineOptions, LoadError
from lookup.errors import UnsupportedError
from lookup.host import usable_cores
from lookup.models.checkpoint import Checkpoint
from lookup.models.download import fetch
from lookup.pooling.base import Task
from lookup.pooling.loading import task_of
from lookup.progress import Progress
from lookup.runners.memory import GIB
from lookup.runners.parallel.devices import require_devices_before_download
from lookup.runners.select import resolve_device
from lookup.sharing import Share
from lookup_server.api.service import JOBS
from lookup_server.config import ModelConfig

# Among several models, a pooler takes these only from its own table. Otherwise they are meant for the generators.
GENERATOR_OPTIONS = ("runner", "dtype", "quantization", "max_model_len", "kv_cache_dtype", "tensor_parallel_size")
_MEMORY_OPTIONS = ("kv_cache_gib", "gpu_memory_utilization")
_GENERATOR_FILES = ("draft_model", "corpus", "history", "mmproj")
_POOLER_BATCH_BYTES = GIB  # that a pooler takes on a GPU only once it has work
_POOLER_CACHES_IN_A_PART = 4  # A decoder that embeds keeps no conversations, so it needs less of a GPU.
_DEFAULTS = EngineOptions()


@dataclass(frozen=True, kw_only=True)
class Placement:
    config: ModelConfig
    task: Task
    device: torch.device
    options: EngineOptions
    share: Share | None = None  # None for a lone model


def place(configs: Sequence[ModelConfig], progress: Progress) -> list[Placement]:
    """Fetches every model first, so that a wrong name is reported before minutes of loading. Raises LoadError."""
    placements = [_identify(config, progress) for config in configs]
    if len(placements) == 1:
        return placements
    if any(each.task == "generate" for each in placements):
        for each in placements:
            _refuse_misplaced_files(each)
    placements = [dataclasses.replace(each, options=_among_several(each)) for each in placements]
    busy = cast(MutableSequence[int], multiprocessing.get_context("spawn").RawArray("b", len(placements)))
    return [_with_share(number, placements, busy) for number in range(len(placements))]


def loading_order(placements: Sequence[Placement]) -> list[int]:
    """Poolers come first, so that the generators size their KV caches from what is really left."""
    return sorted(range(len(placements)), key=lambda number: placements[number].task == "generate")


def with_defaults(options: EngineOptions, names: Iterable[str]) -> EngineOptions:
    return dataclasses.replace(options, **{name: getattr(_DEFAULTS, name) for name in names})


def _identify(config: ModelConfig, progress: Progress) -> Placement:
    options = config.options
    name = config.model or "The default model"
    device = _device(options)
    if config.model:
        require_devices_before_download(config.model, device, options.threads, options.tensor_parallel_size)
    path = fetch(config.model, progress, revision=options.revision) if config.model else None
    task = task_of(name, path) if path and config.task != "generate" else "generate"
    # llama-server's rerankers are often started with --embeddings too.
    if config.task not in (None, task) and (config.task, task) != ("embed", "rerank"):
        raise LoadError(
            f"{name} can {JOBS[task]}, but it can't {JOBS[config.task]}. Leave out the flag that asks for that, or "
            "name a model that can. One server can have both: lookup serve MODEL OTHER_MODEL."
        )
    if task != "generate" and options.lora_modules:
        raise LoadError(f"{name} doesn't generate text, so it takes no LoRA adapter. Name the adapter's base first.")
    return Placement(config=config, task=task, device=device, options=dataclasses.replace(options, local_path=path))


def _among_several(placement: Placement) -> EngineOptions:
    """An idle model must leave the cores alone, so it uses a stored bigram table but computes none."""
    options = dataclasses.replace(placement.options, bigram_table=False)
    if placement.task == "generate":
        return options
    return with_defaults(options, {*GENERATOR_OPTIONS, *_MEMORY_OPTIONS} - placement.config.own_options)


def _refuse_misplaced_files(placement: Placement) -> None:
    """They go to the first model. A pooler would ignore them, and the generator would run without them."""
    for name in _GENERATOR_FILES:
        if placement.task != "generate" and getattr(placement.options, name):
            raise LoadError(
                f"--{name.replace('_', '-')} goes to {placement.config.model}, which doesn't generate text. "
                "Name the model that it is for first, or put it in that model's table of --config."
            )


def _with_share(number: int, placements: Sequence[Placement], busy: MutableSequence[int]) -> Placement:
    placement = placements[number]
    device = placement.device
    order = [other for other in loading_order(placements) if _devices(placements[other]) & _devices(placement)]
    neighbours = [placements[other] for other in order]
    later = neighbours[order.index(number) + 1 :]
    generators = sum(each.task == "generate" for each in neighbours)
    reserved = sum(_unclaimed_bytes(each) for each in later if each.task == "generate")
    on_cpu = device.type == "cpu"
    if on_cpu:  # A cache takes its memory only as it fills, so the earlier ones' part still looks free.
        caches = generators + (placement.task != "generate")
    else:
        caches = 1 + sum(each.options.kv_cache_gib is None for each in later)
        if placement.task != "generate" and generators:
            caches *= _POOLER_CACHES_IN_A_PART
        reserved += _POOLER_BATCH_BYTES * (len(neighbours) - generators)

    options = placement.options
    if options.gpu_memory_utilization and "gpu_memory_utilization" not in placement.config.own_options:
        options = dataclasses.replace(options, gpu_memory_utilization=options.gpu_memory_utilization / generators)
    share = Share(
        cores=usable_cores(),
        busy=busy,
        place=number if on_cpu else None,
        background=on_cpu and placement.task != "generate",
        reserved_bytes=reserved,
        caches=caches,
        ranks=options.tensor_parallel_size,
    )
    return dataclasses.replace(placement, options=options, share=share)


def _devices(placement: Placement) -> set[torch.device]:
    device = placement.device
    count = 1 if device.type == "cpu" else placement.options.tensor_parallel_size
    return {torch.device(device.type, device.index + rank) for rank in range(count)}


def _device(options: EngineOptions) -> torch.device:
    """It leaves a GPU that exists untouched, since this process would then hold memory there. Raises LoadError."""
    found = re.fullmatch(r"(cuda|xpu)(?::(\d+))?", options.device)
    if found and int(found[2] or 0) < torch.accelerator.device_count():
        device = torch.device(options.device)
    else:
        device = resolve_device(options.device, options.runner)
    return torch.device(device.type, device.index or 0)


def _unclaimed_bytes(placement: Placement) -> int:
    """What a generator that has yet to load will need for its weights, and for a KV cache of a given size."""
    options = placement.options
    assert placement.config.model and options.local_path
    checkpoint = Checkpoint(placement.config.model, options.local_path, options.quantization)
    dtype = checkpoint.dtype if placement.device.type == "cpu" else torch.bfloat16
    if options.dtype != "auto":
        dtype = getattr(torch, options.dtype)
    try:
        weights = checkpoint.weight_bytes(dtype)
    except UnsupportedError:  # It will go through transformers.
        weights = checkpoint.weight_bytes(dtype, dequantized=True)
    cache = int((options.kv_cache_gib or 0) * GIB)  # of each rank
    if placement.device.type == "cpu":
        return weights + cache * options.tensor_parallel_size
    return weights // options.tensor_parallel_size + cache
