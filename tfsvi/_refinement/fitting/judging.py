"""Which rows of a sample teach the process, and which judge it and the network."""

from typing import NamedTuple

import numpy as np

from tfsvi._utils.arguments import Array

_MOST_JUDGES = 1536
_LARGEST_GROUP = 256  # more rows say little more of a new group, and cost their number cubed


class Roles(NamedTuple):
    """With a value for each row."""

    is_fresh: Array  # the network was not trained on it
    is_validation: Array  # nor may the process be
    groups: Array  # equal for rows that must be left out together

    def take(self, index: Array) -> "Roles":
        return Roles(*(each[index] for each in self))

    def within_limits(self) -> Array:
        """The numbers of the rows that are left once the largest groups are thinned."""
        order = np.random.default_rng(0).permutation(len(self.groups))
        order = order[np.argsort(self.groups[order], kind="stable")]
        places = np.arange(len(order)) - np.searchsorted(self.groups[order], self.groups[order])
        return np.sort(order[places < _LARGEST_GROUP])

    def judges(self) -> Array:
        """Whether each is one: whole groups, and those with fresh rows first."""
        _, numbers, sizes = np.unique(self.groups, return_inverse=True, return_counts=True)
        order = np.random.default_rng(0).permutation(len(sizes))
        order = order[np.argsort(np.bincount(numbers, self.is_fresh)[order] == 0, kind="stable")]
        return np.isin(numbers, order[np.cumsum(sizes[order]) - sizes[order] < _MOST_JUDGES])

    def votes(self, weights: Array) -> Array:
        """Of judges with these weights, `[judges, n]`, which count as Kish's effective rows.

        Trained rows vote only on a target that no fresh row has.
        """
        weights = weights * (self.is_fresh[:, None] | ~weights[self.is_fresh].any(axis=0))
        return weights * weights.sum(axis=0) / (np.sum(weights**2, axis=0) + 1e-30)
