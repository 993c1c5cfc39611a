"""A layer's values as a few coordinates of about unit size."""

import dataclasses

import numpy as np
import tensorflow as tf

from tfsvi._utils.anonymity import FEWEST_ROWS
from tfsvi._utils.arguments import Array
from tfsvi._utils.numerics import constant, limited, standardized

_TAIL = 0.005  # of the rows at each end of a column, which do not count toward its spread
_ROWS_PER_AXIS = 2 * FEWEST_ROWS  # so that the axes do not span the rows


@dataclasses.dataclass(frozen=True, eq=False)
class Scaler:
    """Standardises columns, and limits them, so that one absurd value counts as a large one."""

    center: Array
    factors: Array
    limit: float

    @classmethod
    def of(cls, rows: Array, limit: float, least_spread: Array | float = 0.0) -> "Scaler":
        """By the winsorised mean and spread, in which no few rows show."""
        tail = min(max(_TAIL, FEWEST_ROWS / len(rows)), 0.25)
        rows = np.clip(rows, *np.quantile(rows.astype(float), [tail, 1 - tail], axis=0))
        center = rows.mean(axis=0)
        least_spread = np.maximum(least_spread, 1e-5 * np.abs(center) + 1e-6)  # for rounding
        return cls(center, 1 / np.maximum(rows.std(axis=0), least_spread), limit)

    def __call__(self, rows: tf.Tensor) -> tf.Tensor:
        center, factors = (constant(each, tf.float32) for each in (self.center, self.factors))
        return limited(standardized(rows, center, factors), -self.limit, self.limit)


def principal_axes(columns: Array, count: int) -> tuple[Array, Array]:
    """Up to `count` along which centred rows vary, `[width, axes]`, and the spread along each."""
    variances, axes = np.linalg.eigh(np.cov(columns.T.astype(float)).reshape(columns.shape[1], -1))
    count = min(count, len(columns) // _ROWS_PER_AXIS, np.sum(variances > 1e-6 * variances[-1]))
    return axes[:, ::-1][:, :count], np.sqrt(variances[::-1][:count])


@dataclasses.dataclass(frozen=True, eq=False)
class Features:
    """Two constants, and then the hidden layer's principal components, of total variance 1."""

    scaler: Scaler
    axes: Array  # `[width, features]`, whose first two are 0

    @classmethod
    def of(cls, hidden: Array, slopes: int) -> "Features":
        """Each component's variance is in proportion to its spread, so that small ones count."""
        # A unit that seldom fires would look important at a spread of 1.
        scaler = Scaler.of(hidden, limit=6.0, least_spread=np.median(hidden.std(axis=0)))
        axes, spreads = principal_axes(scaler(hidden).numpy(), slopes)
        return cls(scaler, np.pad(axes / np.sqrt(spreads * spreads.sum()), [(0, 0), (2, 0)]))

    @property
    def count(self) -> int:
        return int(self.axes.shape[1])

    def __call__(self, hidden: tf.Tensor) -> tf.Tensor:
        components = tf.matmul(self.scaler(hidden), constant(self.axes, tf.float32), name="online")
        return components + constant(np.arange(self.count) < 2, tf.float32)
