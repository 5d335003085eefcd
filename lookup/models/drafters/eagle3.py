"""EAGLE-3: a layer of Llama's or Qwen3's over a token and three of the target's layers, with a smaller vocabulary."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from lookup.errors import UnsupportedError
from lookup.models.drafters import parts as head_parts
from lookup.models.drafters.fit import check_taps, check_target, refuse_unread
from lookup.models.drafters.head_files import HeadFiles, HeadTranslation
from lookup.models.drafters.spec import Drafter, Fusion, Tap, Taps
from lookup.models.families import parts
from lookup.models.families.parts import Config
from lookup.models.gguf.header import Header
from lookup.models.gguf.translation import Translation, decoder_settings, paired_rows
from lookup.models.matrix import Matrix
from lookup.models.spec import Attention, Block, Branch, Layer, Linear, Model
from lookup.models.tensors import Tensors


def describe(files: HeadFiles, target: Model) -> Drafter:
    settings = head_parts.flat_settings(files.settings)
    tensors = files.tensors
    config = head_parts.layer_config(settings)
    hidden = config.hidden_size
    check_target(files.name, target, settings.get("target_hidden_size", hidden), config.vocab_size)
    taps = _taps(files.name, settings, config, tensors, target)
    first = tensors / "midlayer" if tensors.has("midlayer.hidden_norm.weight") else tensors / "layers" / 0

    def layer(index: int) -> Layer:
        weights = tensors / "layers" / index if index else first
        attention = head_parts.attention(
            config,
            weights / "self_attn",
            window=head_parts.window_of(settings, index),
            normed=weights.has("self_attn.q_norm.weight"),
            inputs=hidden if index else 2 * hidden,
        )
        mlp = parts.gated_mlp(config, weights / "mlp", biased=settings.get("mlp_bias", False))
        mixer = Branch(parts.norm(config, weights, "input_layernorm") if index else None, attention)
        return Layer((Block((mixer,)), Block((Branch(parts.norm(config, weights, "post_attention_layernorm"), mlp),))))

    head, token_ids = head_parts.output_head(files, target, hidden)
    model = Model(
        embedding=head_parts.own_or_shared(tensors, "embed_tokens.weight", target.embedding, hidden),
        layers=tuple(map(layer, range(config.num_hidden_layers))),
        norm=parts.norm(config, tensors, "norm"),
        head=head,
    )
    fusion = Fusion(
        embedding_norm=parts.norm(config, first, "input_layernorm"),
        hidden_norm=parts.norm(config, first, "hidden_norm"),
        projection=None,
        norms_residual=bool(settings.get("norm_before_residual")),
        norms_feedback=bool(settings.get("norm_output")),
    )
    refuse_unread(files, spare="verifier_")
    return _without_attention(Drafter(files.name, "EAGLE-3", model, taps, fusion, token_ids=token_ids))


def _without_attention(drafter: Drafter) -> Drafter:
    """With a window of one token, attention is a matrix. As the fusion's projection it needs no keys and values."""
    assert drafter.fusion
    [attention, *others] = drafter.model.find(Attention)
    assert attention.value
    is_plain = attention.heads == attention.kv.heads and attention.value.bias is None
    if others or attention.window != 1 or not (is_plain and drafter.fusion.norms_residual):
        return drafter
    projection = attention.output.matrix.floats() @ attention.value.matrix.floats()
    projection[:, drafter.model.hidden :] += torch.eye(drafter.model.hidden)  # the residual
    fusion = replace(drafter.fusion, projection=Linear(Matrix.of(projection)), norms_residual=False)
    layer = Layer(drafter.model.layers[0].blocks[1:])
    return replace(drafter, model=replace(drafter.model, layers=(layer,)), fusion=fusion)


def _taps(name: str, settings: Mapping[str, Any], config: Config, tensors: Tensors, target: Model) -> Taps:
    nested = settings.get("eagle_config", {})
    if not nested.get("use_aux_hidden_state", True):
        raise UnsupportedError("EAGLE-3 without the target's inner layers")
    depth = len(target.layers)
    # Ids under eagle_config number the layer whose output is read. The others count the layers that come before.
    counts = (
        settings.get("eagle_aux_hidden_state_layer_ids")
        or [layer + 1 for layer in nested.get("eagle_aux_hidden_state_layer_ids") or ()]
        or [2, depth // 2, depth - 3]
    )
    check_taps(name, target, counts)
    width = len(counts) * target.hidden

    def tap(index: int, count: int) -> Tap:
        if not settings.get("fc_norm"):
            return Tap(count)
        return Tap(count, parts.norm(config, tensors, f"fc_norm.{index}", target.hidden))

    is_normed = settings.get("norm_before_fc") or nested.get("norm_before_fc")
    return Taps(
        taps=tuple(tap(index, count) for index, count in enumerate(counts)),
        input_norm=parts.norm(config, tensors, "input_norm", width) if is_normed else None,
        projection=tensors.linear("fc", config.hidden_size, width),
    )


def from_gguf(header: Header) -> HeadTranslation:
    settings = decoder_settings(header) | {
        "eagle_aux_hidden_state_layer_ids": header.get("target_layers"),
        "target_hidden_size": header.get("target_hidden_size", None),
        "norm_before_residual": header.get("norm_before_residual", False),
        "norm_before_fc": header.get("norm_before_fc", False),
    }
    translation = Translation("llama", settings, {"hidden_norm": "attn_norm_2"}, rows=paired_rows(settings))
    return HeadTranslation(translation, head_parts.GGUF_PREFIXES | {"input_norm.": "enc.output_norm."})
