"""Early stopping without the stop: a fit that has overfitted ends with its best weights."""

import math
from collections.abc import Callable, Sequence

import keras
import numpy as np

from tfsvi._training.distributed.cluster import Solo
from tfsvi._utils.arguments import Array

_TOLERANCE = 2.0  # in standard errors of the mean of the rows' differences


class BestWeights:
    """The weights of the lowest held-out loss, over a series of fits with the same held-out rows.

    A fit of that series goes on from where training stopped, so that it does not matter how
    training is cut into fits.
    """

    def __init__(self, variables: Sequence[keras.Variable], task: object, cluster: Solo) -> None:
        """`task` is equal for fits whose losses can be compared."""
        self.task, self._variables, self._cluster = task, variables, cluster
        self._losses: Array | None = None
        self._groups = np.zeros(0, int)
        self._best: list[Array] = []
        self._last: list[Array] = []  # where training stopped
        self._left: list[Array] = []  # what the last fit ended with: one of those two
        self._was_worse = False

    def resume(self) -> bool:
        """Goes back to where training stopped, unless something else has set the weights since."""
        is_same = self._left and all(map(np.array_equal, self._left, self._values()))
        if self._cluster.any(not is_same):
            return False
        if self._left is not self._last:
            self._assign(self._last)
        self._left = self._last = []
        return True

    def offer(self, losses: Array, groups: Array) -> None:
        """Takes the held-out rows' losses under the present weights, and their groups."""
        best = math.inf if self._losses is None else self._losses.mean()
        if self._cluster.any(bool(len(losses) and losses.mean() < best)):
            self._losses, self._groups, self._best = losses, groups, self._values()
        self._was_worse = self._is_worse(losses)

    def finish(self, measure: Callable[[], Array], *, is_short: bool) -> bool:
        """Whether it went back. A short fit is measured again only if the last one gives cause."""
        self._left = self._last = self._values()
        if self._best and (self._was_worse or not is_short) and self._is_worse(measure()):
            self._assign(self._best)
            self._left = self._best
        return self._left is self._best

    def _is_worse(self, losses: Array) -> bool:
        """Than the best, by a paired test over the rows."""
        is_worse = False
        if self._losses is not None and len(losses) > 1:
            rise = losses - self._losses
            is_worse = not np.isfinite(rise).all() or (
                rise.mean() > _TOLERANCE * _standard_error(rise, self._groups)
            )
        return self._cluster.any(bool(is_worse))

    def _values(self) -> list[Array]:
        return [np.array(each.numpy()) for each in self._variables]

    def _assign(self, values: list[Array]) -> None:
        for variable, value in zip(self._variables, values, strict=True):
            variable.assign(value)


def _standard_error(values: Array, groups: Array) -> float:
    """Of their mean: the larger of the usual one and the cluster-robust one."""
    count, sums = len(np.unique(groups)), np.bincount(groups, values - values.mean())
    clustered = math.sqrt(sums @ sums * count / max(count - 1, 1)) / len(values)
    return max(values.std(ddof=1) / math.sqrt(len(values)), clustered)
