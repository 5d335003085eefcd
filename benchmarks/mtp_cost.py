"""An MTP head's pass as a share of a one-token step on the CPU, with random weights in Qwen3.5-0.8B's shape."""

import argparse
import contextlib
import gc
import json
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks import drafter_pass, hybrid
from lookup.host import usable_cores
from lookup.runners.cpu.candidates import MAX_RARE_TOKENS

LARGEST_SHARE = 0.12
_SHARDS = 8  # so that the weights are never all in memory


def make(folder: Path) -> None:
    config = AutoConfig.for_model("qwen3_5_text", **hybrid.HYBRID | {"mtp_num_hidden_layers": 1})
    config.save_pretrained(folder)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    shapes = {name: tuple(tensor.shape) for name, tensor in model.named_parameters()}
    layer = model.model.layers[config.layer_types.index("full_attention")]
    shapes |= {f"mtp.layers.0.{name}": tuple(tensor.shape) for name, tensor in layer.named_parameters()}
    hidden = config.hidden_size
    shapes |= {f"mtp.{name}.weight": (hidden,) for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")}
    shapes["mtp.fc.weight"] = (hidden, 2 * hidden)

    torch.manual_seed(0)
    files = {name: f"model-{number % _SHARDS}.safetensors" for number, name in enumerate(shapes)}
    for file in sorted(set(files.values())):
        names = [name for name in shapes if files[name] == file]
        tensors = {name: torch.empty(shapes[name], dtype=torch.bfloat16).normal_(std=0.02) for name in names}
        save_file(tensors, folder / file, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=10)
    rounds = parser.parse_args(arguments).rounds
    print(f"RANDOM WEIGHTS in Qwen3.5-0.8B's shape, {usable_cores()} threads, {MAX_RARE_TOKENS} rare tokens a node.\n")
    with tempfile.TemporaryDirectory() as folder:
        make(Path(folder))
        for quantization in (None, "q4_0"):
            with contextlib.closing(drafter_pass.load(folder, None, quantization, hybrid.CONTEXT)) as runner:
                seconds = drafter_pass.measure(runner, hybrid.CONTEXT, rounds, MAX_RARE_TOKENS)
            del runner
            gc.collect()
            share = seconds["A pass of 1"] / seconds[drafter_pass.STEP]
            print(f"{quantization or '16 bits'}: a pass is {share:.1%} of a step. The goal is {LARGEST_SHARE:.0%}.\n")
            drafter_pass.report(seconds)


if __name__ == "__main__":
    main()
