"""The sampler's Gumbel noise, for compiled code on the host. `sampler.py` has the same in torch."""

import numpy as np

from lookup.jit import kernel
from lookup.runners.sampler import MIXERS


@kernel
def position_key(seed: int, position: int) -> tuple[np.int32, np.int32]:
    """SplitMix64's output number `position`. It depends on nothing else, so no draft can change a seeded answer."""
    bits = np.uint64(seed) + np.uint64(position) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    bits ^= bits >> np.uint64(31)
    return np.int32(bits), np.int32(bits >> np.uint64(32))


@kernel
def uniform_noise(salt: np.int32, key_low: np.int32, key_high: np.int32) -> np.float32:
    """Strictly between 0 and 1, for the token with this salt."""
    bits = np.int32((salt ^ key_low) * MIXERS[0])
    bits = np.int32(((bits ^ bits >> 15) + key_high) * MIXERS[1])
    bits = np.int32((bits ^ bits >> 14) * MIXERS[2] & 2**31 - 1)
    return min((np.float32(bits) + np.float32(0.5)) * np.float32(2.0**-31), np.float32(1 - 2.0**-24))


@kernel
def gumbel_noise(salt: np.int32, key_low: np.int32, key_high: np.int32) -> float:
    return float(-np.log(-np.log1p(-uniform_noise(salt, key_low, key_high))))
