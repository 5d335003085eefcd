"""DFlash, which guesses a block in one pass through Qwen3's layers, and DSpark, which adds a Markov bias to it.

DSpark's confidence head goes unread, since the calibration learns the same from what is accepted.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from lookup.errors import UnsupportedError
from lookup.limits import MAX_DRAFT_NODES
from lookup.models.drafters import parts as head_parts
from lookup.models.drafters.fit import check_taps, check_target, misfit, refuse_unread
from lookup.models.drafters.head_files import HeadFiles, HeadTranslation
from lookup.models.drafters.spec import Drafter, Kind, MarkovBias, MaskedBlock, Tap, Taps
from lookup.models.families import parts
from lookup.models.gguf.header import Header
from lookup.models.gguf.translation import Translation, decoder_settings, layer_types
from lookup.models.spec import Attention, Layer, Linear, Model
from lookup.models.tensors import Tensors

# Settings that only designs which we don't implement have, and a GGUF file's key for each.
_OTHER_DESIGNS = {
    "conv_kernel_size": ("conv_kernel_size", "DFlash2"),
    "selector_rank": ("selector_rank", "DFlash2"),
    "attention_value_scale": ("attention.value_scale", "a block drafter with scaled values"),
    "kv_lora_rank": ("attention.kv_lora_rank", "a block drafter with latent attention"),
    "q_lora_rank": ("attention.q_lora_rank", "a block drafter with latent attention"),
}
_GGUF_PREFIXES = head_parts.GGUF_PREFIXES | {"hidden_norm.": "enc.output_norm.", "markov_head.": ""}
_SPARE = r"confidence|conf_proj|verifier_|embed_tokens"


def describe(files: HeadFiles, target: Model) -> Drafter:
    return describe_as(files, target, head_parts.flat_settings(files.settings), files.tensors)


def describe_as(files: HeadFiles, target: Model, settings: Mapping[str, Any], tensors: Tensors) -> Drafter:
    """`settings` and `tensors` are those of the files, under DFlash's names."""
    _refuse_other_designs(settings, tensors)
    config = head_parts.layer_config(settings)
    hidden = config.hidden_size
    check_target(files.name, target, hidden, config.vocab_size, settings.get("num_target_layers"))
    taps = _taps(files.name, settings, target)

    def layer(index: int) -> Layer:
        weights = tensors / "layers" / index
        window = head_parts.window_of(settings, index)
        attention = head_parts.attention(config, weights / "self_attn", window, normed=True, inputs=hidden)
        attention = dataclasses.replace(attention, causal=_is_causal(settings, index))
        if not settings.get("rope_is_neox_style", True):
            attention = _deinterleaved(attention)
        return parts.pre_norm_layer(config, weights, attention, parts.gated_mlp(config, weights / "mlp"))

    embedding = target.embedding
    embedding_scale = 1.0
    if "speculators_model_type" not in settings:  # That library always takes the target's rows as they are.
        embedding = head_parts.own_or_shared(tensors, "embed_tokens.weight", target.embedding, hidden)
        embedding_scale = float(settings.get("input_embedding_scale", target.embedding_scale))
    head, token_ids = head_parts.output_head(files, target, hidden)
    cap = float(settings.get("final_logit_softcapping", 0))
    model = Model(
        embedding=embedding,
        layers=tuple(map(layer, range(config.num_hidden_layers))),
        norm=parts.norm(config, tensors, "norm"),
        head=head,
        embedding_scale=embedding_scale,
        logit_scale=float(settings.get("output_multiplier", 1.0)),
        logit_cap=cap if cap > 0 else None,
    )
    hidden_states = Taps(
        taps=taps,
        projection=tensors.linear("fc", hidden, len(taps) * hidden),
        output_norm=parts.norm(config, tensors, "hidden_norm"),
    )
    block = _block(files.name, settings, _markov_bias(settings, tensors / "markov_head", model), target)
    refuse_unread(files, _SPARE)
    kind: Kind = "DSpark" if block.markov else "DFlash"
    return Drafter(files.name, kind, model, hidden_states, block=block, token_ids=token_ids)


def _refuse_other_designs(settings: Mapping[str, Any], tensors: Tensors) -> None:
    for key, (_, design) in _OTHER_DESIGNS.items():
        if settings.get(key):
            raise UnsupportedError(design)
    if (markov := settings.get("markov_head_type", "vanilla")) not in ("vanilla", "gated"):
        raise UnsupportedError(f"DSpark's {markov} head")
    if tensors.has("layers.0.layer_scalar"):
        raise UnsupportedError("a block drafter with Gemma's layers")


