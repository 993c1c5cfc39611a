"""What dense and convolutional layers share: a kernel, a bias and an activation."""

from collections.abc import Callable
from typing import Any, ClassVar, TypeAlias

import keras
import tensorflow as tf

from tfsvi._utils.arguments import Shape
from tfsvi._utils.copying import converted_copy
from tfsvi._utils.noise import Noise
from tfsvi.layers._base import VariationalLayer

# An activation, an initialiser, a regulariser or a constraint: its name, its config, or itself.
Identifier: TypeAlias = str | dict[str, Any] | Callable[..., Any] | None

_OWN_OPTIONS = ("prior", "init_stddev", "kl_weight", "seed", "prior_is_centered")


class AffineLayer(VariationalLayer):
    """The twin of a plain Keras layer, whose arguments it takes."""

    plain_class: ClassVar[type]

    def __init__(
        self,
        *,
        activation: Identifier = None,
        use_bias: bool = True,
        kernel_initializer: Identifier = "glorot_uniform",
        bias_initializer: Identifier = "zeros",
        kernel_regularizer: Identifier = None,
        bias_regularizer: Identifier = None,
        kernel_constraint: Identifier = None,
        bias_constraint: Identifier = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.activation = keras.activations.get(activation)
        self.use_bias = use_bias
        self.kernel_initializer = _seeded_initializer(kernel_initializer, self.seed)
        self.bias_initializer = keras.initializers.get(bias_initializer)
        self.kernel_regularizer = keras.regularizers.get(kernel_regularizer)
        self.bias_regularizer = keras.regularizers.get(bias_regularizer)
        self.kernel_constraint = keras.constraints.get(kernel_constraint)
        self.bias_constraint = keras.constraints.get(bias_constraint)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "activation": keras.activations.serialize(self.activation),
            "use_bias": self.use_bias,
            "kernel_initializer": keras.initializers.serialize(self.kernel_initializer),
            "bias_initializer": keras.initializers.serialize(self.bias_initializer),
            "kernel_regularizer": keras.regularizers.serialize(self.kernel_regularizer),
            "bias_regularizer": keras.regularizers.serialize(self.bias_regularizer),
            "kernel_constraint": keras.constraints.serialize(self.kernel_constraint),
            "bias_constraint": keras.constraints.serialize(self.bias_constraint),
        }

    def _input_width(self, input_shape: Shape, axis: int = -1) -> int:
        if (width := input_shape[axis]) is None:
            raise ValueError(
                f"Layer '{self.name}' needs to know its inputs' "
                f"{'last dimension' if axis == -1 else 'channels'}. Received shape {input_shape}. "
                "Give it in `keras.Input`."
            )
        return width

    def _add_weights(self, kernel_shape: tuple[int, ...]) -> None:
        self.kernel_mean = self.add_weight(
            name="kernel_mean",
            shape=kernel_shape,
            initializer=self.kernel_initializer,
            regularizer=self.kernel_regularizer,
            constraint=self.kernel_constraint,
            autocast=False,
        )
        self._add_scales(kernel_shape)
        self.bias = None
        if self.use_bias:
            self.bias = self.add_weight(
                name="bias",
                shape=kernel_shape[-1:],
                initializer=self.bias_initializer,
                regularizer=self.bias_regularizer,
                constraint=self.bias_constraint,
            )

    def _affine(self, inputs: tf.Tensor) -> tf.Tensor:
        """The inputs times a drawn kernel, plus the bias."""
        outputs = self._apply_drawn_kernel(tf.cast(inputs, self.compute_dtype))
        return outputs if self.bias is None else outputs + self.bias

    def _mean_variables(self) -> list[keras.Variable]:
        return [self.kernel_mean]

    def plain_twin(self) -> keras.Layer:
        return converted_copy(self, self.plain_class, _OWN_OPTIONS)

    def take_weights(self, plain: keras.Layer) -> None:
        self.kernel_mean.assign(plain.kernel)
        if self.bias is not None:
            self.bias.assign(plain.bias)

    def give_weights(self, plain: keras.Layer) -> None:
        plain.set_weights([each for each in (self.kernel_mean, self.bias) if each is not None])


def flipout_signs(inputs: tf.Tensor, units: int, noise: Noise) -> list[tf.Tensor]:
    """r and s, for which row n has the kernel mean + perturbation * outer(r_n, s_n).

    They are along the inputs' and the outputs' last axis, and all of a row's positions share them.
    """
    signs = noise.signs_for_rows(tf.shape(inputs)[0], [inputs.shape[-1], units])
    positions = [1] * (inputs.shape.rank - 2)
    shaped = (tf.reshape(x, [-1, *positions, x.shape[-1]]) if positions else x for x in signs)
    return [tf.cast(each, inputs.dtype) for each in shaped]


def _seeded_initializer(identifier: Identifier, seed: int | None) -> keras.Initializer:
    """One that is given by name takes the layer's seed."""
    initializer = keras.initializers.get(identifier)
    if seed is not None and isinstance(identifier, str) and "seed" in initializer.get_config():
        return initializer.from_config({**initializer.get_config(), "seed": seed})
    return initializer
