"""Gives back to the system the memory that only start-up used."""

import ctypes
import gc
import sys


def release_startup_memory() -> None:
    """Call it once, when the model is loaded and every import is done."""
    gc.collect()
    gc.freeze()  # A full collection would otherwise visit every object of torch's and transformers' modules.
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):  # Only glibc has it.
        libc.malloc_trim(ctypes.c_size_t(0))
