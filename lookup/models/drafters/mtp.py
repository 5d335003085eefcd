"""Heads for multi-token prediction: one more of a model's layers, with its embedding and its output head.

A checkpoint may have a layer for each token ahead. The first then serves for all.
"""

import copy
import dataclasses
import re
from collections.abc import Callable, Iterable

from transformers import AutoConfig

from lookup.errors import UnsupportedError
from lookup.models.drafters.fit import check_target, misfit
from lookup.models.drafters.head_files import HeadFiles, HeadTranslation
from lookup.models.drafters.spec import Drafter, Fusion, Tap, Taps
from lookup.models.families import GGUF_FAMILIES, glm4_moe, mamba2, nemotron_h, parts, qwen3_5
from lookup.models.families.parts import Config
from lookup.models.gguf.header import Header
from lookup.models.gguf.translation import FULL
from lookup.models.spec import Layer, Model, Norm
from lookup.models.tensors import Tensors

_Head = tuple[Fusion, Layer, Norm]


@dataclasses.dataclass(frozen=True)
class _Design:
    """Names are those of `HeadFiles`. In `gguf_names`, {} stands for the number of the model's own layers."""

    describe: Callable[[Config, Tensors], _Head]
    mark: str  # a pattern for the start of a name that only the head has
    gguf_names: dict[str, str]  # Each module's name within the head's block. The first that fits counts.


def _qwen3_5(config: Config, tensors: Tensors) -> _Head:
    weights = tensors / "mtp"
    fusion = Fusion(
        embedding_norm=qwen3_5.norm(config, weights, "pre_fc_norm_embedding"),
        hidden_norm=qwen3_5.norm(config, weights, "pre_fc_norm_hidden"),
        projection=weights.linear("fc", config.hidden_size, 2 * config.hidden_size),
    )
    return fusion, qwen3_5.describe_layer(config, weights / "layers" / 0, FULL), qwen3_5.norm(config, weights, "norm")


def _glm(config: Config, tensors: Tensors) -> _Head:
    """It is saved with copies of the model's embedding and output head, which go unread."""
    weights = tensors / "layers" / config.num_hidden_layers
    layer = glm4_moe.describe_layer(config, weights, sparse=True)
    return _fusion(config, weights, parts.norm), layer, parts.norm(config, weights, "shared_head.norm")


def _nemotron_h(config: Config, tensors: Tensors) -> _Head:
    """Here attention and the experts each count as a layer."""
    kinds = config.mtp_layers_block_type
    if len(kinds) != 2 or kinds[0] not in mamba2.ATTENTION_TYPES or kinds[1] != "moe":
        raise UnsupportedError(f"an MTP head with the layers {kinds!r:.80}")
    first = tensors / "mtp.layers.0"
    second = tensors / "mtp.layers.1"
    attention = nemotron_h.describe_layer(config, first, kinds[0])
    experts = nemotron_h.describe_layer(config, second, kinds[1])
    layer = Layer(attention.blocks + experts.blocks)
    return _fusion(config, first, nemotron_h.norm), layer, nemotron_h.norm(config, second, "final_layernorm")


def _fusion(config: Config, weights: Tensors, norm: Callable[[Config, Tensors, str], Norm]) -> Fusion:
    return Fusion(
        embedding_norm=norm(config, weights, "enorm"),
        hidden_norm=norm(config, weights, "hnorm"),
        projection=weights.linear("eh_proj", config.hidden_size, 2 * config.hidden_size),
    )


def _fusion_names(layer: str) -> dict[str, str]:
    return {f"{layer}{module}.": f"nextn.{module}." for module in ("enorm", "hnorm", "eh_proj")}


_QWEN3_5 = _Design(
    describe=_qwen3_5,
    mark=r"mtp\.",
    gguf_names={
        "mtp.fc.": "nextn.eh_proj.",
        "mtp.pre_fc_norm_embedding.": "nextn.enorm.",
        "mtp.pre_fc_norm_hidden.": "nextn.hnorm.",
        "mtp.norm.": "nextn.shared_head_norm.",
        "mtp.layers.0.": "",
    },
)
_GLM = _Design(
    describe=_glm,
    mark=r"layers\.\d+\.eh_proj\.",
    gguf_names={
        **_fusion_names("layers.{}."),
        "layers.{}.shared_head.norm.": "nextn.shared_head_norm.",
        "layers.{}.": "",
    },
)
_NEMOTRON_H = _Design(
    describe=_nemotron_h,
    mark=r"mtp\.",
    gguf_names={
        **_fusion_names("mtp.layers.0."),
        "mtp.layers.0.": "",
        "mtp.layers.1.norm.": "post_attention_norm.",
        "mtp.layers.1.final_layernorm.": "nextn.shared_head_norm.",
        "mtp.layers.1.": "",
    },
)
# By a config's `model_type`.
_DESIGNS = {
    "glm4_moe": _GLM,
    "nemotron_h": _NEMOTRON_H,
    **dict.fromkeys(("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"), _QWEN3_5),
}


def has_head(model_type: str, names: Iterable[str]) -> bool:
    """`names` are those of a checkpoint's tensors."""
    design = _DESIGNS.get(model_type)
    return design is not None and any(re.match(rf"(model\.|language_model\.)*{design.mark}", name) for name in names)


def describe(files: HeadFiles, target: Model) -> Drafter:
    design = _DESIGNS[files.settings["model_type"]]
    settings = copy.deepcopy(files.settings)
    settings.pop("time_step_limit", None)  # No head needs it, and transformers writes its infinity as an object.
    config = AutoConfig.for_model(**settings).get_text_config()
    hidden = config.hidden_size
    if design is _QWEN3_5 and hidden != target.hidden:  # Whoever names a smaller Qwen3.5 means it as a draft model.
        raise misfit(
            files.name,
            f"its MTP head reads hidden states of width {hidden}, and the model's have {target.hidden}. "
            "Qwen3.5 itself has recurrent layers, so it can't be a draft model",
        )
    check_target(files.name, target, hidden, config.vocab_size, config.num_hidden_layers)
    fusion, layer, norm = design.describe(config, files.tensors)
    model = Model(target.embedding, (layer,), norm, target.head)
    return Drafter(files.name, "MTP", model, Taps((Tap(len(target.layers), target.norm),)), fusion)


def from_gguf(header: Header) -> HeadTranslation:
    """The head is the block after the model's last, even in a file of its own."""
    translation = GGUF_FAMILIES[header.architecture](header)
    layers = translation.settings["num_hidden_layers"]
    names = _DESIGNS[translation.model_type].gguf_names
    prefixes = {ours.format(layers): f"model.layers.{layers}.{theirs}" for ours, theirs in names.items()}
    no_tokens = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    return HeadTranslation(dataclasses.replace(translation, settings=translation.settings | no_tokens), prefixes)
