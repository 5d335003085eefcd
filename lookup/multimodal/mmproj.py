"""A GGUF model's mmproj file: finding it, and its settings and weights in transformers' terms."""

import logging
import re
from collections.abc import Callable
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lookup.errors import LoadError, first_line
from lookup.models.download import fetch_mmproj_beside, hub_snapshot, mmprojs_on_disk
from lookup.models.gguf.header import GgufTensor, Header, parts_of, read_part
from lookup.multimodal.settings import VisionSettings

if TYPE_CHECKING:
    import torch

logger = logging.getLogger(__name__)

_IN_BLOCK = re.compile(r"v\.(?P<stack>blk|deepstack)\.(?P<layer>\d+)\.(?P<module>\w+)")
_SIGLIP_BLOCK = {
    "ln1": "layer_norm1",
    "ln2": "layer_norm2",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_out": "self_attn.out_proj",
    "ffn_up": "mlp.fc1",
    "ffn_down": "mlp.fc2",
}
_QWEN_BLOCK = {
    "ln1": "norm1",
    "ln2": "norm2",
    "attn_qkv": "attn.qkv",
    "attn_out": "attn.proj",
    "ffn_up": "mlp.linear_fc1",
    "ffn_down": "mlp.linear_fc2",
}
_DEEPSTACK = {"norm": "norm", "fc1": "linear_fc1", "fc2": "linear_fc2"}
_SWAPPED = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
_QWEN_PIXELS = {"shortest_edge": 2**16, "longest_edge": 2**24}  # as Qwen publishes them; a file doesn't say


@dataclass(frozen=True)
class _Projector:
    architectures: tuple[str, ...]  # of its text models
    marker: str  # a token that their vocabularies have
    settings: Callable[[Header, Header], VisionSettings]  # from the mmproj file and the text model's
    names: dict[str, str]  # of the modules outside the blocks
    blocks: str
    block_names: dict[str, str]


def gguf_settings(name: str, file: Path, mmproj: str | PathLike[str] | None) -> VisionSettings | None:
    """With the given mmproj file, or else the nearest one that fits the model."""
    if mmproj is not None:
        if not (given := Path(mmproj).expanduser()).is_file():
            raise LoadError(f"There is no file {mmproj}. Give --mmproj the path of a GGUF model's mmproj file.")
        return _settings(name, _text_header(file), read_part(given))
    candidates = mmprojs_on_disk(name, file)
    if not candidates and hub_snapshot(name, file) is None:
        return None
    text = _text_header(file)
    if not any(_suits(text, projector) for projector in _PROJECTORS.values()):
        return None
    for candidate in candidates or fetch_mmproj_beside(name, file):
        try:
            return _settings(name, text, read_part(candidate))
        except LoadError as error:
            logger.warning("Not using %s for images. %s", candidate.name, error)
    return None


def tower_weights(settings: VisionSettings) -> "dict[str, torch.Tensor]":
    """By the names of a published checkpoint. Quantized ones are dequantized."""
    import torch

    header = settings.mmproj
    assert header is not None
    projector = _PROJECTORS[_projector_type(header)]
    stored = {name: _read(tensor) for name, tensor in header.tensors.items()}
    if (second := stored.pop("v.patch_embd.weight.1", None)) is not None:  # Qwen's patches span two frames.
        stored["v.patch_embd.weight"] = torch.stack([stored["v.patch_embd.weight"], second], dim=2)
    if "mm.soft_emb_norm.weight" in stored:  # The file has the sum of Gemma's 1 + w.
        stored["mm.soft_emb_norm.weight"] = stored["mm.soft_emb_norm.weight"].float() - 1
    # Older converters gave each of the MLP's two projections the other's name.
    swapped = header.tensor("v.blk.0.ffn_down.weight").shape[0] != header.get("vision.embedding_length")
    deepstack = settings.config["vision_config"].get("deepstack_visual_indexes", [])

    def published(name: str) -> str:
        module, _, suffix = name.rpartition(".")
        if not (found := _IN_BLOCK.fullmatch(module)):
            return projector.names.get(name) or f"{projector.names.get(module, module)}.{suffix}"
        layer = int(found["layer"])
        part = found["module"]
        if found["stack"] == "deepstack" and layer in deepstack:
            return f"model.visual.deepstack_merger_list.{deepstack.index(layer)}.{_DEEPSTACK.get(part)}.{suffix}"
        part = _SWAPPED.get(part, part) if swapped else part
        return f"{projector.blocks}.{layer}.{projector.block_names.get(part, part)}.{suffix}"

    return {published(name): tensor for name, tensor in stored.items()}


def _read(tensor: GgufTensor) -> "torch.Tensor":
    from lookup.models.gguf.blocks import read_matrix

    return read_matrix(tensor).floats().view(tensor.shape)


def _text_header(file: Path) -> Header:
    return read_part(file.with_name(parts_of(file.name)[0]))


def _projector_type(header: Header) -> str:
    return str(header.get("projector_type", None) or header.get("vision.projector_type", "unnamed"))


def _suits(text: Header, projector: _Projector) -> bool:
    tokens = text.metadata.get("tokenizer.ggml.tokens", ())
    return text.architecture in projector.architectures and projector.marker in tokens


