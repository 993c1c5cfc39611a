"""What all variational layers share: the posterior, its prior, and the KL between them."""

import math
import warnings
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp
from numpy.typing import ArrayLike

from tfsvi import priors
from tfsvi._compat import private_keras
from tfsvi._utils import arguments
from tfsvi._utils.noise import Noise
from tfsvi._utils.numerics import inverse_softplus, softplus
from tfsvi.layers._each_sample import apply_each
from tfsvi.layers._inputs import InputAwareLayer
from tfsvi.layers._sampling import active_sampler
from tfsvi.posteriors import MeanField

DEFAULT_INIT_STDDEV = 0.02


class VariationalLayer(InputAwareLayer):
    """A layer whose kernel has the posterior N(kernel_mean, softplus(kernel_rho)^2).

    A subclass says how a kernel meets the inputs, and which estimator it trains with. The methods
    after `set_kernel_posterior` are for that, and for tfsvi's own samplers.
    """

    def __init__(
        self,
        *,
        prior: priors.Prior | None = None,
        init_stddev: float = DEFAULT_INIT_STDDEV,
        kl_weight: float | None = None,
        seed: int | None = None,
        prior_is_centered: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if kl_weight is not None:
            kl_weight = arguments.number("kl_weight", kl_weight, minimum=0)
        self.prior = checked_prior(prior) or priors.Normal()
        self._default_prior = None if prior else self.prior
        self.init_stddev = arguments.number("init_stddev", init_stddev, minimum=0, inclusive=False)
        self.kl_weight = kl_weight
        self.seed = arguments.optional_integer("seed", seed, minimum=0)
        self.seed_generator = keras.random.SeedGenerator(self.seed)
        # The prior is then about `prior_center`: a variable, since a config of millions of numbers
        # would take minutes to save.
        self.prior_is_centered = prior_is_centered

    @property
    def kernel_posterior(self) -> tfp.distributions.Distribution:
        """The posterior as a TFP distribution. One event is a whole kernel."""
        return self.posterior().distribution()

    @property
    def kernel_prior(self) -> tfp.distributions.Distribution:
        """The prior, with any scale that it has learned. One event is a whole kernel."""
        return self.posterior().prior_distribution()

    def posterior(self) -> MeanField:
        """The kernel's posterior as it is now. Gradients reach the layer's variables."""
        self._require_built()
        center = tf.convert_to_tensor(self.prior_center) if self.prior_is_centered else None
        stddev = softplus(tf.convert_to_tensor(self.kernel_rho))
        return MeanField(self.mean_kernel(), stddev, self.prior.for_kernel(self.fan_in()), center)

    def set_kernel_posterior(self, mean: ArrayLike, stddev: ArrayLike) -> None:
        """Writes the posterior.

        Args:
            mean: One number, or an array in the kernel's shape.
            stddev: Likewise, and above 0.

        Example:
            ```python
            network.layers[0].set_kernel_posterior(mean=0.0, stddev=0.1)
            ```
        """
        self._require_built()
        shape = tuple(self.kernel_rho.shape)
        means = arguments.parameter("mean", mean)
        stddevs = arguments.parameter("stddev", stddev, positive=True)
        for name, value in (("mean", means), ("stddev", stddevs)):
            if value.shape not in ((), shape):
                raise ValueError(
                    f"`{name}` has shape {value.shape}, but the kernel of layer '{self.name}' has "
                    f"shape {shape}. Pass one number or an array of that shape."
                )
        for variable, part in self._split_over_variables(np.broadcast_to(means, shape)):
            variable.assign(part)
        self.kernel_rho.assign(np.broadcast_to(inverse_softplus(stddevs), shape))

    @property
    def has_prior(self) -> bool:
        """Whether `prior` was chosen, and is not merely the default."""
        return self.prior is not self._default_prior

    def fan_in(self) -> ArrayLike:
        """How many inputs a weight's unit sums: one number, or one for each weight."""
        return math.prod(self.kernel_rho.shape[:-1])

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "prior": keras.saving.serialize_keras_object(self.prior if self.has_prior else None),
            "init_stddev": self.init_stddev,
            "kl_weight": self.kl_weight,
            "seed": self.seed,
            **({"prior_is_centered": True} if self.prior_is_centered else {}),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "VariationalLayer":
        return cls(**{**config, "prior": keras.saving.deserialize_keras_object(config["prior"])})

    def _add_scales(self, shape: tuple[int, ...]) -> None:
        """Adds the variables that a kernel of this shape needs beside its means."""
        _require_broadcasting(self.prior, shape)
        if self.prior_is_centered:
            self.prior_center = self.add_weight(
                shape, initializer="zeros", trainable=False, autocast=False, name="prior_center"
            )
        self.kernel_rho = self.add_weight(
            name="kernel_rho",
            shape=shape,
            initializer=keras.initializers.Constant(float(inverse_softplus(self.init_stddev))),
            regularizer=_WeightedKL(self) if self.kl_weight else None,
            autocast=False,
        )

    def mean_kernel(self) -> tf.Tensor:
        """The posterior's means: one variable's in its shape, or several's as one vector."""
        values = map(tf.convert_to_tensor, self._mean_variables())
        parts = [tf.cast(each, self.variable_dtype) for each in values]
        return parts[0] if len(parts) == 1 else tf.concat([tf.reshape(p, [-1]) for p in parts], 0)

    def _split_over_variables(self, kernel: Any) -> list[tuple[keras.Variable, tf.Tensor]]:
        """Each variable of the means, with its part of something shaped like `mean_kernel()`."""
        variables = self._mean_variables()
        sizes = [each.shape.num_elements() for each in variables]
        parts = tf.split(kernel, sizes) if len(sizes) > 1 else [kernel]
        return [(v, tf.reshape(part, v.shape)) for v, part in zip(variables, parts, strict=True)]

    def _apply_drawn_kernel(self, inputs: Any) -> Any:
        """By the active sampler, or else by the layer's own estimator and noise."""
        if sampler := active_sampler.get():
            return sampler(self, inputs)
        if self.kl_weight is None and self.trainable and private_keras.inside_plain_fit():
            warnings.warn(
                f"Layer '{self.name}' is being trained without its KL term, so its uncertainty "
                "will be wrong. Wrap the network in `tfsvi.BayesianModel`, or give the layer "
                "`kl_weight=1 / N` for N training rows (0 if you add the KL yourself).",
                stacklevel=2,
            )
        noise = Noise.from_seed(self.seed_generator.next())
        return self.estimate(inputs, noise, once_per_row=self.takes_vectors(inputs))

    def apply_one_draw(self, inputs: Any, noise: Noise) -> Any:
        """The inputs times one kernel, which all rows share."""
        posterior = self.posterior()
        return self.apply_kernel(inputs, posterior.draw(noise.normal(posterior.mean.shape)))

    def _saved_variables(self) -> dict[str, keras.Variable]:
        return {**super()._saved_variables(), "noise_state": self.seed_generator.state}

    def _require_built(self) -> None:
        if not self.built:
            raise ValueError(
                f"Layer '{self.name}' has no weights yet. Start the network with `keras.Input`, "
                "or call it on a batch first."
            )

    # What a subclass defines

    def _mean_variables(self) -> list[keras.Variable]:
        """Those that hold the posterior's means."""
        raise NotImplementedError

    def plain_twin(self) -> keras.Layer:
        """A new Keras layer that computes the same from fixed kernels."""
        raise NotImplementedError

    def take_weights(self, plain: keras.Layer) -> None:
        """Sets the means and the point estimates to the weights of such a twin."""
        raise NotImplementedError

    def give_weights(self, plain: keras.Layer) -> None:
        """The reverse of `take_weights`."""
        raise NotImplementedError

    def takes_vectors(self, inputs: Any) -> bool:
        """Whether this call multiplies one vector for each row by the kernel."""
        return inputs.shape.rank == 2

    def samples_per_perturbation(self) -> int:
        """How many of a predictor's samples may flip the signs of one perturbation."""
        return 1

    def estimate(self, inputs: Any, noise: Noise, *, once_per_row: bool) -> Any:
        """The inputs times a kernel drawn by this layer's estimator: by default one for all rows.

        `once_per_row` says that a row meets the kernel as one vector, in one call.
        """
        return self.apply_one_draw(inputs, noise)

    def estimate_by_row(self, inputs: Any, noise: Noise, *, once_per_row: bool) -> Any:
        """Like `estimate`, with each row's draw as independent of the others as it can be."""
        return self.apply_one_draw(inputs, noise)

    def apply_kernel(self, inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        """The inputs times this kernel, before any bias and activation."""
        raise NotImplementedError

    def apply_kernels(self, inputs: tf.Tensor, kernels: tf.Tensor, *, copies: int) -> tf.Tensor:
        """`[copies * batch, ...]` through `[samples, ...]` kernels to `[samples * batch, ...]`.

        `copies` is 1 or `samples`.
        """
        return apply_each(self.apply_kernel, inputs, kernels, copies)


class _WeightedKL(keras.regularizers.Regularizer):
    """Keras evaluates a regulariser once a step; `add_loss` would count a shared layer twice."""

    def __init__(self, layer: VariationalLayer) -> None:
        self.layer = layer

    def __call__(self, _: tf.Tensor) -> tf.Tensor:
        return self.layer.kl_weight * self.layer.posterior().kl_divergence()


def _require_broadcasting(prior: priors.Prior, shape: tuple[int, ...]) -> None:
    for name in ("loc", "scale", "gain"):
        value = prior.get_config().get(name, 0.0)
        try:
            np.broadcast_to(value, shape)
        except ValueError:
            raise ValueError(
                f"The `prior` has a `{name}` of shape {np.shape(value)}, but the kernel has shape "
                f"{shape}. Pass one number, or an array that broadcasts to it."
            ) from None


def variational_layers(network: keras.Layer) -> list[VariationalLayer]:
    return [x for x in private_keras.all_layers(network) if isinstance(x, VariationalLayer)]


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

    It comes from the variables, not from a forward pass, and counts a shared layer once.

    Args:
        network: A Keras model or layer that holds layers from `tfsvi.layers`.

    Returns:
        A float32 scalar. In a loop of your own, add it to the mean data loss, divided by the
        number of training rows.

    Example:
        ```python
        penalty = tfsvi.kl_divergence(network) / len(x)
        ```
    """
    require_keras_3(network)
    terms = [layer.posterior().kl_divergence() for layer in require_variational_layers(network)]
    return tf.add_n([tf.cast(each, tf.float32) for each in terms])


def checked_prior(prior: Any) -> priors.Prior | None:
    if prior is not None and not isinstance(prior, priors.Prior):
        raise TypeError(
            f"`prior` must come from `tfsvi.priors`. Received: {prior!r}. Pass, for example, "
            "`tfsvi.priors.Normal(scale=0.5)`."
        )
    return prior
