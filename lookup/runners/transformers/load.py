"""Loads a model with transformers, and picks the runner that its cache allows."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from transformers import AutoModelForCausalLM
from transformers.utils import logging as transformers_logging

from lookup.errors import LoadError, first_line
from lookup.models.checkpoint import Checkpoint
from lookup.progress import Progress
from lookup.runners.base import Runner, RunnerOptions
from lookup.runners.memory import require_room
from lookup.runners.transformers.model import CausalModel
from lookup.runners.transformers.pooled import PooledRunner, fits_a_pool
from lookup.runners.transformers.stateful import StatefulRunner


def load_transformers_runner(checkpoint: Checkpoint, options: RunnerOptions, progress: Progress) -> Runner:
    dtype = options.dtype or _default_dtype(checkpoint, options.device)
    require_room(checkpoint, dtype, options.device)
    torch.set_num_threads(options.threads)
    progress("Loading weights", 0, None)
    try:
        with _no_progress_bars():
            module, report = AutoModelForCausalLM.from_pretrained(
                checkpoint.folder,
                config=checkpoint.config,
                dtype=dtype,
                trust_remote_code=False,
                output_loading_info=True,
            )
    except (OSError, ValueError, ImportError, RuntimeError) as error:
        raise LoadError(
            f"transformers can't load {checkpoint.name} as a causal language model: {first_line(error)}"
        ) from error
    if missing := sorted(report["missing_keys"]):  # transformers would fill them with random numbers
        raise LoadError(f"The weights of {checkpoint.name} lack {missing[0]}. Download the model again.")
    model = CausalModel(module.to(options.device).eval())

    with torch.inference_mode():
        logits, cache = model(torch.zeros((1, 2), dtype=torch.long, device=options.device), None, 1)
    runner_type = PooledRunner if fits_a_pool(model, cache) else StatefulRunner
    runner = runner_type(model, cache, options)
    runner.device, runner.dtype, runner.vocab_size = options.device, dtype, logits.shape[-1]
    return runner


def _default_dtype(checkpoint: Checkpoint, device: torch.device) -> torch.dtype:
    if device.type == "cpu":  # torch's 16-bit products are slower than fp32 on most processors
        return torch.float32
    if device.type == "cuda" and checkpoint.dtype == torch.bfloat16:
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return checkpoint.dtype


@contextmanager
def _no_progress_bars() -> Iterator[None]:
    shown = transformers_logging.is_progress_bar_enabled()
    transformers_logging.disable_progress_bar()
    try:
        yield
    finally:
        if shown:
            transformers_logging.enable_progress_bar()
