"""Whether a model fits, and how large its KV pool is."""

import dataclasses
import math
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

import torch

from lookup.errors import LoadError
from lookup.host import available_memory
from lookup.models.checkpoint import Checkpoint
from lookup.models.drafters.spec import Drafter
from lookup.models.matrix import Matrix
from lookup.models.spec import KeyValues, LowRank, Model
from lookup.models.transforms.shard import whole_head
from lookup.runners.base import KVCacheSpec, PoolSize, RunnerOptions
from lookup.sharing import cache_room

if TYPE_CHECKING:
    from lookup.runners.parallel.group import RankGroup

GIB = 2**30
_CPU_POOL_BYTES = 4 * GIB
_LEAST_CONTEXT = 2
# A sequence's live state, and its checkpoints: where it forks from others, and at the ends of its prompt and answer.
_STATES_PER_SEQUENCE = 6
_TOKENS_PER_STATE = 1024  # The prefix cache gets one more state for this many tokens.
_SPARE_WINDOWS = 3  # beyond one for each sequence, so that even a lone sequence can resume a few windows back
_LARGEST_STEP = 2048
_WINDOWS_IN_A_CONTEXT = 16


def free_memory(device: torch.device) -> int:
    backend = getattr(torch, device.type, None)
    if device.type == "cpu" or backend is None or not hasattr(backend, "mem_get_info"):
        return available_memory()  # Apple's GPUs share the host's memory.
    backend.empty_cache()
    return int(backend.mem_get_info(device)[0])


def _free_for_rank(device: torch.device, ranks: int) -> int:
    """Each rank has a GPU to itself, but ranks on CPUs divide the host's memory."""
    return free_memory(device) // (ranks if device.type == "cpu" else 1)


def shard_bytes(model: Model, dtype: torch.dtype) -> int:
    """Of one rank's matrices, with floats as `dtype`. A tied head lies within the embedding."""
    matrices = set(model.find(Matrix))
    if whole_head(model) is model.embedding:
        matrices = (matrices - {model.head}) | {model.embedding}
    return sum(matrix.bytes(dtype) for matrix in matrices)


def held_bytes(checkpoint: Checkpoint, model: Model, dtype: torch.dtype, options: RunnerOptions) -> int:
    """Of the weights that a native runner holds: all of the checkpoint's, or the share of one rank."""
    return shard_bytes(model, dtype) if options.ranks else checkpoint.weight_bytes(dtype)


def require_room(
    checkpoint: Checkpoint,
    dtype: torch.dtype,
    device: torch.device,
    dequantized: bool = False,
    drafter_bytes: int = 0,
    adapter_bytes: int = 0,
    weight_bytes: int | None = None,
    ranks: "RankGroup | None" = None,
) -> None:
    """With `ranks`, the sizes are those of one rank, and `weight_bytes` comes from `held_bytes`."""
    needed = checkpoint.weight_bytes(dtype, dequantized) if weight_bytes is None else weight_bytes
    free = _free_for_rank(device, ranks.size if ranks else 1)
    if needed > free:
        narrower = ", pass --dtype bfloat16" if dtype.itemsize > 2 and (dequantized or not checkpoint.quantized) else ""
        narrower += "" if dequantized or checkpoint.quantized else ", pass --quantization q8_0 or q4_0"
        narrower += ", raise --tensor-parallel-size" if device.type == "cuda" and not dequantized else ""
        weights = f"the weights of rank {ranks.rank} of {ranks.size}" if ranks else "its weights"
        raise LoadError(
            f"{checkpoint.name} doesn't fit: {weights} need {needed / GIB:.1f} GiB, and {device} has "
            f"{free / GIB:.1f} GiB free{' for it' if ranks else ''}. "
            f"Choose a smaller model{narrower}, or free some memory."
        )
    if needed + adapter_bytes > free:
        raise LoadError(
            f"The adapters don't fit beside {checkpoint.name}: they need {adapter_bytes / GIB:.2f} GiB, and {device} "
            f"has {(free - needed) / GIB:.2f} GiB left. Serve fewer adapters, or free some memory."
        )
    needed += adapter_bytes
    if needed + drafter_bytes > free:
        raise LoadError(
            f"The drafter doesn't fit beside {checkpoint.name}: it needs {drafter_bytes / GIB:.2f} GiB, and {device} "
            f"has {(free - needed) / GIB:.2f} GiB left. Choose a smaller drafter, or free some memory."
        )


def adapter_bytes(model: Model) -> int:
    """Of a runner's copy of the LoRA adapters, in their own types."""
    return sum(each.nbytes for each in {half for term in model.find(LowRank) for half in (term.down, term.up)})


