"""An elementwise function of a normal variable, as its best linear fit and a remainder."""

import tensorflow as tf

from tfsvi._prediction import activated
from tfsvi._prediction.moments.uncertain import Uncertain
from tfsvi.layers._estimators import safe_sqrt


def relu(x: Uncertain) -> Uncertain:
    return _fitted(x, activated.rectified(x.mean, x.variance))


def by_quadrature(function: activated.Function, x: Uncertain) -> Uncertain:
    """On nodes that lie evenly about 0, where a wide normal sees a step in tanh and its like."""
    grid = activated.even_nodes(32)[:, None, None]
    spacing = float(grid[1, 0, 0] - grid[0, 0, 0])
    cells = tf.clip_by_value(-x.mean / safe_sqrt(x.variance), -5.0, 5.0) / spacing
    nodes = grid + spacing * tf.stop_gradient(cells - tf.floor(cells + 0.5))
    return _fitted(x, activated.by_quadrature(function, x.mean, x.variance, nodes))


def _fitted(x: Uncertain, units: activated.Activated) -> Uncertain:
    remainder = tf.nn.relu(units.variance - tf.square(units.slope) * x.variance)
    return x.scaled(units.mean, units.slope, remainder)
