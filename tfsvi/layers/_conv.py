"""Convolutions with a posterior over their kernel."""

from collections.abc import Sequence
from typing import Any, ClassVar

import keras
import tensorflow as tf

from tfsvi._utils import arguments
from tfsvi._utils.arguments import Shape
from tfsvi._utils.noise import Noise
from tfsvi.layers._affine import AffineLayer, Identifier, flipout_signs


class _Conv(AffineLayer):
    """A kernel always meets channels-last inputs, and a 1x1 kernel meets a 1x1 map as a vector."""

    rank: ClassVar[int]

    def __init__(
        self,
        filters: int,
        kernel_size: int | Sequence[int],
        strides: int | Sequence[int] = 1,
        padding: str = "valid",
        data_format: str | None = None,
        dilation_rate: int | Sequence[int] = 1,
        groups: int = 1,
        activation: Identifier = None,
        use_bias: bool = True,
        **kwargs: Any,
    ) -> None:
        """Takes the arguments of Keras' convolution; those for the kernel apply to its mean.

        Inputs are `[batch, *positions, channels]`, and outputs `[batch, *positions, filters]`.
        `prior`, `init_stddev`, `kl_weight` and `seed` are as for `DenseFlipout`.
        """
        super().__init__(activation=activation, use_bias=use_bias, **kwargs)
        self.filters = arguments.integer("filters", filters, minimum=1)
        self.groups = arguments.integer("groups", groups, minimum=1)
        # Keras' own layer checks the rest, and gives each a value for every axis.
        checked = self.plain_class(
            filters, kernel_size, strides, padding, data_format, dilation_rate, groups, name="check"
        )
        self.kernel_size, self.strides = checked.kernel_size, checked.strides
        self.padding, self.dilation_rate = checked.padding, checked.dilation_rate
        self.data_format = checked.data_format
        self.input_spec = keras.InputSpec(ndim=self.rank + 2)

    def build(self, input_shape: Shape) -> None:
        axis = 1 if self.data_format == "channels_first" else -1
        channels = self._input_width(input_shape, axis)
        if channels % self.groups:
            raise ValueError(
                f"Layer '{self.name}' has `groups={self.groups}`, which must divide its inputs' "
                f"channels. Received {channels} channels. Change one of the two."
            )
        self.compute_output_shape(input_shape)  # refuses a kernel that is larger than the map
        self._add_weights((*self.kernel_size, channels // self.groups, self.filters))
        self.input_spec = keras.InputSpec(ndim=self.rank + 2, axes={axis: channels})

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        is_transposed = self.data_format == "channels_first"
        if is_transposed:  # which TensorFlow cannot convolve on a CPU
            inputs = keras.ops.moveaxis(inputs, 1, -1)
        is_vector = all(n == 1 for n in (self.groups, *self.kernel_size, *inputs.shape[1:-1]))
        if is_vector:
            outputs = self._affine(tf.reshape(inputs, [-1, inputs.shape[-1]]))
            outputs = tf.reshape(outputs, [-1, *self.kernel_size, self.filters])
        else:
            outputs = self._affine(inputs)
        return self.activation(keras.ops.moveaxis(outputs, -1, 1) if is_transposed else outputs)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return self.plain_class(**self._geometry(), name="check").compute_output_shape(input_shape)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **self._geometry()}

    def _geometry(self) -> dict[str, Any]:
        names = "filters", "kernel_size", "strides", "padding", "data_format", "dilation_rate"
        return {name: getattr(self, name) for name in (*names, "groups")}

    def samples_per_perturbation(self) -> int:
        return min(self.kernel_mean.shape[-2], self.filters // self.groups)

    def estimate_by_row(self, inputs: tf.Tensor, noise: Noise, *, once_per_row: bool) -> tf.Tensor:
        posterior = self.posterior()
        input_signs, output_signs = flipout_signs(inputs, self.filters, noise)
        perturbation = posterior.perturbation(noise.normal(posterior.mean.shape))
        flipped = self.apply_kernel(inputs * input_signs, perturbation) * output_signs
        return self.apply_kernel(inputs, posterior.mean) + flipped

    def apply_kernel(self, inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        kernel = tf.cast(kernel, inputs.dtype)
        if inputs.shape.rank == 2:
            return tf.matmul(inputs, tf.reshape(kernel, kernel.shape[-2:]))
        padding = self.padding
        if padding == "causal":
            reach = self.dilation_rate[0] * (self.kernel_size[0] - 1)
            inputs, padding = tf.pad(inputs, [[0, 0], [reach, 0], [0, 0]]), "valid"

        def convolve(inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
            return keras.ops.conv(
                inputs, kernel, self.strides, padding, "channels_last", self.dilation_rate
            )

        if self.groups == 1:
            return convolve(inputs, kernel)
        # Keras runs a grouped convolution under XLA, which neither TF Serving nor TFLite has.
        parts = (tf.split(each, self.groups, axis=-1) for each in (inputs, kernel))
        return tf.concat(list(map(convolve, *parts)), axis=-1)


class _Flipout(_Conv):
    def estimate(self, inputs: tf.Tensor, noise: Noise, *, once_per_row: bool) -> tf.Tensor:
        return self.estimate_by_row(inputs, noise, once_per_row=once_per_row)


@keras.saving.register_keras_serializable(package="tfsvi")
class Conv1DReparameterization(_Conv):
    """`keras.layers.Conv1D` with one kernel drawn for the whole batch.

    Example:
        ```python
        maps = tfsvi.layers.Conv1DReparameterization(4, 3)(np.ones((2, 8, 1)))
        ```
    """

    rank, plain_class = 1, keras.layers.Conv1D


@keras.saving.register_keras_serializable(package="tfsvi")
class Conv2DReparameterization(_Conv):
    """`keras.layers.Conv2D` with one kernel drawn for the whole batch.

    Example:
        ```python
        maps = tfsvi.layers.Conv2DReparameterization(4, 3)(np.ones((2, 8, 8, 1)))
        ```
    """

    rank, plain_class = 2, keras.layers.Conv2D


@keras.saving.register_keras_serializable(package="tfsvi")
class Conv1DFlipout(_Flipout):
    """`keras.layers.Conv1D` with a kernel for each row, for the price of a second convolution.

    Example:
        ```python
        maps = tfsvi.layers.Conv1DFlipout(4, 3, padding="causal")(np.ones((2, 8, 1)))
        ```
    """

    rank, plain_class = 1, keras.layers.Conv1D


@keras.saving.register_keras_serializable(package="tfsvi")
class Conv2DFlipout(_Flipout):
    """`keras.layers.Conv2D` with a kernel for each row, for the price of a second convolution.

    Example:
        ```python
        maps = tfsvi.layers.Conv2DFlipout(4, 3, activation="relu")(np.ones((2, 8, 8, 1)))
        ```
    """

    rank, plain_class = 2, keras.layers.Conv2D


CONVOLUTIONS = (Conv1DFlipout, Conv1DReparameterization, Conv2DFlipout, Conv2DReparameterization)
