"""Fills the bigram table while the engine is idle: the model's likeliest successors of every single token."""

import hashlib
import io
import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from lookup.host import cache_folder
from lookup.kv_cache.slots import SlotPool
from lookup.models.checkpoint import Checkpoint
from lookup.runners.base import MIN_SEGMENTS, NO_STATE, ForwardBatch, Runner, Segment, StateMove
from lookup.runners.sampling import SamplingMetadata
from lookup.runners.standalone import KEY, run_chain
from lookup.spec_decode.ngram import files
from lookup.spec_decode.proposers.recycling import WIDTH

logger = logging.getLogger(__name__)

# Each token is read after these words. As the first token of a text, it would tell the model almost nothing.
LEAD_IN = "Here is the answer. As we know, the"
_SAVE_EVERY = 4096


def cache_file(checkpoint: Checkpoint) -> Path:
    """A table of other weights would only draft worse, so their files' names, sizes and times identify them."""
    stats = [(file.name, file.stat()) for file in checkpoint.files]
    identity = repr([LEAD_IN, WIDTH, [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats]])
    return cache_folder() / "successors" / f"{hashlib.sha256(identity.encode()).hexdigest()[:16]}.npy"


class BigramTable:
    """Goes in the order of the ids, which in a BPE vocabulary puts common tokens first."""

    def __init__(
        self, rows: np.ndarray, file: Path, lead_in: list[int], runner: Runner, pool: SlotPool, fills: bool = True
    ) -> None:
        """One that `fills` is computed further while the engine is idle. Otherwise it only loads what is cached."""
        self._fills = fills
        self._announced = False
        self._rows = rows
        self._file = file
        self._runner = runner
        self._pool = pool
        self._lead_in = np.array(lead_in, np.int32)
        cached = self._cached_rows()
        rows[: len(cached)] = cached
        self._saved = self._done = int(np.count_nonzero(rows["reports"]))

    @property
    def complete(self) -> bool:
        return self._done == len(self._rows)

    @property
    def has_work(self) -> bool:
        return self._fills and not self.complete

    @property
    def filled(self) -> float:
        return self._done / len(self._rows)

    def fill(self) -> Iterator[None]:
        """Yields after each short step. It borrows free slots, so it must not be resumed once a request has run."""
        if not self._announced:
            self._announced = True
            logger.info(
                "Computing the bigram table, once for this model, while the server and the machine are idle. "
                "%.0f%% is done. --no-bigram-table turns that off.",
                100 * self.filled,
            )
        # A request that arrives waits for the step in progress, so on a CPU it is only as long as two plain ones.
        batch_size = 12 if self._runner.device.type == "cpu" else MIN_SEGMENTS
        known = len(self._lead_in)
        pool = self._pool
        slots = pool.spare(min(known + batch_size, pool.nodes_available))
        windows = pool.windows.spare(len(slots)) if pool.windows else None
        state = int(pool.states.spare(1)[0]) if pool.states else NO_STATE
        before = None if windows is None else windows[:known]
        run_chain(
            self._runner, self._lead_in, slots[:known], SamplingMetadata.of(0), before, StateMove(NO_STATE, state)
        )
        after_lead_in = Segment(KEY, slots[:known], 0, 1, 1, before, StateMove(state, NO_STATE))
        while not self.complete:
            yield
            new = slice(known, known + len(self._rows) - self._done)
            self._step(after_lead_in, slots[new], None if windows is None else windows[new])
            if self.complete or self._done - self._saved >= _SAVE_EVERY:
                self.save()
        logger.info("The bigram table is complete.")

    def save(self) -> None:
        if self._done > self._saved:
            self._saved = self._done
            contents = io.BytesIO()
            np.save(contents, self._rows[: self._done])
            try:
                with files.locked(self._file):
                    if len(self._cached_rows()) < self._done:  # Another server may have got further.
                        files.replace(self._file, [contents.getbuffer()])
            except OSError as error:
                logger.warning("The bigram table will be computed again at the next start: %s", error)

    def _step(self, first: Segment, slots: np.ndarray, window_slots: np.ndarray | None) -> None:
        """Run the next tokens, each as a segment of its own after the lead-in."""
        nodes = np.arange(len(slots), dtype=np.int32)
        segments = tuple(first._replace(key=KEY - node, start=node, stop=node + 1) for node in range(len(nodes)))
        batch = ForwardBatch(
            tokens=self._done + nodes,
            positions=np.full_like(nodes, len(first.context)),
            slots=slots,
            parents=np.full_like(nodes, -1),
            segments=segments,
            outputs=nodes,
            window_slots=window_slots,
        )
        try:
            output = self._runner.run(batch, SamplingMetadata.of(len(nodes), WIDTH))
        finally:
            for segment in segments:
                self._runner.release(segment.key)
        assert output.top_tokens is not None and output.top_logprobs is not None
        rows = self._rows[self._done : self._done + len(nodes)]
        rows["tokens"] = output.top_tokens
        rows["shares"] = np.nan_to_num(np.exp(output.top_logprobs))
        rows["reports"] = 1
        self._done += len(nodes)

    def _cached_rows(self) -> np.ndarray:
        """A cache that is missing or damaged is just computed again."""
        try:
            rows = np.load(self._file, allow_pickle=False)
        except Exception:  # numpy raises many types for a damaged header.
            return self._rows[:0]
        if (
            isinstance(rows, np.ndarray)
            and rows.dtype == self._rows.dtype
            and rows.ndim == 1
            and len(rows) <= len(self._rows)
        ):
            tokens = rows["tokens"]
            shares = rows["shares"]
            if ((tokens >= 0) & (tokens < len(self._rows)) & (shares >= 0) & (shares <= 1)).all():
                return rows
        return self._rows[:0]
