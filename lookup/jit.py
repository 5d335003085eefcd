"""How this package compiles with numba."""

import contextlib
import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.core.caching import CompileResultCacheImpl, FunctionCache, UserProvidedCacheLocator
from numba.core.ccallback import CFunc
from numba.extending import intrinsic

from lookup.host import cache_folder

Function = TypeVar("Function", bound=Callable[..., Any])

# Kernels never allocate, so they need no reference counts, whose atomic updates threads would fight over.
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def kernel(function: Function) -> Function:
    """Compile a function that only other compiled functions call."""
    return cast(Function, numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function))


def entry_point(function: Function) -> Function:
    """Compile a function that Python calls, and keep its machine code in the user's cache folder."""
    compiled = numba.njit(**_OPTIONS)(function)
    compiled._cache = _ForgivingCache(function)
    return cast(Function, compiled)


def entry_point_with_gil(function: Function) -> Function:
    """An entry point that keeps the interpreter's lock. Getting it back from a busy thread would take longer."""
    compiled = numba.njit(**{**_OPTIONS, "nogil": False})(function)
    compiled._cache = _ForgivingCache(function)
    return typed_once(cast(Function, compiled))


def callback(function: Callable[..., Any], signature: Any) -> Any:
    """Compile a function that is called through its `address`, for as long as the result lives. It is cached too."""
    options = {**_OPTIONS, "no_cfunc_wrapper": False}
    compiled: Any = CFunc(function, (signature.args, signature.return_type), {}, options)
    compiled._cache = _ForgivingCache(function)
    compiled.compile()
    return compiled


class _Locator(UserProvidedCacheLocator):
    """Always our folder. numba's own locators pass over one that is read-only, for another where code goes stale."""

    def __init__(self, function: Callable[..., Any], file: str) -> None:
        super().__init__(function, file)
        root = Path(numba.config.CACHE_DIR or cache_folder() / "kernels")
        # numba notices a change only in the function's own file. Naming the cache after all the sources beside and
        # above that file also covers the kernels that it calls, and the constants that it reads.
        self._cache_path = str(root / _digest(Path(file).parent) / self.get_suitable_cache_subpath(file))

    @classmethod
    def from_function(cls, function: Callable[..., Any], file: str) -> "_Locator":
        return cls(function, file)


class _CacheFiles(CompileResultCacheImpl):
    _locator_classes = (_Locator,)


class _ForgivingCache(FunctionCache):
    """A damaged entry is compiled again, and a full or read-only disk only means that nothing new is kept."""

    _impl_class = _CacheFiles

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except Exception:  # Unpickling can raise anything.
            with contextlib.suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, data: Any) -> None:
        with contextlib.suppress(Exception):
            super().save_overload(signature, data)


def typed_once(compiled: Function) -> Function:
    """Call an entry point with its first call's types, unchecked. Checking a tuple of arrays takes microseconds."""
    overload: Callable[..., Any] | None = None

    def call(*args: Any) -> Any:
        nonlocal overload
        overload = overload or cast(Any, compiled).compile(tuple(map(numba.typeof, args)))
        return overload(*args)

    return cast(Function, call)


def emit_prefetch(builder: ir.IRBuilder, target: Any) -> None:
    word = ir.IntType(32)
    signature = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
    function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    builder.call(function, [builder.bitcast(target, cgutils.voidptr_t), word(0), word(3), word(1)])  # read, keep, data


def _prefetch(typing_context: Any, array: Any, index: Any) -> Any:
    def lower(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        emit_prefetch(builder, builder.gep(context.make_array(array)(context, builder, args[0]).data, [args[1]]))
        return context.get_dummy_value()

    return numba.void(array, numba.int64), lower


prefetch: Callable[[Any, int], None] = intrinsic(_prefetch)
"""In a kernel: start to load an array's element, by its flat index. Any index is safe."""


def _array_at(typing_context: Any, address: Any, shape: Any, dtype: Any) -> Any:
    several = isinstance(shape, numba.types.BaseTuple)
    kind = numba.types.Array(dtype.dtype, len(shape) if several else 1, "C")

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        array, size = (
            context.make_array(kind)(context, builder),
            context.get_abi_sizeof(context.get_data_type(kind.dtype)),
        )
        sizes = cgutils.unpack_tuple(builder, args[1]) if several else [args[1]]
        strides = [context.get_constant(numba.intp, size)]
        for each in sizes[:0:-1]:
            strides.insert(0, builder.mul(strides[0], each))
        data = builder.inttoptr(args[0], array.data.type)
        context.populate_array(array, data=data, shape=sizes, strides=strides, itemsize=size, meminfo=None)
        return array._getvalue()

    return kind(numba.int64, numba.types.UniTuple(numba.intp, kind.ndim) if several else numba.intp, dtype), lower


array_at: Callable[[int, int | tuple[int, ...], Any], np.ndarray] = intrinsic(_array_at)
"""In a kernel: the array at an address. One call can so reach those of many sequences, which Python keeps alive."""


@functools.cache
def _digest(folder: Path) -> str:
    above = (parent for parent in folder.parents if parent.is_relative_to(Path(__file__).parent))
    paths = {Path(__file__), *folder.rglob("*.py"), *(path for parent in above for path in parent.glob("*.py"))}
    sources = (path.read_bytes() for path in sorted(paths))
    return hashlib.sha256(b"".join(sources)).hexdigest()[:16]
