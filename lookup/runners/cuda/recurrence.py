"""Turns a batch's `StateMove`s into the lists that the recurrent layers' kernels follow.

A recurrent state can't be rolled back, so a draft never changes it. Instead a layer saves each draft node's inputs in a
*record*. In the next step, the accepted nodes are replayed from their records, in extra *rows* after the bucket's own:

    rows:       | segment 0's nodes | segment 1's nodes | padding | accepted by 0 | accepted by 1 |

A segment's *walk* is its rows in the order of the text. The first two parts are its *chain*, which advances the state:

    a walk:     | accepted | trunk | draft |

A convolution also needs the `width - 1` inputs before each row. Those of earlier steps lie in one pool:

    the pool:   | records | records | state 0's last inputs | state 1's last inputs | ...

The two sets of records take turns (double buffering), so a step can read the last step's while it writes its own. A
state's last inputs are a ring buffer indexed by position, so advancing a state in place shifts nothing.

A *tap* says where a kernel finds an input: a node of this step (0 or more), ZERO, or row `-2 - tap` of the pool.
"""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch

from lookup.limits import MAX_DRAFT_NODES
from lookup.runners.base import NO_STATE, ForwardBatch, Segment
from lookup.runners.cuda.buffers import Fields
from lookup.runners.cuda.tiling import Limits

CHUNK = MAX_DRAFT_NODES  # rows that the delta rule solves together, so that a draft is one chunk
SERIAL = 8  # a chain of at most this many rows goes token by token
ZERO = -1  # the tap of an input before the sequence's start
_RECORDS = 256  # draft nodes in a step. Beyond about that many, nodes are no longer cheap on a GPU.


class Walk(NamedTuple):
    """One segment's work, as the delta rule's kernels read it."""

    source: int  # the state to start from, or NO_STATE
    target: int  # the state to write at the end of the chain, or NO_STATE
    start: int  # the row of the segment's first node
    accepted_start: int  # the row of its first accepted node
    accepted: int  # nodes of the last step's draft to replay
    trunk: int
    size: int  # the trunk and the draft


class Chunk(NamedTuple):
    """Up to CHUNK rows of a walk, for the chunked gated delta rule."""

    walk: int
    first: int  # counted from the walk's beginning


class Copy(NamedTuple):
    """An input that a later step needs, and that the convolution saves in its pool."""

    tap: int
    pool_row: int


class _InputLinks:
    """The inputs that a step's convolutions can read, each linked to the one before it in its text.

    They are numbered as the rows are. After the rows come `width - 1` inputs for each segment's source state.
    """

    def __init__(self, nodes: int, count: int) -> None:
        self.taps = np.full(count, ZERO, np.int32)  # where each input is found
        self.taps[:nodes] = np.arange(nodes)
        self.previous = np.arange(count)  # An input with nothing before it links to itself.

    def link(self, segment: Segment, parents: np.ndarray, past: list[int], past_taps: list[int]) -> None:
        """`past` is the inputs before the segment's first node, oldest first, and `past_taps` where they are found."""
        nodes = slice(segment.start, segment.stop)
        self.taps[past] = past_taps
        self.previous[nodes] = segment.start + parents[nodes]  # In a tree, a node follows its parent.
        self.previous[past[1:]] = past[:-1]
        self.previous[segment.start] = past[-1]

    def write_windows(self, windows: np.ndarray) -> None:
        """Fill [row, width] with the taps of each row's inputs, by following the links back from its own."""
        rows, width = windows.shape
        inputs = np.arange(rows)
        for column in reversed(range(width)):
            windows[:, column] = self.taps[inputs]
            inputs = self.previous[inputs]


