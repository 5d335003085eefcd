"""The Prometheus series: vLLM's names behind the prefix `lookup_`."""

import bisect
import functools
import itertools
import os
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from importlib.metadata import version
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, disable_created_metrics, generate_latest
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from lookup import Failure, Output, Status, StepReport
from lookup.limits import MAX_DRAFT_NODES
from lookup.pooling.base import PoolerStatus
from lookup.spec_decode.draft import Source

# From a GPU's drafted token to a CPU's long prompt, in steps of about 1.5.
_BOUNDS = [round(digits * 10.0**power, 6) for power in range(-4, 3) for digits in (1, 1.5, 2, 3, 5, 7)]
_SECONDS = [bound for bound in _BOUNDS if bound >= 0.0003]
_PHASE_SECONDS = [0.00001, 0.00003, 0.0001, *(bound for bound in _SECONDS if bound <= 100)]
POSITIONS = MAX_DRAFT_NODES  # of a draft; deeper tokens are in the other counters only


def _without_folders(model_name: str) -> str:
    """/metrics needs no key, so a local model is known there by the last part of its path."""
    path = os.path.expanduser(model_name)
    is_local = os.path.isabs(path) or os.path.exists(path) or os.path.exists(path.rpartition(":")[0])  # FOLDER:Q4_K_M
    return os.path.basename(os.path.abspath(path)) if is_local else model_name


def model_label(model_name: str, taken: Collection[str]) -> str:
    """Models in different folders can have the same last part. The later ones get a number."""
    label = _without_folders(model_name)
    numbered = (f"{label}-{number}" for number in itertools.count(2))
    return next(each for each in itertools.chain([label], numbered) if each not in taken)


class DrafterTime(NamedTuple):
    """The trained drafter's time since the start, and the steps that decoded in that time."""

    seconds: float = 0.0
    steps: int = 0

    def per_step_since(self, earlier: "DrafterTime") -> float:
        return (self.seconds - earlier.seconds) / max(self.steps - earlier.steps, 1)


class ModelMetrics:
    """The series that a model has whatever its task."""

    def __init__(self, label: str) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.label = label
        self._registry = CollectorRegistry()
        self._http = Counter(
            "lookup_http_requests", "HTTP responses.", ["model_name", "route", "status"], registry=self._registry
        )
        self._rejections = self._counter(
            "admission_rejections", "Requests refused because the queue or the memory budget was full."
        )
        self._up = self._gauge("model_up", "1 while the model can answer, and 0 once it has died.")
        self._memory = self._gauge("device_memory_bytes", "Memory taken on the device. On a CPU, resident memory.")

    def record_rejection(self) -> None:
        self._rejections.inc()

    def record_response(self, route: str, status: int) -> None:
        self._http.labels(self.label, route, str(status)).inc()

    def collect(self) -> Iterable[Metric]:
        return self._registry.collect()

    def _describe(self, status: Status | PoolerStatus, **labels: str) -> None:
        facts = ("device", "runner", "dtype", "speculation", "max_model_len", "kv_slots", "drafter", "drafter_kind")
        labels = {name: str(getattr(status, name, None) or "") for name in facts} | labels
        self._gauge("info", "Always 1. Its labels say what is served.", version=version("lookup-server"), **labels).set(
            1
        )

    def _set_status(self, status: Status | PoolerStatus) -> None:
        self._up.set(status.alive)
        self._memory.set(status.device_memory_bytes)

    def _histogram(self, name: str, text: str) -> Histogram:
        family = Histogram(f"lookup_{name}_seconds", text, ["model_name"], buckets=_SECONDS, registry=self._registry)
        return family.labels(self.label)

    def _counter(self, name: str, text: str) -> Counter:
        return Counter(f"lookup_{name}", text, ["model_name"], registry=self._registry).labels(self.label)

    def _counters(self, name: str, text: str, label: str, values: list[str]) -> dict[str, Counter]:
        """Every series starts at zero, or `rate` would miss its first increase."""
        family = Counter(f"lookup_{name}", text, ["model_name", label], registry=self._registry)
        return {value: family.labels(self.label, value) for value in values}

    def _gauge(self, name: str, text: str, **labels: str) -> Gauge:
        family = Gauge(f"lookup_{name}", text, ["model_name", *labels], registry=self._registry)
        return family.labels(self.label, *labels.values())