def _settings(name: str, text: Header, mmproj: Header) -> VisionSettings:
    file = mmproj.files[0]
    if mmproj.architecture != "clip":
        raise LoadError(f"{file} is not an mmproj file: its architecture is {mmproj.architecture!r:.40}.")
    kind = _projector_type(mmproj)
    if kind not in _PROJECTORS:
        raise LoadError(
            f"{file} has a projector of the type {kind!r:.40}, and only {', '.join(_PROJECTORS)} are read. "
            "For images, serve the original model, in transformers' format."
        )
    projector = _PROJECTORS[kind]
    if not _suits(text, projector) or mmproj.get("vision.projection_dim") != text.get("embedding_length"):
        raise LoadError(f"{file} was made for another model than {name}. Use the one that was published with it.")
    try:
        return projector.settings(mmproj, text)
    except (ArithmeticError, TypeError, ValueError) as error:
        raise LoadError(f"The metadata of {file} makes no sense: {first_line(error)} Convert it again.") from error


def _mlp_size(header: Header) -> int:
    """Older files' metadata has a wrong one."""
    rows, columns = header.tensor("v.blk.0.ffn_up.weight").shape
    return rows if columns == header.get("vision.embedding_length") else columns


def _normalization(header: Header) -> dict[str, Any]:
    return {"image_mean": header.get("vision.image_mean"), "image_std": header.get("vision.image_std")}


def _siglip(header: Header) -> dict[str, Any]:
    return {
        "hidden_size": header.get("vision.embedding_length"),
        "intermediate_size": _mlp_size(header),
        "num_hidden_layers": header.get("vision.block_count"),
        "num_attention_heads": header.get("vision.attention.head_count"),
        "image_size": header.get("vision.image_size"),
        "patch_size": header.get("vision.patch_size"),
        "layer_norm_eps": header.get("vision.attention.layer_norm_epsilon"),
    }


def _siglip_names(prefix: str) -> dict[str, str]:
    return {
        "v.patch_embd": f"{prefix}.embeddings.patch_embedding",
        "v.position_embd": f"{prefix}.embeddings.position_embedding",
        "v.post_ln": f"{prefix}.post_layernorm",
    }


def _gemma3(header: Header, text: Header) -> VisionSettings:
    tower = _siglip(header) | {"vision_use_head": False}
    side = tower["image_size"]
    tokens = (side // tower["patch_size"] // header.get("vision.projector.scale_factor", 4)) ** 2
    return VisionSettings(
        config={"model_type": "gemma3", "vision_config": tower, "mm_tokens_per_image": tokens},
        image_processor=_normalization(header) | {"size": {"height": side, "width": side}},
        processor={},
        mmproj=header,
    )


def _idefics3(header: Header, text: Header) -> VisionSettings:
    tower = _siglip(header)
    side = tower["image_size"]
    factor = header.get("vision.projector.scale_factor")
    sizes = {
        "size": {"longest_edge": header.get("vision.preproc_image_size", 4 * side)},
        "max_image_size": {"longest_edge": side},
    }
    return VisionSettings(
        config={"model_type": "idefics3", "vision_config": tower, "scale_factor": factor},
        image_processor=_normalization(header) | sizes,
        processor={"image_seq_len": (side // tower["patch_size"] // factor) ** 2},
        mmproj=header,
    )


def _qwen(header: Header, text: Header) -> VisionSettings:
    """Qwen3.5's tower is Qwen3-VL's without DeepStack."""
    deepstack = [layer for layer, taken in enumerate(header.get("vision.is_deepstack_layers", ())) if taken]
    if len(deepstack) != text.get("n_deepstack_layers", 0):
        raise LoadError(f"{header.files[0]} was made for another model: its DeepStack layers don't match.")
    patch = header.get("vision.patch_size")
    merge = header.get("vision.spatial_merge_size", 2)
    tower = {
        "hidden_size": header.get("vision.embedding_length"),
        "intermediate_size": _mlp_size(header),
        "depth": header.get("vision.block_count"),
        "num_heads": header.get("vision.attention.head_count"),
        "patch_size": patch,
        "spatial_merge_size": merge,
        "out_hidden_size": header.get("vision.projection_dim"),
        "num_position_embeddings": header.tensor("v.position_embd.weight").shape[0],
        "deepstack_visual_indexes": deepstack,
    }
    return VisionSettings(
        config={"model_type": "qwen3_vl", "vision_config": tower},
        image_processor=_normalization(header) | {"size": _QWEN_PIXELS, "patch_size": patch, "merge_size": merge},
        processor={},
        mmproj=header,
    )


# By clip.projector_type.
_PROJECTORS = {
    "gemma3": _Projector(
        architectures=("gemma3",),
        marker="<start_of_image>",
        settings=_gemma3,
        names=_siglip_names("vision_tower.vision_model")
        | {
            "mm.input_projection.weight": "multi_modal_projector.mm_input_projection_weight",
            "mm.soft_emb_norm": "multi_modal_projector.mm_soft_emb_norm",
        },
        blocks="vision_tower.vision_model.encoder.layers",
        block_names=_SIGLIP_BLOCK,
    ),
    "idefics3": _Projector(
        architectures=("llama",),
        marker="<fake_token_around_image>",
        settings=_idefics3,
        names=_siglip_names("model.vision_model") | {"mm.model.fc": "model.connector.modality_projection.proj"},
        blocks="model.vision_model.encoder.layers",
        block_names=_SIGLIP_BLOCK,
    ),
    "qwen3vl_merger": _Projector(
        architectures=("qwen35", "qwen35moe", "qwen3vl", "qwen3vlmoe"),
        marker="<|image_pad|>",
        settings=_qwen,
        names={
            "v.patch_embd": "model.visual.patch_embed.proj",
            "v.position_embd": "model.visual.pos_embed",
            "v.post_ln": "model.visual.merger.norm",
            "mm.0": "model.visual.merger.linear_fc1",
            "mm.2": "model.visual.merger.linear_fc2",
        },
        blocks="model.visual.blocks",
        block_names=_QWEN_BLOCK,
    ),
}