def tower_bytes(checkpoint: Checkpoint, dtype: torch.dtype) -> int:
    """Of all that a folder has beside its text model. The vision tower loads later, so the pool must leave it room."""
    text = {tensor.name for tensor in checkpoint.tensors.values()}
    others = (tensor for name, tensor in checkpoint.all_tensors.items() if name not in text)
    return sum(math.prod(tensor.shape) for tensor in others) * dtype.itemsize


def drafter_weight_bytes(drafter: Drafter, target: Model, dtype: torch.dtype) -> int:
    """Of the matrices that it doesn't share with its target, with floats as `dtype`."""
    matrices = set(drafter.model.find(Matrix))
    linears = [drafter.taps.projection] if drafter.taps else []
    if drafter.fusion:
        linears += [drafter.fusion.projection, drafter.fusion.feedback]
    if drafter.block and (markov := drafter.block.markov):
        matrices.add(markov.embedding)
        linears += [markov.output, markov.gate]
    matrices |= {linear.matrix for linear in linears if linear}
    return sum(matrix.bytes(dtype) for matrix in matrices - {target.embedding, target.head})


def hidden_state_width(drafter: Drafter, target: Model) -> int:
    """Of the hidden state that each slot keeps for a head. 0 for a draft model."""
    if drafter.taps is None:
        return 0
    return drafter.taps.projection.matrix.rows if drafter.taps.projection else target.hidden


def drafter_slot_bytes(
    drafter: Drafter, target: Model, slot_bytes: Callable[[KeyValues], int], hidden_bytes: int
) -> int:
    """What a drafter adds to `KVCacheSpec.slot_bytes`: its own keys and values, and `hidden_bytes` of hidden state."""
    borrowed = target.find(KeyValues)
    return hidden_bytes + sum(slot_bytes(kv) for kv in drafter.model.find(KeyValues) if kv not in borrowed)


def uses_window_slots(kv: KeyValues, options: RunnerOptions) -> bool:
    return kv.window is not None and kv.window < options.max_model_len


def compute_kv_cache_spec(
    model: Model, windowed: Collection[KeyValues], slot_bytes: Callable[[KeyValues], int], state_bytes: int
) -> KVCacheSpec:
    """`windowed` are the layers that use window slots. The sizes come from the runner, which may pad its layout.

    `slot_bytes` gives the bytes of one token in a layer, and `state_bytes` is one sequence's recurrent state.
    """
    return KVCacheSpec(
        slot_bytes=sum(slot_bytes(kv) for kv in model.find(KeyValues) if kv not in windowed),
        window_slot_bytes=sum(slot_bytes(kv) for kv in windowed),
        window=max((kv.window or 0 for kv in windowed), default=0),
        state_bytes=state_bytes,
    )


def size_pool(kv_cache_spec: KVCacheSpec, options: RunnerOptions, reserve: int | None = None) -> PoolSize:
    """Call it once the weights are in memory. `reserve` is what steps need, if it is known.

    Every rank must call it. They keep the same slots, so each count is the least that any of them has room for.
    """
    size = _pool_bytes(kv_cache_spec, options, reserve)
    if size < _least_bytes(kv_cache_spec, _LEAST_CONTEXT):
        if not kv_cache_spec.state_bytes:
            flag = (
                "--gpu-memory-utilization" if options.memory_share and not options.kv_cache_bytes else "--kv-cache-gib"
            )
            raise LoadError(f"There is no room for a KV cache. Raise {flag}, or choose a smaller model.")
        context = options.max_model_len if options.context_is_fixed else _LEAST_CONTEXT
        raise LoadError(
            f"A KV cache of {size / GIB:.3g} GiB has no room for one recurrent state and {context} tokens. "
            f"Raise --kv-cache-gib to at least {gib_for(kv_cache_spec, context)}, or choose a smaller model."
        )
    pool = divide_pool(kv_cache_spec, size, options)
    if not (ranks := options.ranks):
        return pool
    return dataclasses.replace(
        pool,
        slots=ranks.minimum(pool.slots),
        window_slots=ranks.minimum(pool.window_slots),
        states=ranks.minimum(pool.states),
    )


