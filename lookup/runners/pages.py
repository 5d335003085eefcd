"""Gives the pages of an array back to the system. They read as zeros afterwards, and take memory again once written."""

import contextlib
import mmap

import numpy as np


def mapped_rows(rows: int, row_bytes: int) -> np.ndarray:
    """Bytes that take memory only where they are written, a small page at a time."""
    memory = mmap.mmap(-1, rows * row_bytes, flags=mmap.MAP_PRIVATE)
    return np.frombuffer(memory, np.uint8).reshape(rows, row_bytes)


def discard_rows(array: np.ndarray, unused: np.ndarray, page_bytes: int = mmap.PAGESIZE) -> None:
    """Give back the pages that hold only unused rows. `unused` is a mask of the contiguous array's first rows.

    An array in huge pages needs their size as `page_bytes`, or they would be split. One that lies in no anonymous
    mapping of its own is left as it is.
    """
    owner: object = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    if not isinstance(owner, mmap.mmap):
        return
    origin = np.frombuffer(owner, np.uint8).ctypes.data
    runs = np.flatnonzero(np.diff(unused, prepend=False, append=False)).reshape(-1, 2)
    addresses = array.ctypes.data + runs * array.strides[0]
    starts = -(-addresses[:, 0] // page_bytes) * page_bytes
    sizes = addresses[:, 1] // page_bytes * page_bytes - starts
    with contextlib.suppress(OSError):  # Locked memory can't be given back.
        for start, size in zip(starts[sizes > 0].tolist(), sizes[sizes > 0].tolist(), strict=True):
            owner.madvise(mmap.MADV_DONTNEED, start - origin, size)
