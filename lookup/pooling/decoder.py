"""Decoders that embed or rerank, on the engine and its runners."""

import dataclasses
import functools
import threading
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer

from lookup.engine.engine import InternalEngine
from lookup.engine.params import EngineOptions
from lookup.engine.request import Pooling
from lookup.errors import EngineError, LoadError, UnsupportedError
from lookup.models.checkpoint import Checkpoint
from lookup.models.gguf.blocks import read_matrix
from lookup.pooling.backend import Backend, Job
from lookup.pooling.recipe import GGUF_SCORE_TENSOR, Recipe
from lookup.progress import Progress

_POOLINGS: dict[tuple[str, ...], Pooling] = {("lasttoken",): "last", ("mean",): "mean"}
_STEPS_AHEAD = 2  # of a job's tokens that the engine has at once. Another request waits behind no more than that.


@dataclass
class _Feed:
    """How much of a job the engine has been given."""

    given: int = 0  # inputs
    tokens: int = 0  # of those that are running
    running: dict[int, int] = field(default_factory=dict)  # the engine's id, by the input's place
    group: int | None = None


class Decoder(Backend):
    def __init__(self, name: str, path: Path, recipe: Recipe, options: EngineOptions, progress: Progress) -> None:
        if recipe.modes not in _POOLINGS:
            raise LoadError(f"{name} has {recipe.modes[0]} pooling. A decoder's GGUF must pool by last token or mean.")
        self._pooling = _POOLINGS[recipe.modes]
        self.width = Checkpoint(name, path).text_config.hidden_size
        self.engine = InternalEngine(name, dataclasses.replace(options, max_queue=None), progress=progress, pools=True)
        status = self.engine.status()
        self.device = status.device
        self.runner = status.runner
        self.dtype = status.dtype
        self.vocab_size = self.engine.runner.vocab_size
        self.max_tokens = status.max_model_len
        self._tokens_ahead = _STEPS_AHEAD * self.engine.runner.token_budget
        self._feeds: dict[Job, _Feed] = {}
        self._lock = threading.Lock()

    def start(self, job: Job) -> None:
        with self._lock:
            self._feeds[job] = _Feed()
            self._top_up(job)

    def drop(self, job: Job) -> None:
        with self._lock:
            feed = self._feeds.pop(job, _Feed())
        for request_id in feed.running.values():
            self.engine.cancel(request_id)

    @property
    def alive(self) -> bool:
        return self.engine.alive

    def memory_used(self) -> int:
        return self.engine.status().device_memory_bytes

    def close(self) -> None:
        self.engine.close()

    def _top_up(self, job: Job) -> None:
        feed = self._feeds[job]
        while feed.given < len(job.inputs) and (feed.tokens < self._tokens_ahead or len(feed.running) < _STEPS_AHEAD):
            tokens = job.inputs[feed.given].tokens
            on_done = functools.partial(self._receive, job, feed.given)
            request_id = self.engine.pool(tokens, self._pooling, job.salt, on_done, beside=feed.group)
            feed.running[feed.given] = request_id
            feed.given += 1
            feed.tokens += len(tokens)
            if feed.group is None:
                feed.group = request_id
        if not feed.running:
            del self._feeds[job]

    def _receive(self, job: Job, place: int, outcome: np.ndarray | Exception) -> None:
        if isinstance(outcome, Exception):
            job.fail(outcome)
            return
        try:
            with self._lock:
                if (feed := self._feeds.get(job)) is None:
                    return
                del feed.running[place]
                feed.tokens -= len(job.inputs[place].tokens)
                self._top_up(job)
        except EngineError as error:
            job.fail(error)
        else:
            job.deliver(place, outcome)


def read_score(name: str, path: Path, recipe: Recipe, tokenizer: Tokenizer) -> torch.Tensor:
    """[label, hidden]: what turns the last hidden state into the logit of "yes" less that of "no"."""
    checkpoint = Checkpoint(name, path)
    checkpoint.allow_no_head()
    header = checkpoint.header
    if header and GGUF_SCORE_TENSOR in header.tensors:
        rows = read_matrix(header.tensors[GGUF_SCORE_TENSOR]).floats()
    elif "score.weight" in checkpoint.all_tensors:
        return checkpoint.all_tensors["score.weight"].read().to(torch.float32, copy=True)
    elif "ForCausalLM" in str(checkpoint.config.architectures) or recipe.answer_ids:
        rows = _answer_rows(checkpoint, recipe.answer_ids or tuple(map(tokenizer.token_to_id, ("yes", "no"))))
    else:
        raise LoadError(f"{name} has no weights for its score. Download or convert the reranker again.")
    return rows[:1] - rows[1:] if len(rows) == 2 else rows


def _answer_rows(checkpoint: Checkpoint, answer_ids: tuple[int | None, ...]) -> torch.Tensor:
    try:
        model = checkpoint.describe()
    except UnsupportedError as error:
        raise LoadError(f"{checkpoint.name} has {error}, and only native families rerank by yes or no.") from error
    if not all(type(token) is int and 0 <= token < model.vocab_size for token in answer_ids):
        raise LoadError(f'{checkpoint.name} has no tokens for "yes" and "no", which a reranker compares.')
    if model.logit_cap:
        raise LoadError(f"{checkpoint.name} caps its logits, which is not implemented for a reranker.")
    return model.head.floats(np.array(answer_ids)) * model.logit_scale