def divide_pool(kv_cache_spec: KVCacheSpec, size: int, options: RunnerOptions) -> PoolSize:
    """Share `size` bytes out between states, window slots and slots."""
    states = _states(kv_cache_spec, size, options) if kv_cache_spec.state_bytes else 0
    size -= states * kv_cache_spec.state_bytes
    if not kv_cache_spec.window_slot_bytes:
        slots = (
            size // kv_cache_spec.slot_bytes
            if kv_cache_spec.slot_bytes
            else options.max_num_seqs * options.max_model_len
        )
        return PoolSize(kv_cache_spec, slots, window_slots=0, states=states)
    if not kv_cache_spec.slot_bytes:  # Every layer has a window, so a slot takes no memory and only identifies a token.
        window_slots = size // kv_cache_spec.window_slot_bytes
        slots = min(_WINDOWS_IN_A_CONTEXT * window_slots, options.max_num_seqs * options.max_model_len)
        return PoolSize(kv_cache_spec, max(slots, window_slots, options.max_model_len), window_slots, states)
    window_slots = _window_slots(kv_cache_spec, size, options)
    slots = (size - window_slots * kv_cache_spec.window_slot_bytes) // kv_cache_spec.slot_bytes
    return PoolSize(kv_cache_spec, slots, window_slots, states)


def gib_for(kv_cache_spec: KVCacheSpec, context: int) -> str:
    """The --kv-cache-gib that serves a context, rounded up."""
    return f"{math.ceil(100 * _least_bytes(kv_cache_spec, context) / GIB) / 100:.2f}"


def _least_bytes(kv_cache_spec: KVCacheSpec, context: int) -> int:
    return PoolSize(kv_cache_spec, slots=context, window_slots=min(context, kv_cache_spec.window), states=1).bytes


def _states(kv_cache_spec: KVCacheSpec, size: int, options: RunnerOptions) -> int:
    """How many recurrent states to keep. They take at most half of the pool.

    Room for one full context comes first. If the context may shrink, though, the states can always take a third.
    """
    state_bytes = kv_cache_spec.state_bytes
    token_bytes = kv_cache_spec.slot_bytes + kv_cache_spec.window_slot_bytes
    useful = _STATES_PER_SEQUENCE * options.max_num_seqs + size // max(token_bytes * _TOKENS_PER_STATE, state_bytes)
    room = size - _least_bytes(kv_cache_spec, options.max_model_len) + state_bytes
    if not options.context_is_fixed:
        room = max(room, size // 3)
    return max(1, min(useful, min(room, size // 2) // state_bytes))


def _window_slots(kv_cache_spec: KVCacheSpec, size: int, options: RunnerOptions) -> int:
    """As many window slots as slots, if every sequence then fits at full length. Otherwise fewer, for more slots."""
    window_slot_bytes = kv_cache_spec.window_slot_bytes
    window = kv_cache_spec.window
    even = size // (kv_cache_spec.slot_bytes + window_slot_bytes)
    if even >= options.max_num_seqs * options.max_model_len:
        return even
    useful = max((options.max_num_seqs + _SPARE_WINDOWS) * window + _LARGEST_STEP, even // 4)
    room = (size - options.max_model_len * kv_cache_spec.slot_bytes) // window_slot_bytes
    least = window if options.context_is_fixed else max(2 * window, size // 3 // window_slot_bytes)
    return min(even, useful, max(room, least))


def _left_of_share(device: torch.device, share: float) -> int:
    _, total = getattr(torch, device.type).mem_get_info(device)
    return int(share * total) - int(torch.accelerator.memory_reserved(device))


def _pool_bytes(kv_cache_spec: KVCacheSpec, options: RunnerOptions, reserve: int | None) -> int:
    ranks = options.ranks.size if options.ranks else 1
    free = max(0, _free_for_rank(options.device, ranks) - (reserve or 0))
    size = options.kv_cache_bytes
    if size is not None:
        if size > free:
            raise LoadError(
                f"A KV cache of {size / GIB:.1f} GiB doesn't fit: {options.device} has {free / GIB:.1f} GiB free "
                "beside the model. Lower --kv-cache-gib."
            )
        return size
    context = options.max_model_len
    tokens = options.max_num_seqs * options.max_model_len
    states = _STATES_PER_SEQUENCE * options.max_num_seqs + tokens // _TOKENS_PER_STATE
    size = max(
        PoolSize(kv_cache_spec, slots=tokens, window_slots=tokens, states=states).bytes,
        2 * states * kv_cache_spec.state_bytes,
    )
    if options.device.type not in ("cpu", "mps"):
        if options.memory_share:
            return min(size, free, _left_of_share(options.device, options.memory_share) - (reserve or free // 16))
        free = cache_room(free)
        return min(size, free * 3 // 4 if reserve is None else free * 19 // 20)
    one_context = _least_bytes(kv_cache_spec, context)
    if kv_cache_spec.state_bytes or kv_cache_spec.window_slot_bytes:
        one_context = one_context * 3 // 2  # States or window slots may take a third of the pool.
    # Host memory is shared with other programs, so take at most half of what is free.
    return min(size, max(_CPU_POOL_BYTES, one_context), cache_room(free) // 2)
