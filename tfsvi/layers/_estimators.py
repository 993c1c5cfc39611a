"""Three unbiased estimators of `inputs @ kernel`, for a kernel drawn from its posterior."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
import tensorflow_probability as tfp

from tfsvi._compat.private_tfp import FlipoutWithSigns
from tfsvi._utils.noise import Noise
from tfsvi._utils.numerics import safe_sqrt
from tfsvi.posteriors import MeanField


def reparameterization(inputs: tf.Tensor, posterior: MeanField, noise: Noise) -> tf.Tensor:
    """One kernel for the whole batch."""
    return _run_tfp_layer(tfp.layers.DenseReparameterization, inputs, posterior, noise)


def flipout(inputs: tf.Tensor, posterior: MeanField, noise: Noise) -> tf.Tensor:
    """For row n the kernel is mean + perturbation * outer(r_n, s_n), with random signs r, s."""
    signs = _signs(inputs, posterior.mean.shape[-1], noise)
    return _run_tfp_layer(FlipoutWithSigns, inputs, posterior, noise, signs=signs)


def flipout_by(
    apply: Callable[..., tf.Tensor], inputs: tf.Tensor, posterior: MeanField, noise: Noise
) -> tf.Tensor:
    """Flipout for any linear `apply(inputs, kernel)` that keeps channels on the last axis."""
    input_signs, output_signs = _signs(inputs, posterior.mean.shape[-1], noise)
    perturbation = posterior.perturbation(noise.normal(posterior.mean.shape))
    return apply(inputs, posterior.mean) + apply(inputs * input_signs, perturbation) * output_signs


def local_reparameterization(inputs: tf.Tensor, posterior: MeanField, noise: Noise) -> tf.Tensor:
    """Each row's outputs, drawn from the normal that the posterior gives them. Rank 2 only."""
    variance = posterior.output_variance(tf.square(tf.cast(inputs, posterior.mean.dtype)))
    eps = tf.cast(noise.normal_for_rows(tf.shape(inputs)[0], variance.shape[1]), variance.dtype)
    return posterior.output_mean(inputs) + tf.cast(safe_sqrt(variance) * eps, inputs.dtype)


def _signs(inputs: tf.Tensor, units: int, noise: Noise) -> list[tf.Tensor]:
    """For each row, signs of the inputs' and the outputs' last axis, shared by all positions."""
    signs = noise.signs_for_rows(tf.shape(inputs)[0], [inputs.shape[-1], units])
    positions = [1] * (inputs.shape.rank - 2)
    shaped = (tf.reshape(x, [-1, *positions, x.shape[-1]]) if positions else x for x in signs)
    return [tf.cast(each, inputs.dtype) for each in shaped]


def _run_tfp_layer(
    layer_class: type, inputs: tf.Tensor, posterior: MeanField, noise: Noise, **options: Any
) -> tf.Tensor:
    """The forward pass of a TFP layer that has our posterior and noise, and no prior or bias.

    TFP's layers belong to Keras 2. One that lives only for this call stays out of Keras 3's
    tracking and saving, holds on to no graph tensor, and costs nothing once traced.
    """
    eps = tf.cast(noise.normal(posterior.mean.shape), inputs.dtype)
    layer = layer_class(
        posterior.mean.shape[1],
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
