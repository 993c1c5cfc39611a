"""Finds a network's signature, builds the network if need be, and keeps its surveys."""

import copy
import dataclasses
import weakref
from typing import Any

import keras
import tensorflow as tf

from tfsvi import _private_keras
from tfsvi._network.signature import Signature
from tfsvi._network.survey import Survey, UnsupportedNetworkError, apply_mean_kernel, survey
from tfsvi._precision import in_float32, widened
from tfsvi._strategies import current_strategy, scope_of
from tfsvi.layers._base import require_keras_3, require_variational_layers, variational_layers
from tfsvi.layers._sampling import sampling
from tfsvi.likelihoods._base import Likelihood

# A subclassed network declares no inputs, so the ones that it last took stand in for them.
_last_taken: weakref.WeakKeyDictionary[keras.Layer, Signature] = weakref.WeakKeyDictionary()
_columns: weakref.WeakKeyDictionary[keras.Layer, dict[str, list[str]]] = weakref.WeakKeyDictionary()


class Inspector:
    """A network and its likelihood, checked against each other as soon as the inputs are known."""

    def __init__(self, network: keras.Layer, likelihood: Likelihood) -> None:
        require_keras_3(network)
        if not isinstance(likelihood, Likelihood):
            raise TypeError(
                f"`likelihood` must be an object from `tfsvi.likelihoods`. Received: "
                f"{likelihood!r}. Pass, for example, `tfsvi.likelihoods.Gaussian()`."
            )
        _refuse_stateful(network)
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
        """The variational ones, in an order that nesting does not change."""
        order = self.survey(self.signature).order if self.signature else ()
        places = {key: place for place, key in enumerate(order)}
        return sorted(
            variational_layers(self.network), key=lambda x: places.get(x._key, len(order))
        )

    @property
    def columns(self) -> dict[str, list[str]]:
        return _columns.get(self.network, {})

    @columns.setter
    def columns(self, columns: dict[str, list[str]]) -> None:
        _columns[self.network] = columns

    def twin(self) -> "Inspector":
        """For a copy of the network that later changes do not reach, and that runs in float32."""
        twin = copy.copy(self)
        twin.network, twin._surveys = _private_keras.twin_of(self.network), dict(self._surveys)
        twin.columns = self.columns
        if self.signature:
            _last_taken[twin.network] = self.signature
        for layer in _private_keras.all_layers(twin.network):
            if layer.dtype_policy.name.startswith("mixed_") and not layer.quantization_mode:
                layer.dtype_policy = "float32"
        for layer, name, tensor in tensor_attributes(twin.network):
            vars(layer)[name] = widened(tensor)
        return twin

    def signature_for(self, name: str, x: Any) -> Signature:
        """The signature through which the network takes `x`, which may be data or specs."""
        signature, columns = self._signature_for(name, x), self.columns
        return dataclasses.replace(signature, columns=columns) if columns else signature

    def _signature_for(self, name: str, x: Any) -> Signature:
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


def tensor_attributes(network: keras.Layer) -> list[tuple[keras.Layer, str, tf.Tensor]]:
    """State outside variables: `Normalization.adapt`, for one, leaves its result in tensors."""
    return [
        (layer, name, value)
        for layer in _private_keras.all_layers(network)
        for name, value in vars(layer).items()
        if isinstance(value, tf.Tensor)
    ]


def _refuse_stateful(network: keras.Layer) -> None:
    for layer in _private_keras.all_layers(network):
        if getattr(layer, "stateful", False):
            raise UnsupportedNetworkError(
                f"Layer '{layer.name}' has `stateful=True`, which would make a row's answer depend "
                "on earlier batches. Pass `stateful=False`, and give each row its whole window."
            )
