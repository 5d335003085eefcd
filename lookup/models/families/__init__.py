"""The families that the native runners serve. Each file turns a config and its tensors into a `Model`."""

from collections.abc import Callable

from lookup.errors import UnsupportedError
from lookup.models.families import gemma3, gemma4, gpt_oss, granite, lfm2, llama, mistral, phi3, qwen2, qwen3, qwen3_5
from lookup.models.families.parts import Config
from lookup.models.spec import Model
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


def describe(config: Config, tensors: Tensors) -> Model:
    """Checks every tensor's shape, and reads no matrix. Raises UnsupportedError for what would not be exact."""
    if (family := FAMILIES.get(config.model_type)) is None:
        raise UnsupportedError(f"the {config.model_type} architecture")
    if not getattr(config, "is_causal", True):
        raise UnsupportedError("attention that is not causal")
    return family(config, tensors)
