"""A recurrent hybrid on the CPU, in Qwen3.5-0.8B's shape with random weights. See docs/dev/benchmarks.md.

`make` writes the checkpoints. `steps` prices a draft beside a dense model, `peer` races llama-bench on a GGUF file
converted from the same checkpoint, and `forced` runs recorded answers with speculation on and off.
"""

import argparse
import contextlib
import dataclasses
import json
import statistics
import subprocess
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.forced import force, greedy
from benchmarks.gpu.answers import read_recordings
from benchmarks.suite import Run, decode_rate, print_table, run, tokens_per_step
from lookup import EngineOptions
from lookup.engine.builder import open_model
from lookup.engine.engine import InternalEngine
from lookup.host import usable_cores
from lookup.progress import silent
from lookup.runners.base import STATELESS, Runner, StateMove
from lookup.runners.sampling import SamplingMetadata
from lookup.runners.select import load_runner
from lookup.runners.validation.batches import SegmentSpec, bushy_draft, lineage, make_batch

HYBRID: dict[str, Any] = {
    "vocab_size": 248320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "layer_types": ["linear_attention", "linear_attention", "linear_attention", "full_attention"] * 6,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "tie_word_embeddings": True,
}
# Attention in every layer. That has fewer weights than the delta rule, and a wider feed-forward makes up for them.
DENSE = HYBRID | {"layer_types": ["full_attention"] * 24, "intermediate_size": 4352}
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"  # that of the recorded answers
DRAFTS = {"none": [], "chain of 7": list(range(-1, 6)), "tree of 7": bushy_draft(7)}
CONTEXT, PROMPT, ANSWER = 100, 1000, 32
_STEPS_A_ROUND = 4
# With speculation off by default there is no bigram table, which random weights would only fill with noise.
_OPTIONS = EngineOptions(device="cpu", runner="cpu", speculation="off", prefix_cache=False, max_model_len=2048)


def make(folder: Path) -> None:
    for shape, where in ((HYBRID, folder), (DENSE, folder / "dense")):
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3_5_text", **shape), dtype=torch.bfloat16)
        model.save_pretrained(where)
        AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(where)
        print(f"{where}: {model.num_parameters() / 1e6:.1f}M random weights")


def open_runner(model: Path) -> Runner:
    """With the keys and values of CONTEXT tokens in its first slots."""
    options = dataclasses.replace(_OPTIONS, max_model_len=2 * CONTEXT)
    runner = load_runner("cpu", *open_model(str(model), options, silent), silent)
    runner.bind_thread()
    runner.logits(make_batch([SegmentSpec(np.arange(0), CONTEXT)], np.arange(CONTEXT), runner.vocab_size))
    return runner


def step_seconds(runner: Runner, draft: list[int]) -> list[float]:
    """Steps in a row, each of which first folds in the longest path of the draft before it."""
    slots, accepted, seconds = np.arange(CONTEXT + 1 + len(draft)), tuple[int, ...](), []
    for step in range(1 + _STEPS_A_ROUND):
        state = StateMove(0, 0, accepted) if runner.pool_size.states else STATELESS
        batch = make_batch([SegmentSpec(slots[:CONTEXT], 1, draft, state)], slots[CONTEXT:], runner.vocab_size, step)
        sampling, start = SamplingMetadata.of(len(batch.tokens)), time.perf_counter()
        runner.run(batch, sampling)
        seconds.append(time.perf_counter() - start)
        accepted = tuple(lineage(batch, batch.segments[0], len(draft))[1:])
    return seconds[1:]


def steps(folder: Path, rounds: int) -> None:
    times: dict[tuple[str, str], list[float]] = defaultdict(list)
    with contextlib.ExitStack() as stack:
        runners = {}
        for name, where in (("hybrid", folder), ("dense", folder / "dense")):
            runners[name] = stack.enter_context(contextlib.closing(open_runner(where)))
        for _ in range(rounds):
            for name, runner in runners.items():
                for kind, draft in DRAFTS.items():
                    times[name, kind] += step_seconds(runner, draft)
    step, rows = {key: statistics.median(each) for key, each in times.items()}, []
    for kind in DRAFTS:
        hybrid, dense = (step[name, kind] / step[name, "none"] for name in runners)
        milliseconds = [f"{step[name, kind] * 1e3:.1f}" for name in runners]
        rows.append([kind, *milliseconds, f"{hybrid:.2f}", f"{dense:.2f}", f"{hybrid / dense:.2f}"])
    print(f"The median step after {CONTEXT} tokens, with the previous draft folded in.\n")
    print_table(["Draft", "Hybrid, ms", "Dense, ms", "Hybrid, in plain steps", "Dense, the same", "Ratio"], rows)


