"""Which of a network's inputs can be standardised without changing what the network means."""

import collections
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from tfsvi import priors
from tfsvi._compat import private_keras
from tfsvi._compat.twin import twins_of
from tfsvi._network.signature import Signature
from tfsvi._network.structure import apply_mean_kernel
from tfsvi._utils.numerics import inverse_softplus
from tfsvi.layers._affine import AffineLayer
from tfsvi.layers._base import VariationalLayer
from tfsvi.layers._sampling import sampling
from tfsvi.layers._wrapper import Variational

# By exact type, since a subclass may compute anything.
_AFFINE = {layers.Dense, layers.Conv1D, layers.Conv2D, layers.Conv3D}
_AFFINE |= {layers.SeparableConv1D, layers.SeparableConv2D}
_AFFINE |= {layers.SimpleRNN, layers.GRU, layers.LSTM}
_DROPS = {layers.Dropout, layers.SpatialDropout1D, layers.SpatialDropout2D, layers.RandomFlip}
_MOVES_VALUES = {"Identity", "EnsureShape", "Cast", "Reshape", "Squeeze", "ExpandDims", "Transpose"}
_MOVES_VALUES |= {"ConcatV2", "Pack", "Unpack", "Split", "SplitV", "StridedSlice", "GatherV2"}
_MOVES_VALUES |= {"AvgPool", "MaxPool"}


def free_inputs(network: keras.Layer, signature: Signature) -> set[int]:
    """The indices of those whose values reach nothing but new layers that can learn any units."""
    if not isinstance(network, keras.Model) or "call" in vars(network):
        return set()
    return set.intersection(*(_free_inputs(network, signature, mode) for mode in (False, True)))


def _free_inputs(network: keras.Layer, signature: Signature, training: bool) -> set[int]:
    """Traces a twin, so it also sees what a subclassed model does between its layers."""
    twins, outputs = twins_of(network), list[tf.Operation]()
    uses: dict[Any, list[tf.Operation]] = collections.defaultdict(list)

    def marking(call: Any) -> Any:
        def marked(x: tf.Tensor, *args: Any, **kwargs: Any) -> Any:
            uses[call].append((x := tf.identity(x)).op)
            return call(x, *args, **kwargs)

        return marked

    for layer, twin in twins.items():
        if type(layer) in _DROPS:
            vars(twin)["call"] = lambda x, *_, **__: x
        elif _learns_any_units(layer):
            vars(twin)["call"] = marking(twin.call)
    for layer in filter(_is_refusing_wrapper, twins):
        for part in private_keras.all_layers(layer)[1:]:
            vars(twins[part]).pop("call", None)

    def trace(*inputs: tf.Tensor) -> None:
        result = twins[network](signature.pack(inputs), training=training)
        outputs.extend(each.op for each in keras.tree.flatten(result))

    with keras.StatelessScope(), sampling(apply_mean_kernel):
        graph = tf.function(trace, autograph=False).get_concrete_function(*signature.specs).graph
    # A layer that is called twice needs the same units in both calls.
    entrances = {ops[0] for ops in uses.values() if len(ops) == 1}
    inputs = enumerate(graph.inputs[: len(signature.specs)])
    return {at for at, x in inputs if _reaches_only(x, entrances, outputs)}


def _reaches_only(x: tf.Tensor, entrances: set[tf.Operation], outputs: list[tf.Operation]) -> bool:
    waiting, seen = [x.op], set()
    while waiting:
        if (op := waiting.pop()) in seen or op in entrances or op.type == "Shape":
            continue
        is_moved = op is x.op or op.type in _MOVES_VALUES
        if not is_moved or op in outputs or not op.outputs[0].dtype.is_floating:
            return False
        seen.add(op)
        waiting += [consumer for each in op.outputs for consumer in each.consumers()]
    return True


def _is_refusing_wrapper(layer: keras.Layer) -> bool:
    return isinstance(layer, Variational) and not _learns_any_units(layer)


def _learns_any_units(layer: Any) -> bool:
    """Whether it is affine in its inputs, and neither training nor the user has set its weights."""
    if not (layer.built and layer.trainable):
        return False
    if isinstance(layer, VariationalLayer):
        has_own_prior = layer.has_prior and not isinstance(layer.prior, priors.FanIn)
        is_new = np.allclose(layer.kernel_rho.numpy(), inverse_softplus(layer.init_stddev), 1e-6, 0)
        if has_own_prior or layer.prior_is_centered or not is_new:
            return False
    if type(layer) in (Variational, layers.TimeDistributed):
        return _learns_any_units(layer.layer)
    if type(layer) is layers.Bidirectional:
        return all(map(_learns_any_units, (layer.forward_layer, layer.backward_layer)))
    if not (type(layer) in _AFFINE or isinstance(layer, AffineLayer)):
        return False
    if getattr(layer, "data_format", None) == "channels_first":
        return False
    # A bias starts at 0, or at 1 in an LSTM's forget gate. Without one, an input's 0 has a meaning.
    bias = getattr(layer, "cell", layer).bias
    starts = 0, 1, np.ravel(getattr(layer.bias_initializer, "value", 0))[0]
    return bias is not None and bool(np.isin(bias.numpy(), np.array(starts, bias.dtype)).all())
