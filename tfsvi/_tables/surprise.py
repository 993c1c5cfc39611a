"""Makes a regressor unsure enough at a level, or a hole in a column, that `fit` never saw."""

import dataclasses

import numpy as np
import tensorflow as tf

from tfsvi._tables.kinds import Category, Column, Number
from tfsvi._tables.precise import PrecisePredictor
from tfsvi._tables.rows import Rows
from tfsvi._utils.arguments import Array
from tfsvi.layers._base import variational_layers
from tfsvi.model import BayesianModel

_ROWS = 128
_MOST_NUMBERS = 12  # columns that are tried, since each takes a prediction or more
_MARGIN = 1 + 2 * (2 / _ROWS) ** 0.5  # two standard errors of a mean of squares
_FACTORS = np.geomspace(1, 64, 13).tolist()
_FROM_NONE = [0.0, *np.geomspace(1 / 128, 8, 21).tolist()]
_MOST_SHORTFALL = 1.1  # of a variance, with which a normal 90% interval covers 88%


def raise_surprises(model: BayesianModel, rows: Rows) -> None:
    """Raises each column's surprise until the variance pays for not knowing its value.

    What a surprise adds depends on the trained weights, so it is tried on training rows.
    """
    predictor = PrecisePredictor(model)
    if (encoding := predictor.columns.encoding).is_plain:
        return
    columns, spans = list(encoding.columns), encoding.spans
    kernel = variational_layers(model.network)[0].posterior().mean.numpy()
    whole = [at for at, x in enumerate(columns) if isinstance(x, Number) and not x.has_holes]
    strongest = sorted(whole, key=lambda at: -np.linalg.norm(kernel[spans[at]]))[:_MOST_NUMBERS]
    features = rows.sample(_ROWS).features
    known = predictor.predict(features)
    for at, column in enumerate(columns):
        if isinstance(column, Category) or at in strongest:
            unseen = tf.constant([[-1 if isinstance(column, Category) else np.nan]], tf.float64)
            unscaled = np.zeros((1, encoding.width))
            unscaled[:, spans[at]] = np.hstack(column.features(unseen)[0])
            hidden = features.copy()
            hidden[:, spans[at]] = encoding.scaling(tf.constant(unscaled))[:, spans[at]]
            columns[at] = _raised(column, predictor, hidden, known)
    predictor.columns.encoding = dataclasses.replace(encoding, columns=columns)


def _raised(
    column: Column, predictor: PrecisePredictor, hidden: Array, known: dict[str, Array]
) -> Column:
    """`hidden` are features without the column's value, and `known` is the prediction with it."""
    surprises, variance = [x * column.surprise for x in _FACTORS], known["variance"]
    if not column.surprise:  # the rare levels have taught it a mean, so only the noise is in doubt
        surprises, variance = _FROM_NONE, known["aleatoric_variance"]
    for surprise in surprises:
        hidden[:, -1] = surprise
        found = predictor.predict(hidden)
        squared_errors = variance + _MARGIN * (known["mean"] - found["mean"]) ** 2
        if np.mean(squared_errors / (found["variance"] + 1e-30), axis=0).max() <= _MOST_SHORTFALL:
            break
    return dataclasses.replace(column, surprise=surprise)
