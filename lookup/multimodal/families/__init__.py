"""How each family lays a picture out in a prompt, and runs its tower. Importing them needs neither torch nor Pillow."""

from lookup.multimodal.families.base import Family
from lookup.multimodal.families.gemma import Gemma3, Gemma4, Gemma4Unified
from lookup.multimodal.families.idefics3 import Idefics3
from lookup.multimodal.families.mistral3 import Mistral3
from lookup.multimodal.families.qwen import Qwen

# By the `model_type` of the whole model's config. Any other model is `Generic`.
FAMILIES: dict[str, type[Family]] = {
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "gemma4_unified": Gemma4Unified,
    "idefics3": Idefics3,
    "mistral3": Mistral3,
    "qwen2_5_vl": Qwen,
    "qwen2_vl": Qwen,
    "qwen3_5": Qwen,
    "qwen3_5_moe": Qwen,
    "qwen3_vl": Qwen,
    "qwen3_vl_moe": Qwen,
    "smolvlm": Idefics3,
}