def render(models: Sequence[ModelMetrics]) -> bytes:
    return generate_latest(_Merged(models))


class _Merged(Collector):
    """The text format wants each family once, with every model's samples in it."""

    def __init__(self, models: Sequence[ModelMetrics]) -> None:
        self._models = models

    def collect(self) -> Iterable[Metric]:
        families: dict[str, Metric] = {}
        for model in self._models:
            for family in model.collect():
                if family.name in families:
                    families[family.name].samples += family.samples
                else:
                    families[family.name] = family
        return families.values()


class PoolerMetrics(ModelMetrics):
    """Of an embedder or a reranker."""

    def __init__(self, label: str, read_status: Callable[[], PoolerStatus]) -> None:
        super().__init__(label)
        self._read_status = read_status
        self._latency = self._histogram("pooling_latency", "The time to answer a request for embeddings or scores.")
        self._tokens = self._counter("pooling_tokens", "Tokens embedded or scored.")
        self._waiting = self._gauge("pooling_inputs_waiting", "Inputs that are not yet embedded or scored.")
        status = read_status()
        self._describe(status, task=status.task)

    def record(self, tokens: int, seconds: float) -> None:
        self._tokens.inc(tokens)
        self._latency.observe(seconds)

    def collect(self) -> Iterable[Metric]:
        status = self._read_status()
        self._set_status(status)
        self._waiting.set(status.waiting)
        return super().collect()