def llama_tests(program: str, gguf: Path, prompt: int, answer: int) -> list[dict[str, Any]]:
    """llama-bench's results for so many tokens, with flash attention and without."""
    flags = ["-m", gguf, "-t", usable_cores(), "-p", prompt, "-n", answer, "-fa", "0,1", "-r", 1, "-o", "json"]
    return list(json.loads(subprocess.run([program, *map(str, flags)], check=True, stdout=subprocess.PIPE).stdout))


def llama_rates(program: str, gguf: Path) -> tuple[float, float]:
    """Tokens a second of a prompt, and of an answer, each with flash attention or without, whichever is faster."""
    tests = llama_tests(program, gguf, PROMPT, ANSWER)
    prompt, answer = (max(test["avg_ts"] for test in tests if test[size]) for size in ("n_prompt", "n_gen"))
    return prompt, answer


def peer(folder: Path, rounds: int, program: str, gguf: Path) -> None:
    ours, theirs = [], []
    with InternalEngine(folder, _OPTIONS) as engine:
        prompt = np.random.default_rng(0).integers(3, 250, PROMPT).tolist()
        run(engine, prompt[:CONTEXT], greedy(2, "off"))
        for _ in range(rounds):
            theirs.append(llama_rates(program, gguf))
            first = run(engine, prompt, greedy(1, "off")).first_token_seconds
            ours.append((PROMPT / first, decode_rate([run(engine, prompt[:1], greedy(1 + ANSWER, "off"))])))
    medians = zip(np.median(ours, 0), np.median(theirs, 0), strict=True)
    names = f"A prompt of {PROMPT}", "One-token steps"
    print("Tokens a second. Ours include sampling and the loop, which llama-bench leaves out.\n")
    print_table(
        ["Work", "lookup", "llama.cpp", "Ratio"],
        (
            [name, f"{we:.1f}", f"{they:.1f}", f"{we / they:.2f}"]
            for name, (we, they) in zip(names, medians, strict=True)
        ),
    )


def forced(folder: Path, rounds: int, tokens: int) -> None:
    recordings = [each for each in read_recordings() if each.bucket == "edit"]
    runs: dict[str, dict[str, list[Run]]] = defaultdict(lambda: defaultdict(list))
    with InternalEngine(folder, _OPTIONS) as engine:
        runner = engine.runner
        for turn in range(rounds):
            unique = np.random.default_rng(turn).permutation(runner.vocab_size)[: 16 + min(tokens, 3 * ANSWER)].tolist()
            texts = [("edit", each.prompt, each.answer[:tokens]) for each in recordings]
            for index, (bucket, *text) in enumerate([*texts, ("nothing to copy", unique[:16], unique[16:])]):
                prompt, answer = ([token % runner.vocab_size for token in part] for part in text)
                for mode in ("off", "auto")[:: -1 if (turn + index) % 2 else 1]:
                    params = greedy(len(answer), mode, salt=f"{turn} {index}")  # keeps the history from helping
                    runs[bucket][mode].append(force(engine, runner, prompt, answer, params))
    rows = []
    for bucket, each in runs.items():
        off, auto = decode_rate(each["off"]), decode_rate(each["auto"])
        rows.append([bucket, f"{off:.1f}", f"{auto:.1f}", f"{tokens_per_step(each['auto']):.2f}", f"{auto / off:.2f}"])
    print(f"FORCED ANSWERS: every step is computed, and its draws are replaced. Edits are {recordings[0].model}'s.\n")
    print_table(["Answers", "off, tokens/s", "auto", "Tokens a step", "Ratio"], rows)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("make", "steps", "peer", "forced"))
    parser.add_argument("folder", type=Path, help="of the checkpoint")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=200, help="the most in a forced answer")
    parser.add_argument("--llama-bench", default="llama-bench", help="the path of that program")
    parser.add_argument("--gguf", type=Path, help="the checkpoint, converted by llama.cpp with --no-mtp")
    args = parser.parse_args(arguments)
    if args.part == "peer" and not (args.gguf and args.gguf.is_file()):
        parser.error("`peer` needs the converted checkpoint in --gguf.")
    print(f"RANDOM WEIGHTS in Qwen3.5-0.8B's shape, {usable_cores()} threads.")
    match args.part:
        case "make":
            make(args.folder)
        case "steps":
            steps(args.folder, args.rounds)
        case "peer":
            peer(args.folder, args.rounds, args.llama_bench, args.gguf)
        case "forced":
            forced(args.folder, args.rounds, args.tokens)


if __name__ == "__main__":
    main()
