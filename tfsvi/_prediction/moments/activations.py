"""An elementwise function of a normal variable, as its best linear fit and a remainder."""

import tensorflow as tf

from tfsvi._prediction import activated
from tfsvi._prediction.moments.uncertain import Uncertain


def relu(x: Uncertain) -> Uncertain:
    return _fitted(x, activated.rectified(x.mean, x.variance))


def by_quadrature(function: activated.Function, x: Uncertain) -> Uncertain:
    nodes = activated.even_nodes(32)[:, None, None]
    return _fitted(x, activated.by_quadrature(function, x.mean, x.variance, nodes))


def _fitted(x: Uncertain, units: activated.Activated) -> Uncertain:
    remainder = tf.nn.relu(units.variance - tf.square(units.slope) * x.variance)
    return x.scaled(units.mean, units.slope, remainder)
