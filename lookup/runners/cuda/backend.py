"""The CUDA calls (streams, events, graph capture), and their stand-ins under Triton's interpreter."""

import contextlib
import time
from collections.abc import Callable

import torch

from lookup.errors import UnsupportedError
from lookup.runners.cuda.kernel_cache import choose_kernel_cache
from lookup.runners.cuda.tiling import programs_at_once

Launch = Callable[[], None]


class Backend:
    """Triton's interpreter on the CPU, for development. Its bf16 products are wrong, and it has no graphs."""

    token_budget = 128
    programs = 16
    dtypes = (torch.float32, torch.float16)  # the first is the default
    graphs_checked: int | None = 2  # how many buckets the self-check replays; None for all
    tower_work_bytes = 0  # what a vision tower needs beside its weights

    def start_clock(self) -> None:
        self._started = time.perf_counter()

    def stop_clock(self) -> None:
        self._stopped = time.perf_counter()

    def clocked_seconds(self) -> float:
        """The device's time for the work between those two calls. Wait for it first."""
        return self._stopped - self._started

    def bind_thread(self) -> None:
        pass

    def wait(self) -> None:
        pass

    def free_unused(self) -> None:
        pass

    def working_memory(self, work: Launch) -> int:
        """The bytes that `work` needs beyond those in use."""
        return 0

    def capture(self, work: Launch) -> Launch:
        """Capture `work` as a graph. Returns a function that replays it on the same memory."""
        return work


class Gpu(Backend):
    token_budget = 2048
    dtypes = (torch.bfloat16, torch.float16)
    graphs_checked = None
    tower_work_bytes = 2 * 2**30

    def __init__(self, device: torch.device) -> None:
        self._index = torch.cuda.current_device() if device.index is None else device.index
        properties = torch.cuda.get_device_properties(self._index)
        if torch.version.hip or properties.major < 8:
            raise UnsupportedError(f"the {properties.name} (it needs NVIDIA's compute capability 8.0 or later)")
        self.programs = programs_at_once(properties.multi_processor_count, properties.shared_memory_per_multiprocessor)
        self.bind_thread()
        self._stream = torch.cuda.Stream()
        self._pool = torch.cuda.graph_pool_handle()
        self._start = torch.cuda.Event(enable_timing=True)
        self._stop = torch.cuda.Event(enable_timing=True)
        choose_kernel_cache()

    def bind_thread(self) -> None:
        torch.cuda.set_device(self._index)  # Triton launches on the thread's current device.

    def start_clock(self) -> None:
        self._start.record()

    def stop_clock(self) -> None:
        self._stop.record()

    def clocked_seconds(self) -> float:
        return float(self._start.elapsed_time(self._stop)) / 1e3

    def wait(self) -> None:
        torch.cuda.current_stream(self._index).synchronize()

    def free_unused(self) -> None:
        with contextlib.suppress(RuntimeError):  # After a fault, every CUDA call raises.
            torch.cuda.empty_cache()

    def working_memory(self, work: Launch) -> int:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        self.wait()
        return torch.cuda.max_memory_reserved() - before  # with the gaps that the allocator leaves

    def capture(self, work: Launch) -> Launch:
        # Graphs share their working memory. That is safe in any order, since each leaves its results outside it.
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):  # also restores the stream after a failed capture
            work()  # Compiling, and setting up cuBLAS for this stream, can't happen in a capture.
            try:
                with torch.cuda.graph(graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"):
                    work()
            except BaseException:
                # The allocator frees nothing until the capture ends, and the fallback runner needs the memory.
                with contextlib.suppress(AttributeError, RuntimeError):
                    torch._C._cuda_endAllocateToPool(self._index, self._pool)
                raise
        return graph.replay


def open_backend(device: torch.device) -> Backend:
    return Gpu(device) if device.type == "cuda" else Backend()
