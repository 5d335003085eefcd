"""Trains a folder's head on its texts for a given time, and keeps the best."""

import logging
import math
import random
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch

from lookup.errors import LoadError
from lookup.models.spec import Model
from lookup.runners.memory import GIB, free_memory
from lookup.training.acceptance import Acceptance, measure_acceptance
from lookup.training.batches import Batches, Rows, rows_of
from lookup.training.folder import Best, HeadFolder, Latest
from lookup.training.head import Head
from lookup.training.layout import Weights, load_weights, stored_weights
from lookup.training.loss import learn, model_outputs
from lookup.training.whitening import Whitening

logger = logging.getLogger(__name__)

_LEARNING_RATE = 1.8e-3  # at a hidden size of 1024. A wider head takes a lower one.
_WEIGHT_DECAY = 0.1
_LEAST_NEW_SHARE = 0.01
_WARM_UP_STEPS = 15
_DECAY_SHARE = 0.8  # of the training, at its end, in which the rate falls to zero
_MAX_EPOCHS = 6  # Further ones only learn the texts by heart.
_SAMPLE_ROWS = 8192  # for the whitenings
_SHORTLIST = 6144
_CHECKPOINT_SECONDS = 180
# Of the hidden size: the weights, their gradients and moments, a second head, stored copies and the whitenings.
_BYTES_A_SQUARE = 340
_BATCH_BYTES = 2**30


class Trainer:
    def __init__(self, folder: HeadFolder, target: Model, device: torch.device) -> None:
        self._folder = folder
        self._target = target
        self._device = device
        self._dtype = _quickest_dtype(device)
        self._latest = folder.latest()
        if self._latest and self._latest.trained_files > folder.texts.last_number:  # Some have been deleted.
            self._latest = self._latest._replace(trained_files=folder.texts.last_number)
        folder.best()  # If it is damaged, say so before the model has written for an hour.
        self.best: Acceptance | None = None  # of the folder's head, once `train` has run
        self.improved = False

    @property
    def trained_files(self) -> int:
        return self._latest.trained_files if self._latest else 0

    def require_memory(self) -> None:
        """Once the model is loaded, and before it has written for an hour."""
        needed = _BYTES_A_SQUARE * self._target.hidden**2 + _BATCH_BYTES
        if needed > (free := free_memory(self._device)):
            raise LoadError(
                f"Training this model's head needs {needed / GIB:.1f} GiB, and {free / GIB:.1f} GiB are free on "
                f"{self._device} beside the model. Try --quantization, or a lower --kv-cache-gib."
            )

    def train(self, deadline: float, on_progress: Callable[[], object]) -> None:
        """It ends sooner if there is too little new text for the time."""
        texts = self._folder.texts
        new_head = self._head_maker()
        head = new_head()
        best = self._folder.best()
        if best:
            self._load(head, best.weights)
        if self._latest:
            self._load(head, self._latest.weights)
        counts = texts.token_counts(self._target.vocab_size)
        shortlist = counts.argsort(descending=True, stable=True)[:_SHORTLIST].sort().values
        timed_from = time.monotonic()
        self.best = self._measure(new_head(), best) if best else None  # again, since more answers are held out now
        deadline -= time.monotonic() - timed_from  # The last checkpoint takes as long.

        def checkpoint(trained_files: int) -> None:
            weights = stored_weights(head, self._folder.config)
            if not all(each.isfinite().all() for each in weights.values()):
                raise LoadError("The head's weights have become NaN, and were not saved. Try --dtype bfloat16.")
            self._latest = Latest(weights, trained_files)
            self._keep_if_better(new_head(), Best(weights, shortlist))
            self._folder.save_latest(self._latest)

        batches = Batches(texts, self.trained_files, self._target, self._device)
        saved_at = time.monotonic()
        for _ in self._steps(head, batches, deadline):
            on_progress()
            if time.monotonic() - saved_at > _CHECKPOINT_SECONDS:
                checkpoint(self.trained_files)
                saved_at = time.monotonic()
        if batches.epochs:
            checkpoint(texts.last_number if batches.epochs >= 1 else self.trained_files)

    def _steps(self, head: Head, batches: Batches, deadline: float) -> Iterator[None]:
        """The rate is lower if there is little new text, which would otherwise push out what was learned."""
        texts = self._folder.texts
        new_share = max(texts.taught_after(self.trained_files) / texts.taught_tokens, _LEAST_NEW_SHARE)
        peak = _LEARNING_RATE * math.sqrt(new_share) * min(1024 / self._target.hidden, 1)
        groups = [{"params": [each], "weight_decay": _WEIGHT_DECAY * (each.ndim == 2)} for each in head.parameters()]
        optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)
        start = time.monotonic()
        for step, batch in enumerate(batches, 1):
            done = max((time.monotonic() - start) / max(deadline - start, 1e-9), batches.epochs / _MAX_EPOCHS)
            if done >= 1:
                return
            for group in optimizer.param_groups:
                group["lr"] = peak * min(step / _WARM_UP_STEPS, 1) * min((1 - done) / _DECAY_SHARE, 1)
            learn(head, self._target, batch, self._dtype)
            optimizer.step()
            optimizer.zero_grad()
            yield

    def _head_maker(self) -> Callable[[], Head]:
        places = self._folder.texts.places()
        random.Random(0).shuffle(places)
        sample = []
        rows_left = _SAMPLE_ROWS
        while places and rows_left > 0:
            file, index = places.pop()
            sample.append(file.read(index))
            rows_left -= sample[-1].taught
        rows = Rows.of(sample).to(self._device)
        taps = Whitening(rows.before)
        embedding = Whitening(rows_of(self._target.embedding, rows.tokens).to(self._device)[:, None])
        output_size = model_outputs(self._target, rows.after).square().mean(0).sqrt()
        return partial(Head, taps, embedding, output_size, self._folder.config["intermediate_size"])

    def _load(self, head: Head, weights: Weights) -> None:
        for name, expected in stored_weights(head, self._folder.config).items():
            if name not in weights or weights[name].shape != expected.shape:
                raise LoadError(f"In {self._folder.path}, {name} doesn't fit the config. Name another --output.")
        load_weights(head, weights)

    def _measure(self, spare: Head, stored: Best) -> Acceptance:
        load_weights(spare, stored.weights)
        return measure_acceptance(spare, self._target, stored.shortlist, self._folder.held_out)

    def _keep_if_better(self, spare: Head, candidate: Best) -> None:
        acceptance = self._measure(spare, candidate)
        logger.info("The head's first guess is right for %.1f%% of the held-out tokens.", 100 * acceptance.first_guess)
        if self.best is None or acceptance.tokens_per_step > self.best.tokens_per_step:
            self._folder.save_best(candidate)
            self.best = acceptance
            self.improved = True


def _quickest_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 is twice as fast on some processors, and many times slower on others."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float32

    def seconds(dtype: torch.dtype) -> float:
        x = torch.ones(384, 384, dtype=dtype)
        times = []
        for _ in range(5):
            start = time.perf_counter()
            torch.mm(x, x)
            times.append(time.perf_counter() - start)
        return min(times)

    return min((torch.float32, torch.bfloat16), key=seconds)
