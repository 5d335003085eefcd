"""Mamba-2 on the CPU, in granite-4.0-h-350m's shape with random weights. See docs/dev/benchmarks.md.

`make` writes a GGUF file for each format with llama.cpp's converter and quantizer. `race` times steps on each of them,
with and without a draft, in turn with llama-bench on the same file.
"""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.hybrid import CONTEXT, DRAFTS, TOKENIZER, llama_tests, open_runner, step_seconds
from benchmarks.suite import print_table
from lookup.host import usable_cores

SHAPE: dict[str, Any] = {
    "vocab_size": 100352,
    "hidden_size": 768,
    "intermediate_size": 2048,
    "shared_intermediate_size": 2048,
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "num_hidden_layers": 32,
    "layer_types": ["attention" if layer in (10, 13, 17, 27) else "mamba" for layer in range(32)],
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
    "position_embedding_type": "nope",
    "max_position_embeddings": 32768,
    "mamba_n_heads": 48,
    "mamba_d_head": 32,
    "mamba_d_state": 128,
    "mamba_n_groups": 1,
    "attention_multiplier": 0.015625,
    "embedding_multiplier": 12,
    "residual_multiplier": 0.246,
    "logits_scaling": 3,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
}
FORMATS = ("F16", "Q8_0", "Q4_0", "Q4_K_M")
_LLAMA_STEPS = 16  # in a round


def make(folder: Path, llama_cpp: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    unquantized = folder / "F16.gguf"
    with tempfile.TemporaryDirectory(dir=folder) as checkpoint:
        _save_checkpoint(Path(checkpoint))
        converter = llama_cpp / "convert_hf_to_gguf.py"
        subprocess.run([sys.executable, converter, checkpoint, "--outtype=f16", "--outfile", unquantized], check=True)
    for name in FORMATS[1:]:
        subprocess.run([llama_cpp / "build/bin/llama-quantize", unquantized, folder / f"{name}.gguf", name], check=True)


def _save_checkpoint(folder: Path) -> None:
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("granitemoehybrid", **SHAPE), dtype=torch.bfloat16)
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder)
    # transformers renames the layer types, and the converter knows only the published names.
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"layer_types": SHAPE["layer_types"]}))


def race(file: Path, rounds: int, llama_bench: str) -> list[str]:
    """A row of the table."""
    ours: dict[str, list[float]] = defaultdict(list)
    theirs: dict[object, list[float]] = defaultdict(list)  # with flash attention and without
    with contextlib.closing(open_runner(file)) as runner:
        for _ in range(rounds):
            for test in llama_tests(llama_bench, file, prompt=0, answer=_LLAMA_STEPS):
                theirs[test["flash_attn"]].append(1 / test["avg_ts"])
            for kind, draft in DRAFTS.items():
                ours[kind] += step_seconds(runner, draft)
    llama = min(map(statistics.median, theirs.values()))
    plain, *drafted = (statistics.median(ours[kind]) for kind in DRAFTS)
    ratios = [llama / plain, *(seconds / plain for seconds in drafted)]
    return [file.stem, f"{plain * 1e3:.1f}", f"{llama * 1e3:.1f}", *(f"{ratio:.2f}" for ratio in ratios)]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("make", "race"))
    parser.add_argument("folder", type=Path, help="of the GGUF files")
    parser.add_argument("--llama-cpp", type=Path, help="for `make`: its sources, with llama-quantize in build/bin")
    parser.add_argument("--llama-bench", default="llama-bench", help="for `race`: the path of that program")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS, help="for `race`")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args(arguments)
    if args.part == "make":
        if not args.llama_cpp:
            parser.error("`make` needs --llama-cpp.")
        make(args.folder, args.llama_cpp)
        return
    files = [args.folder / f"{name}.gguf" for name in args.formats]
    for file in files:
        if not file.is_file():
            parser.error(f"There is no {file}. Run `make` first.")
    print(f"RANDOM WEIGHTS in granite-4.0-h-350m's shape, {usable_cores()} threads. Median steps.")
    print(f"Ours follow {CONTEXT} tokens, sample, and fold in the previous draft. llama-bench does none of those.\n")
    drafts = [f"A {kind}, in plain steps" for kind, draft in DRAFTS.items() if draft]
    rows = [race(file, args.rounds, args.llama_bench) for file in files]
    print_table(["Weights", "lookup, ms", "llama.cpp, ms", "Speed-up", *drafts], rows)


if __name__ == "__main__":
    main()