class Recurrence:
    def __init__(self, width: int, limits: Limits) -> None:
        """`width` is that of the widest convolution."""
        self.width = width
        self.records = min(_RECORDS, limits.nodes)
        self._limits = limits
        self._record_of: dict[int, int] = {}  # the record of each draft node of the last batch
        self._first_record = 0  # of the set that the last batch wrote
        self._rewind_point = self._record_of, self._first_record

    def rows(self, bucket: int) -> int:
        """The bucket's nodes, and the most accepted nodes that they can bring."""
        return bucket + min(self.records, MAX_DRAFT_NODES * bucket)

    def max_copies(self, bucket: int) -> int:
        return min(self.records, bucket) + min(self._limits.segments, bucket) * (self.width - 1)

    def pool_rows(self, states: int) -> int:
        return 2 * self.records + states * (self.width - 1)

    def fields(self) -> Fields:
        rows = self.rows(self._limits.nodes)
        segments = self._limits.segments
        return {
            "taps": (torch.int32, (rows, self.width)),  # the last is the row's own input
            "records": (torch.int32, (rows,)),  # where a draft node's inputs are kept; -1 for any other row
            "copies": (torch.int32, (self.max_copies(self._limits.nodes), len(Copy._fields))),
            "walks": (torch.int32, (segments, len(Walk._fields))),
            "chunks": (torch.int32, (rows // CHUNK + 2 * segments, len(Chunk._fields))),
            "row_count": (torch.int32, (1,)),
            "copy_count": (torch.int32, (1,)),
            "walk_count": (torch.int32, (1,)),
            "chunk_count": (torch.int32, (1,)),
        }

    def write_padding(self, host: SimpleNamespace) -> None:
        host.row_count[0] = host.copy_count[0] = host.walk_count[0] = host.chunk_count[0] = 0

    def write(self, host: SimpleNamespace, batch: ForwardBatch, bucket: int) -> None:
        """Write the batch's taps, records, copies, walks and chunks to the input buffers."""
        self._validate(batch)
        self._rewind_point = self._record_of, self._first_record
        self._first_record = self.records - self._first_record  # Switch to the other set of records.

        state_length = self.width - 1  # inputs that a state holds
        max_rows = self.rows(bucket)
        links = _InputLinks(nodes=len(batch.tokens), count=max_rows + state_length * len(batch.segments))
        walks: list[Walk] = []
        chunks: list[Chunk] = []
        copies: list[Copy] = []
        record_of: dict[int, int] = {}
        next_row = bucket  # Accepted nodes get the rows after the padding.
        for index, segment in enumerate(batch.segments):
            walk = Walk(
                source=segment.state.source,
                target=segment.state.target,
                start=segment.start,
                accepted_start=next_row,
                accepted=len(segment.state.accepted),
                trunk=segment.trunk,
                size=segment.size,
            )
            walks.append(walk)
            chunks += _chunks(index, walk)
            next_row += walk.accepted

            # Before the segment's first node come the source state's inputs, and then the accepted nodes.
            state_inputs = range(max_rows + index * state_length, max_rows + (index + 1) * state_length)
            accepted_rows = range(walk.accepted_start, next_row)
            past = [*state_inputs, *accepted_rows]
            links.link(segment, batch.parents, past, self._past_taps(segment))

            # The target state keeps the chain's last inputs. After a short trunk, some of them are from `past`.
            draft_start = segment.start + segment.trunk
            if walk.target != NO_STATE:
                trunk_end = range(max(segment.start, draft_start - state_length), draft_start)
                last_inputs = [*past, *trunk_end][-state_length:]
                ring_rows = self._ring(walk.target, length=len(segment.context) + segment.trunk)
                copies += map(Copy, links.taps[last_inputs].tolist(), ring_rows)

            # Any draft node may be accepted, so each gets a record.
            for node in range(draft_start, segment.stop):
                record_of[node] = self._first_record + len(record_of)

        copies += (Copy(tap=node, pool_row=record) for node, record in record_of.items())
        self._record_of = record_of  # only now, since `_past_taps` reads the last batch's

        host.row_count[0] = next_row
        links.write_windows(host.taps[:next_row])
        host.records[:next_row] = -1
        host.records[list(record_of)] = list(record_of.values())
        _write_list(copies, host.copies, host.copy_count)
        _write_list(walks, host.walks, host.walk_count)
        _write_list(chunks, host.chunks, host.chunk_count)

    def rewind(self) -> None:
        """Undo the last `write`, so that the self-check can run the same batch twice."""
        self._record_of, self._first_record = self._rewind_point

    def _past_taps(self, segment: Segment) -> list[int]:
        """The taps of the source state's inputs, and then of the accepted nodes' records, oldest first."""
        source = segment.state.source
        accepted = segment.state.accepted
        records = [_pool_tap(self._record_of[node]) for node in accepted]
        if source == NO_STATE:
            return [ZERO] * (self.width - 1) + records
        return [_pool_tap(row) for row in self._ring(source, len(segment.context) - len(accepted))] + records

    def _ring(self, state: int, length: int) -> list[int]:
        """The rows of the pool that hold the last inputs of a state of `length` tokens, oldest first."""
        first = self.pool_rows(state)  # after the rows of the states before it
        ring = self.width - 1
        return [first + (length + offset) % ring for offset in range(ring)]

    def _validate(self, batch: ForwardBatch) -> None:
        accepted = [node for segment in batch.segments for node in segment.state.accepted]
        if not self._record_of.keys() >= set(accepted):
            raise ValueError("An accepted node was not a draft node of the last step")
        if max(len(accepted), sum(segment.size - segment.trunk for segment in batch.segments)) > self.records:
            raise ValueError(f"A step of a recurrent model can draft and accept {self.records} nodes")


def _pool_tap(row: int) -> int:
    return -2 - row


def _chunks(index: int, walk: Walk) -> list[Chunk]:
    """A long chain is cut into chunks, and a short one needs none. A draft is always one more chunk."""
    chain = walk.accepted + walk.trunk
    chunks = [Chunk(walk=index, first=first) for first in range(0, chain, CHUNK)] if chain > SERIAL else []
    if walk.size > walk.trunk:
        chunks.append(Chunk(walk=index, first=chain))
    return chunks


def _write_list(entries: Sequence[tuple[int, ...]], rows: np.ndarray, count: np.ndarray) -> None:
    count[0] = len(entries)
    if entries:
        rows[: len(entries)] = list(map(tuple, entries))  # numpy converts exact tuples much faster than named ones.