def _deinterleaved(attention: Attention) -> Attention:
    """The DSpark heads for LFM models rotate neighbouring dimensions together. Our RoPE pairs the two halves."""
    assert attention.rope and attention.key and attention.query_norm and attention.key_norm
    rotated = 2 * len(attention.rope.frequencies)
    size = attention.kv.head_dim
    order = np.r_[0:rotated:2, 1:rotated:2, rotated:size]

    def reordered(linear: Linear) -> Linear:
        rows = np.arange(linear.matrix.rows).reshape(-1, size)[:, order].ravel()
        return Linear(linear.matrix.take(rows), None if linear.bias is None else linear.bias[rows])

    return dataclasses.replace(
        attention,
        query=reordered(attention.query),
        key=reordered(attention.key),
        query_norm=dataclasses.replace(attention.query_norm, weight=attention.query_norm.weight[order]),
        key_norm=dataclasses.replace(attention.key_norm, weight=attention.key_norm.weight[order]),
    )


def _taps(name: str, settings: Mapping[str, Any], target: Model) -> tuple[Tap, ...]:
    """z-lab's format numbers the layer whose output it reads. The others count the layers that come before."""
    if "aux_hidden_state_layer_ids" in settings:
        counts = settings["aux_hidden_state_layer_ids"]
        check_taps(name, target, counts)
        return tuple(map(Tap, counts))
    depth = len(target.layers)
    ids = settings.get("target_layer_ids") or _usual_layer_ids(depth, settings["num_hidden_layers"])
    counts = [layer + 1 for layer in ids]
    check_taps(name, target, counts)
    # It takes them from transformers, whose last hidden state is from after the final norm.
    return tuple(Tap(count, target.norm if count == depth else None) for count in counts)


def _usual_layer_ids(depth: int, count: int) -> list[int]:
    """One for each of the drafter's layers, evenly spaced from the second to the third from the end."""
    return [depth // 2] if count == 1 else [round(1 + n * (depth - 4) / (count - 1)) for n in range(count)]


def _is_causal(settings: Mapping[str, Any], layer: int) -> bool:
    usual = head_parts.is_sliding(settings, layer) and not settings.get("sliding_window_non_causal")
    stated = settings.get("is_causal", settings.get("causal", usual))
    return usual if "speculators_model_type" in settings else bool(stated)


def _markov_bias(settings: Mapping[str, Any], weights: Tensors, model: Model) -> MarkovBias | None:
    if not (rank := settings.get("markov_rank", 256 if weights.has("markov_w1.weight") else 0)):
        return None
    is_gated = settings.get("markov_head_type") == "gated"
    return MarkovBias(
        embedding=weights.matrix("markov_w1.weight", model.vocab_size, rank),
        output=weights.linear("markov_w2", model.head.rows, rank),
        gate=weights.linear("gate_proj", rank, model.hidden + rank, biased=True) if is_gated else None,
    )


def _block(name: str, settings: Mapping[str, Any], markov: MarkovBias | None, target: Model) -> MaskedBlock:
    # DSpark's own format guesses from the first node on. Exports that are older than the setting start at the second.
    from_anchor = settings.get("sample_from_anchor", bool(markov) and "aux_hidden_state_layer_ids" not in settings)
    first_guess = 0 if from_anchor else 1
    size = settings.get("block_size", 16)
    mask_token = settings.get("mask_token_id")
    if type(size) is not int or size <= first_guess:
        raise ValueError(f"a block_size of {size!r:.40} leaves nothing to guess")
    if size > MAX_DRAFT_NODES:
        raise UnsupportedError(f"blocks of more than {MAX_DRAFT_NODES} tokens")
    if type(mask_token) is not int:
        raise ValueError(f"mask_token_id must be a token's number, not {mask_token!r:.40}")
    if not 0 <= mask_token < target.vocab_size:
        raise misfit(name, f"its mask token is {mask_token}, and the model has {target.vocab_size} tokens")
    return MaskedBlock(size, mask_token, first_guess, markov)


def from_gguf(header: Header) -> HeadTranslation:
    for key, design in _OTHER_DESIGNS.values():
        if header.get(key, 0):
            raise UnsupportedError(design)
    markov = header.tensors.get("markov_w1.weight")
    settings = decoder_settings(header) | {
        "block_size": header.get("block_size", None),
        "mask_token_id": header.metadata.get("tokenizer.ggml.mask_token_id"),
        "sample_from_anchor": header.get("sample_from_anchor", markov is not None),
        "markov_rank": markov.shape[-1] if markov else 0,
        "markov_head_type": "rnn" if "joint_proj.weight" in header.tensors else "vanilla",
        "layer_types": layer_types(header, 1),
        "use_sliding_window": True,
        "sliding_window": header.get("attention.sliding_window", None),
        "is_causal": header.get("attention.causal", None),
        "hidden_act": header.get("hidden_activation", None),
        "input_embedding_scale": header.get("embedding_scale", 1.0),
        "output_multiplier": header.get("logit_scale", None),
        "final_logit_softcapping": header.get("final_logit_softcapping", None),
    }
    counts = header.get("target_layers")
    if markov:
        settings["aux_hidden_state_layer_ids"] = counts
    else:  # The converter takes DFlash only in z-lab's format, and adds one to its ids.
        settings["target_layer_ids"] = [count - 1 for count in counts]
    names = {"layer_scalar": "layer_output_scale.weight"}
    return HeadTranslation(Translation("qwen3", settings, names), _GGUF_PREFIXES)
