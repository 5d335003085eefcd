"""How this package compiles with numba."""

import functools
import hashlib
import inspect
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from llvmlite import ir
from numba.core import cgutils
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
    _cache(compiled, function)
    return cast(Function, compiled)


def callback(function: Callable[..., Any], signature: Any) -> Any:
    """Compile a function that is called through its `address`, for as long as the result lives. It is cached too."""
    options = {**_OPTIONS, "no_cfunc_wrapper": False}
    compiled = CFunc(function, (signature.args, signature.return_type), {}, options)
    _cache(compiled, function)
    compiled.compile()
    return compiled


def _cache(compiled: Any, function: Callable[..., Any]) -> None:
    # numba notices a change only in the function's own file. Naming the cache after all the sources beside that
    # file also covers the kernels that it calls.
    configured = numba.config.CACHE_DIR
    root = Path(configured) if configured else cache_folder() / "kernels"
    folder = root / _digest(Path(inspect.getfile(function)).parent)
    numba.config.CACHE_DIR = str(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        compiled.enable_caching()
    except (OSError, RuntimeError):  # Compile at every start. numba would turn to a folder where code goes stale.
        pass
    finally:
        numba.config.CACHE_DIR = configured


def typed_once(compiled: Function) -> Function:
    """Call an entry point with its first call's types, unchecked. Checking a tuple of arrays takes microseconds."""
    overload: Callable[..., Any] | None = None

    def call(*args: Any) -> Any:
        nonlocal overload
        overload = overload or cast(Any, compiled).compile(tuple(map(numba.typeof, args)))
        return overload(*args)

    return cast(Function, call)


def emit_prefetch(builder: ir.IRBuilder, pointer: Any) -> None:
    word = ir.IntType(32)
    signature = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
    function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    builder.call(function, [builder.bitcast(pointer, cgutils.voidptr_t), word(0), word(3), word(1)])  # read, keep, data


def _prefetch(typing_context: Any, array: Any, index: Any) -> Any:
    def lower(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        emit_prefetch(builder, builder.gep(context.make_array(array)(context, builder, args[0]).data, [args[1]]))
        return context.get_dummy_value()

    return numba.void(array, numba.int64), lower


prefetch: Callable[[Any, int], None] = intrinsic(_prefetch)
"""In a kernel: start to load an array's element, by its flat index. Any index is safe."""


@functools.cache
def _digest(folder: Path) -> str:
    sources = (path.read_bytes() for path in [Path(__file__), *sorted(folder.rglob("*.py"))])
    return hashlib.sha256(b"".join(sources)).hexdigest()[:16]
