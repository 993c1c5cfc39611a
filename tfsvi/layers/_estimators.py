"""Three unbiased estimators of `inputs @ kernel` for a kernel drawn from N(mean, stddev^2)."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
import tensorflow_probability as tfp

from tfsvi._noise import Noise
from tfsvi._private_tfp import FlipoutWithSigns


def reparameterization(
    inputs: tf.Tensor, mean: tf.Tensor, stddev: tf.Tensor, noise: Noise
) -> tf.Tensor:
    """One kernel, mean + stddev * eps, for the whole batch."""
    return _run_tfp_layer(tfp.layers.DenseReparameterization, inputs, mean, stddev, noise)


def flipout(inputs: tf.Tensor, mean: tf.Tensor, stddev: tf.Tensor, noise: Noise) -> tf.Tensor:
    """For row n the kernel is mean + (stddev * eps) * outer(r_n, s_n), with random signs r, s."""
    both = _signs(inputs, mean.shape[-1], noise)
    return _run_tfp_layer(FlipoutWithSigns, inputs, mean, stddev, noise, signs=both)


def flipout_by(
    apply: Callable[[tf.Tensor, tf.Tensor], tf.Tensor],
    inputs: tf.Tensor,
    mean: tf.Tensor,
    stddev: tf.Tensor,
    noise: Noise,
) -> tf.Tensor:
    """Flipout for any linear `apply(inputs, kernel)` that keeps channels on the last axis."""
    input_signs, output_signs = _signs(inputs, mean.shape[-1], noise)
    perturbation = stddev * tf.cast(noise.normal(mean.shape), stddev.dtype)
    return apply(inputs, mean) + apply(inputs * input_signs, perturbation) * output_signs


def local_reparameterization(
    inputs: tf.Tensor, mean: tf.Tensor, stddev: tf.Tensor, noise: Noise
) -> tf.Tensor:
    """Each row's outputs, drawn from the normal that the posterior gives them. Rank 2 only."""
    output_mean = tf.matmul(inputs, tf.cast(mean, inputs.dtype))
    output_variance = tf.matmul(tf.square(tf.cast(inputs, stddev.dtype)), tf.square(stddev))
    eps = tf.cast(noise.normal_for_rows(tf.shape(inputs)[0], mean.shape[1]), stddev.dtype)
    return output_mean + tf.cast(safe_sqrt(output_variance) * eps, inputs.dtype)


def safe_sqrt(variance: tf.Tensor) -> tf.Tensor:
    """A square root whose gradient is finite at 0, where a row of dead ReLUs puts it."""
    return tf.sqrt(variance + 1e-30)


def _signs(inputs: tf.Tensor, units: int, noise: Noise) -> tuple[tf.Tensor, tf.Tensor]:
    """For each row, signs of the inputs' and the outputs' last axis, shared by all positions."""

    def signs(stream: int, width: int) -> tf.Tensor:
        values = noise.stream(stream).signs_for_rows(tf.shape(inputs)[0], width)
        shared_by_positions = [-1, *[1] * (inputs.shape.rank - 2), width]
        return tf.cast(tf.reshape(values, shared_by_positions), inputs.dtype)

    return signs(0, inputs.shape[-1]), signs(1, units)


def _run_tfp_layer(
    layer_class: type,
    inputs: tf.Tensor,
    mean: tf.Tensor,
    stddev: tf.Tensor,
    noise: Noise,
    **options: Any,
) -> tf.Tensor:
    """The forward pass of a TFP layer that has our posterior and noise, and no prior or bias.

    TFP's layers belong to Keras 2. One that lives only for this call stays out of Keras 3's
    tracking and saving, holds on to no graph tensor, and costs nothing once traced.
    """
    normal = tfp.distributions.Normal(tf.cast(mean, inputs.dtype), tf.cast(stddev, inputs.dtype))
    eps = tf.cast(noise.normal(mean.shape), inputs.dtype)
    layer = layer_class(
        mean.shape[1],
        kernel_posterior_fn=lambda *_: tfp.distributions.Independent(normal, 2),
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
