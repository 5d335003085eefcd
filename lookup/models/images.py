"""What a text model does differently when its input holds images."""

import dataclasses
from collections.abc import Callable

import numpy as np

from lookup.models.families.parts import Config
from lookup.models.gguf.header import Header
from lookup.models.spec import Attention, Block, Model

_QWEN3_VL_SECTIONS = (24, 20, 20)  # transformers' defaults
_QWEN3_5_SECTIONS = (11, 11, 10)


def with_images(model: Model, config: Config) -> Model:
    """`config` is the wrapper's. In the families that are not named here, features only replace embeddings."""
    if getattr(config, "vision_config", None) is None:
        return model
    match config.model_type:
        case "qwen3_5" | "qwen3_5_moe":
            return _qwen(model, config.text_config.rope_parameters.get("mrope_section", _QWEN3_5_SECTIONS), 0)
        case "qwen3_vl" | "qwen3_vl_moe":
            sections = config.text_config.rope_parameters.get("mrope_section", _QWEN3_VL_SECTIONS)
            return _qwen(model, sections, len(config.vision_config.deepstack_visual_indexes))
        case "gemma3":
            return _gemma3(model)
        case "gemma4" | "gemma4_unified":
            return _gemma4(model, config)
    # Granite scales the features as it does the embeddings, which the native runners don't.
    scales_features = config.get_text_config(decoder=True).model_type.startswith("granite")
    return dataclasses.replace(model, image_levels=0 if scales_features else 1)


def with_mmproj_images(model: Model, header: Header) -> Model:
    """For a GGUF file, which doesn't say whether a tower was made for it."""
    match header.architecture:
        case "qwen35" | "qwen35moe" | "qwen3vl" | "qwen3vlmoe":
            sections = header.get("rope.dimension_sections", _QWEN3_VL_SECTIONS)
            return _qwen(model, sections, header.get("n_deepstack_layers", 0))
        case "gemma3":
            return _gemma3(model)
        case "llama":
            return dataclasses.replace(model, image_levels=1)
    return model


def _qwen(model: Model, sections: tuple[int, ...], deepstack_levels: int) -> Model:
    """Interleaved multimodal RoPE: the frequencies take time, row and column in turn, while each section lasts."""

    def with_axes(attention: Attention) -> Attention:
        assert attention.rope is not None
        places = range(len(attention.rope.frequencies))
        axes = tuple(place % 3 if place // 3 < sections[place % 3] else 0 for place in places)
        return dataclasses.replace(attention, rope=dataclasses.replace(attention.rope, axes=axes))

    return dataclasses.replace(_map_attention(model, with_axes), image_levels=1 + deepstack_levels)


def _gemma3(model: Model) -> Model:
    model = _map_attention(model, lambda attention: dataclasses.replace(attention, sees_whole_images=True))
    return dataclasses.replace(model, image_levels=1)


def _gemma4(model: Model, config: Config) -> Model:
    """Only sliding layers look ahead in an image. A placeholder has the padding token's per-layer embeddings."""
    text = config.text_config
    if text.use_bidirectional_attention == "vision":
        model = _map_attention(model, lambda each: dataclasses.replace(each, sees_whole_images=bool(each.window)))
    embeddings = model.layer_embeddings
    if embeddings and config.image_token_id in range(embeddings.table.rows):
        rows = np.arange(embeddings.table.rows)
        rows[config.image_token_id] = text.pad_token_id
        embeddings = dataclasses.replace(embeddings, table=embeddings.table.take(rows))
    return dataclasses.replace(model, layer_embeddings=embeddings, image_levels=1)


def _map_attention(model: Model, change: Callable[[Attention], Attention]) -> Model:
    def changed(block: Block) -> Block:
        branches = (
            dataclasses.replace(branch, part=change(branch.part)) if isinstance(branch.part, Attention) else branch
            for branch in block.branches
        )
        return dataclasses.replace(block, branches=tuple(branches))

    layers = (dataclasses.replace(layer, blocks=tuple(map(changed, layer.blocks))) for layer in model.layers)
    return dataclasses.replace(model, layers=tuple(layers))
