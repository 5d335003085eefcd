"""Tiny image-text models as llama.cpp's converter writes them, with what transformers computes for the originals.

The files are in tests/data/vision. To make them again, with the converter's own requirements installed:

    python -m tests.support.converted_vision LLAMA_CPP_FOLDER
"""

import re
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from tests.support.converted import _SMALL, CONVERTED, load_converter
from tests.support.vision import (
    picture_bytes,
    reference_inputs,
    reference_tokens,
    reference_vision_model,
    save_tiny_vision,
)

FOLDER = Path(__file__).parents[1] / "data/vision"
# The text models' settings, and the processor's that a file doesn't keep.
_QWEN_PIXELS = {"size": {"shortest_edge": 256, "longest_edge": 1536}}
CONVERTED_VISION = {
    "qwen3.5": (CONVERTED["qwen3.5"], _QWEN_PIXELS),
    "qwen3-vl": ({"num_attention_heads": 2, "num_key_value_heads": 1}, _QWEN_PIXELS),
    "gemma3": (CONVERTED["gemma3"], {}),
    "smolvlm": ({"architectures": ["VLlama3ForCausalLM"]}, {}),
}
ANSWER_TOKENS = 8


def converted_model(family):
    return FOLDER / family / "tiny-BF16.gguf"


def converted_mmproj(family):
    return FOLDER / family / "mmproj-tiny-F32.gguf"


def question():
    return [
        {"role": "user", "content": [{"type": "image", "image": picture_bytes(0)}, {"type": "text", "text": "Hm?"}]}
    ]


def expected(family):
    """For `question`: the `prompt`, the `places` of its placeholders, their `features`, and the `answer`."""
    with np.load(FOLDER / family / "expected.npz") as stored:
        return dict(stored)


@torch.inference_mode()
def _references(folder):
    model = reference_vision_model(folder)
    prompt, answer = reference_tokens(folder, question(), ANSWER_TOKENS)
    given = {}
    with model.get_decoder().register_forward_pre_hook(lambda _, args, kwargs: given.update(kwargs), with_kwargs=True):
        model(**reference_inputs(folder, question()))
    places = np.flatnonzero(np.array(prompt) == model.config.image_token_id)
    features = torch.stack([given["inputs_embeds"][0, places], *(given.get("deepstack_visual_embeds") or ())])
    return {"prompt": prompt, "places": places, "features": features.numpy(), "answer": answer}


def _name_as_published(file):
    """Gemma 3's tower was published one module deeper than transformers saves it now."""
    tensors = {re.sub(r"^vision_tower\.", r"\g<0>vision_model.", k): v.clone() for k, v in load_file(file).items()}
    save_file(tensors, file, {"format": "pt"})


def convert_all(llama_cpp):
    converter = load_converter(llama_cpp)
    for family, (settings, _) in CONVERTED_VISION.items():
        (FOLDER / family).mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as folder:
            save_tiny_vision(folder, family, torch.bfloat16, _SMALL | settings)
            np.savez(FOLDER / family / "expected.npz", **_references(folder))
            _name_as_published(Path(folder, "model.safetensors"))
            text = [str(converted_model(family)), "--outtype=bf16", *["--no-mtp"] * (family == "qwen3.5")]
            for options in (text, [str(converted_mmproj(family)), "--outtype=f32", "--mmproj"]):
                sys.argv = ["", folder, "--model-name=tiny", "--outfile", *options]
                converter.main()


if __name__ == "__main__":
    convert_all(Path(sys.argv[1]))
