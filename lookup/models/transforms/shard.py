"""Tensor parallelism, as in Megatron-LM: the share of a model that one rank reads, holds and computes."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from lookup.errors import LoadError
from lookup.models.drafters.spec import Drafter
from lookup.models.matrix import Matrix, Weights
from lookup.models.spec import Attention, Block, Branch, KeyValues, Layer, Model
from lookup.models.transforms.shard_parts import can_divide_heads, divide_heads, shard_part

_MOST_RANKS = 64  # that are suggested for a model with no attention


@dataclass(frozen=True, eq=False)
class _HeadRows:
    """The reader of a shard's head. It remembers what it was cut from."""

    whole: Matrix
    first: int

    def __call__(self, rows: np.ndarray) -> Weights:
        return self.whole.read(self.first + rows)


def shard(model: Model, rank: int, size: int) -> Model:
    """The head has the rows from `rank * ceil(vocab_size / size)` on. The embedding and the norms stay whole."""
    check_size(model, size)
    if size == 1:
        return model
    kvs = {
        kv: dataclasses.replace(kv, heads=len(divide_heads(kv.heads, kv.heads, rank, size).groups))
        for kv in model.find(KeyValues)
    }
    step = math.ceil(model.head.rows / size)
    first = rank * step
    rows = min(step, model.head.rows - first)
    head = dataclasses.replace(model.head, rows=rows, read=_HeadRows(model.head, first))
    return dataclasses.replace(model, layers=_shard_layers(model, kvs, rank, size), head=head)


def whole_head(model: Model) -> Matrix:
    """What a shard's head is a run of, or the head of a whole model. If the two are tied, this is `model.embedding`."""
    return model.head.read.whole if isinstance(model.head.read, _HeadRows) else model.head


def shard_drafter(drafter: Drafter, whole_model: Model, sharded_model: Model, rank: int, size: int) -> Drafter | None:
    """What this rank runs of a drafter that was described for `whole_model`. Its own head always stays whole.

    An assistant reads the target's keys and values, so its layers are cut as those are. Rank 0 runs any other alone.
    """
    if size == 1:
        return drafter
    kvs = dict(zip(whole_model.find(KeyValues), sharded_model.find(KeyValues), strict=True))
    if not any(kv in kvs for kv in drafter.model.find(KeyValues)):
        return None if rank else drafter
    if fault := _fault(drafter.model, size):
        sizes = [each for each in working_sizes(whole_model) if not _fault(drafter.model, each)]
        raise LoadError(
            f"--tensor-parallel-size {size} can't divide the drafter {drafter.name}, which has {fault}. "
            f"The sizes that work with it are {_listed(sizes)}."
        )
    model = dataclasses.replace(drafter.model, layers=_shard_layers(drafter.model, kvs, rank, size))
    return dataclasses.replace(drafter, model=model)


def check_size(model: Model, size: int) -> None:
    if fault := _fault(model, size):
        raise LoadError(
            f"--tensor-parallel-size {size} can't divide the model's {fault}. "
            f"The sizes that work are {_listed(working_sizes(model))}."
        )


def working_sizes(model: Model) -> list[int]:
    """The numbers of ranks that the model can be cut for, in rising order."""
    shapes = _head_counts(model)
    most = min((heads for heads, _ in shapes), default=_MOST_RANKS)
    return [size for size in range(1, most + 1) if not _fault_of_shapes(shapes, model.vocab_size, size)]


def _head_counts(model: Model) -> list[tuple[int, int]]:
    return sorted({(attention.heads, attention.kv.heads) for attention in model.find(Attention)})


def _fault(model: Model, size: int) -> str | None:
    """What can't be divided between so many ranks."""
    return _fault_of_shapes(_head_counts(model), model.vocab_size, size)


def _fault_of_shapes(head_counts: list[tuple[int, int]], vocab_size: int, size: int) -> str | None:
    for heads, kv_heads in head_counts:
        if size < 1 or not can_divide_heads(heads, kv_heads, size):
            return f"{heads} attention heads and {kv_heads} KV head{'s' * (kv_heads > 1)}"
    if size < 1 or (size - 1) * math.ceil(vocab_size / size) >= vocab_size:
        return f"vocabulary of {vocab_size} tokens"
    return None


def _listed(sizes: list[int]) -> str:
    *others, last = map(str, sizes)
    return f"{', '.join(others)} and {last}" if others else f"only {last}"


def _shard_layers(model: Model, kvs: Mapping[KeyValues, KeyValues], rank: int, size: int) -> tuple[Layer, ...]:
    def shard_branch(branch: Branch) -> Branch:
        part = shard_part(branch.part, kvs, rank, size)
        return branch if part is None else dataclasses.replace(branch, part=part, is_sharded=True)

    def shard_block(block: Block) -> Block:
        return dataclasses.replace(block, branches=tuple(map(shard_branch, block.branches)))

    return tuple(dataclasses.replace(layer, blocks=tuple(map(shard_block, layer.blocks))) for layer in model.layers)
