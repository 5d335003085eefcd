"""Loads a model with transformers, and picks the runner that its cache allows."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoModelForCausalLM
from transformers.utils import logging as transformers_logging

from lookup.errors import LoadError, first_line
from lookup.models.checkpoint import Checkpoint
from lookup.progress import Progress
from lookup.runners.base import Runner, RunnerOptions
from lookup.runners.memory import require_room
from lookup.runners.transformers.model import CausalModel
from lookup.runners.transformers.pooled import PooledRunner, fits_a_pool
from lookup.runners.transformers.stateful import StatefulRunner

_TOWER = re.compile("tower|visual|vision_model|projector")


def load_transformers_runner(checkpoint: Checkpoint, options: RunnerOptions, progress: Progress) -> Runner:
    dtype = options.dtype or _default_dtype(checkpoint, options.device)
    require_room(checkpoint, dtype, options.device)
    torch.set_num_threads(options.threads)
    progress("Loading weights", 0, None)
    model = CausalModel(load_module(checkpoint, dtype).to(options.device))

    with torch.inference_mode():
        logits, cache = model(torch.zeros((1, 2), dtype=torch.long, device=options.device), None, 1)
    runner_type = PooledRunner if fits_a_pool(model, cache) else StatefulRunner
    runner = runner_type(model, cache, options)
    runner.device, runner.dtype, runner.vocab_size = options.device, dtype, logits.shape[-1]
    return runner


def load_module(checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
    """transformers' own model, on the host. Of a multimodal checkpoint, only what text needs is loaded."""
    try:
        with _quietly():
            module, report = _model_class(checkpoint).from_pretrained(
                checkpoint.path,
                config=checkpoint.config,
                dtype=dtype,
                trust_remote_code=False,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
            )
    except (OSError, ValueError, ImportError, RuntimeError) as error:
        raise LoadError(
            f"transformers can't load {checkpoint.name} as a causal language model: {first_line(error)}"
        ) from error
    # transformers has filled these with random numbers.
    faults = [f"{name} is missing" for name in report["missing_keys"]]
    faults += [f"{name} has the shape {tuple(its)}, not {tuple(ours)}" for name, its, ours in report["mismatched_keys"]]
    if faults:
        raise LoadError(
            f"The weights of {checkpoint.name} don't match its config.json: {min(faults)}. Download the model again."
        )
    return module.eval()


def _model_class(checkpoint: Checkpoint) -> Any:
    kind = type(checkpoint.config)
    if checkpoint.text_config is checkpoint.config or kind not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return AutoModelForCausalLM
    wrapper = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[kind]
    if MODEL_FOR_CAUSAL_LM_MAPPING.get(kind, wrapper) is not wrapper:  # transformers has a text-only class of its own.
        return AutoModelForCausalLM

    def without_towers(self: Any, config: Any) -> None:
        wrapper.__init__(self, config)  # on the meta device, so the towers have taken no memory yet
        for name, _ in list(self.base_model.named_children()):
            if _TOWER.search(name):
                setattr(self.base_model, name, None)

    # transformers finds the renamings of older checkpoints by the class's name and module.
    return type(wrapper.__name__, (wrapper,), {"__init__": without_towers, "__module__": wrapper.__module__})


def _default_dtype(checkpoint: Checkpoint, device: torch.device) -> torch.dtype:
    if device.type == "cpu":  # torch's 16-bit products are slower than fp32 on most processors
        return torch.float32
    if device.type == "cuda" and checkpoint.dtype == torch.bfloat16:
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return checkpoint.dtype


@contextmanager
def _quietly() -> Iterator[None]:
    """With no progress bars, and no report that lists every tensor of the towers."""
    shown, verbosity = transformers_logging.is_progress_bar_enabled(), transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)
        if shown:
            transformers_logging.enable_progress_bar()
