"""An estimator's training rows."""

from typing import NamedTuple

import numpy as np

from tfsvi._data.identities import identities
from tfsvi._utils.arguments import Array


class Rows(NamedTuple):
    x: Array
    y: Array
    weights: Array
    labels: Array | None = None  # the number of each row's group, if the user gave any

    def take(self, index: Array | slice) -> "Rows":
        return Rows(*(None if each is None else each[index] for each in self))  # type: ignore[arg-type]

    def shuffled(self) -> "Rows":
        """In an order that does not depend on the present one."""
        order = np.lexsort([self.weights, *self._values().T])
        return self.take(np.random.default_rng(0).permutation(order))

    def evened(self) -> "Rows":
        """The same evidence, in a shuffled order and with weights that depend on nothing else.

        So the order of the rows does not matter, and a weight of 2 is exactly a second copy. Equal
        rows are merged, and heavy ones are then split, so that batches weigh about the same.
        """
        values = self._values()
        values = values[order := np.lexsort(values.T)]
        is_same = (values[1:] == values[:-1]) | np.isnan(values[1:]) & np.isnan(values[:-1])
        firsts = np.flatnonzero(np.r_[True, ~is_same.all(axis=1)])
        weights = np.add.reduceat(self.weights[order], firsts)
        copies = np.ceil(weights / max(weights.mean(), 1.0) - 1e-9).clip(1).astype(int)
        index = np.random.default_rng(0).permutation(np.repeat(np.arange(len(firsts)), copies))
        return self.take(order[firsts][index])._replace(weights=(weights / copies)[index])

    def sample(self, most: int) -> "Rows":
        """Up to this many, which count alike."""
        if np.ptp(self.weights) == 0:
            return self.take(slice(most))
        count = min(most, len(self.weights))
        places = (np.arange(count) + 0.5) / count * self.weights.sum()
        return self.take(np.searchsorted(np.cumsum(self.weights), places))

    def groups(self) -> Array:
        """For each row, a number from 0 up that only its copies share."""
        return np.unique(identities([self._values()]), return_inverse=True)[1]

    def distinct(self) -> "Rows":
        """Without copies, so that a heavy row does not pass for many."""
        return self.take(np.unique(self.groups(), return_index=True)[1])

    def split(self, count: int) -> tuple["Rows", "Rows"]:
        """Of shuffled rows, this many distinct ones with their copies merged, and all others.

        The user's groups stay whole.
        """
        if self.labels is not None and np.ptp(self.labels):
            firsts = self.labels[np.sort(np.unique(self.labels, return_index=True)[1])][:-1]
            sizes = np.bincount(self.labels)[firsts]
            is_first = np.isin(self.labels, firsts[np.cumsum(sizes) - sizes < count])
            return self.take(is_first), self.take(~is_first)
        groups, order = self.groups(), np.random.default_rng(0).permutation(len(self.x))
        # A random copy stands for each, or those with many would come first.
        places = np.sort(order[np.unique(groups[order], return_index=True)[1]])[:count]
        merged = self.take(places)._replace(
            weights=np.bincount(groups, self.weights)[groups[places]]
        )
        return merged, self.take(~np.isin(groups, groups[places]))

    def _values(self) -> Array:
        labels = [] if self.labels is None else [self.labels]
        return np.column_stack([self.x, self.y.reshape(len(self.y), -1), *labels])
