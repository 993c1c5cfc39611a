"""Makes a regressor unsure enough at a level that `fit` never saw."""

import dataclasses

import numpy as np
import tensorflow as tf

from tfsvi._columns.kinds import Category
from tfsvi._tables.fitted import Fitted
from tfsvi._tables.rows import Rows
from tfsvi._utils.arguments import Array

_ROWS = 128
_MARGIN = 1 + 2 * (2 / _ROWS) ** 0.5  # two standard errors of a mean of squares
_FACTORS = np.geomspace(1, 16, 9).tolist()
_FROM_NONE = [0.0, *np.geomspace(1 / 128, 2, 17).tolist()]
_MOST_SHORTFALL = 1.1  # of a variance, with which a normal 90% interval covers 88%


def with_enough_surprise(fitted: Fitted, rows: Rows) -> Fitted:
    """Raises each category's surprise until the variance pays for not knowing the level.

    What a surprise adds depends on the trained weights, so it is tried on training rows.
    """
    if not (fitted.table and any(isinstance(each, Category) for each in fitted.table.columns)):
        return fitted
    known = fitted.outputs(x := rows.sample(_ROWS).x)
    columns = [
        _raised(each, span, fitted, x, known) if isinstance(each, Category) else each
        for each, span in zip(fitted.table.columns, fitted.table.spans, strict=True)
    ]
    return fitted.changed(table=fitted.table._replace(columns=columns))


def _raised(
    column: Category, span: slice, fitted: Fitted, x: Array, known: dict[str, Array]
) -> Category:
    """`known` is the prediction for `x`, with each row's own level."""
    hidden, unseen = x.copy(), tf.constant([[-1.0]], tf.float64)
    hidden[:, span] = np.hstack(column.features(unseen)[0])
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
