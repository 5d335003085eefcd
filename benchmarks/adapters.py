"""Decode speed of streams on LoRA adapters beside the same streams on the base, on the CPU, in one run.

The adapters are random, on every projection. The base is a second engine with none loaded, and the two take turns.
"""

import argparse
import json
import queue
import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import save_file

from benchmarks.suite import print_table
from lookup import Engine, EngineOptions, Failure, Output, SamplingParams
from lookup.models.checkpoint import Checkpoint
from lookup.models.download import fetch
from lookup.models.spec import MLP, Attention, Model
from lookup.progress import silent

DTYPES = {"bfloat16": torch.bfloat16, "float32": torch.float32}
PROMPT_TOKENS = 64


def write_adapter(folder: Path, model: Model, rank: int, dtype: torch.dtype) -> Path:
    """For a model with Llama's names."""
    tensors = {}
    for number, (a, m) in enumerate(zip(model.find(Attention), model.find(MLP), strict=True)):
        linears = {
            "self_attn.q": a.query,
            "self_attn.k": a.key,
            "self_attn.v": a.value,
            "self_attn.o": a.output,
            "mlp.gate": m.gate,
            "mlp.up": m.up,
            "mlp.down": m.down,
        }
        for name, linear in linears.items():
            assert linear
            module = f"base_model.model.model.layers.{number}.{name}_proj"
            tensors[f"{module}.lora_A.weight"] = (0.01 * torch.randn(rank, linear.matrix.columns)).to(dtype)
            tensors[f"{module}.lora_B.weight"] = (0.01 * torch.randn(linear.matrix.rows, rank)).to(dtype)
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank}))
    return folder


def run_streams(engine: Engine, adapters: Sequence[str | None], tokens: int) -> tuple[float, float]:
    """Tokens a second while all the streams decode, and seconds until the last of them has its first token."""
    events: queue.SimpleQueue[tuple[int, float, Output | Failure]] = queue.SimpleQueue()

    def submit(stream: int, adapter: str | None) -> None:
        params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, adapter=adapter)
        prompt = list(range(100 + stream, 100 + stream + PROMPT_TOKENS))
        engine.submit(prompt, params, lambda event: events.put((stream, time.perf_counter(), event)))

    start = time.perf_counter()
    for stream, adapter in enumerate(adapters):
        submit(stream, adapter)
    arrivals: list[list[float]] = [[] for _ in adapters]
    while any(len(each) < tokens for each in arrivals):
        stream, when, event = events.get()
        if isinstance(event, Failure):
            raise SystemExit(str(event))
        arrivals[stream] += [when] * len(event.tokens)
    begin = max(each[0] for each in arrivals)
    end = min(each[-1] for each in arrivals)
    rates = [[when for when in each if begin <= when <= end] for each in arrivals]
    return sum((len(each) - 1) / (each[-1] - each[0]) for each in rates), begin - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="a folder is quantized to Q4_0")
    parser.add_argument("--streams", type=int, default=8)
    parser.add_argument("--adapters", type=int, default=4)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=96, help="of each answer")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    checkpoint = Checkpoint(args.model, fetch(args.model, silent))
    model = checkpoint.describe()
    torch.manual_seed(0)

    def start(adapters: dict[str, Path]) -> Engine:
        options = EngineOptions(
            device="cpu",
            quantization=None if checkpoint.quantized else "q4_0",
            speculation="off",
            prefix_cache=False,
            bigram_table=False,
            lora_modules=adapters,
        )
        return Engine(args.model, options)

    with tempfile.TemporaryDirectory() as folder:
        names = {f"{kind}-{number}": dtype for kind, dtype in DTYPES.items() for number in range(args.adapters)}
        adapters = {name: write_adapter(Path(folder, name), model, args.rank, dtype) for name, dtype in names.items()}
        with start({}) as base, start(adapters) as adapted:
            plain: list[str | None] = [None] * args.streams
            cases = {"the base, with no adapter loaded": (base, plain), "the base, beside adapters": (adapted, plain)}
            for kind in DTYPES:
                chosen: list[str | None] = [f"{kind}-{stream % args.adapters}" for stream in range(args.streams)]
                cases[f"{args.adapters} adapters in {kind}"] = adapted, chosen
            rounds = [[run_streams(*case, args.tokens) for case in cases.values()] for _ in range(args.rounds)]

    print(f"{args.streams} streams on {args.model}, adapters of rank {args.rank}, medians of {args.rounds} rounds.\n")
    rows = []
    for number, name in enumerate(cases):
        rate = statistics.median(each[number][0] for each in rounds)
        share = statistics.median(each[number][0] / each[0][0] for each in rounds)
        first = statistics.median(each[number][1] for each in rounds)
        rows.append([name, f"{rate:.0f}", f"{share:.0%}", f"{first:.2f}"])
    print_table(["streams on", "tokens/s", "of the base", "last first token s"], rows)


if __name__ == "__main__":
    main()
