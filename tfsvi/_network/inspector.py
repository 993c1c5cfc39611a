"""Finds a network's signature, builds the network if need be, and keeps its surveys."""

import weakref
from typing import Any

import keras
import tensorflow as tf

from tfsvi._network.signature import Signature
from tfsvi._network.survey import Survey, UnsupportedNetworkError, apply_mean_kernel, survey
from tfsvi._precision import in_float32
from tfsvi._strategies import current_strategy, scope_of
from tfsvi.layers._base import require_keras_3, require_variational_layers, variational_layers
from tfsvi.layers._sampling import sampling
from tfsvi.likelihoods._base import Likelihood

# A subclassed network declares no inputs, so the ones that it last took stand in for them.
_last_taken: weakref.WeakKeyDictionary[keras.Layer, Signature] = weakref.WeakKeyDictionary()


class Inspector:
    """A network and its likelihood, checked against each other as soon as the inputs are known."""

    def __init__(self, network: keras.Layer, likelihood: Likelihood) -> None:
        require_keras_3(network)
        if not isinstance(likelihood, Likelihood):
            raise TypeError(
                f"`likelihood` must be an object from `tfsvi.likelihoods`. Received: "
                f"{likelihood!r}. Pass, for example, `tfsvi.likelihoods.Gaussian()`."
            )
        self.network = network
        self.likelihood = likelihood
        self.strategy = current_strategy()
        self._declared = Signature.declared_by(network)
        self._surveys: dict[tuple[Signature, bool], Survey] = {}
        if self._declared:
            require_variational_layers(network)
        if self.signature:
            self.survey(self.signature)

    @property
    def signature(self) -> Signature | None:
        return self._declared or _last_taken.get(self.network)

    @property
    def layers(self) -> list[Any]:
        return variational_layers(self.network)

    def signature_for(self, name: str, x: Any) -> Signature:
        """The signature through which the network takes `x`, which may be data or specs."""
        if self._declared:
            return self._declared
        guesses = Signature.guesses(name, x)
        if self.signature and self.signature.covers(guesses[0]):
            return self.signature
        if isinstance(self.network, keras.Sequential):  # its first call fixes its input for good
            guesses = guesses[-1:]
        failures = []
        for guess in guesses:
            try:
                return self.adopt(guess)
            except UnsupportedNetworkError:
                raise
            except (TypeError, ValueError, tf.errors.OpError) as error:
                failures.append(error)
        shapes = [tuple(spec.shape) for spec in guesses[0].specs]
        known = (
            f" It last took {[tuple(s.shape) for s in self.signature.specs]}."
            if self.signature
            else ""
        )
        raise ValueError(
            f"The network failed on `{name}`, of shape {shapes}.{known} Pass the columns that it "
            f"was built for, or mend the cause: {failures[-1]}"
        ) from failures[-1]

    def adopt(self, signature: Signature) -> Signature:
        """Builds the network for `signature`, and remembers it."""
        with tf.init_scope(), scope_of(self.strategy), sampling(apply_mean_kernel):
            example = [tf.constant(array) for array in signature.example(2)]
            # A Sequential model's input takes its first layer's type, which must not be 16 bits.
            first = self.network.layers[:1] if isinstance(self.network, keras.Sequential) else []
            with in_float32(*first):
                self.network(signature.pack(example), training=False)
        self._declared = Signature.declared_by(self.network)
        signature = self._declared or signature
        self.survey(signature)
        _last_taken[self.network] = signature
        return signature

    def survey(self, signature: Signature, *, training: bool = False) -> Survey:
        if (signature, training) not in self._surveys:
            with tf.init_scope(), scope_of(self.strategy):
                found = survey(self.network, signature, training=training)
                self._attach_likelihood(found)
            self._surveys[signature, training] = found
        return self._surveys[signature, training]

    def _attach_likelihood(self, found: Survey) -> None:
        if self.likelihood._takes_logits and found.output_op in ("Softmax", "Sigmoid"):
            raise UnsupportedNetworkError(
                f"{type(self.likelihood).__name__} needs logits, but `network` ends in a "
                f"{found.output_op.lower()}. Remove that activation: predictions are "
                "probabilities all the same."
            )
        try:
            self.likelihood._attach(found.output_shape)
        except ValueError as error:
            raise UnsupportedNetworkError(str(error)) from None
