"""The tiny drafters as llama.cpp's converter writes them.

The files are in tests/data/drafters. To make them again, with the converter's own requirements installed:

    python -m tests.support.converted_drafters LLAMA_CPP_FOLDER [KIND ...]
"""

import sys
import tempfile
from pathlib import Path

from tests.support.converted import load_converter, write_config_as_published
from tests.support.drafters import VARIANTS, save_tiny_pair

FOLDER = Path(__file__).parents[1] / "data/drafters"
# Each pair's file. The converter takes neither a gated Markov head nor EAGLE-3 with Qwen3's layers.
CONVERTED = {
    "draft model": "draft-model.gguf",
    "MTP": "qwen3.5.gguf",  # the target, with its head inside
    "MTP with experts": "mtp-qwen3.5-moe.gguf",
    "GLM MTP": "glm4-moe.gguf",  # inside too
    "Nemotron-H MTP": "nemotron-h-moe.gguf",  # inside too
    "assistant": "mtp-gemma4.gguf",
    "unified assistant": "mtp-gemma4-unified.gguf",
    "DFlash": "dflash-qwen3.gguf",
    "DSpark": "dspark-qwen3.gguf",
    "sliding DFlash": "dflash-sliding-qwen3.gguf",
    "Muse Glimmer assistant": "dflash-muse-glimmer.gguf",
    "LFM DSpark": "dspark-lfm2.gguf",
    "EAGLE-3": "eagle3-llama.gguf",
    "original EAGLE-3": "eagle3-original-llama.gguf",
}


def converted_drafter(kind):
    return FOLDER / CONVERTED[kind]


def convert_all(llama_cpp, kinds=CONVERTED):
    converter = load_converter(llama_cpp)
    FOLDER.mkdir(exist_ok=True)
    for kind in kinds:
        with tempfile.TemporaryDirectory() as folder:
            target, drafter = save_tiny_pair(folder, kind)
            write_config_as_published(target / "config.json")
            if VARIANTS.get(kind, kind) == "assistant":  # The published ones have a tokenizer.
                for file in target.glob("tokenizer*"):
                    (drafter / file.name).write_bytes(file.read_bytes())
            options = ["--outtype=bf16", "--model-name=tiny", f"--target-model-dir={target}"]
            options += ["--mtp"] * (kind == "MTP with experts")
            sys.argv = ["", str(drafter or target), f"--outfile={converted_drafter(kind)}", *options]
            converter.main()


if __name__ == "__main__":
    convert_all(Path(sys.argv[1]), sys.argv[2:] or CONVERTED)
