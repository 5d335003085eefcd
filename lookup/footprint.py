"""Gives back to the system the memory that only start-up used."""

import ctypes
import gc
import mmap
import re
import sys
from collections.abc import Iterator
from pathlib import Path

MAPPINGS = Path("/proc/self/smaps")

_READ_ONLY_LIBRARY = re.compile(
    r"^(?P<start>[0-9a-f]+)-(?P<end>[0-9a-f]+) r-[x-]p .*\.so(?:\.\d+)*\n(?P<fields>(?:[A-Z].*\n)+)", re.MULTILINE
)
_UNWRITTEN = (re.compile(r"^Anonymous: +0 kB", re.MULTILINE), re.compile(r"^Swap: +0 kB", re.MULTILINE))


def release_startup_memory() -> None:
    """Call it once, when the model is loaded and every import is done."""
    gc.collect()
    gc.freeze()  # A full collection would otherwise visit every object of torch's and transformers' modules.
    if sys.platform != "linux":
        return
    libc = ctypes.CDLL(None)
    # Most of LLVM's and torch's code runs only at the start. A page that is needed again comes from the page cache.
    for start, end in _clean_library_ranges():
        libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)
    if hasattr(libc, "malloc_trim"):  # Only glibc has it.
        libc.malloc_trim(ctypes.c_size_t(0))


def _clean_library_ranges() -> Iterator[tuple[int, int]]:
    """The addresses of shared libraries' code and constants, where memory holds just what the file does.

    A range that was written before it became read-only, as relocations are, would lose its contents.
    """
    try:
        mappings = MAPPINGS.read_text(errors="replace")
    except OSError:
        return
    for found in _READ_ONLY_LIBRARY.finditer(mappings):
        if all(field.search(found["fields"]) for field in _UNWRITTEN):
            yield int(found["start"], 16), int(found["end"], 16)
