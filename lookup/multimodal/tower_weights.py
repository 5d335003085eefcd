"""Loads transformers' model of an image-text checkpoint, without its text model."""

import copy
import re
from typing import Any

import torch
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoConfig, GenerationConfig

from lookup.errors import LoadError, first_line
from lookup.models.checkpoint import Checkpoint
from lookup.models.quiet import quietly
from lookup.models.safetensor_files import FLOAT_TYPES, read_together
from lookup.multimodal.mmproj import tower_weights
from lookup.multimodal.settings import VisionSettings

_NOT_VISION = re.compile(r"language_model|text_model|lm_head|audio|\bmtp\b|^model\.(layers|embed_tokens|norm)\.")
_MATRIX_ENDS = ("weight", "weight_packed")


def load_vision_model(checkpoint: Checkpoint, settings: VisionSettings, dtype: torch.dtype) -> Any:
    """The base model, on the host, with only its tower and its projector."""
    source = settings.mmproj.files[0] if settings.mmproj else checkpoint.name
    try:
        with quietly():
            config = _config(checkpoint, settings)
            weights = tower_weights(settings) if settings.mmproj else _stored_weights(checkpoint)
            model, report = _vision_only(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]).from_pretrained(
                checkpoint.path if weights is None else None,
                config=config,
                generation_config=GenerationConfig(),
                state_dict=weights,
                dtype=dtype,
                trust_remote_code=False,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
            )
    except (LoadError, MemoryError):
        raise
    except Exception as error:  # transformers raises many types for files and settings that it doesn't accept.
        raise LoadError(f"transformers can't load the vision tower of {source}: {first_line(error)}") from error
    faults = [f"{name} is missing" for name in report["missing_keys"]]
    faults += [f"{name} has the wrong shape" for name, *_ in report["mismatched_keys"]]
    if faults:
        raise LoadError(f"The vision tower of {source} is not whole: {min(faults)}. Choose another version of it.")
    return model.base_model.eval()


def _config(checkpoint: Checkpoint, settings: VisionSettings) -> Any:
    if settings.mmproj:
        text = {"hidden_size": checkpoint.text_config.hidden_size, "num_hidden_layers": 1, "num_attention_heads": 1}
        config = AutoConfig.for_model(**copy.deepcopy(settings.config), text_config=text | {"num_key_value_heads": 1})
    else:
        config = copy.deepcopy(checkpoint.config)
    for each in (config, config.get_text_config(decoder=True)):
        vars(each).pop("quantization_config", None)
        each.tie_word_embeddings = False
    return config


def _stored_weights(checkpoint: Checkpoint) -> dict[str, torch.Tensor] | None:
    """None if they are not in safetensors files."""
    stored = {name: tensor for name, tensor in checkpoint.all_tensors.items() if not _NOT_VISION.search(name)}
    for name, tensor in stored.items():
        if name.endswith(_MATRIX_ENDS) and tensor.dtype not in FLOAT_TYPES:
            raise LoadError(
                f"The vision tower of {checkpoint.name} is quantized: {name} has the type {tensor.dtype}. "
                "For images, choose a version that keeps its tower in floats."
            )
    return read_together(stored) if checkpoint.all_tensors else None


def _vision_only(wrapper: Any) -> Any:
    def without_text(self: Any, config: Any) -> None:
        wrapper.__init__(self, config)  # on the meta device, so the text model has taken no memory yet
        for parent in (self, self.base_model):
            for name, _ in list(parent.named_children()):
                if _NOT_VISION.search(name):
                    setattr(parent, name, None)

    # transformers finds the renamings of older checkpoints by the class's name and module.
    return type(wrapper.__name__, (wrapper,), {"__init__": without_text, "__module__": wrapper.__module__})
