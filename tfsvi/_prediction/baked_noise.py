"""The noise that a predictor draws once, and that its exports hold as constants."""

import numpy as np

from tfsvi._arguments import Array


def baked_noise(samples: int, shape: tuple[int, ...], seed: list[int], *, balanced: bool) -> Array:
    """Standard normal values, `[samples, *shape]`."""
    noise = np.random.default_rng(seed).standard_normal((samples, *shape), np.float32)
    if balanced and samples > 1:
        noise -= noise.mean(axis=0)
        noise /= np.maximum(noise.std(axis=0), 1e-12)
    return noise
