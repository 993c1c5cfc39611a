"""From stock TFP layers, which belong to Keras 2, to their Keras 3 twins."""

from typing import Any

import keras
import tensorflow as tf
import tensorflow_probability as tfp
import tf_keras

from tfsvi._compat import private_tfp
from tfsvi._conversion import plain_layers, tfp_layers
from tfsvi._conversion.plain_layers import refuse
from tfsvi._network.graph import Call, Graph
from tfsvi.layers._base import require_variational_layers


def from_tfp(layer_or_model: Any) -> keras.Layer:
    """The Keras 3 twin of a stock TFP layer, or of a `tf_keras` model that is built from them.

    Posteriors, Normal priors and all other weights are copied, and the source is not changed. A
    `kernel_divergence_fn` is left behind, because `BayesianModel` scales the KL itself. What
    cannot be converted is refused by its layer's name.

    Args:
        layer_or_model: A layer from `tfp.layers`, or a Sequential or Functional `tf_keras` model.

    Example:
        ```python
        layer = tfsvi.from_tfp(tfp.layers.DenseFlipout(8, activation="relu"))
        ```
    """
    if not isinstance(layer_or_model, tf_keras.layers.Layer):
        raise TypeError(
            "`layer_or_model` must be a layer from `tfp.layers`, or a `tf_keras` model. Received: "
            f"{type(layer_or_model)}. A Keras 3 model needs no conversion."
        )
    twin = _Converter().twin_of(layer_or_model)
    require_variational_layers(twin)
    return twin


class _Converter:
    def __init__(self) -> None:
        self._twins: dict[int, keras.Layer] = {}  # so that a shared layer stays shared
        self._filled: set[int] = set()

    def twin_of(self, layer: Any) -> keras.Layer:
        if id(layer) not in self._twins:
            self._twins[id(layer)] = self._convert(layer)
        return self._twins[id(layer)]

    def _convert(self, layer: Any) -> keras.Layer:
        if type(layer) in tfp_layers.TWINS:
            return tfp_layers.convert(layer)
        if isinstance(layer, tfp.layers.DistributionLambda):
            refuse(layer, "it outputs a distribution", "Drop it, and choose a tfsvi likelihood.")
        if type(layer) is tf_keras.Sequential:
            return self._sequential(layer)
        if isinstance(layer, tf_keras.Model) and private_tfp.is_functional(layer):
            return self._functional(layer)
        if isinstance(layer, tf_keras.Model):
            refuse(layer, "it has a `call` of its own", "Convert its TFP layers one by one.")
        return plain_layers.convert(layer)

    def _sequential(self, model: tf_keras.Sequential) -> keras.Model:
        twins = [self.twin_of(layer) for layer in model.layers]
        if not model.inputs or len(model.inputs) > 1:
            if any(layer.weights for layer in model.layers if type(layer) not in tfp_layers.TWINS):
                refuse(model, "its input is not known", "Start it with `tf_keras.Input`.")
            return keras.Sequential(twins, name=model.name)
        (source,) = model.inputs
        name = None if source.name == f"{model.layers[0].name}_input" else _given_name(source)
        twin = keras.Sequential([_input(source, name), *twins], name=model.name)
        values = twin.inputs[0]
        for layer, each in zip(model.layers, twins, strict=True):
            values = self._apply(layer, each, (values,), {})
        return twin

    def _functional(self, model: tf_keras.Model) -> keras.Model:
        keys = {id(v): k for k, v in model.input.items()} if isinstance(model.input, dict) else {}
        inputs = [_input(each, keys.get(id(each), _given_name(each))) for each in model.inputs]

        def visit(call: Call, *arguments: Any) -> Any:
            args, kwargs = tf.nest.map_structure(
                lambda x: x.numpy() if isinstance(x, tf.Tensor) else x, arguments
            )
            if hasattr(call.operation, "symbol"):
                return plain_layers.apply_op(call.operation, args, kwargs)
            return self._apply(call.operation, self.twin_of(call.operation), args, kwargs)

        graph = Graph(model.inputs, private_tfp.calls_in_order(model), model.outputs)
        outputs = graph.walk(inputs, visit)
        ends = map(tf.nest.pack_sequence_as, (model.input, model.output), (inputs, outputs))
        return keras.Model(*ends, name=model.name)

    def _apply(self, layer: Any, twin: keras.Layer, args: Any, kwargs: Any) -> Any:
        """Calls the twin, which builds it, so that a plain one can now be given its weights."""
        outputs = twin(*args, **kwargs)
        is_plain = not isinstance(layer, tf_keras.Model) and type(layer) not in tfp_layers.TWINS
        if is_plain and id(layer) not in self._filled:
            plain_layers.copy_weights(layer, twin, args, kwargs)
            self._filled.add(id(layer))
        return outputs


def _input(source: Any, name: str | None) -> keras.KerasTensor:
    dtype = "float32" if source.dtype.is_floating else source.dtype.name
    return keras.Input(tuple(source.shape[1:]), dtype=dtype, name=name)


def _given_name(source: Any) -> str | None:
    return None if source.name.removeprefix("input_").isdigit() else source.name
