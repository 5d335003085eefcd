"""Turns an operation into a row of integers, and a compiled function that runs one task of it.

An operation is a named tuple with a kernel, `run(operation, task)`. Its fields are numbers, arrays, other named tuples,
`Static` values, and the stand-ins of `buffers.py`, which the kernel sees as arrays. A kernel is compiled once for each
combination of its fields' types, and only if a model uses it.
"""

import functools
import hashlib
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array

from lookup.jit import callback, source_digest
from lookup.runners.cpu.buffers import CACHE_LINE, Buffer, Count, Scratch, padded
from lookup.runners.cpu.simd import I64, Emitter, Static, StaticType, Value

Array = Any  # in an operation: a numpy array, or a stand-in for one
Kernel = Callable[[Any, int], None]

# An array is written as (base, offset in bytes, count of its rows, *shape). Its base is an entry of `bases`, which a
# thread fills with the buffers' addresses after these. A count of -1 means that the shape has the rows.
NOWHERE, COUNTS, SCRATCH, FIRST_BUFFER = range(4)


class Encoded:
    def __init__(self, run: Kernel, operation: Any) -> None:
        self.operation = operation  # keeps its arrays alive
        self.words: list[int] = []
        self.scratch_bytes = 0
        self.address: int = _compiled(run, self._add(operation)).address

    def _add(self, value: Any) -> Any:
        """Write a value's words, and return its numba type."""
        match value:
            case tuple():
                return types.BaseTuple.from_types([self._add(field) for field in value], type(value))
            case Static():
                return StaticType(value.value)
            case int() | np.integer():
                self.words.append(int(value))
                return types.int64
            case float():
                self.words.append(int(np.float64(value).view(np.int64)))
                return types.float64
            case np.ndarray():
                assert value.flags.c_contiguous
                return self._add_array(NOWHERE, value.ctypes.data, -1, value.shape, value.dtype)
            case Buffer(index, rows, shape, dtype, start):
                return self._add_array(FIRST_BUFFER + index, start * dtype.itemsize, rows.index, (0, *shape), dtype)
            case Count(index):
                return self._add_array(COUNTS, 8 * index, -1, (1,), np.int64)
            case Scratch(shape, kind):
                start = self.scratch_bytes
                self.scratch_bytes += padded(math.prod(shape) * np.dtype(kind).itemsize, CACHE_LINE)
                return self._add_array(SCRATCH, start, -1, shape, kind)
        raise TypeError(f"An operation can't hold {value!r}")

    def _add_array(self, base: int, offset: int, count: int, shape: tuple[int, ...], dtype: Any) -> Any:
        self.words += [base, offset, count, *shape]
        return types.Array(numba.from_dtype(np.dtype(dtype)), len(shape), "C")


def _decode(context: Any, e: Emitter, kind: Any, words: Iterator[Value], bases: Value) -> Value:
    b = e.builder
    if isinstance(kind, types.BaseTuple):
        return context.make_tuple(b, kind, [_decode(context, e, field, words, bases) for field in kind])
    if isinstance(kind, StaticType):
        return context.get_dummy_value()
    if not isinstance(kind, types.Array):
        return b.bitcast(next(words), context.get_value_type(kind))
    base, offset, count, *shape = (next(words) for _ in range(3 + kind.ndim))
    counts = b.inttoptr(b.load(e.at(bases, COUNTS)), I64.as_pointer())
    fixed = b.icmp_signed("<", count, I64(0))
    shape[0] = b.select(fixed, shape[0], b.load(e.at(counts, b.select(fixed, I64(0), count))))
    array = context.make_array(kind)(context, b)
    item = I64(context.get_abi_sizeof(context.get_data_type(kind.dtype)))
    strides = [functools.reduce(b.mul, shape[axis + 1 :], item) for axis in range(kind.ndim)]
    data = b.inttoptr(b.add(b.load(e.at(bases, base)), offset), array.data.type)
    populate_array(array, data=data, shape=shape, strides=strides, itemsize=item, meminfo=None)
    return array._getvalue()


def _run_task(words: Any, bases: Any, task: int) -> None:
    """A template. Each copy of it has these two names bound to its own operation."""
    _run(_read(words, bases), task)  # type: ignore[name-defined]  # noqa: F821


@functools.cache
def _compiled(run: Any, kind: Any) -> Any:
    def read(typing_context: Any, words: Any, bases: Any) -> Any:
        def lower(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Value:
            e = Emitter(builder)
            return _decode(context, e, kind, (builder.load(e.at(args[0], i)) for i in range(2**16)), args[1])

        return kind(words, bases), lower

    # numba can't cache a closure over compiled functions, and it names a cache file after the function.
    function = FunctionType(_run_task.__code__, {"__name__": __name__, "_run": run, "_read": intrinsic(read)})
    identity = f"{run.__module__} {kind} {source_digest(Path(run.py_func.__code__.co_filename))}"
    function.__qualname__ = f"{run.__name__}_{hashlib.sha256(identity.encode()).hexdigest()[:16]}"
    pointer = types.CPointer(types.int64)
    return callback(function, types.void(pointer, pointer, types.int64))
