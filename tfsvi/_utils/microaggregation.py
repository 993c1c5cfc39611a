"""Stands for rows by the means of groups, each too large to give one of its rows away."""

import numpy as np
from scipy.cluster import vq

from tfsvi._utils.anonymity import FEWEST_ROWS
from tfsvi._utils.arguments import Array

_CONVERGED = 0.003  # the gain in the mean distance at which k-means stops, for a spread of 1


def group_means(rows: Array, most: int) -> Array:
    """Of up to `most` groups of neighbouring rows. Copies of a row count once."""
    _, firsts = np.unique(rows.round(9), axis=0, return_index=True)
    groups = neighbour_groups(distinct := rows[np.sort(firsts)], most)
    return np.array([distinct[groups == each].mean(axis=0) for each in np.unique(groups)])


def neighbour_groups(rows: Array, most: int) -> Array:
    """Each row's group, by k-means from the first rows.

    Then the smallest is shared out among the others, until each has `FEWEST_ROWS` or one is left.
    """
    if most == 1 or len(rows) < 2 * FEWEST_ROWS:
        return np.zeros(len(rows), int)
    centers, _ = vq.kmeans(rows, rows[:most], thresh=_CONVERGED)
    groups, _ = vq.vq(rows, centers)
    while True:
        found, sizes = np.unique(groups, return_counts=True)
        if sizes.min() >= FEWEST_ROWS:
            return groups
        others, is_moving = np.delete(found, sizes.argmin()), groups == found[sizes.argmin()]
        groups[is_moving] = others[vq.vq(rows[is_moving], centers[others])[0]]
