"""Whether load time is linear in the number of tensors: ten times as many may take at most twelve times as long.

The models are GPTQ mixtures of experts in one file. The larger has about as many tensors as Qwen3-30B-A3B-GPTQ-Int4.
Its matrices are tiny, so that the time is all in what is done for each tensor.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig

from lookup import EngineOptions
from lookup.engine.builder import open_model
from lookup.progress import silent
from lookup.runners.select import load_runner

TARGET = 12
_LAYERS = 5  # of the smaller model
_WIDTH = 32
_VOCAB_SIZE = 256
_ZEROS = 0x77777777  # eight zero points of 8, each stored less one


def write_model(folder: Path, layers: int, experts: int) -> int:
    """Returns the number of tensors."""
    tensors = {"model.embed_tokens.weight": torch.randn(_VOCAB_SIZE, _WIDTH), "model.norm.weight": torch.ones(_WIDTH)}
    matrices = [f"self_attn.{part}_proj" for part in "qkvo"]
    matrices += [f"mlp.experts.{expert}.{part}_proj" for expert in range(experts) for part in ("gate", "up", "down")]
    for layer in range(layers):
        prefix = f"model.layers.{layer}"
        for norm in ("input_layernorm", "post_attention_layernorm", "self_attn.q_norm", "self_attn.k_norm"):
            tensors[f"{prefix}.{norm}.weight"] = torch.ones(_WIDTH)
        tensors[f"{prefix}.mlp.gate.weight"] = torch.randn(experts, _WIDTH)
        for matrix in matrices:
            tensors[f"{prefix}.{matrix}.qweight"] = torch.randint(2**31, (_WIDTH // 8, _WIDTH), dtype=torch.int32)
            tensors[f"{prefix}.{matrix}.qzeros"] = torch.full((1, _WIDTH // 8), _ZEROS, dtype=torch.int32)
            tensors[f"{prefix}.{matrix}.scales"] = torch.full((1, _WIDTH), 0.01, dtype=torch.float16)
            tensors[f"{prefix}.{matrix}.g_idx"] = torch.zeros(_WIDTH, dtype=torch.int32)
    config = AutoConfig.for_model(
        "qwen3_moe",
        vocab_size=_VOCAB_SIZE,
        hidden_size=_WIDTH,
        moe_intermediate_size=_WIDTH,
        num_hidden_layers=layers,
        num_attention_heads=1,
        num_key_value_heads=1,
        num_experts=experts,
        num_experts_per_tok=2,
        max_position_embeddings=64,
        tie_word_embeddings=True,
        quantization_config={"quant_method": "gptq", "bits": 4, "group_size": _WIDTH},
    )
    config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors")
    return len(tensors)


def load_seconds(folder: Path) -> float:
    """From the folder's name to a runner that has all its weights."""
    start = time.perf_counter()
    checkpoint, options = open_model(str(folder), EngineOptions(device="cpu"), silent)
    runner = load_runner("cpu", checkpoint, options, silent)
    seconds = time.perf_counter() - start
    runner.close()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--experts", type=int, default=122, help="in each layer")
    parser.add_argument("--repeats", type=int, default=3, help="the shortest time counts")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        small, large = Path(root, "small"), Path(root, "large")
        counts = [write_model(small, _LAYERS, args.experts), write_model(large, 10 * _LAYERS, args.experts)]
        load_seconds(small)  # This compiles the kernels.
        rounds = [(load_seconds(small), load_seconds(large)) for _ in range(args.repeats)]
    seconds = [min(times) for times in zip(*rounds, strict=True)]
    for count, each in zip(counts, seconds, strict=True):
        print(f"{count:>7,} tensors: {each:.2f} s")
    ratio = seconds[1] / seconds[0]
    print(f"Ratio: {ratio:.1f} (target: at most {TARGET})")
    sys.exit(ratio > TARGET)


if __name__ == "__main__":
    main()
