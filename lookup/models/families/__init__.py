"""The families that the native runners serve. Each file turns a config and its tensors into a `Model`."""

import math
from collections.abc import Callable

from lookup.errors import UnsupportedError
from lookup.models.families import gemma3, gemma4, gpt_oss, granite, lfm2, llama, mistral, phi3, qwen2, qwen3, qwen3_5
from lookup.models.families.parts import Config
from lookup.models.gguf.header import Header
from lookup.models.gguf.translation import Translation
from lookup.models.spec import Attention, Model, MoE
from lookup.models.tensors import Tensors

# By the `model_type` of the text model's config.
FAMILIES: dict[str, Callable[[Config, Tensors], Model]] = {
    "gemma3_text": gemma3.describe,
    "gemma4_text": gemma4.describe,
    "gemma4_unified_text": gemma4.describe,
    "gpt_oss": gpt_oss.describe,
    "granite": granite.describe,
    "granitemoe": granite.describe,
    "lfm2": lfm2.describe,
    "llama": llama.describe,
    "ministral3": mistral.describe,
    "mistral": mistral.describe,
    "mixtral": mistral.describe,
    "phi3": phi3.describe,
    "qwen2": qwen2.describe,
    "qwen3": qwen3.describe,
    "qwen3_5_moe_text": qwen3_5.describe,
    "qwen3_5_text": qwen3_5.describe,
    "qwen3_moe": qwen3.describe,
    "qwen3_vl_moe_text": qwen3.describe,
    "qwen3_vl_text": qwen3.describe,
    "smollm3": llama.describe,
}
# By a GGUF file's general.architecture.
GGUF_FAMILIES: dict[str, Callable[[Header], Translation]] = {
    "gemma3": gemma3.from_gguf,
    "gemma4": gemma4.from_gguf,
    "gpt-oss": gpt_oss.from_gguf,
    "granite": granite.from_gguf,
    "granitemoe": granite.from_gguf,
    "lfm2": lfm2.from_gguf,
    "llama": llama.from_gguf,
    "mistral3": mistral.from_gguf,
    "phi3": phi3.from_gguf,
    "qwen2": qwen2.from_gguf,
    "qwen3": qwen3.from_gguf,
    "qwen35": qwen3_5.from_gguf,
    "qwen35moe": qwen3_5.from_gguf,
    "qwen3moe": qwen3.from_gguf,
    "qwen3vl": qwen3.from_gguf,
    "qwen3vlmoe": qwen3.from_gguf,
    "smollm3": llama.from_gguf,
}


def require_family(config: Config) -> None:
    if config.model_type not in FAMILIES:
        raise UnsupportedError(f"the {config.model_type} architecture")
    if not getattr(config, "is_causal", True):
        raise UnsupportedError("attention that is not causal")


def describe(config: Config, tensors: Tensors) -> Model:
    """Checks every tensor's shape, and reads no matrix. Raises UnsupportedError for what would not be exact.

    Raises ValueError for a number that no shape reflects, and that the kernels must not be given.
    """
    require_family(config)
    model = FAMILIES[config.model_type](config, tensors)
    check_numbers(model)
    return model


def check_numbers(model: Model) -> None:
    for experts in model.find(MoE):
        if not 1 <= experts.top <= experts.count:
            raise ValueError(f"a token can't go to {experts.top} of {experts.count} experts")
    for attention in model.find(Attention):
        if attention.kv.window is not None and attention.kv.window < 1:
            raise ValueError(f"a sliding window can't hold {attention.kv.window} tokens")
        if attention.rope and not all(map(math.isfinite, attention.rope.frequencies)):
            raise ValueError("RoPE's frequencies are not finite")
