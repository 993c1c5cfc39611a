"""`method="moments"`: means and variances pass through the network, with no sampling."""

import functools
import math
from typing import Any, NoReturn

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from tfsvi._network.graph import Call, UnsupportedNetworkError
from tfsvi._prediction.method import Method
from tfsvi._prediction.moments.rules import RULES, dense
from tfsvi._prediction.moments.uncertain import Uncertain, values_at
from tfsvi._prediction.noise import baked_noise
from tfsvi.layers._base import VariationalLayer
from tfsvi.layers._conv import CONVOLUTIONS
from tfsvi.layers._dense import DENSE_LAYERS

_MOST_POINTS = 256  # at which the likelihood is integrated over the outputs' normal
_MOST_CORRELATED_OUTPUTS = 32  # each costs a backward pass, so beyond that sampling is cheaper
# An uncertain 1x1 map is held as a vector, which suits only these.
_BLIND_TO_RANK = (
    *(*CONVOLUTIONS, layers.Activation, layers.ReLU, layers.LeakyReLU, layers.ELU),
    *(layers.Dropout, layers.Identity, layers.Flatten, layers.Reshape),
)


class Moments(Method):
    """Holds an uncertain tensor as a mean plus a linear function of independent noises."""

    def apply(self, call: Call, args: Any, kwargs: Any, features: list[tf.Tensor]) -> Uncertain:
        operation = call.operation
        for symbol in keras.tree.flatten((call.args, call.kwargs)):
            if id(symbol) in self.uncertain and not _takes_as_vector(call, symbol.shape):
                _refuse(operation, "has no rule for uncertain values of this shape")
        args = args or [value for name, value in kwargs.items() if name not in ("mask", "training")]
        if type(operation) in (*DENSE_LAYERS, *CONVOLUTIONS):
            if operation not in self.structure.once_per_row:
                _refuse(operation, "is shared, or takes a sequence or an image")
            posterior, (x,) = self._in_float32[operation], args
            if not isinstance(x, Uncertain) and x.shape.rank > 2:  # a 1x1 map
                x = tf.reshape(x, [-1, posterior.mean_matrix.shape[0]])
            with keras.name_scope(operation.name):  # by which an export's report knows the kernels
                result = dense(operation, x, posterior.mean_matrix, posterior.output_variance)
        elif rule := RULES.get(type(operation)):
            result = rule(operation, *args)
        else:
            _refuse(operation, "is of a kind that has no rule for uncertain values")
        if result is None:
            function = getattr(getattr(operation, "activation", None), "__name__", "linear")
            if function != "linear":
                _refuse(operation, f"has the activation `{function}`, for which there is no rule")
            _refuse(operation, "has an axis, a dtype or an input shape that has no rule")
        return result

    def finish(self, output: Uncertain) -> tf.Tensor:
        """Fixed points that have the output's means and covariance."""
        network, width = self.snapshot.inspector.network, output.mean.shape[-1]
        if any(each.ndim > 2 for each in self.graph.outputs):
            _refuse(network, "outputs a map, not a vector for each row")
        if width > _MOST_CORRELATED_OUTPUTS and not output.has_independent_units:
            limit = f"past {_MOST_CORRELATED_OUTPUTS} only the last layer may be variational"
            _refuse(network, f"has {width} outputs, and {limit}")
        count = _MOST_POINTS if 2 < width <= _MOST_CORRELATED_OUTPUTS else 64
        (points,) = baked_noise(count, [np.ones((1, width))], seed=[0])
        return values_at(output, tf.constant(points))

    def extra_values(self, layer: VariationalLayer) -> int:
        """After the first layer, the means' squares and their transpose."""
        is_first = layer is self.structure.layers[0]
        return 0 if is_first else 2 * math.prod(self.posteriors[layer].mean.shape)

    def copies(self, *, for_summary: bool) -> int:
        return _MOST_POINTS

    @functools.cached_property
    def _in_float32(self) -> dict[VariationalLayer, Any]:
        return {layer: each.frozen(tf.float32) for layer, each in self.posteriors.items()}


def _takes_as_vector(call: Call, input_shape: Any) -> bool:
    positions = (*input_shape[1:-1], *call.outputs[0].shape[1:-1])
    is_point = set(positions) == {1} and type(call.operation) in _BLIND_TO_RANK
    return is_point or len(input_shape) == call.outputs[0].ndim == 2


def _refuse(operation: Any, reason: str) -> NoReturn:
    raise UnsupportedNetworkError(
        f"`method=\"moments\"` cannot handle '{getattr(operation, 'name', 'a nested model')}' "
        f'({type(operation).__name__}), which {reason}. Use `method="local"`.'
    )
