"""Whether a model fits, and how large its KV pool is."""

import torch

from lookup.errors import LoadError
from lookup.host import available_memory
from lookup.models.checkpoint import Checkpoint
from lookup.models.spec import KeyValues
from lookup.runners.base import Footprint, PoolSize, RunnerOptions

GIB = 2**30
_CPU_POOL_BYTES = 4 * GIB


def free_memory(device: torch.device) -> int:
    backend = getattr(torch, device.type, None)
    if device.type == "cpu" or backend is None or not hasattr(backend, "mem_get_info"):
        return available_memory()  # Apple's GPUs share the host's memory.
    backend.empty_cache()
    return int(backend.mem_get_info(device)[0])


def require_room(checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device) -> None:
    needed, free = checkpoint.weight_bytes(dtype), free_memory(device)
    if needed > free:
        narrower = ", pass --dtype bfloat16" if dtype.itemsize > 2 else ""
        raise LoadError(
            f"{checkpoint.name} doesn't fit: its weights need {needed / GIB:.1f} GiB, and {device} has "
            f"{free / GIB:.1f} GiB free. Choose a smaller model{narrower}, or free some memory."
        )


def uses_window_slots(kv: KeyValues, options: RunnerOptions) -> bool:
    return kv.window is not None and kv.window < options.max_model_len


def size_pool(footprint: Footprint, options: RunnerOptions, reserve: int | None = None) -> PoolSize:
    """Call it once the weights are in memory. `reserve` is what steps need, if it is known."""
    slots = _slots(footprint.slot_bytes + footprint.window_slot_bytes, options, reserve)
    states = 2 * options.max_num_seqs if footprint.state_bytes else 0
    return PoolSize(footprint, slots, slots if footprint.window_slot_bytes else 0, states)


def _slots(slot_bytes: int, options: RunnerOptions, reserve: int | None) -> int:
    free, size = max(0, free_memory(options.device) - (reserve or 0)), options.kv_cache_bytes
    if size is None:
        size = options.max_num_seqs * options.max_model_len * slot_bytes
        if options.device.type in ("cpu", "mps"):  # Other programs need this memory too.
            size = min(size, max(_CPU_POOL_BYTES, options.max_model_len * slot_bytes), free // 2)
        else:
            size = min(size, free * 3 // 4 if reserve is None else free * 19 // 20)
    elif size > free:
        raise LoadError(
            f"A KV cache of {size / GIB:.1f} GiB doesn't fit: {options.device} has {free / GIB:.1f} GiB free "
            "beside the model. Lower --kv-cache-gib."
        )
    if size < 2 * slot_bytes:
        raise LoadError("There is no room for a KV cache. Raise --kv-cache-gib, or choose a smaller model.")
    return size // slot_bytes