class Metrics(ModelMetrics):
    """Of a model that generates."""

    def __init__(self, label: str, read_status: Callable[[], Status]) -> None:
        super().__init__(label)
        self._read_status = read_status
        histogram = self._histogram
        counter = self._counter
        self.first_token = histogram("time_to_first_token", "From a request's arrival to its first token.")
        self.inter_token = histogram("inter_token_latency", "Between the steps that give a choice tokens.")
        self.per_token = histogram("request_time_per_output_token", "A choice's mean time per token after the first.")
        self.whole = histogram("e2e_request_latency", "From a request's arrival to a choice's last token.")
        self.queue = histogram("request_queue_time", "Time spent waiting for admission.")
        self.prefill = histogram("request_prefill_time", "From admission to the first token.")
        self.decode = histogram("request_decode_time", "From the first token to the last.")
        phases = Histogram(
            "lookup_step_time_seconds",
            "A step's time, by phase.",
            ["model_name", "phase"],
            buckets=_PHASE_SECONDS,
            registry=self._registry,
        )
        self._phase = functools.cache(functools.partial(phases.labels, label))

        sources = [source.label for source in Source]
        self._drafts = counter("spec_decode_num_drafts", "Drafts verified.")
        self._drafted = self._counters("spec_decode_num_draft_tokens", "Tokens drafted.", "source", sources)
        self._accepted = self._counters("spec_decode_num_accepted_tokens", "Draft tokens accepted.", "source", sources)
        self._by_position = self._counters(
            "spec_decode_num_accepted_tokens_per_pos",
            "Draft tokens accepted, by depth in the draft, from 0.",
            "position",
            [str(position) for position in range(POSITIONS)],
        )
        self._drafter_seconds = counter("spec_decode_drafter_seconds", "Time that the trained drafter took.")
        self._drafter_passes = counter("spec_decode_drafter_passes", "Forward passes of the trained drafter.")
        self.drafter_time = DrafterTime()  # It is replaced whole, because another thread reads it.
        self.finished = self._counters(
            "request_success", "Choices ended.", "finished_reason", ["stop", "length", "abort", "error"]
        )
        self._busy = counter("device_busy_seconds", "Time for which the device worked on steps.")
        self._decode_steps = counter("decode_steps", "Steps after a choice's first token, with a draft or without.")
        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens, cached or computed.")
        self._generated = counter("generation_tokens", "Tokens generated.")
        self._preemptions = counter("num_preemptions", "Times that a choice gave up its KV slots.")
        self._prefix_queries = counter("prefix_cache_queries", "Prompt tokens looked up in the prefix cache.")
        self._prefix_hits = counter("prefix_cache_hits", "Prompt tokens found in the prefix cache.")
        self._images = counter("prompt_images", "Images in prompts, cached or encoded.")
        self._image_seconds = histogram("image_encoding_time", "The vision tower's time for an image.")

        self._running = self._gauge("num_requests_running", "Choices being computed.")
        self._waiting = self._gauge("num_requests_waiting", "Choices waiting for admission.")
        self._kv_usage = self._gauge("kv_cache_usage_perc", "The share of KV slots that running choices hold, 0 to 1.")
        self._window_usage = self._gauge("window_cache_usage_perc", "The same for the slots of sliding windows.")
        self._state_usage = self._gauge("state_cache_usage_perc", "The same for recurrent states.")
        self._snapshots = self._gauge("state_snapshots", "Recurrent states that only the prefix cache holds.")
        self._bigram_table = self._gauge(
            "base_table_ratio", "How full the bigram table is. Below 1, idle time fills it."
        )
        status = read_status()
        self._describe(status, task="generate", drafter=_without_folders(status.drafter) if status.drafter else "")
        self.adapter_requests = self._counters(
            "adapter_requests", "Requests that named a LoRA adapter.", "adapter", list(status.adapters)
        )

    def record_step(self, step: StepReport) -> None:
        for phase, seconds in step.seconds.items():
            self._phase(phase).observe(seconds)
        for seconds in step.image_seconds:
            self._image_seconds.observe(seconds)
        for counter, amount in (
            (self._busy, step.device_seconds),
            (self._drafts, step.drafts),
            (self._drafter_seconds, step.drafter_seconds),
            (self._drafter_passes, step.drafter_passes),
            (self._decode_steps, step.decode_steps),
            (self._prompt_tokens, step.prompt_tokens),
            (self._images, step.images),
            (self._generated, step.generated_tokens),
            (self._preemptions, step.preemptions),
            (self._prefix_queries, step.prefix_queries),
            (self._prefix_hits, step.prefix_hits),
            *((self._drafted[source], count) for source, count in step.drafted.items()),
            *((self._accepted[source], count) for source, count in step.accepted.items()),
        ):
            if amount:
                counter.inc(amount)
        self.drafter_time = DrafterTime(
            seconds=self.drafter_time.seconds + step.drafter_seconds,
            steps=self.drafter_time.steps + bool(step.decode_steps),
        )
        lengths = sorted(step.accepted_lengths)
        for position in range(min(max(lengths, default=0), POSITIONS)):
            self._by_position[str(position)].inc(len(lengths) - bisect.bisect_right(lengths, position))

    def time_request(self, arrived: float) -> "RequestTimer":
        return RequestTimer(self, arrived)

    def collect(self) -> Iterable[Metric]:
        status = self._read_status()
        self._set_status(status)
        self._running.set(status.running)
        self._waiting.set(status.waiting)
        self._kv_usage.set(status.kv_slots_used / status.kv_slots)
        self._window_usage.set(status.window_slots_used / max(status.window_slots, 1))
        self._state_usage.set(status.states_used / max(status.states, 1))
        self._snapshots.set(status.state_snapshots)
        self._bigram_table.set(status.base_table_filled)
        return super().collect()


class RequestTimer:
    """Follows one request's events. `arrived` is on the clock of `time.perf_counter`."""

    def __init__(self, metrics: Metrics, arrived: float) -> None:
        self._metrics = metrics
        self._arrived = arrived
        self._last_output: dict[int, float] = {}

    def record(self, event: Output | Failure) -> None:
        metrics = self._metrics
        now = time.perf_counter()
        if isinstance(event, Failure):
            metrics.finished["error"].inc()
            return
        if event.tokens:
            if (last := self._last_output.get(event.choice)) is None:
                metrics.first_token.observe(now - self._arrived)
            else:
                metrics.inter_token.observe(now - last)
            self._last_output[event.choice] = now
        if event.finish_reason:
            metrics.finished[event.finish_reason].inc()
        if (summary := event.summary) and event.finish_reason != "abort":
            metrics.whole.observe(now - self._arrived)
            metrics.queue.observe(summary.queue_seconds)
            metrics.prefill.observe(summary.prefill_seconds)
            metrics.decode.observe(summary.decode_seconds)
            if summary.completion_tokens > 1:
                metrics.per_token.observe(summary.decode_seconds / (summary.completion_tokens - 1))
