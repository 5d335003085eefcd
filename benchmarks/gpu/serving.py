"""Whole requests: through the engine's real loop, and through transformers' `generate`."""

import dataclasses
import itertools
import queue
import statistics
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from benchmarks.forced import force, greedy
from benchmarks.gpu.answers import read_recordings
from benchmarks.gpu.workload import Workload
from benchmarks.suite import Run, decode_rate, print_table, tokens_per_step
from lookup import Engine, Failure, StepReport
from lookup.engine.events import Event
from lookup.runners.cuda.runner import CudaRunner
from lookup.runners.transformers.model import without_cudnn_attention

_MODES = ("off", "classic", "auto")


class StepGap(NamedTuple):
    decoding: int  # sequences
    seconds: float
    device_seconds: float


class StepClock:
    """The time from each step's end to the next one's, which includes all of the host's work."""

    def __init__(self) -> None:
        self.gaps: list[StepGap] = []
        self._last = time.perf_counter()

    def __call__(self, report: StepReport) -> None:
        now = time.perf_counter()
        self.gaps.append(StepGap(report.decode_steps, now - self._last, report.device_seconds))
        self._last = now


def report_throughput(engine: Engine, runner: CudaRunner, clock: StepClock, workload: Workload) -> float | None:
    """Returns one greedy request's tokens a second while decoding, unless the KV pool is too small for it."""
    alone = None
    greedy_params = greedy(workload.answer, "off")
    rows = []
    sampled_params = dataclasses.replace(greedy_params, temperature=0.7, top_p=0.9, repetition_penalty=1.05)
    for (kind, params), requests in itertools.product(
        [("greedy", greedy_params), ("top_p, penalty", sampled_params)], workload.concurrencies
    ):
        if requests * (workload.prompt + workload.answer) > runner.capacity:
            rows.append([kind, str(requests), "the KV pool is too small", "", "", ""])
            continue
        events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        clock.gaps.clear()
        start = time.perf_counter()
        unfinished = requests
        for prompt in _prompts(requests, runner.vocab_size, workload):
            engine.submit(prompt, params, events.put)
        while unfinished:
            if isinstance(event := events.get(), Failure):
                raise RuntimeError(event.message)
            unfinished -= event.finish_reason is not None
        overall = requests * workload.answer / (time.perf_counter() - start)
        full_steps = [gap for gap in clock.gaps if gap.decoding == requests]
        step = statistics.mean(gap.seconds for gap in full_steps)
        busy = statistics.mean(gap.device_seconds for gap in full_steps)
        if params is greedy_params and requests == 1:
            alone = 1 / step
        rows.append(
            [kind, str(requests), f"{overall:.0f}", f"{requests / step:.0f}", f"{step * 1e3:.2f}", f"{busy / step:.0%}"]
        )
    print(f"The engine without speculation, on prompts of {workload.prompt} tokens and answers of {workload.answer}.\n")
    header = ["Sampling", "Requests", "Tokens/s, prompts included", "Tokens/s while decoding"]
    print_table([*header, "Step, ms", "Device busy"], rows)
    return alone


def report_forced(engine: Engine, runner: CudaRunner, workload: Workload) -> None:
    recordings = read_recordings()[: workload.recordings]
    runs: dict[tuple[str, str], list[Run]] = {}
    for index, recording in enumerate(recordings):
        prompt, answer = (
            [token % runner.vocab_size for token in text[: workload.recorded_tokens]]
            for text in (recording.prompt, recording.answer)
        )
        for mode in _MODES:
            params = greedy(len(answer), mode, salt=str(index))  # The salt keeps the history from helping.
            runs.setdefault((recording.bucket, mode), []).append(force(engine, runner, prompt, answer, params))
    rows = [
        [bucket, mode, f"{tokens_per_step(each):.2f}", f"{decode_rate(each):.0f}"]
        for (bucket, mode), each in runs.items()
    ]
    print(f"FORCED ANSWERS: every step is computed, and its tokens are replaced by those of {recordings[0].model}.\n")
    print_table(["Prompts", "Speculation", "Tokens a step", "Tokens/s while decoding"], rows)


@torch.inference_mode()
def report_generate(folder: Path, workload: Workload) -> None:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, workload.dtype)).to(workload.device)

    def tokens_per_second(requests: int, length: int) -> float:
        prompts = torch.tensor(_prompts(requests, model.config.vocab_size, workload), device=workload.device)
        settings = {"min_new_tokens": length, "max_new_tokens": length, "do_sample": False, "pad_token_id": 0}
        start = time.perf_counter()
        with without_cudnn_attention():
            model.generate(prompts, attention_mask=torch.ones_like(prompts), **settings).cpu()
        return requests * length / (time.perf_counter() - start)

    tokens_per_second(1, 2)
    rows = []
    for requests in workload.concurrencies:
        try:
            rows.append([str(requests), f"{tokens_per_second(requests, workload.answer):.0f}"])
        except torch.OutOfMemoryError:
            rows.append([str(requests), "out of memory"])
    print("transformers' `generate`, on the same weights and prompts.\n")
    print_table(["Requests", "Tokens/s, prompts included"], rows)


def _prompts(requests: int, vocab_size: int, workload: Workload) -> np.ndarray:
    return np.random.default_rng(0).integers(vocab_size, size=(requests, workload.prompt))
