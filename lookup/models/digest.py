"""Tells one set of weights from another by their contents, whatever the files' names and times."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

# Stored heads are found by the result, so these must never change.
_SAMPLES = 1024
_SAMPLE_BYTES = 4096


def weights_digest(files: Iterable[Path]) -> str:
    """It reads evenly spaced samples. A fine-tune changes whole matrices, even if it is only a merged adapter."""
    return hashlib.sha256(b"".join(sorted(map(_file_digest, files)))).hexdigest()[:32]


def _file_digest(path: Path) -> bytes:
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb", buffering=0) as file:
        for offset in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
            file.seek(offset)
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.digest()
