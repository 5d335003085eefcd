"""The families that the native runners serve. Each file turns a config and its tensors into a `Model`."""

import math
from collections.abc import Callable

from lookup.errors import UnsupportedError
from lookup.models.families import (
    gemma3,
    gemma4,
    glm4_moe,
    gpt_oss,
    granite,
    granite4,
    lfm2,
    lfm3,
    llama,
    mistral,
    muse_glimmer,
    nemotron_h,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
)
from lookup.models.families.parts import Config
from lookup.models.gguf.header import Header
from lookup.models.gguf.translation import Translation
from lookup.models.spec import Attention, Mamba2, Model, MoE, SigmoidRouting
from lookup.models.tensors import Tensors

# By the `model_type` of the text model's config.
FAMILIES: dict[str, Callable[[Config, Tensors], Model]] = {
    "gemma3_text": gemma3.describe,
    "gemma4_text": gemma4.describe,
    "gemma4_unified_text": gemma4.describe,
    "glm4_moe": glm4_moe.describe,
    "gpt_oss": gpt_oss.describe,
    "granite": granite.describe,
    "granitemoe": granite.describe,
    "granitemoehybrid": granite4.describe,
    "lfm2": lfm2.describe,
    "lfm3": lfm3.describe,
    "llama": llama.describe,
    "ministral3": mistral.describe,
    "mistral": mistral.describe,
    "mixtral": mistral.describe,
    "muse_glimmer_text": muse_glimmer.describe,
    "nemotron_h": nemotron_h.describe,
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
    "glm4moe": glm4_moe.from_gguf,
    "gpt-oss": gpt_oss.from_gguf,
    "granite": granite.from_gguf,
    "granitehybrid": granite4.from_gguf,
    "granitemoe": granite4.from_gguf,
    "lfm2": lfm2.from_gguf,
    "lfm3": lfm3.from_gguf,
    "llama": llama.from_gguf,
    "mistral3": mistral.from_gguf,
    "muse-glimmer": muse_glimmer.from_gguf,
    "nemotron_h": nemotron_h.from_gguf,
    "nemotron_h_moe": nemotron_h.from_gguf,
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
# The module of the embedding, by `model_type`, where it is not embed_tokens.
EMBEDDINGS = {"nemotron_h": nemotron_h.EMBEDDING}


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
        if experts.sigmoid:
            _check_groups(experts, experts.sigmoid)
    for mamba in model.find(Mamba2):
        if mamba.groups < 1 or mamba.heads % mamba.groups:
            raise ValueError(f"{mamba.heads} Mamba heads can't form {mamba.groups} equal groups")
        if not mamba.step_limits[0] <= mamba.step_limits[1]:
            raise ValueError(f"no time step lies within {mamba.step_limits}")
    for attention in model.find(Attention):
        if attention.kv.window is not None and attention.kv.window < 1:
            raise ValueError(f"a sliding window can't hold {attention.kv.window} tokens")
        if attention.rope and not all(map(math.isfinite, attention.rope.frequencies)):
            raise ValueError("RoPE's frequencies are not finite")


def _check_groups(experts: MoE, routing: SigmoidRouting) -> None:
    if routing.groups < 1 or experts.count % routing.groups or experts.count < 2 * routing.groups:
        raise ValueError(f"{experts.count} experts can't form {routing.groups} equal groups of two or more")
    size = experts.count // routing.groups
    if routing.top_groups > routing.groups or experts.top > routing.top_groups * size:
        raise ValueError(
            f"a token can't go to {experts.top} experts in {routing.top_groups} of {routing.groups} groups of {size}"
        )
