"""What a long context adds to a one-token step and to resident memory, beside the extra KV's size and reading time."""

import argparse
import statistics

import numpy as np

from benchmarks.bandwidth import Bandwidth
from benchmarks.suite import decode_rate, run
from lookup import EngineOptions, SamplingParams
from lookup.engine.engine import InternalEngine
from lookup.engine.params import CPU_MODEL
from lookup.host import resident_memory, usable_cores

SHORT, LONG, ROUNDS = 700, 7000, 15


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=CPU_MODEL)
    tokens = np.random.default_rng(0).integers(1000, 20000, LONG).tolist()
    params = SamplingParams(temperature=0, max_tokens=17, ignore_eos=True)
    with InternalEngine(parser.parse_args().model, EngineOptions(device="cpu", speculation="off")) as engine:
        extra, memory = (LONG - SHORT) * engine.runner.slot_bytes, []
        for length in (SHORT, LONG):
            run(engine, tokens[:length], params)
            memory.append(resident_memory())
        bandwidth, rounds = Bandwidth(extra, usable_cores()), []
        for _ in range(ROUNDS):  # The prompts are now in the prefix cache.
            steps = [1 / decode_rate([run(engine, tokens[:length], params)]) for length in (SHORT, LONG)]
            rounds.append([*steps, bandwidth.best_seconds()])
    short, long, read = (1e3 * statistics.median(column) for column in zip(*rounds, strict=True))
    print(f"A step takes {short:.1f} ms at {SHORT:,} tokens and {long:.1f} at {LONG:,}.")
    print(f"Reading the extra KV takes {read:.1f} ms, and the step grows by {(long - short) / read:.2f}x that.")
    print(f"The extra KV is {extra / 1e6:.0f} MB, and memory grows by {(memory[1] - memory[0]) / 1e6:.0f} MB.")


if __name__ == "__main__":
    main()
