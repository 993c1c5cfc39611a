"""Takes a batch through a network's graph: as it is up to the first variational layer, then as
means and variances."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import keras
import numpy as np
import tensorflow as tf

from tfsvi._network.graph import Call, Graph, UnsupportedNetworkError, run
from tfsvi._prediction.baked_noise import baked_noise
from tfsvi._prediction.folding import is_random
from tfsvi._prediction.moments.points import CONVOLUTIONS, takes_as_vector
from tfsvi._prediction.moments.rules import RULES, VARIATIONAL_DENSE, dense
from tfsvi._prediction.moments.uncertain import Uncertain, values_at
from tfsvi.layers._base import VariationalLayer

MOST_POINTS = 256  # at which the likelihood is integrated over the outputs' normal
_MOST_CORRELATED_OUTPUTS = 32  # each costs a backward pass, so beyond that sampling is cheaper

# A layer's kernel means and variances, or None if a row meets that kernel more than once.
Posteriors = Callable[[VariationalLayer, Any], list[tf.Tensor] | None]


def outputs_by_moments(graph: Graph, inputs: Any, posteriors: Posteriors) -> tf.Tensor:
    """Fixed points, `[points, batch, width]`, with the outputs' means and covariance."""
    (output,) = graph.walk(inputs, functools.partial(_visit, posteriors))
    network = graph.calls[-1].operation
    if graph.outputs[0].ndim > 2:
        _refuse(network, "outputs a map, not a vector for each row")
    width = output.mean.shape[-1]
    if width > _MOST_CORRELATED_OUTPUTS and not output.has_independent_units:
        limit = f"past {_MOST_CORRELATED_OUTPUTS} only the last layer may be variational"
        _refuse(network, f"has {width} outputs, and {limit}")
    count = MOST_POINTS if 2 < width <= _MOST_CORRELATED_OUTPUTS else 64
    (points,) = baked_noise(count, [np.ones((1, width))], seed=[0])
    return values_at(output, tf.constant(points))


def _visit(posteriors: Posteriors, call: Call, args: Any, kwargs: dict[str, Any]) -> Any:
    operation = call.operation
    pairs = zip(*map(keras.tree.flatten, [(call.args, call.kwargs), (args, kwargs)]), strict=True)
    shapes = [symbol.shape for symbol, value in pairs if _is_uncertain(value)]
    if not (shapes or is_random(call)):
        return run(call, args, kwargs)
    if not all(takes_as_vector(operation, shape, call.outputs[0].shape) for shape in shapes):
        _refuse(operation, "has no rule for uncertain values of this shape")
    args = args or [value for name, value in kwargs.items() if name not in ("mask", "training")]
    if type(operation) in (*VARIATIONAL_DENSE, *CONVOLUTIONS):
        if not (posterior := posteriors(operation, args[0])):
            _refuse(operation, "is shared, or takes a sequence or an image")
        if not _is_uncertain(args[0]) and args[0].shape.rank > 2:  # a 1x1 map
            args = [tf.reshape(args[0], [-1, posterior[0].shape[0]])]
        with keras.name_scope(operation.name):  # by which an export's report knows the kernels
            result = dense(operation, args[0], *posterior)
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


def _is_uncertain(value: Any) -> bool:
    return isinstance(value, Uncertain)


def _refuse(operation: Any, reason: str) -> NoReturn:
    raise UnsupportedNetworkError(
        f"`method=\"moments\"` cannot handle '{getattr(operation, 'name', 'a nested model')}' "
        f'({type(operation).__name__}), which {reason}. Use `method="local"`.'
    )
