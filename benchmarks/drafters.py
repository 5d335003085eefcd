"""A trained drafter with no HTTP: lookup alone, the drafter alone and both, over speculation off.

With `--useless` the drafter has random weights, and `auto` should keep the speed of lookup alone.
"""

import argparse
import contextlib
import dataclasses
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.speculation import forget, fresh, params, race
from benchmarks.suite import decode_rate, print_table, run, tokens_per_step, wait_for_bigram_table
from benchmarks.tiny import write_tiny_model
from lookup import EngineOptions, StepReport
from lookup.engine.engine import InternalEngine
from lookup_server.bench.tasks import Task, load_tasks, select

AT_ONCE = 16
_SMOL_135M: dict[str, Any] = {
    "num_hidden_layers": 30,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
}


def one_at_a_time(
    engine: InternalEngine, plain: InternalEngine, tasks: list[Task], modes: list[str], temperature: float
) -> None:
    """Each answer has a tenant of its own, so it can draft from no other, and its prompt is not cached."""
    sampling = {"temperature": temperature, "seed": 1}
    elsewhere = {"off": plain, "lookup": plain}
    buckets = race(
        engine, tasks, lambda task: {mode: params(task, mode, fresh(), **sampling) for mode in modes}, elsewhere
    )
    rows = []
    for bucket, runs in buckets.items():
        for mode in modes:
            rate = decode_rate(runs[mode])
            first_token = sum(each.first_token_seconds for each in runs[mode]) / len(runs[mode])
            figures = [rate, rate / decode_rate(runs[modes[0]]), tokens_per_step(runs[mode]), first_token]
            rows.append([f"{bucket} ({len(runs[mode])})", mode, *(f"{figure:.3f}" for figure in figures)])
    print_table(["Bucket", "Mode", "Tokens/s", f"Over {modes[0]}", "Tokens a step", "First token, s"], rows)


def together(engine: InternalEngine, tasks: list[Task], modes: list[str], waves: int) -> None:
    """With their prompts already computed."""
    prompts = [engine.render(task.messages) for task in (tasks * AT_ONCE)[:AT_ONCE]]
    salts = [fresh() for _ in prompts]
    seconds = defaultdict[str, float](float)

    def ask(mode: str, length: int) -> float:
        forget(engine)
        each = [params(tasks[0], mode, salt, max_tokens=length, ignore_eos=True) for salt in salts]
        start = time.perf_counter()
        with ThreadPoolExecutor(AT_ONCE) as pool:
            list(pool.map(lambda prompt, settings: run(engine, prompt, settings), prompts, each))
        return time.perf_counter() - start

    ask("off", 1)
    for wave in range(waves):
        for mode in modes[:: -1 if wave % 2 else 1]:
            seconds[mode] += ask(mode, 48)
    rows = [[mode, f"{AT_ONCE * 48 * waves / seconds[mode]:.1f}"] for mode in modes]
    print_table([f"{AT_ONCE} at once", "Tokens/s"], rows)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--draft-model", help="if the model has no head of its own")
    parser.add_argument("--useless", action="store_true", help="a random model of SmolLM2-135M's shape is the drafter")
    parser.add_argument("--prompts", type=Path, help="as for `lookup bench`; else the bundled tasks")
    parser.add_argument("--buckets", nargs="+", default=())
    parser.add_argument("--modes", nargs="+", default=["off", "lookup", "drafter", "auto"])
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--waves", type=int, default=0, help=f"of {AT_ONCE} requests at once")
    parser.add_argument("--no-wait", action="store_true", help="don't wait for the bigram table")
    parser.add_argument("--apart", action="store_true", help="off and lookup run in a second engine, with no drafter")
    args = parser.parse_args(arguments)
    tasks = [dataclasses.replace(task, later_turns=()) for task in select(load_tasks(args.prompts), args.buckets)]
    steps: list[StepReport] = []
    with tempfile.TemporaryDirectory() as folder:
        drafter = write_tiny_model(Path(folder), **_SMOL_135M) if args.useless else args.draft_model
        options = EngineOptions(draft_model=drafter, bigram_table=not args.no_wait)
        with contextlib.ExitStack() as engines:
            engine = plain = engines.enter_context(InternalEngine(args.model, options, on_step=steps.append))
            if not args.no_wait:
                wait_for_bigram_table(engine)
            if args.apart:  # Even in those modes, an engine with a head computes the hidden states that it would read.
                without = dataclasses.replace(options, draft_model=None, use_drafter=False)
                plain = engines.enter_context(InternalEngine(args.model, without))
            one_at_a_time(engine, plain, tasks, args.modes, args.temperature)
            if args.waves:
                together(engine, tasks, args.modes, args.waves)
    seconds = sum(step.drafter_seconds for step in steps)
    print(f"The drafter ran {sum(step.drafter_passes for step in steps)} passes, in {seconds:.2f} s.")


if __name__ == "__main__":
    main()
