"""Dense layers with a posterior over their kernel."""

from typing import Any

import keras
import tensorflow as tf

from tfsvi import _arguments, priors
from tfsvi._noise import Noise
from tfsvi.layers import _estimators
from tfsvi.layers._base import DEFAULT_INIT_STDDEV, VariationalLayer


class _Dense(VariationalLayer):
    def __init__(
        self,
        units: int,
        activation: Any = None,
        use_bias: bool = True,
        kernel_initializer: Any = "glorot_uniform",
        bias_initializer: Any = "zeros",
        kernel_regularizer: Any = None,
        bias_regularizer: Any = None,
        activity_regularizer: Any = None,
        kernel_constraint: Any = None,
        bias_constraint: Any = None,
        *,
        prior: priors._Prior | None = None,
        init_stddev: float = DEFAULT_INIT_STDDEV,
        kl_weight: float | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        """Takes `keras.layers.Dense`'s arguments; those for the kernel apply to its mean.

        Args:
            prior: The kernel's prior, `priors.Normal()` by default. The bias is a point estimate.
            init_stddev: The posterior's standard deviation before training.
            kl_weight: For a plain Keras model only: `1 / N` for N training rows adds the KL to
                its losses. A `BayesianModel` adds the KL itself.
            seed: Fixes the layer's noise, and a `kernel_initializer` that is given by name.
        """
        super().__init__(
            prior=prior,
            init_stddev=init_stddev,
            kl_weight=kl_weight,
            seed=seed,
            activity_regularizer=activity_regularizer,
            **kwargs,
        )
        self.units = _arguments.integer("units", units, minimum=1)
        self.activation = keras.activations.get(activation)
        self.use_bias = use_bias
        self.kernel_initializer = _seeded_initializer(kernel_initializer, self.seed)
        self.bias_initializer = keras.initializers.get(bias_initializer)
        self.kernel_regularizer = keras.regularizers.get(kernel_regularizer)
        self.bias_regularizer = keras.regularizers.get(bias_regularizer)
        self.kernel_constraint = keras.constraints.get(kernel_constraint)
        self.bias_constraint = keras.constraints.get(bias_constraint)
        self.input_spec = keras.InputSpec(min_ndim=2)
        self.supports_masking = True

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        features = input_shape[-1]
        if features is None:
            raise ValueError(
                f"Layer '{self.name}' needs to know its inputs' last dimension. Received shape "
                f"{input_shape}. Give it in `keras.Input`."
            )
        self._add_posterior(
            (features, self.units),
            initializer=self.kernel_initializer,
            regularizer=self.kernel_regularizer,
            constraint=self.kernel_constraint,
        )
        self.bias = None
        if self.use_bias:
            self.bias = self.add_weight(
                name="bias",
                shape=(self.units,),
                initializer=self.bias_initializer,
                regularizer=self.bias_regularizer,
                constraint=self.bias_constraint,
            )
        self.input_spec = keras.InputSpec(min_ndim=2, axes={-1: features})

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        outputs = self._apply_drawn_kernel(tf.cast(inputs, self.compute_dtype))
        if self.bias is not None:
            outputs = outputs + self.bias
        return self.activation(outputs)

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return (*input_shape[:-1], self.units)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "units": self.units,
            "activation": keras.activations.serialize(self.activation),
            "use_bias": self.use_bias,
            "kernel_initializer": keras.initializers.serialize(self.kernel_initializer),
            "bias_initializer": keras.initializers.serialize(self.bias_initializer),
            "kernel_regularizer": keras.regularizers.serialize(self.kernel_regularizer),
            "bias_regularizer": keras.regularizers.serialize(self.bias_regularizer),
            "kernel_constraint": keras.constraints.serialize(self.kernel_constraint),
            "bias_constraint": keras.constraints.serialize(self.bias_constraint),
        }

    def _estimate_by_row(self, inputs: tf.Tensor, noise: Noise, *, once_per_row: bool) -> tf.Tensor:
        estimator = _estimators.local_reparameterization if once_per_row else _estimators.flipout
        return estimator(inputs, *self._posterior(), noise)

    def _apply_kernel(self, inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        return tf.matmul(inputs, tf.cast(kernel, inputs.dtype))

    def _apply_kernels(self, inputs: tf.Tensor, kernels: tf.Tensor, *, copies: int) -> tf.Tensor:
        vectors = tf.reshape(inputs, [copies, -1, inputs.shape[-1]])
        positions = keras.ops.shape(inputs)[1:-1]
        return tf.reshape(self._apply_kernel(vectors, kernels), [-1, *positions, self.units])


@keras.saving.register_keras_serializable(package="tfsvi")
class DenseReparameterization(_Dense):
    """A dense layer that draws one kernel for the whole batch, run by TFP's layer of this name.

    The cheapest estimator and the noisiest: a larger batch does not average the kernel's noise.
    """

    def _estimate(self, inputs: tf.Tensor, noise: Noise, *, once_per_row: bool) -> tf.Tensor:
        return _estimators.reparameterization(inputs, *self._posterior(), noise)


@keras.saving.register_keras_serializable(package="tfsvi")
class DenseFlipout(_Dense):
    """A dense layer that gives each row a kernel of its own, run by TFP's layer of this name.

    Rows share one perturbation and flip its signs, which leaves their noise uncorrelated for the
    price of a second matrix product. All positions of a row see the same kernel.
    """

    def _estimate(self, inputs: tf.Tensor, noise: Noise, *, once_per_row: bool) -> tf.Tensor:
        return _estimators.flipout(inputs, *self._posterior(), noise)


@keras.saving.register_keras_serializable(package="tfsvi")
class DenseLocalReparameterization(_Dense):
    """A dense layer that draws its outputs instead of its kernel: the least noisy gradients.

    That equals a kernel draw only where a row meets the kernel once. On inputs of rank 3 or more,
    or shared within a `BayesianModel`, the layer therefore uses Flipout.
    """

    def _estimate(self, inputs: tf.Tensor, noise: Noise, *, once_per_row: bool) -> tf.Tensor:
        return self._estimate_by_row(inputs, noise, once_per_row=once_per_row)


def _seeded_initializer(identifier: Any, seed: int | None) -> keras.Initializer:
    initializer = keras.initializers.get(identifier)
    if seed is not None and isinstance(identifier, str) and "seed" in initializer.get_config():
        return initializer.from_config({**initializer.get_config(), "seed": seed})
    return initializer
