"""`method="moments"`: means and variances pass through the network, with no sampling."""

import functools
import math
from typing import Any, NoReturn

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from tfsvi._network.graph import Call, UnsupportedNetworkError
from tfsvi._prediction.method import Method, Sampling
from tfsvi._prediction.moments import activations
from tfsvi._prediction.moments.rules import RULES, Value, dense
from tfsvi._prediction.moments.uncertain import Uncertain
from tfsvi._prediction.noise import baked_noise
from tfsvi._utils.numerics import constant
from tfsvi.layers._base import VariationalLayer
from tfsvi.layers._conv import CONVOLUTIONS
from tfsvi.layers._dense import DENSE_LAYERS
from tfsvi.posteriors import MeanField

FIXED_POINTS = Sampling(64, [0], balanced=True)  # in place of the predictor's samples and seed
MOST_CORRELATED_OUTPUTS = 32  # each costs a backward pass, so beyond that sampling is cheaper
_MOST_POINTS = 256
_RELU_TEMPORARIES = 4  # alive at once in `rectified`
_OPTIONS = "mask", "training", "is_standardized"  # of a call, which no rule takes
_VARIATIONAL = *DENSE_LAYERS, *CONVOLUTIONS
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
        args = args or [value for name, value in kwargs.items() if name not in _OPTIONS]
        if type(operation) in _VARIATIONAL:
            result = self._variational(operation, *args)
        elif type(operation) in RULES:
            result = RULES[type(operation)](operation, *args)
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
        if width > MOST_CORRELATED_OUTPUTS and not output.has_independent_units:
            limit = f"past {MOST_CORRELATED_OUTPUTS} only the last layer may be variational"
            _refuse(network, f"has {width} outputs, and {limit}")
        (points,) = baked_noise(self.points(width), [np.ones((1, width))], FIXED_POINTS.seed)
        return output.joint_values(constant(points, output.mean.dtype))

    def points(self, width: int) -> int:
        """At how many the likelihood is integrated over the normal of so many outputs."""
        return _MOST_POINTS if 2 < width <= MOST_CORRELATED_OUTPUTS else FIXED_POINTS.samples

    def extra_values(self, layer: VariationalLayer) -> int:
        """After the first layer, the means' squares and their transpose."""
        is_first = layer is self.structure.layers[0]
        return 0 if is_first else 2 * math.prod(self.posteriors[layer].mean.shape)

    def copies(self, *, for_summary: bool) -> int:
        """A unit holds its quadrature's nodes or the outputs' slopes, and an output its points."""
        widths = [head.output_shape[-1] or 1 for head in self.heads]
        slopes = min(max(widths), MOST_CORRELATED_OUTPUTS)
        points = sum(self.points(width) * width for width in widths) / self.structure.values_per_row
        nodes = activations.NODES if self.needs_quadrature else _RELU_TEMPORARIES
        return max(nodes, slopes, math.ceil(points))

    @functools.cached_property
    def needs_quadrature(self) -> bool:
        """Whether any uncertain value meets an activation that has no closed form."""
        functions = map(activation_in, filter(self.is_uncertain, self.graph.calls))
        return any(each not in (None, keras.activations.relu) for each in functions)

    def _variational(self, layer: VariationalLayer, x: Value) -> Uncertain | None:
        if layer not in self.structure.once_per_row:
            _refuse(layer, "is shared, or takes a sequence or an image")
        posterior = self._in_one_dtype[layer]
        if not isinstance(x, Uncertain) and x.shape.rank > 2:  # a 1x1 map
            x = tf.reshape(x, [-1, posterior.mean_matrix.shape[0]])
        with keras.name_scope(layer.name):  # by which an export's report knows the kernels
            return dense(layer, x, posterior.mean_matrix, posterior.output_variance)

    @functools.cached_property
    def _in_one_dtype(self) -> dict[VariationalLayer, MeanField]:
        """The posteriors in float32, unless they are all in float64."""
        dtypes = {each.mean.dtype for each in self.posteriors.values()}
        if dtypes in ({tf.float32}, {tf.float64}):
            return self.posteriors
        return {layer: each.frozen(tf.float32) for layer, each in self.posteriors.items()}


def activation_in(call: Call) -> activations.Function | None:
    """The function with which a call ends, unless that is linear."""
    if type(call.operation) not in (*_VARIATIONAL, layers.Dense, *activations.LAYERS):
        return None
    function = activations.function_of(call.operation)
    return None if function is keras.activations.linear else function


def _takes_as_vector(call: Call, input_shape: Any) -> bool:
    positions = (*input_shape[1:-1], *call.outputs[0].shape[1:-1])
    is_point = set(positions) == {1} and type(call.operation) in _BLIND_TO_RANK
    return is_point or len(input_shape) == call.outputs[0].ndim == 2


def _refuse(operation: Any, reason: str) -> NoReturn:
    raise UnsupportedNetworkError(
        f"`method=\"moments\"` cannot handle '{getattr(operation, 'name', 'a nested model')}' "
        f'({type(operation).__name__}), which {reason}. Use `method="local"`.'
    )
