"""Takes a batch through a network's graph: as it is up to the first variational layer, then as
means and variances."""

import inspect
from collections.abc import Callable
from typing import Any, NoReturn

import keras
import numpy as np
import tensorflow as tf

from tfsvi import _private_keras
from tfsvi._network.survey import UnsupportedNetworkError, single_output
from tfsvi._prediction.baked_noise import baked_noise
from tfsvi._prediction.moments.points import CONVOLUTIONS, takes_as_vector
from tfsvi._prediction.moments.rules import RULES, VARIATIONAL_DENSE, dense
from tfsvi._prediction.moments.uncertain import Uncertain, values_at
from tfsvi.layers._base import VariationalLayer, variational_layers

MOST_POINTS = 256  # at which the likelihood is integrated over the outputs' normal
_MOST_CORRELATED_OUTPUTS = 32  # each costs a backward pass, so beyond that sampling is cheaper

# A layer's kernel means and variances, or None if a row meets that kernel more than once.
Posteriors = Callable[[VariationalLayer], list[tf.Tensor] | None]


def outputs_by_moments(network: keras.Layer, inputs: Any, posteriors: Posteriors) -> tf.Tensor:
    """Fixed points, `[points, batch, width]`, with the outputs' means and covariance."""
    output = single_output(_call(network, (inputs,), {}, posteriors))
    if (graph := _private_keras.graph_of(network)) and graph.outputs[0].ndim > 2:
        _refuse(network, "outputs a map, not a vector for each row")
    width = output.mean.shape[-1]
    if width > _MOST_CORRELATED_OUTPUTS and not output.has_independent_units:
        limit = f"past {_MOST_CORRELATED_OUTPUTS} only the last layer may be variational"
        _refuse(network, f"has {width} outputs, and {limit}")
    count = MOST_POINTS if 2 < width <= _MOST_CORRELATED_OUTPUTS else 64
    (points,) = baked_noise(count, [np.ones((1, width))], seed=[0])
    return values_at(output, tf.constant(points))


def _call(operation: Any, args: Any, kwargs: dict[str, Any], posteriors: Posteriors) -> Any:
    is_random = isinstance(operation, keras.Layer) and bool(variational_layers(operation))
    if not is_random and not any(map(_is_uncertain, keras.tree.flatten((args, kwargs)))):
        if "training" in inspect.signature(operation.call).parameters:
            kwargs = {**kwargs, "training": False}
        return operation(*args, **kwargs)
    args = args or [value for name, value in kwargs.items() if name not in ("mask", "training")]
    if graph := _private_keras.graph_of(operation):
        return _walk(graph, args[0], posteriors)
    if type(operation) in (*VARIATIONAL_DENSE, *CONVOLUTIONS):
        if not (posterior := posteriors(operation)):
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
        _refuse(operation, "has an activation, an axis, a dtype or an input shape that has no rule")
    return result


def _walk(graph: keras.Model, inputs: Any, posteriors: Posteriors) -> Any:
    tensors = keras.tree.flatten(inputs)
    if not any(map(_is_uncertain, tensors)):
        tensors = _private_keras.flat_inputs(graph, inputs)
    values = dict(zip(map(id, graph.inputs), tensors, strict=True))
    for node in _private_keras.calls_in_order(graph):
        args, kwargs = keras.tree.map_structure(
            lambda leaf: values[id(leaf)] if isinstance(leaf, keras.KerasTensor) else leaf,
            (node.args, node.kwargs),
        )
        leaves = keras.tree.flatten((node.args, node.kwargs))
        for leaf in (each for each in leaves if _is_uncertain(values.get(id(each)))):
            is_nested = _private_keras.graph_of(node.operation)
            if not (
                is_nested or takes_as_vector(node.operation, leaf.shape, node.outputs[0].shape)
            ):
                _refuse(node.operation, "has no rule for uncertain values of this shape")
        outputs = keras.tree.flatten(_call(node.operation, args, kwargs, posteriors))
        values.update(zip(map(id, node.outputs), outputs, strict=True))
    return [values[id(key)] for key in graph.outputs]


def _is_uncertain(value: Any) -> bool:
    return isinstance(value, Uncertain)


def _refuse(operation: Any, reason: str) -> NoReturn:
    raise UnsupportedNetworkError(
        f"`method=\"moments\"` cannot handle '{operation.name}' ({type(operation).__name__}), "
        f'which {reason}. Use `method="local"`.'
    )
