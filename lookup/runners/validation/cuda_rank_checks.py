"""The self-check's part in tensor parallelism: the collectives, and one verdict for all ranks."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

from lookup.errors import LoadError, UnsupportedError, first_line
from lookup.runners.cuda.step import Step
from lookup.runners.validation.cuda_kernel_checks import TOLERANCES, SelfCheckError, require_close

if TYPE_CHECKING:
    from lookup.runners.parallel.group import RankGroup

# What another rank raises for a failure: the first of these that fits it, or else the last.
_KINDS = (LoadError, UnsupportedError, MemoryError, torch.OutOfMemoryError, SelfCheckError)
_REPORT_BYTES = 1024


@contextlib.contextmanager
def together(ranks: "RankGroup | None") -> Iterator[None]:
    """If the block raises on any rank, it raises on all, so that none goes on to wait alone in a collective.

    The reports go through the host, and so arrive even after a fault of the GPU.
    """
    if ranks is None:
        yield
        return
    try:
        yield
    except Exception as error:
        if not ranks.is_broken:
            ranks.all_gather(_report(error))
        raise
    for rank, report in enumerate(ranks.all_gather(torch.zeros(_REPORT_BYTES, dtype=torch.uint8))):
        if kind := int(report[0]):
            reason = report[1:].numpy().tobytes().rstrip(b"\0").decode(errors="ignore")
            raise _KINDS[kind - 1](f"{reason} (on rank {rank})")


def _report(error: BaseException) -> torch.Tensor:
    """The kind's number, from 1, and then the reason."""
    kind = next((each for each in _KINDS if isinstance(error, each)), None)
    reason = str(error)
    if kind is None:
        while error.__cause__:  # Triton wraps the reason in errors that only point at source lines.
            error = error.__cause__
        reason = f"{type(error).__name__}: {first_line(error)}"
    report = bytes([1 + _KINDS.index(kind or SelfCheckError)]) + reason.encode(errors="replace")
    return torch.tensor(list(report[:_REPORT_BYTES].ljust(_REPORT_BYTES, b"\0")), dtype=torch.uint8)


def check_collectives(step: Step, ranks: "RankGroup") -> None:
    """Against noise that every rank can make, at a step's least and greatest size, which NCCL sends in different ways.

    That covers the eager step. The graphs are then compared with it.
    """
    hidden = step.hidden
    generator = torch.Generator().manual_seed(0)
    for nodes in (1, len(hidden)):
        for dtype in (hidden.dtype, torch.float32):
            parts = torch.randn(ranks.size, nodes, hidden.shape[1], generator=generator).to(hidden.device, dtype)
            total = parts[ranks.rank].clone()
            ranks.all_reduce(total)
            gathered = ranks.all_gather(parts[ranks.rank])
            with together(ranks):
                require_close("The all-reduce", "the sum", total, parts.float().sum(0), TOLERANCES[dtype])
                require_close("The all-gather", "what the ranks sent", gathered, parts, tolerance=0)
