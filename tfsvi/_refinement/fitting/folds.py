"""Which rows of a sample are left out together, and whose left-out errors count."""

from typing import NamedTuple

import numpy as np

from tfsvi._utils.arguments import Array

_MOST_SCORED = 1536
_LARGEST_GROUP = 256  # more rows say little more of a new group, and cost their number cubed


class Folds(NamedTuple):
    """With a value for each row."""

    is_fresh: Array  # the network was not trained on it
    is_validation: Array  # nor may the refinement learn from it
    groups: Array  # equal for rows that must be left out together

    def take(self, index: Array) -> "Folds":
        return Folds(*(each[index] for each in self))

    def renumbered(self) -> "Folds":
        """With the groups counted from 0, in the order of their first rows."""
        _, firsts, numbers = np.unique(self.groups, return_index=True, return_inverse=True)
        return self._replace(groups=np.argsort(np.argsort(firsts))[numbers])

    def thinned(self) -> Array:
        """The numbers of the rows that are left once the largest groups are cut down."""
        order = np.random.default_rng(0).permutation(len(self.groups))
        order = order[np.argsort(self.groups[order], kind="stable")]
        places = np.arange(len(order)) - np.searchsorted(self.groups[order], self.groups[order])
        return np.sort(order[places < _LARGEST_GROUP])

    def is_scored(self) -> Array:
        """Whether each row's left-out error is found: whole groups, those with fresh rows first."""
        _, numbers, sizes = np.unique(self.groups, return_inverse=True, return_counts=True)
        order = np.random.default_rng(0).permutation(len(sizes))
        order = order[np.argsort(np.bincount(numbers, self.is_fresh)[order] == 0, kind="stable")]
        return np.isin(numbers, order[np.cumsum(sizes[order]) - sizes[order] < _MOST_SCORED])

    def effective_weights(self, weights: Array) -> Array:
        """These `[rows, n]`, scaled to sum to Kish's effective number of rows, (Σw)² / Σw².

        So large or uneven weights do not pass for more evidence. Trained rows count only for a
        target that no fresh row has.
        """
        weights = weights * (self.is_fresh[:, None] | ~weights[self.is_fresh].any(axis=0))
        return weights * weights.sum(axis=0) / (np.sum(weights**2, axis=0) + 1e-30)
