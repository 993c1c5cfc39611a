"""A posterior over the kernels of any Keras layer."""

import inspect
import math
import types
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from tfsvi import priors
from tfsvi._compat import private_keras
from tfsvi._utils.copying import blank_copy, copy_state
from tfsvi.layers._base import DEFAULT_INIT_STDDEV, VariationalLayer, variational_layers
from tfsvi.layers._each_sample import with_mask

# Shifts and scales, which have several axes in attention, a GRU, a PReLU or a normalisation.
_NOT_KERNELS = ("bias", "alpha", "beta", "gamma", "scale")
_SELF = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)


@keras.saving.register_keras_serializable(package="tfsvi")
class Variational(VariationalLayer):
    """Gives a Keras layer a posterior over its kernels, and is called as that layer is.

    Each call draws one set of kernels for all rows and all time steps. The layer's own kernels
    hold the means. Where it has several, `kernel_posterior` is over one vector that joins them in
    the order of `layer.weights`.

    Args:
        layer: A layer such as `Embedding`, `LSTM`, `DepthwiseConv2D` or `MultiHeadAttention`. Its
            kernels are its weights with two or more axes, other than biases and scales.
        prior: The kernels' prior. This and the other arguments are as for `DenseFlipout`.

    Example:
        ```python
        states = tfsvi.layers.Variational(keras.layers.GRU(8))(np.ones((2, 5, 3), "float32"))
        ```
    """

    def __init__(
        self,
        layer: keras.Layer,
        *,
        prior: priors.Prior | None = None,
        init_stddev: float = DEFAULT_INIT_STDDEV,
        kl_weight: float | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(layer, keras.Layer):
            raise TypeError(
                f"`layer` must be a Keras 3 layer. Received: {layer!r}. Pass, for example, "
                "`keras.layers.LSTM(32)`."
            )

        @tf.autograph.experimental.do_not_convert
        def call(self: Variational, *args: Any, **kwargs: Any) -> Any:
            return self._apply_drawn_kernel((args, kwargs))

        # From the signature Keras learns which masks and modes to pass.
        call.__signature__ = inspect.signature(layer.call).replace(
            parameters=[_SELF, *inspect.signature(layer.call).parameters.values()]
        )
        self.call = types.MethodType(call, self)
        kwargs = {"dtype": layer.variable_dtype, **kwargs, "autocast": False}
        super().__init__(
            prior=prior, init_stddev=init_stddev, kl_weight=kl_weight, seed=seed, **kwargs
        )
        self.layer = layer
        self.supports_masking = True  # if the layer does not, it says so itself

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.built:
            if not (self.layer.built and self.layer.weights):
                symbols, named_symbols = keras.tree.map_structure(_symbolic, (args, kwargs))
                self.layer(*symbols, **named_symbols)
            self.build()
        return super().__call__(*args, **kwargs)

    def build(self, input_shape: Any = None) -> None:
        if not self.layer.built:
            self.layer.build(input_shape)
        if obstacle := obstacle_in(self.layer):
            raise ValueError(
                f"`layer` cannot be given a posterior, because it {obstacle}. Received: "
                f"'{self.layer.name}' ({type(self.layer).__name__}). Use it without the wrapper."
            )
        self._add_scales(tuple(self.mean_kernel().shape))

    def get_build_config(self) -> dict[str, Any] | None:
        return {"built": True} if self.built else None

    def build_from_config(self, config: dict[str, Any]) -> None:
        if self.layer.built and self.layer.weights:  # otherwise its first call builds it
            self.build()

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        return self.layer.compute_output_spec(*args, **kwargs)

    def compute_output_shape(self, *args: Any, **kwargs: Any) -> Any:
        return self.layer.compute_output_shape(*args, **kwargs)

    def compute_mask(self, inputs: Any, previous_mask: Any = None) -> Any:
        if not self.layer.supports_masking:
            return None
        return self.layer.compute_mask(inputs, previous_mask)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "layer": keras.saving.serialize_keras_object(self.layer)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> VariationalLayer:
        if isinstance(layer := config["layer"], dict):
            layer = keras.saving.deserialize_keras_object(layer)
        return super().from_config({**config, "layer": layer})

    def _saved_variables(self) -> dict[str, keras.Variable]:
        inner = set(map(id, self.layer.weights))  # which the layer saves itself
        own = {each.name: each for each in self.weights if id(each) not in inner}
        return {**own, "noise_state": self.seed_generator.state}

    def _mean_variables(self) -> list[keras.Variable]:
        return kernels_of(self.layer)

    def fan_in(self) -> ArrayLike:
        kernels = self._mean_variables()
        # A part comes after the layer that holds it, and so has the last word.
        parts = private_keras.all_layers(self.layer)
        owners = {id(weight): part for part in parts for weight in part.weights}
        counts = [_fan_in(owners[id(each)], each) for each in kernels]
        if len(set(counts)) == 1:
            return counts[0]
        return np.repeat(counts, [math.prod(each.shape) for each in kernels])

    def plain_twin(self) -> keras.Layer:
        return blank_copy(self.layer, name=self.name)

    def take_weights(self, plain: keras.Layer) -> None:
        copy_state(plain, self.layer)

    def give_weights(self, plain: keras.Layer) -> None:
        copy_state(self.layer, plain)

    def takes_vectors(self, inputs: Any) -> bool:
        return False

    def apply_kernel(self, inputs: Any, kernel: tf.Tensor) -> Any:
        """The layer's outputs for `inputs`, an (args, kwargs) pair, with these kernels."""
        variables = self.layer.variables
        drawn = {id(variable): part for variable, part in self._split_over_variables(kernel)}
        state = [(each, drawn.get(id(each), each)) for each in variables]
        # Attention strips its inputs of their masks, which the next sample needs too.
        args, kwargs = keras.tree.map_structure(_alias, inputs)
        with keras.StatelessScope(state, collect_losses=True, initialize_variables=False) as scope:
            before = [scope.get_current_value(each) for each in variables]
            outputs = self.layer(*args, **kwargs)
        # The scope holds back what the layer does besides: dropout's counter, a statistic, a loss.
        for variable, old in zip(variables, before, strict=True):
            if (new := scope.get_current_value(variable)) is not old:
                variable.assign(new)
        for loss in scope.losses:
            self.add_loss(loss)
        return outputs


def kernels_of(layer: keras.Layer) -> list[keras.Variable]:
    """Its learned weights of two or more axes, other than biases and scales."""
    learned = set(map(id, private_keras.learned_variables(layer)))
    return [
        each
        for each in layer.weights
        if id(each) in learned and each.ndim > 1 and not each.name.endswith(_NOT_KERNELS)
    ]


def _fan_in(owner: keras.Layer, kernel: keras.Variable) -> int:
    """How many inputs a unit sums through this kernel of `owner`."""
    shape, kind = tuple(kernel.shape), type(owner).__name__
    if isinstance(owner, keras.layers.Embedding):
        return 1
    if isinstance(owner, keras.layers.EinsumDense):
        *_, axes, kept = owner.equation.replace("->", ",").split(",")
        return math.prod(size for size, axis in zip(shape, axes, strict=True) if axis not in kept)
    if kind.startswith("Depthwise") or kernel.name == "depthwise_kernel":
        return math.prod(shape[:-2])
    return math.prod(shape[:-2]) * shape[-1 if kind.endswith("Transpose") else -2]


def obstacle_in(layer: keras.Layer) -> str | None:
    """Why a built layer cannot be given a posterior."""
    if variational_layers(layer):
        return "is variational already"
    parts = private_keras.all_layers(layer)
    if any(each.quantization_mode or getattr(each, "lora_enabled", False) for each in parts):
        return "is quantised or has LoRA weights"
    if any(getattr(each, "stateful", False) for each in parts):
        return "is stateful, which would carry one draw's state into the next"
    return None if kernels_of(layer) else "has no kernel"


def _symbolic(value: Any) -> Any:
    if not (hasattr(value, "shape") and hasattr(value, "dtype")):
        return value
    return keras.KerasTensor(tuple(value.shape), value.dtype)


def _alias(value: Any) -> Any:
    """Another tensor with the same values and mask."""
    if not tf.is_tensor(value):
        return value
    return with_mask(tf.identity(value), private_keras.get_mask(value))
