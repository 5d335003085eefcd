"""Gemma 4's assistant: narrow layers that have only queries, and read the target's last keys and values.

Some assistants score only the tokens of a few clusters, to save time. We take the whole head, whose logits for those
tokens are the same, and leave it to the runner to save that time.
"""

import copy
import dataclasses

from transformers import AutoConfig

from lookup.models.drafters.fit import check_target, misfit, refuse_unread
from lookup.models.drafters.head_files import HeadFiles, HeadTranslation
from lookup.models.drafters.parts import GGUF_PREFIXES
from lookup.models.drafters.spec import Drafter, Fusion, Tap, Taps
from lookup.models.families import gemma4, parts
from lookup.models.families.parts import Config
from lookup.models.gguf.header import Header
from lookup.models.spec import Attention, KeyValues, Layer, Model

MODEL_TYPES = ("gemma4_assistant", "gemma4_unified_assistant")


def describe(files: HeadFiles, target: Model) -> Drafter:
    whole = AutoConfig.for_model(**copy.deepcopy(files.settings))
    config = whole.get_text_config()
    hidden = config.hidden_size
    check_target(files.name, target, whole.backbone_hidden_size, config.vocab_size)
    tensors = files.tensors

    def layer(index: int) -> Layer:
        kv = _target_kv(files.name, config, index, target)
        # A node stands where the target's last token does, and the window there has already lost its oldest slot.
        window = kv.window and max(1, kv.window - 1)
        return gemma4.describe_layer(config, tensors / "layers" / index, index, kv, shares=True, narrower_window=window)

    head = "lm_head.weight" if tensors.has("lm_head.weight") else "embed_tokens.weight"
    model = Model(
        embedding=target.embedding,
        layers=tuple(map(layer, range(config.num_hidden_layers))),
        norm=parts.norm(config, tensors, "norm"),
        head=tensors.matrix(head, config.vocab_size, hidden),
        embedding_scale=target.embedding_scale,
    )
    fusion = Fusion(
        embedding_norm=None,
        hidden_norm=None,
        projection=tensors.linear("pre_projection", hidden, 2 * target.hidden),
        feedback=tensors.linear("post_projection", target.hidden, hidden),
    )
    refuse_unread(files, spare=r"masked_emb|embed_tokens|token_embd|.*self_attn\.[kv]_")
    return Drafter(files.name, "assistant", model, Taps((Tap(len(target.layers), target.norm),)), fusion)


def _target_kv(name: str, config: Config, index: int, target: Model) -> KeyValues:
    """That of the target's last layer of the same type."""
    own = config.per_layer_config[index]
    wanted = KeyValues(own.num_key_value_heads, own.head_dim, parts.window_of(config, index))
    kind = "sliding" if wanted.window else "full"
    alike = [each.kv for each in target.find(Attention) if each.key and bool(each.kv.window) == bool(wanted.window)]
    if not alike:
        raise misfit(name, f"it reads the keys and values of a layer with {kind} attention, and the model has none")
    if _shape(alike[-1]) != _shape(wanted):
        raise misfit(name, f"its {kind} layers read {_shape(wanted)}, and the model's have {_shape(alike[-1])}")
    if own.num_attention_heads % wanted.heads:
        raise ValueError(f"{own.num_attention_heads} heads can't share {wanted.heads} heads of keys")
    return alike[-1]


def _shape(kv: KeyValues) -> str:
    return f"{kv.heads} KV heads of size {kv.head_dim}" + (f" in a window of {kv.window}" if kv.window else "")


def from_gguf(header: Header) -> HeadTranslation:
    """llama.cpp counts all its blocks as MTP layers."""
    translation = gemma4.from_gguf(header)
    layers = header.get("block_count")
    settings = translation.settings | {
        "num_hidden_layers": layers,
        "num_kv_shared_layers": layers,
        "backbone_hidden_size": header.get("embedding_length_out"),
    }
    projections = {name: f"nextn.{name}" for name in ("pre_projection.", "post_projection.")}
    return HeadTranslation(dataclasses.replace(translation, settings=settings), GGUF_PREFIXES | projections)
