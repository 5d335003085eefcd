"""Runs prompts through an engine, and works out the figures."""

import time
from collections.abc import Iterable
from dataclasses import dataclass

from lookup import Engine, SamplingParams, Speculation


@dataclass(frozen=True)
class Run:
    tokens: list[int]
    first_token_seconds: float
    decode_seconds: float
    decode_steps: int


def wait_for_bigram_table(engine: Engine) -> None:
    """A server fills it in its first idle minutes, and keeps it on disk."""
    while engine.status().base_table_filled < 1:
        time.sleep(1)


def speculation(name: str) -> Speculation:
    """`off`, `auto`, `classic`, or `classic:N` for drafts of N tokens."""
    mode, _, length = name.partition(":")
    return Speculation(mode=mode, num_pred_tokens=int(length or 10))  # type: ignore[arg-type]


def run(engine: Engine, prompt: list[int], params: SamplingParams) -> Run:
    start, arrivals, tokens = time.perf_counter(), [], []
    for output in engine.generate(prompt, params):
        arrivals.append(time.perf_counter())
        tokens += [token.id for token in output.tokens]
    return Run(tokens, arrivals[0] - start, arrivals[-1] - arrivals[0], len(arrivals) - 1)


def decode_rate(runs: Iterable[Run]) -> float:
    """Tokens after the first, per second."""
    runs = list(runs)
    return sum(len(each.tokens) - 1 for each in runs) / sum(each.decode_seconds for each in runs)


def tokens_per_step(runs: Iterable[Run]) -> float:
    runs = list(runs)
    return sum(len(each.tokens) - 1 for each in runs) / sum(each.decode_steps for each in runs)


def print_table(header: list[str], rows: Iterable[list[str]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(row) + " |")
    print(flush=True)
