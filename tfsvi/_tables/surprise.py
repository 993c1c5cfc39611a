"""Makes a regressor unsure enough at a level, or a hole in a column, that `fit` never saw."""

import dataclasses

import numpy as np
import tensorflow as tf

from tfsvi._tables.fitted import Fitted
from tfsvi._tables.kinds import Category, Number
from tfsvi._tables.rows import Rows
from tfsvi._utils.arguments import Array

_ROWS = 128
_MOST_NUMBERS = 12  # columns that are tried, since each takes a prediction or more
_MARGIN = 1 + 2 * (2 / _ROWS) ** 0.5  # two standard errors of a mean of squares
_FACTORS = np.geomspace(1, 16, 9).tolist()
_FROM_NONE = [0.0, *np.geomspace(1 / 128, 2, 17).tolist()]
_MOST_SHORTFALL = 1.1  # of a variance, with which a normal 90% interval covers 88%


def with_enough_surprise(fitted: Fitted, rows: Rows) -> Fitted:
    """Raises each column's surprise until the variance pays for not knowing its value.

    What a surprise adds depends on the trained weights, so it is tried on training rows.
    """
    if not fitted.table:
        return fitted
    columns, spans, kernel = list(fitted.table.columns), fitted.table.spans, fitted.weights[0][0]
    whole = [at for at, x in enumerate(columns) if isinstance(x, Number) and not x.has_holes]
    strongest = sorted(whole, key=lambda at: -np.linalg.norm(kernel[spans[at]]))[:_MOST_NUMBERS]
    known = fitted.outputs(x := rows.sample(_ROWS).x)
    for at, column in enumerate(columns):
        if isinstance(column, Category) or at in strongest:
            columns[at] = _raised(column, spans[at], fitted, x, known)
    return fitted.changed(table=fitted.table._replace(columns=columns))


def _raised(
    column: Category | Number, span: slice, fitted: Fitted, x: Array, known: dict[str, Array]
) -> Category | Number:
    """`known` is the prediction for `x`, with each row's own value."""
    hidden, unseen = x.copy(), -1.0 if isinstance(column, Category) else np.nan
    hidden[:, span] = np.hstack(column.features(tf.constant([[unseen]], tf.float64))[0])
    surprises, variance = [x * column.surprise for x in _FACTORS], known["variance"]
    if not column.surprise:  # the rare levels have taught it a mean, so only the noise is in doubt
        surprises, variance = _FROM_NONE, known["aleatoric_variance"]
    for surprise in surprises:
        hidden[:, -1] = surprise
        found = fitted.outputs(hidden)
        squared_errors = variance + _MARGIN * (known["mean"] - found["mean"]) ** 2
        if np.mean(squared_errors / (found["variance"] + 1e-30), axis=0).max() <= _MOST_SHORTFALL:
            break
    return dataclasses.replace(column, surprise=surprise)
