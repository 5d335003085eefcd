"""How this package compiles with numba."""

import contextlib
import functools
import hashlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.core.caching import CompileResultCacheImpl, FunctionCache, UserProvidedCacheLocator
from numba.core.ccallback import CFunc
from numba.core.runtime import rtsys
from numba.extending import intrinsic

from lookup.host import cache_folder

Function = TypeVar("Function", bound=Callable[..., Any])

_IMPORT = re.compile(r"^from (lookup[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)

# Kernels never allocate, so they need no reference counts, whose atomic updates threads would fight over.
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def kernel(function: Function) -> Function:
    """Compile a function that only other compiled functions call."""
    source_digest(Path(function.__code__.co_filename))  # It is read now, since an upgrade may change the files later.
    return cast(Function, numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function))


def entry_point(function: Function) -> Function:
    """Compile a function that Python calls, and keep its machine code in the user's cache folder."""
    compiled = numba.njit(**_OPTIONS)(function)
    compiled._cache = _ForgivingCache(function)
    return cast(Function, compiled)


def entry_point_with_gil(function: Function) -> Function:
    """An entry point that keeps the GIL, for calls so short that getting it back from a busy thread would cost more."""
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
    """Always uses our cache folder. If it is read-only, numba's locators pick another, where stale code would stay."""

    def __init__(self, function: Callable[..., Any], file: str) -> None:
        super().__init__(function, file)
        root = Path(numba.config.CACHE_DIR or cache_folder() / "kernels")
        # numba notices a change only in the function's own file. Naming the cache after all that the file imports
        # also covers the kernels that it calls, and the constants that it reads.
        self._cache_path = str(root / source_digest(Path(file)) / self.get_suitable_cache_subpath(file))

    @classmethod
    def from_function(cls, function: Callable[..., Any], file: str) -> "_Locator":
        return cls(function, file)


class _CacheFiles(CompileResultCacheImpl):
    _locator_classes = (_Locator,)


class _ForgivingCache(FunctionCache):
    """A damaged entry is compiled again, and a full or read-only disk only means that nothing new is kept."""

    _impl_class = _CacheFiles

    def load_overload(self, signature: Any, context: Any) -> Any:
        # numba's own method first imports and registers all that its compiler knows, which takes 30 MB. Machine code
        # only needs the runtime's symbols, and the compiler registers the rest itself if it has to run.
        rtsys.initialize(context)
        try:
            return self._load_overload(signature, context)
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


def _call_at(typing_context: Any, address: Any, first: Any, second: Any) -> Any:
    def lower(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(ir.VoidType(), [ir.IntType(64)] * 2)
        builder.call(builder.inttoptr(args[0], kind.as_pointer()), args[1:])
        return context.get_dummy_value()

    return numba.void(numba.int64, numba.int64, numba.int64), lower


call_at: Callable[[int, Any, Any], None] = intrinsic(_call_at)
"""In a kernel: call the `callback` at an address. It takes two 64-bit integers, and returns nothing."""


def _array_at(typing_context: Any, address: Any, shape: Any, dtype: Any) -> Any:
    several = isinstance(shape, numba.types.BaseTuple)
    kind = numba.types.Array(dtype.dtype, len(shape) if several else 1, "C")

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        array = context.make_array(kind)(context, builder)
        size = context.get_abi_sizeof(context.get_data_type(kind.dtype))
        sizes = cgutils.unpack_tuple(builder, args[1]) if several else [args[1]]
        strides = [context.get_constant(numba.intp, size)]
        for each in sizes[:0:-1]:
            strides.insert(0, builder.mul(strides[0], each))
        data = builder.inttoptr(args[0], array.data.type)
        context.populate_array(array, data=data, shape=sizes, strides=strides, itemsize=size, meminfo=None)
        return array._getvalue()

    return kind(numba.int64, numba.types.UniTuple(numba.intp, kind.ndim) if several else numba.intp, dtype), lower


array_at: Callable[[int, int | tuple[int, ...], Any], np.ndarray] = intrinsic(_array_at)
"""In a kernel: the array at an address. This lets one call reach many sequences' arrays. Python keeps them alive."""


@functools.cache
def source_digest(file: Path) -> str:
    """Of a source file, and of the modules of this package that it imports, however indirectly."""
    paths = {file}
    waiting = [file]
    while waiting:
        new = _imported_by(waiting.pop()) - paths
        paths |= new
        waiting += new
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(paths))).hexdigest()[:16]


@functools.cache
def _imported_by(file: Path) -> frozenset[Path]:
    """An imported name may itself be a module. Parsing every file would add a second to each start."""
    candidates = []
    for module, names in _IMPORT.findall(file.read_text("utf-8")):
        base = Path(__file__).parents[1].joinpath(*module.split("."))
        candidates += [base.with_suffix(".py"), base / "__init__.py"]
        candidates += [base / f"{name}.py" for name in re.findall(r"\w+", names)]
    return frozenset(path for path in candidates if path.is_file())
