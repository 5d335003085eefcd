"""Qwen3.5's head for multi-token prediction: one more of its layers, with its embedding and its output head.

A checkpoint may have a layer for each token ahead. The first then serves for all.
"""

import copy
import dataclasses
import re
from collections.abc import Iterable

from transformers import AutoConfig

from lookup.models.drafters.fit import check_target, misfit
from lookup.models.drafters.head_files import HeadFiles, HeadTranslation
from lookup.models.drafters.spec import Drafter, Fusion, Tap, Taps
from lookup.models.families import qwen3_5
from lookup.models.gguf.header import Header
from lookup.models.gguf.translation import FULL
from lookup.models.spec import Model

MODEL_TYPES = ("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text")
_GGUF_NAMES = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head_norm",
}


def has_head(model_type: str, names: Iterable[str]) -> bool:
    """`names` are those of a checkpoint's tensors."""
    return model_type in MODEL_TYPES and any(re.match(r"(model\.|language_model\.)*mtp\.", name) for name in names)


def describe(files: HeadFiles, target: Model) -> Drafter:
    config = AutoConfig.for_model(**copy.deepcopy(files.settings)).get_text_config()
    hidden = config.hidden_size
    if hidden != target.hidden:  # Whoever names a smaller Qwen3.5 means it as a draft model.
        raise misfit(
            files.name,
            f"its MTP head reads hidden states of width {hidden}, and the model's have {target.hidden}. "
            "Qwen3.5 itself has recurrent layers, so it can't be a draft model",
        )
    check_target(files.name, target, hidden, config.vocab_size, config.num_hidden_layers)
    weights = files.tensors / "mtp"
    fusion = Fusion(
        embedding_norm=qwen3_5.norm(config, weights, "pre_fc_norm_embedding"),
        hidden_norm=qwen3_5.norm(config, weights, "pre_fc_norm_hidden"),
        projection=weights.linear("fc", hidden, 2 * hidden),
    )
    layer = qwen3_5.describe_layer(config, weights / "layers" / 0, FULL)
    model = Model(target.embedding, (layer,), qwen3_5.norm(config, weights, "norm"), target.head)
    return Drafter(files.name, "MTP", model, Taps((Tap(len(target.layers), target.norm),)), fusion)


def from_gguf(header: Header) -> HeadTranslation:
    """The head is the block after the model's last, even in a file of its own."""
    translation = qwen3_5.from_gguf(header)
    block = f"model.layers.{translation.settings['num_hidden_layers']}."
    prefixes = {f"mtp.{ours}.": f"{block}nextn.{theirs}." for ours, theirs in _GGUF_NAMES.items()}
    no_tokens = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    translation = dataclasses.replace(translation, settings=translation.settings | no_tokens)
    return HeadTranslation(translation, prefixes | {"mtp.layers.0.": block})
