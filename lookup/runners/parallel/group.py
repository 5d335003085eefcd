"""The collectives between ranks: gloo for tensors on the host, and NCCL for those on GPUs."""

import contextlib
import os
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import distributed

from lookup.errors import EngineError

_distributed: Any = distributed  # Its stubs lack the stores and the options.
_CONNECT_TIMEOUT = timedelta(seconds=60)
_TIMEOUT = timedelta(hours=1)  # One rank may load for much longer than another. A rank's death ends a wait at once.
_CPU = torch.device("cpu")
_NCCL_SETTINGS = {
    "NCCL_SOCKET_IFNAME": "=lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_RAS_ENABLE": "0",
    # Rank 0 watches the processes itself. torch's watchdog would end the whole program, and go on reading the store.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_PROPAGATE_ERROR": "0",
}


class RankGroup:
    """Every rank makes the same calls in the same order. torch's default process group is not involved.

    The ranks meet through a file in `folder`, which may be removed once any of them has been constructed.
    """

    def __init__(self, rank: int, size: int, folder: Path, device: torch.device = _CPU) -> None:
        self.rank = rank
        self.size = size
        self.is_broken = False  # whether a collective has lost another rank
        self._peers = [peer for peer in range(size) if peer != rank]
        store = _distributed.FileStore(str(folder / "store"), -1)
        store.set_timeout(_CONNECT_TIMEOUT)
        self._gloo = _connect_gloo(_distributed.PrefixStore("gloo", store), rank, size)
        self._nccl = None
        if device.type == "cuda":
            self._nccl = _connect_nccl(_distributed.PrefixStore("nccl", store), rank, size, device)
        self.minimum(0)  # After this, no rank reads the store.

    def all_reduce(self, tensor: torch.Tensor) -> None:
        """Sum over the ranks, in place. On the host it adds in rank order, so no bit depends on the tensor's shape."""
        if self._nccl and tensor.is_cuda:
            self._nccl.allreduce([tensor]).wait()
            return
        first, *others = self.all_gather(tensor)
        total = first.to(torch.promote_types(first.dtype, torch.float32)) if first.is_floating_point() else first
        for other in others:
            total += other
        tensor.copy_(total)

    def all_gather(self, tensor: torch.Tensor) -> torch.Tensor:
        """[rank, *tensor.shape]. Every rank's tensor has the same shape and type."""
        gathered = tensor.new_empty((self.size, *tensor.shape))
        if not tensor.numel():
            return gathered
        if self._nccl and tensor.is_cuda:
            self._nccl._allgather_base(gathered, tensor.contiguous()).wait()
            return gathered
        own = gathered[self.rank]
        own.copy_(tensor)
        # gloo's own all-gather goes through another thread, and copies the result once more.
        try:
            transfers = [self._gloo.recv([gathered[peer]], peer, 0) for peer in self._peers]
            transfers += [self._gloo.send([own], peer, 0) for peer in self._peers]
            for transfer in transfers:
                transfer.wait(_TIMEOUT)
        except RuntimeError as error:
            self.is_broken = True
            raise EngineError(f"Rank {self.rank} has lost its connection to another rank.") from error
        return gathered

    def minimum(self, value: int) -> int:
        return int(self.all_gather(torch.tensor([value], dtype=torch.int64, device=_CPU)).min())

    def abort(self) -> None:
        """From any thread: end the GPU's wait for a rank that has died. On the host, its closed socket does that."""
        if self._nccl:
            self._nccl.abort()

    def close(self) -> None:
        """Close the sockets. No collective may be running."""
        self.abort()
        self._nccl = None
        self._gloo = None


def _connect_gloo(store: Any, rank: int, size: int) -> Any:
    gloo = _distributed.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname="127.0.0.1", lazy_init=False)]
    options._timeout = _CONNECT_TIMEOUT
    options._threads = 1
    return gloo(store, rank, size, options)


def _connect_nccl(store: Any, rank: int, size: int, device: torch.device) -> Any:
    nccl = _distributed.ProcessGroupNCCL
    options = nccl.Options()
    options._timeout = _TIMEOUT
    with _environment(_NCCL_SETTINGS), torch.cuda.device(device):
        group = nccl(store, rank, size, options)
        group.allreduce([torch.zeros(1, device=device)]).wait()  # The first collective connects.
        torch.cuda.synchronize()
    return group


@contextlib.contextmanager
def _environment(settings: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            del os.environ[name]
        os.environ.update(before)
