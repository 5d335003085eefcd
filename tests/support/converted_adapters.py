"""Adapters for the models of `converted.py`, as llama.cpp's converter writes them, with PEFT's logits for them.

To make them again, with the converter's own requirements installed:

    python -m tests.support.converted_adapters LLAMA_CPP_FOLDER [NAME ...]
"""

import importlib
import runpy
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

from tests.support.adapters import adapted_reference, save_tiny_adapter
from tests.support.converted import _SMALL, CONVERTED, KEPT, TOKENS, load_converter, write_config_as_published
from tests.support.models import reference_logits, save_tiny_model

FOLDER = Path(__file__).parents[1] / "data/gguf_adapters"
ADAPTED = ("llama3", "granite", "qwen3.5", "gemma4", "lfm2", "phi3-longrope")
ADAPTED += ("granite4-moe", "nemotron-h-moe", "lfm3")


def converted_adapter(name):
    return FOLDER / f"{name}.gguf"


def expected_logits(name):
    with np.load(FOLDER / "logits.npz") as stored:
        return torch.from_numpy(stored[name])


def save_original(folder, name):
    """The model that `converted(name)` was made from."""
    return save_tiny_model(folder, name, settings=_SMALL | CONVERTED[name])


def convert_all(llama_cpp, names):
    load_converter(llama_cpp)
    importlib.import_module("conversion.base").ModelBase.no_mtp = True  # This converter has no flag for it.
    FOLDER.mkdir(exist_ok=True)
    logits = {name: expected_logits(name).numpy() for name in ADAPTED if name not in names}
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            base = save_original(Path(folder, "base"), name)
            adapter = save_tiny_adapter(base, Path(folder, "tiny"), dtype=torch.bfloat16, r=2, lora_alpha=3)
            (adapter / "README.md").unlink()  # The converter would copy the temporary folder's name from it.
            logits[name] = reference_logits(adapted_reference(base, adapter), TOKENS)[-KEPT:].numpy()
            write_config_as_published(base / "config.json")
            sys.argv = ["", str(adapter), f"--base={base}", f"--outfile={converted_adapter(name)}", "--outtype=bf16"]
            runpy.run_path(str(llama_cpp / "convert_lora_to_gguf.py"), run_name="__main__")
    np.savez(FOLDER / "logits.npz", **logits)


if __name__ == "__main__":
    convert_all(Path(sys.argv[1]), sys.argv[2:] or ADAPTED)
