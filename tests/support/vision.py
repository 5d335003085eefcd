"""Tiny image-text models with random weights, pictures for them, and what transformers answers."""

import base64
import copy
import functools
import importlib
import io
import json
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedTokenizerFast

from tests.support.models import DENSE, EOS, tiny_config

VISION_FAMILIES = ("qwen3.5", "qwen3-vl", "gemma3", "gemma4", "mistral3", "smolvlm")
# Variants of those, one with no `Family` of its own, and one that only the transformers runner serves.
OTHER_VISION_MODELS = ("gemma4-causal", "gemma4-unified", "smolvlm2", "llava", "qwen2.5-vl")

_SIGLIP = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
_SIGLIP |= {"image_size": 16, "patch_size": 4, "initializer_range": 0.2}
_HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_QWEN = {
    "tower": {"depth": 2, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "patch_size": 4}
    | {"num_position_embeddings": 16, "initializer_range": 0.2},
    "tokens": {"image_token": "<|image_pad|>", "vision_start_token": "<|vision_start|>"}
    | {"vision_end_token": "<|vision_end|>", "video_token": "<|video_pad|>"},
    "marker": "<|vision_start|><|image_pad|><|vision_end|>",
    "image_processor": ("qwen2_vl", "Qwen2VL"),
    "pixels": _HALVES | {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 1536}},
    "processor": ("qwen3_vl", "Qwen3VL", {}),
}
_GEMMA4 = {
    "type": "gemma4",
    "text": ("gemma4", {"use_bidirectional_attention": "vision"}),
    "tower": {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    | {"num_key_value_heads": 2, "head_dim": 16, "patch_size": 2, "pooling_kernel_size": 2}
    | {"position_embedding_size": 160, "initializer_range": 0.2},
    "tokens": {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
    | {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"},
    "marker": "<|image|>",
    "image_processor": ("gemma4", "Gemma4"),
    "pixels": {"patch_size": 2, "pooling_kernel_size": 2, "max_soft_tokens": 70},
    "processor": ("gemma4", "Gemma4", {}),
}
_SMOLVLM = {
    "type": "idefics3",
    "text": ("llama", {}),
    "tower": _SIGLIP,
    "own": {"scale_factor": 2},
    "tokens": {"image_token": "<image>", "fake_image_token": "<fake_token_around_image>"}
    | {"global_image_token": "<global-img>", "end_of_utterance_token": "<end_of_utterance>"},
    "more_tokens": [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)],
    "marker": "<image>",
    "image_processor": ("idefics3", "Idefics3"),
    "pixels": _HALVES | {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}},
    "processor": ("idefics3", "Idefics3", {"image_seq_len": 4}),
}
_MODELS = {
    "qwen3.5": _QWEN | {"type": "qwen3_5", "text": ("qwen3.5", {})},
    "qwen3-vl": _QWEN
    | {"type": "qwen3_vl", "text": ("qwen3-vl", {"num_hidden_layers": 3})}
    | {"tower": _QWEN["tower"] | {"deepstack_visual_indexes": [0, 1]}},
    "qwen2.5-vl": _QWEN
    | {"type": "qwen2_5_vl", "text": ("qwen3-vl", {}), "processor": ("qwen2_5_vl", "Qwen2_5_VL", {})}
    | {"tower": _QWEN["tower"] | {"window_size": 16, "fullatt_block_indexes": [1]}},
    "gemma3": {
        "type": "gemma3",
        "text": ("gemma3", {}),
        "tower": _SIGLIP | {"image_size": 32, "vision_use_head": False},
        "own": {"mm_tokens_per_image": 16},
        "tokens": {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
        "marker": "<start_of_image>",
        "image_processor": ("gemma3", "Gemma3"),
        "pixels": _HALVES | {"size": {"height": 32, "width": 32}, "image_seq_length": 16},
        "processor": ("gemma3", "Gemma3", {"image_seq_length": 16}),
    },
    "gemma4": _GEMMA4,
    "gemma4-causal": _GEMMA4 | {"text": ("gemma4", {})},
    # Its own image processor can't be imported without torchvision.
    "gemma4-unified": _GEMMA4
    | {"type": "gemma4_unified", "text": ("gemma4-unified", {})}
    | {"tower": {"patch_size": 2, "pooling_kernel_size": 2, "mm_embed_dim": 32, "output_proj_dims": 32}},
    "mistral3": {
        "type": "mistral3",
        "text": ("ministral3", {}),
        "tower": _SIGLIP | {"model_type": "pixtral", "image_size": 40, "head_dim": 16},
        "own": {"spatial_merge_size": 2, "tie_word_embeddings": False},
        "tokens": {"image_token": "[IMG]"},
        "more_tokens": ["[IMG_BREAK]", "[IMG_END]"],
        "marker": "[IMG]",
        "image_processor": ("pixtral", "Pixtral"),
        "pixels": {"patch_size": 4, "size": {"longest_edge": 40}},
        "processor": ("pixtral", "Pixtral", {"patch_size": 4, "spatial_merge_size": 2}),
    },
    "smolvlm": _SMOLVLM,
    "smolvlm2": _SMOLVLM
    | {"type": "smolvlm", "image_processor": ("smolvlm", "SmolVLM")}
    | {"processor": ("smolvlm", "SmolVLM", {"image_seq_len": 4})},
    "llava": {
        "type": "llava",
        "text": ("llama", {}),
        "tower": _SIGLIP | {"model_type": "clip_vision_model"},
        "tokens": {"image_token": "<image>"},
        "marker": "<image>",
        "image_processor": ("clip", "CLIP"),
        "pixels": {"size": {"shortest_edge": 16}, "crop_size": {"height": 16, "width": 16}},
        "processor": (
            "llava",
            "Llava",
            {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1},
        ),
    },
}
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'image' %}MARKER{% else %}{{ part.text }}{% endif %}{% endfor %}"
    "{% endif %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def picture_bytes(seed, size=(40, 28), format="PNG"):
    """Coloured blocks. `size` is the width and the height."""
    blocks = np.random.default_rng(seed).integers(0, 256, (5, 5, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(blocks).resize(size, Image.Resampling.NEAREST).save(file, format)
    return file.getvalue()


def save_tiny_vision(folder, family, dtype=torch.float32, settings=None):
    """`settings` are for the text model's config."""
    spec = _MODELS[family]
    tokenizer = _tokenizer(spec)
    text_name, text_settings = spec["text"]
    sizes = {"vocab_size": len(tokenizer)}
    if text_name == "gemma4":
        sizes["vocab_size_per_layer_input"] = len(tokenizer)
    text = tiny_config(text_name, sizes | text_settings | (settings or {}), wrapped=False)
    if family == "qwen2.5-vl":
        rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 2, 2]}
        text = DENSE | sizes | {"rope_parameters": rope, "bos_token_id": 1, "eos_token_id": EOS}
    tower = copy.deepcopy(spec["tower"])
    if "qwen" in family:
        tower["out_hidden_size"] = (DENSE | (settings or {}))["hidden_size"]
    config = AutoConfig.for_model(spec["type"], text_config=text, vision_config=tower, **spec.get("own", {}))
    config.pad_token_id = 0
    for role, token in spec["tokens"].items():
        for key in (f"{role}_id", f"{role}_index"):
            if hasattr(config, key):
                setattr(config, key, tokenizer.convert_tokens_to_ids(token))
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():  # Biases and some projections start as zeros, which would hide one that is left out.
        for key, tensor in model.named_parameters():
            if key.endswith("A_log"):
                tensor.uniform_(-6, -3)
            elif tensor.ndim == 1 or any(word in key for word in ("projector", "connector", "embed_vision", "conv1d")):
                tensor += 0.2 * torch.randn_like(tensor)
    model.to(dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    _, processor_name, processor_settings = spec["processor"]
    named = {"processor_class": f"{processor_name}Processor"}
    pixels = spec["pixels"] | named | {"image_processor_type": f"{spec['image_processor'][1]}ImageProcessor"}
    Path(folder, "preprocessor_config.json").write_text(json.dumps(pixels))
    Path(folder, "processor_config.json").write_text(json.dumps(processor_settings | named))
    return folder


def reference_inputs(folder, messages, **processor_kwargs):
    """From transformers' own processor. An image part has bytes or a PIL image as `image`, or a `data:` URL."""
    processor = _reference_processor(str(folder))
    images = []
    plain = []
    for message in messages:
        content = message["content"]
        if not isinstance(content, str):
            images += [_image_of(part) for part in content if part["type"] != "text"]
            content = [part if part["type"] == "text" else {"type": "image"} for part in content]
        plain.append({**message, "content": content})
    text = processor.tokenizer.apply_chat_template(plain, tokenize=False, add_generation_prompt=True)
    images = [images] if images else None
    return processor(text=[text], images=images, add_special_tokens=False, return_tensors="pt", **processor_kwargs)


@functools.lru_cache(maxsize=2)
def reference_vision_model(folder):
    return AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).eval()


@torch.inference_mode()
def reference_tokens(folder, messages, count, **processor_kwargs):
    """transformers' prompt ids, and its `count` greedy tokens. No token ends the answer."""
    inputs = reference_inputs(folder, messages, **processor_kwargs)
    model = reference_vision_model(str(folder))
    model.generation_config.eos_token_id = None
    if model.config.model_type == "gemma4_unified":  # Only so does it use the masks that it documents.
        model.generation_config.cache_implementation = "static"
    prompt = inputs["input_ids"][0].tolist()
    if not count:
        return prompt, []
    output = model.generate(**inputs, max_new_tokens=count, do_sample=False, pad_token_id=0)
    return prompt, output[0, len(prompt) :].tolist()


def _tokenizer(spec):
    """Bytes, and runs of line breaks, which merge across an image's edge as Gemma's do."""
    control = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    merges = [("Ċ", "Ċ"), ("ĊĊ", "Ċ")]
    pieces = [*control, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([*control, *spec["tokens"].values(), *spec.get("more_tokens", ())])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token=control[EOS],
        pad_token=control[0],
        chat_template=_TEMPLATE.replace("MARKER", spec["marker"]),
        extra_special_tokens=dict(spec["tokens"]),
    )


@functools.cache
def _reference_processor(folder):
    """Built by hand, since the parts for video need torchvision, and SmolVLM's needs num2words."""
    kind = json.loads(Path(folder, "config.json").read_text())["model_type"]
    spec = next(spec for spec in _MODELS.values() if spec["type"] == kind)
    module, name = spec["image_processor"]
    pixels = importlib.import_module(f"transformers.models.{module}.image_processing_pil_{module}")
    module, name_of_whole, _ = spec["processor"]
    if module == "pixtral":  # It imports a function that both of its image processors' modules have.
        sys.modules.setdefault("transformers.models.pixtral.image_processing_pixtral", pixels)
    processing = importlib.import_module(f"transformers.models.{module}.processing_{module}")
    whole = getattr(processing, f"{name_of_whole}Processor")
    arguments = json.loads(Path(folder, "processor_config.json").read_text()) | dict.fromkeys(whole.get_attributes())
    del arguments["processor_class"]
    arguments["image_processor"] = getattr(pixels, f"{name}ImageProcessorPil").from_pretrained(folder)
    if kind == "gemma4_unified":
        arguments["image_processor"].patch_size = 4
        arguments["image_processor"].pooling_kernel_size = 1
    arguments["tokenizer"] = PreTrainedTokenizerFast.from_pretrained(folder)
    with (
        mock.patch.object(whole, "check_argument_for_proper_class"),
        mock.patch.object(processing, "num2words", str, create=True),
    ):
        return whole(**arguments)


def _image_of(part):
    image = part.get("image") or part["image_url"]
    if isinstance(image, dict):
        image = image["url"]
    if isinstance(image, str):
        image = base64.b64decode(image.partition(",")[2])
    return (Image.open(io.BytesIO(image)) if isinstance(image, bytes) else image).convert("RGB")
