"""Runs the cuda runner without a GPU: Triton's interpreter for its kernels, and a tape for its graphs."""

import contextlib
import dataclasses
from types import FunctionType

import numpy as np
import pytest
import torch
import triton.language as tl
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from lookup.runners.cuda import runner  # A kernel first imported under `interpret` would bypass the tape.
from lookup.runners.cuda.backend import Backend
from lookup.runners.cuda.kernels import attention
from lookup.runners.parallel.group import RankGroup
from lookup.runners.validation import cuda_self_check


@contextlib.contextmanager
def interpret(monkeypatch):
    """TRITON_INTERPRET=1 works only before Triton is imported. This has its effect for one test, at any time."""

    def run(kernel, *arguments, grid, warmup, **options):
        with np.errstate(all="ignore"):  # Padding holds whatever its memory did.
            interpreter.InterpretedFunction(kernel.fn).run(*arguments, grid=grid, warmup=warmup, **options)

    def call(function, *arguments, **options):
        return interpreter.InterpretedFunction(function.fn).rewrite()(*arguments, **options)

    # A launch would patch the language anew, which takes longer than most kernels, and would leave out `tl.core`.
    scope = interpreter._patch_lang(FunctionType(run.__code__, {"tl": tl, "core": tl.core}))
    monkeypatch.setattr(interpreter, "_patch_lang", lambda function: interpreter._LangPatchScope())
    hasten(monkeypatch)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(JITFunction, "run", run)
    monkeypatch.setattr(JITFunction, "__call__", call)
    monkeypatch.setattr(attention, "key_range", attention.interpreted_range)
    monkeypatch.setattr(Backend, "capture", lambda backend, work: Tape(work))
    try:
        yield
    finally:
        scope.restore()


def hasten(monkeypatch):
    """Much of the interpreter's time goes on checks for overflow, whose results it ignores."""
    builder = interpreter.interpreter_builder
    monkeypatch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))


def shorten_self_check(monkeypatch):
    """It skips to the collectives and the graphs, and tries those on the two smallest buckets."""
    monkeypatch.setattr(cuda_self_check, "check_kernels", lambda step: None)
    monkeypatch.setattr(cuda_self_check, "_batches", lambda step, in_place: [])
    monkeypatch.setattr(Backend, "programs", 1)


def load_with_short_self_check(checkpoint, model, options, progress, drafter):
    """In place of the cuda runner's loader, so that a worker's process shortens its self-check as the test has."""
    if options.ranks.rank:
        monkeypatch = pytest.MonkeyPatch()
        hasten(monkeypatch)
        shorten_self_check(monkeypatch)
    return runner.CudaRunner(checkpoint, model, options, progress, drafter)


class CaptureError(RuntimeError):
    pass


class Tape(TorchDispatchMode):
    """Like a CUDA graph, it repeats the recorded operations on the recorded memory, and runs no Python of the work.

    It records at its first replay, from the same static buffers, since most graphs are never replayed in a test.
    """

    def __init__(self, work):
        super().__init__()
        self._work, self._operations = work, None

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags):
            raise CaptureError(f"{operation} is not permitted in a capture")
        results = operation(*arguments, **(options or {}))

        def repeat():
            for old, new in zip(
                tree_leaves(results), tree_leaves(operation(*arguments, **(options or {}))), strict=True
            ):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)

        self._operations.append(repeat)
        return results

    def __call__(self):
        if self._operations is None:
            self.record()
        else:
            for operation in self._operations:
                operation()

    def record(self):
        self._operations, run, all_gather = [], JITFunction.run, RankGroup.all_gather

        def launch(kernel, *arguments, **options):
            self._operations.append(lambda: run(kernel, *arguments, **options))
            with _disable_current_modes():
                self._operations[-1]()

        def gather(ranks, tensor):  # On the host, an all-reduce is this and some sums.
            with _disable_current_modes():
                gathered = all_gather(ranks, tensor)
            self._operations.append(lambda: gathered.copy_(all_gather(ranks, tensor)))
            return gathered

        JITFunction.run, RankGroup.all_gather = launch, gather
        try:
            with self:
                self._work()
        finally:
            JITFunction.run, RankGroup.all_gather = run, all_gather
