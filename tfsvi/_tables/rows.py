"""A table's training rows, in a form that their order and their repetition do not change."""

from typing import NamedTuple

import numpy as np

from tfsvi._utils.arguments import Array


class Rows(NamedTuple):
    features: Array
    y: Array
    weights: Array
    groups: Array | None = None  # a hash of each row's group, if the user gave any

    def take(self, index: Array | slice) -> "Rows":
        groups = None if self.groups is None else self.groups[index]
        return Rows(self.features[index], self.y[index], self.weights[index], groups)

    def sample(self, most: int) -> "Rows":
        """Up to this many of the evened rows, which count alike."""
        if np.ptp(self.weights) == 0:
            return self.take(slice(most))
        count = min(most, len(self.weights))
        places = (np.arange(count) + 0.5) / count * self.weights.sum()
        return self.take(np.searchsorted(np.cumsum(self.weights), places))


def evened(values: Array, weights: Array) -> tuple[Array, Array]:
    """Indices and weights of the same evidence, shuffled. A weight of 2 is exactly a second copy.

    Equal rows are merged, and heavy ones are then split, so that batches weigh about the same.
    """
    distinct, totals = merged(values, weights)
    copies = np.ceil(totals / max(totals.mean(), 1.0) - 1e-9).clip(1).astype(int)
    order = np.random.default_rng(0).permutation(np.repeat(np.arange(len(totals)), copies))
    return distinct[order], (totals / copies)[order]


def merged(values: Array, weights: Array) -> tuple[Array, Array]:
    """The index of each distinct row, in sorted order, and the total weight of its copies."""
    ordered = values[order := np.lexsort(values.T)]
    is_equal = (ordered[1:] == ordered[:-1]) | np.isnan(ordered[1:]) & np.isnan(ordered[:-1])
    firsts = np.flatnonzero(np.r_[True, ~is_equal.all(axis=1)])
    return order[firsts], np.add.reduceat(weights[order], firsts)
