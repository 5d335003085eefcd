"""Loads a model with transformers, and picks the runner that its cache allows."""

import copy
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
from transformers.utils import logging as transformers_logging

from lookup.errors import LoadError, first_line
from lookup.models.checkpoint import Checkpoint
from lookup.models.packed.group import mismatch
from lookup.progress import Progress
from lookup.runners.base import Runner, RunnerOptions
from lookup.runners.memory import GIB, require_room
from lookup.runners.transformers.faults import certain_faults
from lookup.runners.transformers.model import CausalModel
from lookup.runners.transformers.pooled import PooledRunner, fits_a_pool
from lookup.runners.transformers.stateful import StatefulRunner

logger = logging.getLogger(__name__)

_TOWER = re.compile("tower|visual|vision_model|projector")


def load_transformers_runner(checkpoint: Checkpoint, options: RunnerOptions, progress: Progress) -> Runner:
    dtype = options.dtype or _default_dtype(checkpoint, options.device)
    if checkpoint.rounding:
        raise LoadError(
            f"{checkpoint.name} would run on the transformers runner, which keeps weights only as floats. "
            "Leave out --quantization."
        )
    if options.kv_dtype not in (None, dtype):
        raise LoadError("The transformers runner keeps its KV cache in the weights' type. Leave out --kv-cache-dtype.")
    if checkpoint.quantized and checkpoint.is_widened:
        logger.warning(
            "The transformers runner widens the %s weights of %s to %s. They take %.1f GiB, and are no faster than "
            "unquantized ones.",
            *(checkpoint.quantization, checkpoint.name, str(dtype).removeprefix("torch.")),
            checkpoint.weight_bytes(dtype, widened=True) / GIB,
        )
    require_room(checkpoint, dtype, options.device, widened=True)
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
    config, weights = checkpoint.config, None
    try:
        with _quietly():
            model_class = _model_class(checkpoint)
            if model_class.config_class is type(checkpoint.text_config):
                config = checkpoint.text_config
            if checkpoint.is_widened:
                config, weights = _unquantized(config), checkpoint.state_dict(dtype)
            elif settings := getattr(checkpoint.config, "quantization_config", None):
                config.quantization_config = settings
            elif checkpoint.tensors:
                with torch.device("meta"):
                    _refuse(checkpoint, certain_faults(model_class(copy.deepcopy(config)), checkpoint.all_tensors))
            module, report = model_class.from_pretrained(
                checkpoint.path if weights is None else None,
                config=config,
                state_dict=weights,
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
    _refuse(checkpoint, faults)
    return module.eval()


def _refuse(checkpoint: Checkpoint, faults: list[str]) -> None:
    if faults:
        raise mismatch(checkpoint.name, min(faults))


def _unquantized(config: Any) -> Any:
    config = copy.deepcopy(config)
    for each in (config, config.get_text_config(decoder=True)):
        vars(each).pop("quantization_config", None)
    return config


def _model_class(checkpoint: Checkpoint) -> Any:
    kind = type(checkpoint.config)
    causal, wrapper = MODEL_FOR_CAUSAL_LM_MAPPING.get(kind, None), MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(kind, None)
    if causal and (causal is not wrapper or checkpoint.text_config is checkpoint.config):
        return causal
    if wrapper is None:
        raise ValueError(f"it has none of the type {checkpoint.config.model_type}")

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
