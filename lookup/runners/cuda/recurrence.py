"""Turns a batch's `StateMove`s into the lists that the recurrent layers' kernels follow.

A layer keeps each draft node's inputs as a record. In the next step the accepted nodes become extra rows, after the
bucket's nodes, and are computed like a trunk that comes before the segment's own:

    rows:       | segment 0's nodes | segment 1's nodes | padding | accepted by 0 | accepted by 1 |
    a walk:     | accepted | trunk | draft |      The first two parts are its chain, which advances the state.

A convolution's past inputs lie in one pool: two sets of records, which take turns so that a step can read the last
one's while it writes its own, and then `width - 1` rows for each state. Those are a ring, indexed by position, so that
a state that advances in place moves nothing. A tap names an input: a node, ZERO, or row `-2 - tap` of the pool.
"""

from types import SimpleNamespace

import numpy as np
import torch

from lookup.limits import MAX_DRAFT_NODES
from lookup.runners.base import NO_STATE, ForwardBatch, Segment
from lookup.runners.cuda.buffers import Fields
from lookup.runners.cuda.tiling import Limits

CHUNK = MAX_DRAFT_NODES  # rows that the delta rule solves together, so that a draft is one chunk
SERIAL = 8  # a chain of at most this many rows goes token by token
ZERO = -1
_RECORDS = 256  # draft nodes in a step. Beyond about that many, nodes are no longer cheap on a GPU.


class Recurrence:
    def __init__(self, width: int, limits: Limits) -> None:
        """`width` is that of the widest convolution."""
        self.width, self.records, self._limits = width, min(_RECORDS, limits.nodes), limits
        self._record_of: dict[int, int] = {}  # by the last batch's draft nodes
        self._first_record = 0
        self._before = self._record_of, self._first_record

    def rows(self, bucket: int) -> int:
        return bucket + min(self.records, MAX_DRAFT_NODES * bucket)

    def moves(self, bucket: int) -> int:
        return min(self.records, bucket) + min(self._limits.segments, bucket) * (self.width - 1)

    def pool_rows(self, states: int) -> int:
        return 2 * self.records + states * (self.width - 1)

    def fields(self) -> Fields:
        rows, segments = self.rows(self._limits.nodes), self._limits.segments
        return {
            "taps": (torch.int32, (rows, self.width)),  # the last is the row's own input
            "records": (torch.int32, (rows,)),  # where a draft node's inputs are kept; -1 for any other row
            "moves": (torch.int32, (self.moves(self._limits.nodes), 2)),  # a tap, and the row of the pool that keeps it
            "walks": (torch.int32, (segments, 7)),  # source, target, start, first extra row, accepted, trunk, size
            "chunks": (torch.int32, (rows // CHUNK + 2 * segments, 2)),  # a walk, and a place in it
            **{f"{name}_count": (torch.int32, (1,)) for name in ("row", "move", "walk", "chunk")},
        }

    def write_nothing(self, host: SimpleNamespace) -> None:
        host.row_count[0] = host.move_count[0] = host.walk_count[0] = host.chunk_count[0] = 0

    def write(self, host: SimpleNamespace, batch: ForwardBatch, bucket: int) -> None:
        self._validate(batch)
        self._before = self._record_of, self._first_record
        self._first_record = self.records - self._first_record
        # Each input's tap, and the input before it. They are numbered as the rows are, and the states' come after.
        nodes, rows, ring = len(batch.tokens), self.rows(bucket), self.width - 1
        taps = np.full(rows + ring * len(batch.segments), ZERO, np.int32)
        before = np.arange(len(taps))
        taps[:nodes] = before[:nodes]
        walks, chunks, moves, record_of, extra = [], [], list[tuple[int, int]](), dict[int, int](), bucket
        for index, segment in enumerate(batch.segments):
            state, first_draft = segment.state, segment.start + segment.trunk
            accepted, chain = len(state.accepted), len(state.accepted) + segment.trunk
            past = [*range(rows + index * ring, rows + (index + 1) * ring), *range(extra, extra + accepted)]
            taps[past] = self._past_taps(segment)
            before[segment.start : segment.stop] = segment.start + batch.parents[segment.start : segment.stop]
            before[[*past[1:], segment.start]] = past
            if state.target != NO_STATE:
                last = [*past, *range(max(segment.start, first_draft - ring), first_draft)][-ring:]
                places = self._ring(state.target, len(segment.context) + segment.trunk)
                moves += zip(taps[last].tolist(), places, strict=True)
            for node in range(first_draft, segment.stop):
                record_of[node] = self._first_record + len(record_of)
            chunks += [(index, first) for first in range(0, chain if chain > SERIAL else 0, CHUNK)]
            chunks += [(index, chain)] * (first_draft < segment.stop)
            walks.append((state.source, state.target, segment.start, extra, accepted, segment.trunk, segment.size))
            extra += accepted

        inputs = np.arange(extra)
        for column in reversed(range(self.width)):
            host.taps[:extra, column], inputs = taps[inputs], before[inputs]
        host.records[:extra] = -1
        host.records[list(record_of)] = list(record_of.values())
        host.row_count[0], self._record_of = extra, record_of
        for name, entries in (("move", [*moves, *record_of.items()]), ("walk", walks), ("chunk", chunks)):
            getattr(host, f"{name}_count")[0] = len(entries)
            if entries:
                getattr(host, f"{name}s")[: len(entries)] = entries

    def rewind(self) -> None:
        """Let the last batch be written again."""
        self._record_of, self._first_record = self._before

    def _past_taps(self, segment: Segment) -> list[int]:
        """The state's inputs and the accepted nodes', from the oldest on."""
        source, accepted = segment.state.source, segment.state.accepted
        records = [-2 - self._record_of[node] for node in accepted]
        if source == NO_STATE:
            return [ZERO] * (self.width - 1) + records
        return [-2 - row for row in self._ring(source, len(segment.context) - len(accepted))] + records

    def _ring(self, state: int, length: int) -> list[int]:
        """The rows of the pool that hold the last inputs of a state of `length` tokens, from the oldest on."""
        first, ring = self.pool_rows(state), self.width - 1
        return [first + (length + age) % ring for age in range(ring)]

    def _validate(self, batch: ForwardBatch) -> None:
        accepted = [node for segment in batch.segments for node in segment.state.accepted]
        if not self._record_of.keys() >= set(accepted):
            raise ValueError("An accepted node was not a draft node of the last step")
        if max(len(accepted), sum(segment.size - segment.trunk for segment in batch.segments)) > self.records:
            raise ValueError(f"A step of a recurrent model can draft and accept {self.records} nodes")
