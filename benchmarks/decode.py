"""Decode speed and first-token time on the CPU, beside the bandwidth limit and transformers, all in one run."""

import argparse
import statistics
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from benchmarks.bandwidth import Bandwidth, bytes_per_token
from benchmarks.loops import left_out
from benchmarks.suite import Run, decode_rate, print_table, run, speculation
from lookup import Engine, EngineOptions, SamplingParams
from lookup.host import usable_cores
from lookup.models.download import fetch
from lookup.progress import silent
from lookup_server.bench.tasks import load_tasks, select

MODES = ("off", "classic")
PEER_TOKENS = 24  # transformers decodes at a steady and slow rate, so the start of each answer tells it


class _Clock:
    """A streamer for `generate`, which is handed the prompt and then each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def run_transformers(model: Any, prompt: list[int], max_tokens: int) -> Run:
    clock = _Clock()
    tokens = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=max_tokens, streamer=clock)
    start, first, last = clock.times[0], clock.times[1], clock.times[-1]
    return Run(tokens[0, len(prompt) :].tolist(), first - start, last - first, len(clock.times) - 2)


def fastest_transformers(folder: Path) -> Any:
    """Whichever of fp32 and bf16 gives a first token sooner here, once warm."""
    models = [AutoModelForCausalLM.from_pretrained(folder, dtype=dtype) for dtype in (torch.float32, torch.bfloat16)]
    return min(models, key=lambda m: min(run_transformers(m, [100] * 200, 2).first_token_seconds for _ in range(2)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=Path, help="as for `lookup bench`; else the bundled tasks")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    if not (size := bytes_per_token(args.model)):
        parser.error("A model with experts has no fixed bandwidth limit. Race it with benchmarks.peers.")
    threads = usable_cores()
    torch.set_num_threads(threads)
    peer, bandwidth = fastest_transformers(fetch(args.model, silent)), Bandwidth(size, threads)
    reads: dict[str, list[float]] = defaultdict(list)
    runs: dict[str, dict[str, list[Run]]] = defaultdict(lambda: defaultdict(list))

    with Engine(args.model, EngineOptions(device="cpu", prefix_cache=False, speculation="off")) as engine:
        for task in select(load_tasks(args.prompts)):
            prompt, plain = engine.render(task.messages), SamplingParams(temperature=0, max_tokens=task.max_tokens)
            answers = {mode: run(engine, prompt, replace(plain, speculation=speculation(mode))) for mode in MODES}
            assert answers["off"].tokens == answers["classic"].tokens, task.id
            if left_out(engine, task, answers["off"].tokens):
                continue
            reads[task.bucket].append(bandwidth.best_seconds())
            results = runs[task.bucket]
            for mode, answer in answers.items():
                results[mode].append(answer)
            torch.set_num_threads(threads)
            results["transformers"].append(run_transformers(peer, prompt, PEER_TOKENS))

    if not runs:
        raise SystemExit("Every answer looped, so there is nothing to report.")
    # A shared machine's bandwidth comes and goes, so each bucket is held against the reads beside it, and the fastest.
    fastest = min(map(min, reads.values()))
    print(f"{threads} threads; transformers in {peer.dtype}.", end=" ")
    print(f"The fastest read of {size / 1e6:.0f} MB: {size / fastest / 1e9:.1f} GB/s, or {1 / fastest:.0f} tokens/s.\n")
    rows = []
    for bucket, results in runs.items():
        off, classic, theirs = (decode_rate(results[name]) for name in (*MODES, "transformers"))
        firsts = [[each.first_token_seconds for each in results[name]] for name in ("off", "transformers")]
        worst = max(ours / other for ours, other in zip(*firsts, strict=True))
        shares = [f"{off * read:.0%}" for read in (statistics.median(reads[bucket]), fastest)]
        speeds = [f"{theirs:.1f}", f"{off:.1f}", *shares, f"{classic:.1f} ({classic / off:.2f}x)"]
        rows.append([bucket, *speeds, *(f"{statistics.mean(each):.2f}" for each in firsts), f"{worst:.2f}"])
    header = ["bucket", "transformers tokens/s", "off", "of the limit", "of the fastest", "classic"]
    print_table([*header, "first token s", "transformers' s", "worst ratio"], rows)


if __name__ == "__main__":
    main()
