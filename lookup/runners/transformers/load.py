"""Loads a model with transformers, and picks the runner that its cache allows."""

import copy
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, GenerationConfig

from lookup.errors import LoadError, UnsupportedError, first_line
from lookup.models.checkpoint import Checkpoint
from lookup.models.prefixes import with_usual_prefix
from lookup.models.quiet import quietly
from lookup.models.safetensor_files import read_together
from lookup.progress import Progress
from lookup.runners.base import Runner, RunnerOptions
from lookup.runners.memory import GIB, require_room
from lookup.runners.transformers.faults import certain_faults, check_report, refuse_encoder, refuse_faults
from lookup.runners.transformers.images import image_levels, whole_image_argument
from lookup.runners.transformers.model import CausalModel
from lookup.runners.transformers.pooled import PooledRunner, fits_a_pool
from lookup.runners.transformers.stateful import StatefulRunner

logger = logging.getLogger(__name__)

Value = TypeVar("Value")

_TOWER = re.compile("tower|visual|vision_model|projector")


def load_transformers_runner(
    checkpoint: Checkpoint, options: RunnerOptions, progress: Progress, images: bool = False
) -> Runner:
    dtype = checkpoint.allowed(options.dtype) or _default_dtype(checkpoint, options.device)
    if checkpoint.quantize_to:
        raise LoadError(
            f"{checkpoint.name} would run on the transformers runner, which keeps weights only as floats. "
            "Leave out --quantization."
        )
    if options.kv_dtype not in (None, dtype):
        raise LoadError(
            f"{checkpoint.name} would run on the transformers runner, which keeps its KV cache in the weights' type, "
            f"and not in {str(options.kv_dtype).removeprefix('torch.')}. Leave out --kv-cache-dtype."
        )
    if checkpoint.quantized and checkpoint.is_dequantized:
        logger.warning(
            "The transformers runner dequantizes the %s weights of %s to %s. They take %.1f GiB, and are no faster "
            "than unquantized ones.",
            checkpoint.quantization,
            checkpoint.name,
            str(dtype).removeprefix("torch."),
            checkpoint.weight_bytes(dtype, dequantized=True) / GIB,
        )
    require_room(checkpoint, dtype, options.device, dequantized=True)
    torch.set_num_threads(options.threads)
    progress("Loading weights", 0, None)
    model = CausalModel(load_module(checkpoint, dtype).to(options.device))

    with torch.inference_mode(), _as_load_errors(checkpoint):
        logits, cache, _ = model(torch.zeros((1, 2), dtype=torch.long, device=options.device), cache=None, keep=1)
    runner_type = PooledRunner if fits_a_pool(model, cache) else StatefulRunner
    runner = runner_type(model, cache, options)
    runner.device = options.device
    runner.dtype = dtype
    runner.vocab_size = logits.shape[-1]
    runner.image_levels = image_levels(checkpoint.config) if images else 0
    runner.sees_whole_images = bool(runner.image_levels and whole_image_argument(checkpoint.config))
    if isinstance(runner, StatefulRunner) and not options.pools:
        runner.check_drafts()
    return runner


def load_module(checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
    """transformers' own model, on the host. Of a multimodal checkpoint, only what text needs is loaded."""
    refuse_encoder(checkpoint)
    with quietly(), _as_load_errors(checkpoint):
        model_class = _model_class(checkpoint)
        is_text_only = model_class.config_class is type(checkpoint.text_config)
        config = checkpoint.text_config if is_text_only else checkpoint.config
        settings = getattr(checkpoint.config, "quantization_config", None)
        if checkpoint.is_dequantized:
            config = _unquantized(config)
        elif settings:
            config.quantization_config = settings
        with torch.device("meta"):
            skeleton = model_class(copy.deepcopy(config))
        weights = None
        if checkpoint.is_dequantized:
            weights = _renamed(checkpoint, skeleton, checkpoint.state_dict(dtype))
        elif checkpoint.tensors and not settings:
            stored = _renamed(checkpoint, skeleton, checkpoint.all_tensors)
            refuse_faults(checkpoint, certain_faults(skeleton, stored))
            weights = read_together(stored)  # mapped, and not yet in memory
        module, report = model_class.from_pretrained(
            checkpoint.path if weights is None else None,
            config=config,
            generation_config=GenerationConfig(),  # The engine reads the model's own, and samples by itself.
            state_dict=weights,
            dtype=dtype,
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    check_report(checkpoint, module, report)
    return module.eval()


def _renamed(checkpoint: Checkpoint, skeleton: Any, tensors: dict[str, Value]) -> dict[str, Value]:
    """With the prefix that the model expects. transformers has its own renamings for a multimodal checkpoint."""
    if checkpoint.config is not checkpoint.text_config:
        return tensors
    names = {module: name for name, module in skeleton.named_modules()}
    body = f"{skeleton.base_model_prefix}."
    embedding = names[skeleton.get_input_embeddings()]
    if not embedding.startswith(body):
        return tensors
    head = names.get(skeleton.get_output_embeddings(), "lm_head")
    return with_usual_prefix(tensors, body, embedding.removeprefix(body), head)


@contextmanager
def _as_load_errors(checkpoint: Checkpoint) -> Iterator[None]:
    try:
        yield
    except (LoadError, UnsupportedError, MemoryError, torch.OutOfMemoryError, torch.AcceleratorError):
        raise
    except Exception as error:  # transformers raises many types for files and settings that it doesn't accept.
        raise LoadError(
            f"transformers can't load {checkpoint.name} as a causal language model: {first_line(error)}"
        ) from error


def _unquantized(config: Any) -> Any:
    config = copy.deepcopy(config)
    for each in (config, config.get_text_config(decoder=True)):
        vars(each).pop("quantization_config", None)
    return config


def _model_class(checkpoint: Checkpoint) -> Any:
    kind = type(checkpoint.config)
    causal = MODEL_FOR_CAUSAL_LM_MAPPING.get(kind, None)
    wrapper = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(kind, None)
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
    lacks_bfloat16 = device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)
    if lacks_bfloat16 and checkpoint.dtype == torch.bfloat16:
        return torch.float32 if checkpoint.overflows_float16 else torch.float16
    return checkpoint.dtype
