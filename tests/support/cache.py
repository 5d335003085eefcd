"""Keeps the tests' compiled kernels and bigram tables in the checkout, for the servers that they start too.

It is a plugin, because it must run before `lookup` is imported. Only downloaded models are in the user's own cache.
"""

import os
from pathlib import Path

from huggingface_hub.constants import HF_HOME

CACHE = Path(__file__).parents[2] / ".test_cache"

os.environ |= {"HF_HOME": HF_HOME, "XDG_CACHE_HOME": str(CACHE), "TRITON_CACHE_DIR": str(CACHE / "triton")}
