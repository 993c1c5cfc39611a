"""Shapley values by sampled orders of the columns, each also taken backwards.

A background row becomes the row to explain one column at a time, and each column is credited with
the change that it makes (Štrumbelj and Kononenko, 2014). The changes sum to the whole difference.
An order and its reverse together are exact for any function whose columns interact only in pairs.
Each pair of orders has one background row, where SHAP's `PermutationExplainer` would try them all.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from tfsvi._utils.arguments import Array

_VALUES_AT_ONCE = 2**22
_ROWS_FOR_EACH_ORDER = 25  # of a large background, from which that order's is chosen


def shapley_values(
    function: Callable[[list[Array]], Array],
    rows: Sequence[Array],
    background: Sequence[Array],
    orders: int,
    random: np.random.Generator,
) -> tuple[Array, Array]:
    """The values, `[rows, columns, outputs]`, and the mean answer that they start from.

    `function` gives `[rows, outputs]` for an array of each input, whose values are the columns.
    Up to `orders` background rows count, all equally. Every row gets the same orders.
    """
    shapes = [each.shape[1:] for each in rows]
    ends = np.cumsum([math.prod(shape) for shape in shapes])
    width = int(ends[-1])
    pool = random.permutation(len(background[0]))[: orders * _ROWS_FOR_EACH_ORDER]
    if len(pool) <= orders:
        chosen = np.tile(pool, math.ceil(orders / len(pool)))
    else:  # one from each stratum of the answers, so that their mean is nearly the whole's
        pool = pool[np.argsort(function([each[pool] for each in background])[:, 0], stable=True)]
        chosen = pool[((np.arange(orders) + 0.5) * len(pool) / orders).astype(int)]
    turns = random.permuted(np.tile(np.arange(width), (len(chosen), 1)), axis=1)
    turns = np.concatenate([turns, width - 1 - turns])  # at which each column changes
    starts = [np.concatenate([each[chosen]] * 2) for each in background]

    def along(row: int, paths: Array) -> Array:
        """The answers before and after each change, `[paths, columns + 1, outputs]`."""
        is_changed = turns[paths, None, :] < np.arange(width + 1)[:, None]
        parts = zip(np.split(is_changed, ends[:-1], -1), shapes, rows, starts, strict=True)
        mixed = [
            np.where(mask.reshape(-1, width + 1, *shape), own[row], start[paths, None])
            for mask, shape, own, start in parts
        ]
        answers = function([each.reshape(-1, *each.shape[2:]) for each in mixed])
        return answers.reshape(len(paths), width + 1, -1)

    blocks = np.array_split(range(len(turns)), math.ceil(turns.size * width / _VALUES_AT_ONCE))
    values = []
    for row in range(len(rows[0])):
        answers = np.concatenate([along(row, paths) for paths in blocks])
        changes = np.take_along_axis(np.diff(answers, axis=1), turns[..., None], axis=1)
        values.append(changes.mean(axis=0))
    return np.array(values), answers[:, 0].mean(axis=0)
