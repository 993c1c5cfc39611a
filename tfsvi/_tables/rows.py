"""A table's training rows, in a form that their order and their repetition do not change."""

from typing import NamedTuple

import numpy as np

from tfsvi._data.identities import Copies, identities
from tfsvi._utils.arguments import Array


class Rows(NamedTuple):
    features: Array
    y: Array
    weights: Array
    groups: Array | None = None  # a hash of each row's group, if the user gave any
    noise_stddev: Array | None = None  # in the shape of `y`

    def take(self, index: Array | slice) -> "Rows":
        return Rows._make(None if each is None else each[index] for each in self)

    def sample(self, most: int) -> "Rows":
        """Up to this many of the evened rows, which count alike."""
        if np.ptp(self.weights) == 0:
            return self.take(slice(most))
        count = min(most, len(self.weights))
        places = (np.arange(count) + 0.5) / count * self.weights.sum()
        return self.take(np.searchsorted(np.cumsum(self.weights), places))


def evened(x: Array, y: Array, weights: Array) -> tuple[Array, Array]:
    """Indices and weights of the same evidence, shuffled. A weight of 2 is exactly a second copy.

    Equal rows are merged, and heavy ones are then split, so that batches weigh about the same.
    """
    distinct, totals = merged(x, y, weights)
    copies = np.ceil(totals / max(totals.mean(), 1.0) - 1e-9).clip(1).astype(int)
    order = np.random.default_rng(0).permutation(np.repeat(np.arange(len(totals)), copies))
    return distinct[order], (totals / copies)[order]


def merged(x: Array, y: Array, weights: Array) -> tuple[Array, Array]:
    """The index of each distinct row, in `canonical_order`, and the total weight of its copies."""
    copies = Copies(identities([_bits(x), _bits(y)]))
    order = canonical_order(x[copies.firsts], y[copies.firsts])
    return copies.firsts[order], np.bincount(copies.numbers, weights)[order]


def canonical_order(x: Array, y: Array) -> Array:
    """One that depends neither on the present order nor on the units of `y`."""
    return np.lexsort([*y.reshape(len(y), -1).T, identities([_bits(x)])])


def _bits(values: Array) -> Array:
    """Which `identities` tells apart beyond the digits of float32."""
    plain = np.where(np.isnan(values), np.nan, values + 0.0)
    return np.ascontiguousarray(plain, np.float64).reshape(len(values), -1).view(np.int32)
