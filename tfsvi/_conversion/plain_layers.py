"""Keras 2's deterministic layers and ops in Keras 3. Each twin is checked against its source."""

import inspect
from typing import Any, NoReturn

import keras
import numpy as np
import tensorflow as tf
import tf_keras

# Keys that Keras 3 has no use for. Any other key that it rejects is a refusal.
_OBSOLETE = ("batch_input_shape", "dtype", "input_length", "time_major", "implementation")

# Keras 2 wraps a TensorFlow op in a layer. These take TensorFlow's arguments, by its names.
_OPS: dict[str, Any] = {
    "__operators__.add": lambda x, y: keras.ops.add(x, y),
    "__operators__.getitem": lambda tensor, slice_spec: tensor[_slices(slice_spec)],
    "concat": lambda values, axis: keras.ops.concatenate(values, axis),
    "math.add": lambda x, y: keras.ops.add(x, y),
    "math.multiply": lambda x, y: keras.ops.multiply(x, y),
    "math.reduce_mean": lambda input_tensor, axis, keepdims=False: keras.ops.mean(
        input_tensor, axis, keepdims
    ),
    "math.subtract": lambda x, y: keras.ops.subtract(x, y),
    "math.tanh": lambda x: keras.ops.tanh(x),
    "math.truediv": lambda x, y: keras.ops.divide(x, y),
    "nn.relu": lambda features: keras.ops.relu(features),
}


def refuse(layer: Any, reason: str, remedy: str) -> NoReturn:
    raise ValueError(
        f"`from_tfp` cannot convert layer '{layer.name}' ({type(layer).__name__}): "
        f"{reason}. {remedy}"
    )


def convert(layer: Any) -> keras.Layer:
    name = type(layer).__name__
    is_stock = getattr(tf_keras.layers, name, None) is type(layer) and hasattr(keras.layers, name)
    if not is_stock or isinstance(layer, tf_keras.layers.Lambda):
        refuse(layer, "Keras 3 has no layer like it", "Replace it with built-in layers.")
    config = _modern(layer.get_config())
    if name == "BatchNormalization" and np.shape(config["axis"]) == (1,):
        config["axis"] = config["axis"][0]
    if name == "LeakyReLU":
        config["negative_slope"] = float(config.pop("alpha"))
    try:
        return getattr(keras.layers, name).from_config(config)
    except (TypeError, ValueError) as error:
        refuse(layer, f"Keras 3 rejects its arguments ({error})", "Replace it with a simpler one.")


def copy_weights(layer: Any, twin: keras.Layer, args: Any, kwargs: Any) -> None:
    """`args` and `kwargs` are those of a symbolic call of `twin`."""
    try:
        twin.set_weights(layer.get_weights())
    except ValueError:
        refuse(layer, "its Keras 3 twin has other weights", "Replace it with a simpler one.")
    if hasattr(twin, "finalize_state"):
        twin.finalize_state()
    args, kwargs = keras.tree.map_structure(_made_up, (args, kwargs))
    results = []
    for each in (layer, twin):
        mode = {"training": False} if "training" in inspect.signature(each.call).parameters else {}
        results.append(keras.tree.flatten(each(*args, **{**kwargs, **mode})))
    if not all(_close(old, new) for old, new in zip(*results, strict=True)):
        refuse(layer, "Keras 3 computes it differently", "Replace it, or its activation.")


def apply_op(layer: Any, args: Any, kwargs: Any) -> Any:
    try:
        return _OPS[layer.symbol](*args, **{k: v for k, v in kwargs.items() if k != "name"})
    except (KeyError, TypeError):
        refuse(layer, f"`tf.{layer.symbol}` has no known twin", "Replace it with a built-in layer.")


def activation_of(layer: Any) -> Any:
    source = layer.activation
    if source is None:
        return None
    if isinstance(source, tf_keras.layers.Layer) and not source.weights:
        twin = convert(source)
    else:
        name = getattr(source, "__name__", "").removesuffix("_v2")
        twin = getattr(keras.activations, name, None)
    grid = tf.reshape(tf.linspace(-8.0, 8.0, 64), (16, 4))
    if twin is None or not _close(source(grid), twin(grid)):
        refuse(layer, "Keras 3 has no activation like its own", "Use a built-in one.")
    return twin


def option_of(layer: Any, option: Any) -> Any:
    """A regulariser, a constraint or an initialiser."""
    if option is None:
        return None
    if not type(option).__module__.startswith("tf_keras."):
        refuse(layer, f"it uses {option!r}", "Use a built-in one from `tf_keras`, or none.")
    return keras.saving.deserialize_keras_object(tf_keras.saving.serialize_keras_object(option))


def _modern(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {key: _modern(value) for key, value in config.items() if key not in _OBSOLETE}


def _slices(spec: Any) -> Any:
    if isinstance(spec, dict):  # how Keras 2 stores a slice
        return slice(spec["start"], spec["stop"], spec["step"])
    return tuple(map(_slices, spec)) if isinstance(spec, tuple | list) else spec


def _made_up(value: Any) -> Any:
    if not isinstance(value, keras.KerasTensor):
        return value
    shape = [size or 8 for size in value.shape]
    if value.dtype == "string":
        return tf.fill(shape, "a")
    uniform = np.random.default_rng(0).uniform(-0.99, 0.99, shape)  # 0 if taken as an index
    return tf.cast(uniform, value.dtype)


def _close(old: tf.Tensor, new: tf.Tensor) -> bool:
    return old.shape == new.shape and np.allclose(new, old, rtol=1e-3, atol=1e-4, equal_nan=True)
