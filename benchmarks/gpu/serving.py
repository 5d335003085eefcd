"""Whole requests: through the engine's real loop, and through transformers' `generate`."""

import dataclasses
import itertools
import queue
import statistics
import time
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from benchmarks.forced import force, greedy
from benchmarks.gpu.answers import read_recordings
from benchmarks.gpu.plan import Plan
from benchmarks.suite import Run, decode_rate, print_table, tokens_per_step
from lookup import Engine, Failure, StepReport
from lookup.engine.events import Event
from lookup.runners.cuda.runner import CudaRunner
from lookup.runners.transformers.model import without_cudnn_attention

_MODES = ("off", "classic", "auto")


class StepClock:
    """The time from each step's end to the next one's, which leaves nothing of the host's work out."""

    def __init__(self) -> None:
        self.gaps: list[tuple[int, float, float]] = []  # the choices decoding, the seconds, and the device's own
        self._last = time.perf_counter()

    def __call__(self, report: StepReport) -> None:
        now = time.perf_counter()
        self.gaps.append((report.decode_steps, now - self._last, report.device_seconds))
        self._last = now


def report_throughput(engine: Engine, runner: CudaRunner, clock: StepClock, plan: Plan) -> None:
    plain, rows = greedy(plan.answer, "off"), []
    sampled = dataclasses.replace(plain, temperature=0.7, top_p=0.9, repetition_penalty=1.05)
    for (kind, params), requests in itertools.product([("greedy", plain), ("top_p, penalty", sampled)], plan.crowds):
        if requests * (plan.prompt + plan.answer) > runner.capacity:
            rows.append([kind, str(requests), "the KV pool is too small", "", "", ""])
            continue
        events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        clock.gaps.clear()
        start, unfinished = time.perf_counter(), requests
        for prompt in _prompts(requests, runner.vocab_size, plan):
            engine.submit(prompt, params, events.put)
        while unfinished:
            if isinstance(event := events.get(), Failure):
                raise RuntimeError(event.message)
            unfinished -= event.finish_reason is not None
        overall = requests * plan.answer / (time.perf_counter() - start)
        step, busy = (statistics.mean(gap[part] for gap in clock.gaps if gap[0] == requests) for part in (1, 2))
        figures = (f"{overall:.0f}", f"{requests / step:.0f}", f"{step * 1e3:.2f}")
        rows.append([kind, str(requests), *figures, f"{busy / step:.0%}"])
    print(f"The engine without speculation, on prompts of {plan.prompt} tokens and answers of {plan.answer}.\n")
    header = ["Sampling", "Requests", "Tokens/s, prompts included", "Tokens/s while decoding"]
    print_table([*header, "Step, ms", "Device busy"], rows)


def report_forced(engine: Engine, runner: CudaRunner, plan: Plan) -> None:
    recordings = read_recordings()[: plan.recordings]
    runs: dict[tuple[str, str], list[Run]] = {}
    for index, recording in enumerate(recordings):
        prompt, answer = (
            [token % runner.vocab_size for token in text[: plan.recorded_tokens]]
            for text in (recording.prompt, recording.answer)
        )
        for mode in _MODES:
            params = greedy(len(answer), mode, salt=str(index))  # The salt keeps the history from helping.
            runs.setdefault((recording.bucket, mode), []).append(force(engine, runner, prompt, answer, params))
    rows = [
        [bucket, mode, f"{tokens_per_step(each):.2f}", f"{decode_rate(each):.0f}"]
        for (bucket, mode), each in runs.items()
    ]
    print(f"FORCED ANSWERS: every step is computed, and its draws are replaced by those of {recordings[0].model}.\n")
    print_table(["Prompts", "Speculation", "Tokens a step", "Tokens/s while decoding"], rows)


@torch.inference_mode()
def report_generate(folder: Path, plan: Plan) -> None:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, plan.dtype)).to(plan.device)

    def tokens_per_second(requests: int, length: int) -> float:
        prompts = torch.tensor(_prompts(requests, model.config.vocab_size, plan), device=plan.device)
        settings = {"min_new_tokens": length, "max_new_tokens": length, "do_sample": False, "pad_token_id": 0}
        start = time.perf_counter()
        with without_cudnn_attention():
            model.generate(prompts, attention_mask=torch.ones_like(prompts), **settings).cpu()
        return requests * length / (time.perf_counter() - start)

    tokens_per_second(1, 2)
    rows = []
    for requests in plan.crowds:
        try:
            rows.append([str(requests), f"{tokens_per_second(requests, plan.answer):.0f}"])
        except torch.OutOfMemoryError:
            rows.append([str(requests), "out of memory"])
    print("transformers' `generate`, on the same weights and prompts.\n")
    print_table(["Requests", "Tokens/s, prompts included"], rows)


def _prompts(requests: int, vocab_size: int, plan: Plan) -> np.ndarray:
    return np.random.default_rng(0).integers(vocab_size, size=(requests, plan.prompt))
