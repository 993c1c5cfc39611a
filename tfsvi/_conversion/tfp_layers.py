"""Reads the posterior and the prior out of a stock TFP layer's callbacks."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp
import tf_keras
from tensorflow_probability import distributions as tfd

from tfsvi import layers, priors
from tfsvi._conversion.plain_layers import activation_of, option_of, refuse
from tfsvi._utils.arguments import Array
from tfsvi.layers._base import VariationalLayer

TWINS = {
    tfp.layers.DenseFlipout: layers.DenseFlipout,
    tfp.layers.DenseLocalReparameterization: layers.DenseLocalReparameterization,
    tfp.layers.DenseReparameterization: layers.DenseReparameterization,
    tfp.layers.Convolution1DFlipout: layers.Conv1DFlipout,
    tfp.layers.Convolution1DReparameterization: layers.Conv1DReparameterization,
    tfp.layers.Convolution2DFlipout: layers.Conv2DFlipout,
    tfp.layers.Convolution2DReparameterization: layers.Conv2DReparameterization,
}
_GEOMETRY = "units", "filters", "kernel_size", "strides", "padding", "data_format", "dilation_rate"
_DEFAULT = "Leave that argument at its default."


def convert(layer: Any) -> VariationalLayer:
    geometry = {name: getattr(layer, name) for name in _GEOMETRY if hasattr(layer, name)}
    features = int(layer.kernel_posterior.event_shape_tensor()[-2]) if layer.built else 2
    window = geometry.get("kernel_size", ())
    shape = [*window, features, geometry.get("units") or geometry["filters"]]
    posterior, kernel_variables = _probe(layer.kernel_posterior_fn, shape)
    if not isinstance(_inner(posterior), tfd.Normal):
        refuse(layer, "its `kernel_posterior_fn` is not a mean-field normal", _DEFAULT)
    _require_sampling(layer)
    twin = TWINS[type(layer)](
        **geometry,
        activation=activation_of(layer),
        activity_regularizer=option_of(layer, layer.activity_regularizer),
        prior=_prior(layer, shape),
        init_stddev=float(np.mean(posterior.stddev())),
        name=layer.name,
        trainable=layer.trainable,
        **_options(layer, "kernel", kernel_variables),
        **_bias_options(layer, shape[-1]),
    )
    if layer.built:
        sizes = [None] * len(window)
        is_first = geometry.get("data_format") == "channels_first"
        twin.build((None, features, *sizes) if is_first else (None, *sizes, features))
        twin.set_kernel_posterior(layer.kernel_posterior.mean(), layer.kernel_posterior.stddev())
        if twin.bias is not None:
            twin.bias.assign(layer.bias_posterior.mean())
    return twin


def _probe(make: Any, shape: list[int]) -> tuple[Any, list[dict[str, Any]]]:
    """Runs a callback on variables of our own. Returns its distribution, and what it asked for."""
    asked = []

    def add_variable(name: str = "", shape: Sequence[int] = (), **options: Any) -> tf.Variable:
        asked.append({"name": name, **options})
        initializer = tf_keras.initializers.get(options.get("initializer") or "zeros")
        return tf.Variable(initializer(shape, tf.float32))

    return make(tf.float32, shape, "probe", True, add_variable), asked


def _inner(distribution: Any) -> Any:
    while isinstance(distribution, tfd.Independent | tfd.Sample):
        distribution = distribution.distribution
    return distribution


def _require_sampling(layer: Any) -> None:
    standard = tfd.Independent(tfd.Normal(tf.zeros((100, 100)), 1.0), 2)
    if not 0.9 < np.std(layer.kernel_posterior_tensor_fn(standard)) < 1.1:
        refuse(layer, "its `kernel_posterior_tensor_fn` does not sample", _DEFAULT)


def _prior(layer: Any, shape: list[int]) -> priors.Normal:
    if layer.kernel_prior_fn is None:
        refuse(layer, "it has no prior", "Give it a normal one, such as the default.")
    prior, variables = _probe(layer.kernel_prior_fn, shape)
    if any(each.get("trainable", True) for each in variables):
        refuse(layer, "its prior is trainable", "Give it a fixed normal prior.")
    if not isinstance(_inner(prior), tfd.Normal | tfd.MultivariateNormalDiag):
        refuse(layer, "its prior is not an independent normal", "Give it a normal prior.")
    loc, scale = _parameters(layer.kernel_prior if layer.built else prior)
    if not layer.built:
        wider, _ = _probe(layer.kernel_prior_fn, [*shape[:-2], shape[-2] + 1, shape[-1]])
        if not all(map(np.array_equal, _parameters(wider), (loc, scale))):
            refuse(layer, "its prior depends on the number of inputs", "Build it first.")
    return priors.Normal(loc, scale)


def _parameters(prior: Any) -> list[Array]:
    """The mean and the standard deviation, each as one number where all weights share it."""
    arrays = [np.asarray(each) for each in (prior.mean(), prior.stddev())]
    return [each.flat[0] if (each == each.flat[0]).all() else each for each in arrays]


def _bias_options(layer: Any, units: int) -> dict[str, Any]:
    if layer.bias_posterior_fn is None:
        return {"use_bias": False}
    posterior, variables = _probe(layer.bias_posterior_fn, [units])
    if not isinstance(_inner(posterior), tfd.Deterministic) or layer.bias_prior_fn is not None:
        refuse(layer, "its bias has a posterior or a prior, and ours is a point estimate", _DEFAULT)
    return _options(layer, "bias", variables)


def _options(layer: Any, prefix: str, variables: list[dict[str, Any]]) -> dict[str, Any]:
    """The regulariser and the constraint of the means. Those of other variables have no twin."""
    options = {}
    for variable in variables:
        for kind in ("regularizer", "constraint"):
            if variable["name"] == "probe_loc":
                options[f"{prefix}_{kind}"] = option_of(layer, variable.get(kind))
            elif variable.get(kind) is not None:
                refuse(layer, f"its scale has a {kind}", "Remove it.")
    return options
