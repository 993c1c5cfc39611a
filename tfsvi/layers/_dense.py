"""Dense layers with a posterior over their kernel."""

from typing import Any

import keras
import tensorflow as tf
import tensorflow_probability as tfp

from tfsvi import priors
from tfsvi._compat.private_tfp import FlipoutWithSigns
from tfsvi._utils import arguments
from tfsvi._utils.arguments import Shape
from tfsvi._utils.noise import Noise
from tfsvi._utils.numerics import safe_sqrt
from tfsvi.layers._affine import AffineLayer, Identifier, flipout_signs
from tfsvi.layers._base import DEFAULT_INIT_STDDEV


class _Dense(AffineLayer):
    plain_class = keras.layers.Dense

    def __init__(
        self,
        units: int,
        activation: Identifier = None,
        use_bias: bool = True,
        kernel_initializer: Identifier = "glorot_uniform",
        bias_initializer: Identifier = "zeros",
        kernel_regularizer: Identifier = None,
        bias_regularizer: Identifier = None,
        activity_regularizer: Identifier = None,
        kernel_constraint: Identifier = None,
        bias_constraint: Identifier = None,
        *,
        prior: priors.Prior | None = None,
        init_stddev: float = DEFAULT_INIT_STDDEV,
        kl_weight: float | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        """Takes `keras.layers.Dense`'s arguments; those for the kernel apply to its mean.

        Inputs are `[batch, ..., features]`, and outputs `[batch, ..., units]`.

        Args:
            prior: The kernel's prior: by default `priors.Normal()`, or `priors.FanIn()` under
                `alpha="auto"`. The bias is a point estimate.
            init_stddev: The posterior's standard deviation before training.
            kl_weight: For a plain Keras model only: `1 / N` for N training rows adds the KL to
                its losses. A `BayesianModel` adds the KL itself.
            seed: Fixes the layer's noise, and a `kernel_initializer` that is given by name.
        """
        super().__init__(
            activation=activation,
            use_bias=use_bias,
            kernel_initializer=kernel_initializer,
            bias_initializer=bias_initializer,
            kernel_regularizer=kernel_regularizer,
            bias_regularizer=bias_regularizer,
            kernel_constraint=kernel_constraint,
            bias_constraint=bias_constraint,
            prior=prior,
            init_stddev=init_stddev,
            kl_weight=kl_weight,
            seed=seed,
            activity_regularizer=activity_regularizer,
            **kwargs,
        )
        self.units = arguments.integer("units", units, minimum=1)
        self.input_spec = keras.InputSpec(min_ndim=2)
        self.supports_masking = True

    def build(self, input_shape: Shape) -> None:
        features = self._input_width(input_shape)
        self._add_weights((features, self.units))
        self.input_spec = keras.InputSpec(min_ndim=2, axes={-1: features})

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return self.activation(self._affine(inputs))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape[:-1], self.units)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "units": self.units}

    def estimate_by_row(self, inputs: tf.Tensor, noise: Noise, *, once_per_row: bool) -> tf.Tensor:
        """Local reparameterization: a row's outputs are normal under the posterior."""
        if not once_per_row:
            return self._flipout(inputs, noise)
        posterior, rows = self.posterior(), tf.shape(inputs)[0]
        variance = posterior.output_variance(tf.square(tf.cast(inputs, posterior.mean.dtype)))
        eps = tf.cast(noise.normal_for_rows(rows, self.units), variance.dtype)
        return posterior.output_mean(inputs) + tf.cast(safe_sqrt(variance) * eps, inputs.dtype)

    def apply_kernel(self, inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        return tf.matmul(inputs, tf.cast(kernel, inputs.dtype))

    def apply_kernels(self, inputs: tf.Tensor, kernels: tf.Tensor, *, copies: int) -> tf.Tensor:
        vectors = tf.reshape(inputs, [copies, -1, inputs.shape[-1]])
        positions = keras.ops.shape(inputs)[1:-1]
        return tf.reshape(self.apply_kernel(vectors, kernels), [-1, *positions, self.units])

    def _flipout(self, inputs: tf.Tensor, noise: Noise) -> tf.Tensor:
        signs = flipout_signs(inputs, self.units, noise)
        return self._by_tfp(FlipoutWithSigns, inputs, noise, signs=signs)

    def _by_tfp(self, kind: type, inputs: tf.Tensor, noise: Noise, **options: Any) -> tf.Tensor:
        """The forward pass of a TFP layer that has our posterior and noise, and no prior or bias.

        TFP's layers belong to Keras 2. One that lives only for this call stays out of Keras 3's
        tracking and saving, holds on to no graph tensor, and costs nothing once traced.
        """
        posterior = self.posterior()
        eps = tf.cast(noise.normal(posterior.mean.shape), inputs.dtype)
        layer = kind(
            self.units,
            kernel_posterior_fn=lambda *_: posterior.distribution(inputs.dtype),
            kernel_posterior_tensor_fn=lambda q: q.mean() + q.stddev() * eps,
            kernel_prior_fn=None,
            kernel_divergence_fn=None,
            bias_posterior_fn=None,
            dtype=inputs.dtype.name,
            name="hosted",
            **options,
        )
        layer.build(inputs.shape)
        return layer.call(inputs)


@keras.saving.register_keras_serializable(package="tfsvi")
class DenseReparameterization(_Dense):
    """A dense layer that draws one kernel for the whole batch, run by TFP's layer of this name.

    The cheapest estimator and the noisiest: a larger batch does not average the kernel's noise.

    Example:
        ```python
        one_draw = tfsvi.layers.DenseReparameterization(16, activation="relu")(x)
        ```
    """

    def estimate(self, inputs: tf.Tensor, noise: Noise, *, once_per_row: bool) -> tf.Tensor:
        return self._by_tfp(tfp.layers.DenseReparameterization, inputs, noise)


@keras.saving.register_keras_serializable(package="tfsvi")
class DenseFlipout(_Dense):
    """A dense layer that gives each row a kernel of its own, run by TFP's layer of this name.

    Rows share one perturbation and flip its signs, which leaves their noise uncorrelated for the
    price of a second matrix product. All positions of a row see the same kernel.

    Example:
        ```python
        one_draw = tfsvi.layers.DenseFlipout(16, activation="relu")(x)
        ```
    """

    def estimate(self, inputs: tf.Tensor, noise: Noise, *, once_per_row: bool) -> tf.Tensor:
        return self._flipout(inputs, noise)


@keras.saving.register_keras_serializable(package="tfsvi")
class DenseLocalReparameterization(_Dense):
    """A dense layer that draws its outputs instead of its kernel: the least noisy gradients.

    That equals a kernel draw only where a row meets the kernel once. On inputs of rank 3 or more,
    or shared within a `BayesianModel`, the layer therefore uses Flipout.

    Example:
        ```python
        one_draw = tfsvi.layers.DenseLocalReparameterization(16, activation="relu")(x)
        ```
    """

    def estimate(self, inputs: tf.Tensor, noise: Noise, *, once_per_row: bool) -> tf.Tensor:
        return self.estimate_by_row(inputs, noise, once_per_row=once_per_row)


DENSE_LAYERS = (DenseFlipout, DenseLocalReparameterization, DenseReparameterization)
