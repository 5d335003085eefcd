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

from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch

from lookup.jit import entry_point_with_gil, kernel
from lookup.limits import MAX_DRAFT_NODES
from lookup.runners.base import NO_STATE, ForwardBatch
from lookup.runners.cuda.buffers import Fields
from lookup.runners.cuda.tiling import Limits

CHUNK = MAX_DRAFT_NODES  # rows that the delta rule solves together, so that a draft is one chunk
SERIAL = 8  # a chain of at most this many rows goes token by token
ZERO = -1  # the tap of an input before the sequence's start
_NO_RECORD = -1
_RECORDS = 256  # draft nodes in a step. Beyond about that many, nodes are no longer cheap on a GPU.


class Walk(NamedTuple):
    """One segment's work, as the kernels of the delta rule and of Mamba-2 read it."""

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


class _Lists(NamedTuple):
    """The input buffers' fields of the same names, as `Recurrence.fields` describes them."""

    taps: np.ndarray
    records: np.ndarray
    copies: np.ndarray
    walks: np.ndarray
    chunks: np.ndarray


class Recurrence:
    def __init__(self, width: int, limits: Limits) -> None:
        """`width` is that of the widest convolution."""
        self.width = width
        self.records = min(_RECORDS, limits.nodes)
        self._limits = limits
        self._past = np.empty(width - 1 + self.records, np.int32)  # scratch
        self._record_of = np.empty(0, np.int32)  # for each node of the last batch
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
        segments = batch.segments
        accepted = [node for segment in segments for node in segment.state.accepted]
        accepted_records = self._records_of(accepted)
        # [segment, column]. The columns are those of `Walk`, with the context's length in place of `accepted_start`.
        columns: list[int] = []
        for _, context, start, stop, trunk, _, state, _ in segments:
            columns += (state.source, state.target, start, len(context), len(state.accepted), trunk, stop - start)
        spans = np.array(columns, np.int64).reshape(len(segments), len(Walk._fields))
        drafted = len(batch.tokens) - sum(segment.trunk for segment in segments)
        if max(len(accepted), drafted) > self.records:
            raise ValueError(f"A step of a recurrent model can draft and accept {self.records} nodes")

        self._rewind_point = self._record_of, self._first_record
        self._first_record = self.records - self._first_record  # Switch to the other set of records.
        rows = bucket + len(accepted)  # Accepted nodes get the rows after the padding.
        host.row_count[0] = rows
        host.walk_count[0] = len(segments)
        host.taps[len(batch.tokens) : bucket] = ZERO
        host.records[:rows] = _NO_RECORD
        lists = _Lists(taps=host.taps, records=host.records, copies=host.copies, walks=host.walks, chunks=host.chunks)
        host.copy_count[0], host.chunk_count[0] = _write_lists(
            lists,
            spans,
            batch.parents.astype(np.int32),
            accepted_records,
            self._past,
            bucket,
            self._first_record,
            self.pool_rows(0),
        )
        self._record_of = host.records[: len(batch.tokens)].copy()

    def rewind(self) -> None:
        """Undo the last `write`, so that the self-check can run the same batch twice."""
        self._record_of, self._first_record = self._rewind_point

    def _records_of(self, nodes: list[int]) -> np.ndarray:
        """Where the last batch has saved these draft nodes' inputs."""
        if not nodes or (min(nodes) >= 0 and max(nodes) < len(self._record_of)):
            records = self._record_of.take(nodes)
            if _NO_RECORD not in records.tolist():
                return records
        raise ValueError("An accepted node was not a draft node of the last step")


@entry_point_with_gil
def _write_lists(
    lists: _Lists,
    spans: np.ndarray,
    parents: np.ndarray,
    accepted_records: np.ndarray,  # of all the segments, end to end
    scratch: np.ndarray,
    bucket: int,
    first_record: int,
    first_ring: int,  # the pool's row at which state 0's last inputs start
) -> tuple[int, int]:
    """Returns the number of copies and the number of chunks."""
    width = lists.taps.shape[1]
    ring = width - 1  # inputs that a state holds
    num_copies = 0
    num_chunks = 0
    next_row = bucket
    next_record = first_record
    for index in range(len(spans)):
        source, target, start, context, accepted, trunk, size = spans[index]
        for column, value in enumerate((source, target, start, next_row, accepted, trunk, size)):
            lists.walks[index, column] = value

        # Before the segment's first node come the source state's inputs, and then the accepted nodes.
        past = scratch[: ring + accepted]  # their taps, oldest first
        for age in range(ring):
            pool_row = first_ring + source * ring + (context - accepted + age) % ring
            past[age] = ZERO if source == NO_STATE else _pool_tap(pool_row)
        for offset in range(accepted):
            past[ring + offset] = _pool_tap(accepted_records[next_row - bucket])
            for column in range(width):
                lists.taps[next_row, column] = past[offset + column]
            next_row += 1
        for node in range(size):
            _write_taps(lists.taps[start + node], node, start, parents, past)

        # The target state keeps the chain's last inputs, which are the last taps of the trunk's last node.
        if target != NO_STATE:
            for age in range(ring):
                pool_row = first_ring + target * ring + (context + trunk + age) % ring
                num_copies = _append(lists.copies, num_copies, lists.taps[start + trunk - 1, 1 + age], pool_row)

        # Any draft node may be accepted, so each gets a record.
        for row in range(start + trunk, start + size):
            lists.records[row] = next_record
            num_copies = _append(lists.copies, num_copies, row, next_record)
            next_record += 1

        # A long chain is cut into chunks, and a short one needs none. A draft is always one more chunk.
        chain = accepted + trunk
        if chain > SERIAL:
            for first in range(0, chain, CHUNK):
                num_chunks = _append(lists.chunks, num_chunks, index, first)
        if size > trunk:
            num_chunks = _append(lists.chunks, num_chunks, index, chain)
    return num_copies, num_chunks


@kernel
def _write_taps(taps: np.ndarray, node: int, start: int, parents: np.ndarray, past: np.ndarray) -> None:
    """Follow a node's ancestors, and then `past`. Nodes count from `start`, and -1 is the last entry of `past`."""
    for column in range(len(taps) - 1, -1, -1):
        if node >= 0:
            taps[column] = start + node
            node = parents[start + node]
        else:
            taps[column] = past[len(past) + node]
            node -= 1


@kernel
def _append(pairs: np.ndarray, count: int, first: int, second: int) -> int:
    """Add a `Copy` or a `Chunk` to its list, and return the new count."""
    pairs[count, 0] = first
    pairs[count, 1] = second
    return count + 1


@kernel
def _pool_tap(row: int) -> int:
    return -2 - row
