"""What all variational layers share: the posterior, its prior, and the KL between them."""

import warnings
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp
from numpy.typing import ArrayLike

from tfsvi import _arguments, _private_keras, priors
from tfsvi._named_weights import NamedWeightsLayer
from tfsvi._noise import Noise
from tfsvi.layers._each_sample import apply_each
from tfsvi.layers._sampling import current_sampler
from tfsvi.layers._softplus import inverse_softplus, softplus

DEFAULT_INIT_STDDEV = 0.02


class VariationalLayer(NamedWeightsLayer):
    """A layer whose kernel has the posterior N(kernel_mean, softplus(kernel_rho)^2).

    A subclass says how a kernel meets the inputs, and which estimator it trains with.
    """

    def __init__(
        self,
        *,
        prior: priors._Prior | None = None,
        init_stddev: float = DEFAULT_INIT_STDDEV,
        kl_weight: float | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if kl_weight is not None:
            kl_weight = _arguments.number("kl_weight", kl_weight, minimum=0)
        self.prior = priors._checked(prior)
        self.init_stddev = _arguments.number("init_stddev", init_stddev, minimum=0, inclusive=False)
        self.kl_weight = kl_weight
        self.seed = _arguments.optional_integer("seed", seed, minimum=0)
        self._key = object()  # which a predictor's copy of the layer shares
        self._seeds = keras.random.SeedGenerator(self.seed)
        # If set before `build`, the prior is about `prior_center`: a variable, since a config of
        # millions of numbers would take minutes to save.
        self._prior_is_centered = False

    @property
    def kernel_posterior(self) -> tfp.distributions.Distribution:
        """The posterior as it is now. One event is a whole kernel."""
        mean, stddev = self._posterior()
        return tfp.distributions.Independent(
            tfp.distributions.Normal(mean, stddev), mean.shape.rank
        )

    @property
    def kernel_prior(self) -> tfp.distributions.Distribution:
        """The prior, with any scale that it has learned. One event is a whole kernel."""
        mean, stddev = self._posterior()
        each = self.prior._distribution(self._from_center(mean), stddev)
        each = tfp.distributions.BatchBroadcast(each, mean.shape)
        if self._prior_is_centered:
            each = tfp.bijectors.Shift(tf.convert_to_tensor(self.prior_center))(each)
        return tfp.distributions.Independent(each, mean.shape.rank)

    def set_kernel_posterior(self, mean: ArrayLike, stddev: ArrayLike) -> None:
        """Writes the posterior. Each argument is one number, or has the kernel's shape."""
        self._require_built()
        shape = tuple(self.kernel_rho.shape)
        means = _arguments.parameter("mean", mean)
        stddevs = _arguments.parameter("stddev", stddev, positive=True)
        for name, value in (("mean", means), ("stddev", stddevs)):
            if value.shape not in ((), shape):
                raise ValueError(
                    f"`{name}` has shape {value.shape}, but the kernel of layer '{self.name}' has "
                    f"shape {shape}. Pass one number or an array of that shape."
                )
        for variable, part in self._split_over_variables(np.broadcast_to(means, shape)):
            variable.assign(part)
        self.kernel_rho.assign(np.broadcast_to(inverse_softplus(stddevs), shape))

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "prior": keras.saving.serialize_keras_object(self.prior),
            "init_stddev": self.init_stddev,
            "kl_weight": self.kl_weight,
            "seed": self.seed,
            **({"prior_is_centered": True} if self._prior_is_centered else {}),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "VariationalLayer":
        config = {**config, "prior": keras.saving.deserialize_keras_object(config["prior"])}
        is_centered = config.pop("prior_is_centered", False)
        layer = cls(**config)
        layer._prior_is_centered = is_centered
        return layer

    def _add_scales(self, shape: tuple[int, ...]) -> None:
        self.prior._check_shape(shape)
        if self._prior_is_centered:
            self.prior_center = self.add_weight(
                name="prior_center",
                shape=shape,
                initializer="zeros",
                trainable=False,
                autocast=False,
            )
        self.kernel_rho = self.add_weight(
            name="kernel_rho",
            shape=shape,
            initializer=keras.initializers.Constant(float(inverse_softplus(self.init_stddev))),
            regularizer=_WeightedKL(self) if self.kl_weight else None,
            autocast=False,
        )

    def _posterior(self) -> tuple[tf.Tensor, tf.Tensor]:
        """The kernel's means and standard deviations."""
        self._require_built()
        return self._means(), softplus(tf.convert_to_tensor(self.kernel_rho))

    def _means(self) -> tf.Tensor:
        """Those of one variable in its shape, or those of several as one vector."""
        values = map(tf.convert_to_tensor, self._mean_variables())
        parts = [tf.cast(each, self.variable_dtype) for each in values]
        return parts[0] if len(parts) == 1 else tf.concat([tf.reshape(p, [-1]) for p in parts], 0)

    def _split_over_variables(self, kernel: Any) -> list[tuple[keras.Variable, tf.Tensor]]:
        """Each variable of the means, with its part of something shaped like `_means()`."""
        variables = self._mean_variables()
        sizes = [each.shape.num_elements() for each in variables]
        parts = tf.split(kernel, sizes) if len(sizes) > 1 else [kernel]
        return [(v, tf.reshape(part, v.shape)) for v, part in zip(variables, parts, strict=True)]

    def _from_center(self, mean: tf.Tensor) -> tf.Tensor:
        return mean - self.prior_center if self._prior_is_centered else mean

    def _kl(self) -> tf.Tensor:
        mean, stddev = self._posterior()
        return self.prior._kl(self._from_center(mean), stddev)

    def _apply_drawn_kernel(self, inputs: Any) -> Any:
        if sampler := current_sampler():
            return sampler(self, inputs)
        if self.kl_weight is None and self.trainable and _private_keras.inside_plain_fit():
            warnings.warn(
                f"Layer '{self.name}' is being trained without its KL term, so its uncertainty "
                "will be wrong. Wrap the network in `tfsvi.BayesianModel`, or give the layer "
                "`kl_weight=1 / N` for N training rows (0 if you add the KL yourself).",
                stacklevel=2,
            )
        return self._estimate(inputs, self._fresh_noise(), once_per_row=self._takes_vectors(inputs))

    def _apply_one_draw(self, inputs: Any, noise: Noise) -> Any:
        mean, stddev = self._posterior()
        return self._apply_kernel(
            inputs, mean + stddev * tf.cast(noise.normal(mean.shape), mean.dtype)
        )

    def _fresh_noise(self) -> Noise:
        return Noise.from_seed(self._seeds.next())

    def _saved_variables(self) -> dict[str, keras.Variable]:
        return {**super()._saved_variables(), "noise_state": self._seeds.state}

    def _require_built(self) -> None:
        if not self.built:
            raise ValueError(
                f"Layer '{self.name}' has no weights yet. Start the network with `keras.Input`, "
                "or call it on a batch first."
            )

    def _mean_variables(self) -> list[keras.Variable]:
        raise NotImplementedError

    def _plain_twin(self) -> keras.Layer:
        """A new Keras layer that computes the same from fixed kernels."""
        raise NotImplementedError

    def _take_weights(self, plain: keras.Layer) -> None:
        """Sets the means and the point estimates to the weights of such a twin."""
        raise NotImplementedError

    def _give_weights(self, plain: keras.Layer) -> None:
        raise NotImplementedError

    def _takes_vectors(self, inputs: Any) -> bool:
        """Whether this call multiplies one vector for each row by the kernel."""
        return inputs.shape.rank == 2

    def _most_sharing_samples(self) -> int:
        """How many of a predictor's samples may flip the signs of one perturbation."""
        return 1

    def _estimate(self, inputs: tf.Tensor, noise: Noise, *, once_per_row: bool) -> tf.Tensor:
        """The inputs times a kernel drawn by this layer's estimator.

        `once_per_row` says that a row meets the kernel as one vector, in one call.
        """
        raise NotImplementedError

    def _estimate_by_row(self, inputs: tf.Tensor, noise: Noise, *, once_per_row: bool) -> tf.Tensor:
        """Like `_estimate`, with each row's draw as independent of the others as it can be."""
        raise NotImplementedError

    def _apply_kernel(self, inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        raise NotImplementedError

    def _apply_kernels(self, inputs: tf.Tensor, kernels: tf.Tensor, *, copies: int) -> tf.Tensor:
        """`[copies * batch, ...]` through `[samples, ...]` kernels to `[samples * batch, ...]`.

        `copies` is 1 or `samples`.
        """
        return apply_each(self._apply_kernel, inputs, kernels, copies)


class _WeightedKL(keras.regularizers.Regularizer):
    """Keras evaluates a regulariser once a step; `add_loss` would count a shared layer twice."""

    def __init__(self, layer: VariationalLayer) -> None:
        self.layer = layer

    def __call__(self, _: tf.Tensor) -> tf.Tensor:
        return self.layer.kl_weight * self.layer._kl()


def variational_layers(network: keras.Layer) -> list[VariationalLayer]:
    return [
        layer for layer in _private_keras.all_layers(network) if isinstance(layer, VariationalLayer)
    ]


def require_variational_layers(network: keras.Layer) -> list[VariationalLayer]:
    if not (layers := variational_layers(network)):
        raise ValueError(
            f"`network` has no variational layer. Received: '{network.name}'. Use at least one "
            "layer from `tfsvi.layers`, such as `DenseFlipout` in place of `Dense`."
        )
    return layers


def require_keras_3(network: Any) -> None:
    if not isinstance(network, keras.Layer):
        raise TypeError(
            f"`network` must be a Keras 3 model or layer. Received: {type(network)}. Convert a "
            "model of stock TFP layers with `tfsvi.from_tfp` first."
        )


@tf.autograph.experimental.do_not_convert
def kl_divergence(network: keras.Layer) -> tf.Tensor:
    """KL(posterior || prior), summed over every variational layer of a model or layer.

    It comes from the variables, not from a forward pass, and counts a shared layer once. In a loop
    of your own, add `kl_divergence(network) / N` to the mean data loss, for N training rows.
    """
    require_keras_3(network)
    return tf.add_n(
        [tf.cast(each._kl(), tf.float32) for each in require_variational_layers(network)]
    )
