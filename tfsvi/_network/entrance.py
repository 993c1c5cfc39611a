"""Which of a network's layers can learn inputs in any units, and what the data gives them."""

import functools
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from tfsvi import priors
from tfsvi._compat import private_keras
from tfsvi._network.inspector import Inspector
from tfsvi._network.signature import Signature
from tfsvi._network.structure import outputs_for
from tfsvi._utils.arguments import Array
from tfsvi._utils.numerics import inverse_softplus
from tfsvi.layers._affine import AffineLayer
from tfsvi.layers._base import VariationalLayer, variational_layers
from tfsvi.layers._wrapper import Variational

# By exact type, since a subclass may compute anything.
_PRODUCTS = {layers.Dense, layers.Conv1D, layers.Conv2D, layers.Conv3D}
_RECURRENT = {layers.SimpleRNN, layers.GRU, layers.LSTM}
_SEPARABLE = {layers.SeparableConv1D, layers.SeparableConv2D}
_WRAPPERS = {Variational, layers.TimeDistributed, layers.Bidirectional}


def entering_values(
    inspector: Inspector, signature: Signature, batches: Sequence[Sequence[Array]]
) -> dict[keras.Layer, Array]:
    """For each layer that can learn any units, its unmasked inputs as `[values, columns]`.

    The network runs with NaN for its weights, which marks each column that depends on any, however
    the network is written. Such a column has no units of its own, and is given as zeros.
    """
    twin = inspector.twin().network  # without mixed precision, which raw values may not fit into
    twins = dict(zip(*map(private_keras.all_layers, (inspector.network, twin)), strict=True))
    tables: dict[keras.Layer, list[Array]] = {}

    def noting(layer: keras.Layer, call: Any, *args: Any, **kwargs: Any) -> Any:
        if args and tf.is_tensor(x := args[0]) and tf.executing_eagerly():
            values, mask = np.asarray(x, float), private_keras.get_mask(x)
            table = values.reshape(-1, x.shape[-1]) if mask is None else values[np.asarray(mask)]
            tables.setdefault(layer, []).append(table)
        return call(*args, **kwargs)

    wrappers = [layer for layer in twins if type(layer) in _WRAPPERS]
    wrapped = {part for each in wrappers for part in private_keras.all_layers(each)[1:]}
    for layer, own in twins.items():
        if layer not in wrapped and _learns_any_units(layer):
            own.call = functools.partial(noting, layer, own.call)

    weights = private_keras.learned_variables(inspector.network)
    marked = [(each, tf.fill(each.shape, tf.cast(np.nan, each.dtype))) for each in weights]
    try:
        with keras.StatelessScope(marked):
            for inputs in batches:
                outputs_for(twin, signature, inputs)
    except tf.errors.OpError:  # a layer of the user's has refused the NaN
        return {}
    joined = {layer: np.concatenate(parts) for layer, parts in tables.items()}
    return {layer: np.where(np.isnan(x).any(axis=0), 0, x) for layer, x in joined.items()}


def affine_weights(layer: keras.Layer) -> list[tuple[keras.Variable, keras.Variable]]:
    """The kernel and the bias that meet the inputs of each plain layer in it."""
    parts = [x for x in private_keras.all_layers(layer) if type(x) in _PRODUCTS | _RECURRENT]
    cells = [getattr(each, "cell", each) for each in parts if each.built]
    return [(each.kernel, each.bias) for each in cells if each.bias is not None]


def standardizes_inside(inspector: Inspector, layer: keras.Layer) -> bool:
    """Whether it, or a layer in it, has units that a `Graph` does not list before its call."""
    weights = affine_weights(inspector.network)
    trained_as_if = {id(weights[at][0]) for at in inspector.memory.plain_units}
    is_plain = any(id(kernel) in trained_as_if for kernel, _ in affine_weights(layer))
    return is_plain or any(x.input_units for x in variational_layers(layer) if x is not layer)


def is_untrained(bias: keras.Variable) -> bool:
    """A bias starts as one number throughout, or with ones in an LSTM's forget gate."""
    values = np.unique(bias.numpy())
    return bool(np.isin(values, [0, 1]).all() or (len(values) == 1 < np.size(bias)))


def _learns_any_units(layer: Any) -> bool:
    """Whether it is affine in its inputs and, if it is variational, new and without a set prior."""
    if not (layer.built and layer.trainable):
        return False
    if isinstance(layer, VariationalLayer):
        has_own_prior = layer.has_prior and not isinstance(layer.prior, priors.FanIn)
        is_new = np.allclose(layer.kernel_rho.numpy(), inverse_softplus(layer.init_stddev), 1e-6, 0)
        is_new &= all(is_untrained(x) for x in layer.weights if x.name == "bias")
        if has_own_prior or layer.prior_is_centered or layer.input_units or not is_new:
            return False
    if type(layer) is layers.Bidirectional:
        return all(map(_learns_any_units, (layer.forward_layer, layer.backward_layer)))
    if type(layer) in _WRAPPERS:
        return _learns_any_units(layer.layer)
    is_affine = type(layer) in _PRODUCTS | _RECURRENT | _SEPARABLE or isinstance(layer, AffineLayer)
    # Without a bias, an input's 0 has a meaning.
    return is_affine and layer.use_bias and getattr(layer, "data_format", "") != "channels_first"
