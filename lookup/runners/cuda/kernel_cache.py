"""Where Triton keeps its compiled kernels."""

import atexit
import contextlib
import os
import shutil
import tempfile
from pathlib import Path

from lookup.host import cache_folder


def choose_kernel_cache() -> None:
    """Triton fails if it can't store a kernel, so a read-only cache is replaced by a temporary folder of links."""
    if "TRITON_HOME" in os.environ and "TRITON_CACHE_DIR" not in os.environ:
        return
    folder = Path(os.environ.setdefault("TRITON_CACHE_DIR", str(cache_folder() / "triton"))).absolute()
    if not _is_writable(folder):
        with contextlib.suppress(OSError):  # With nowhere to write, the kernels that are cached still load.
            os.environ["TRITON_CACHE_DIR"] = _linked_copy(folder)


def _is_writable(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return False
    return True


def _linked_copy(folder: Path) -> str:
    copy = tempfile.mkdtemp(prefix="lookup-triton-")
    atexit.register(shutil.rmtree, copy, ignore_errors=True)
    for file in folder.glob("*/*"):
        link = Path(copy, file.relative_to(folder))
        link.parent.mkdir(exist_ok=True)
        link.symlink_to(file)
    return copy
