"""A network with its heads, and what is known of its inputs and structure."""

import copy
import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfsvi import _heads
from tfsvi._compat import private_keras
from tfsvi._compat.twin import twins_of
from tfsvi._heads import Head
from tfsvi._network.graph import Graph, UnsupportedNetworkError, require_outputs
from tfsvi._network.memory import memory_of, share_memory
from tfsvi._network.signature import Signature
from tfsvi._network.structure import Structure, outputs_for, structure_of
from tfsvi._utils.arguments import Array
from tfsvi._utils.strategies import current_strategy, scope_of
from tfsvi.layers._base import require_keras_3, require_variational_layers, variational_layers
from tfsvi.likelihoods import Likelihood
from tfsvi.likelihoods._regression import LocationScale


def by_head_name(likelihood: Any) -> dict[str, Likelihood]:
    """From a model's `likelihood`, which is one or a dict of them."""
    if not isinstance(likelihood, Mapping):
        return {"": likelihood}
    names = list(likelihood)
    are_words = all(isinstance(x, str) and re.fullmatch(r"[A-Za-z]\w*", x, re.A) for x in names)
    if not (names and are_words):
        raise ValueError(
            f"The keys of `likelihood` start the names of outputs, so they must be words of "
            f"letters, digits and underscores. Received: {names}. Rename the network's outputs."
        )
    if len(set(map(id, likelihood.values()))) < len(names):
        raise ValueError(
            "`likelihood` has one object under several keys, but it learns the units and the noise "
            "of one output. Make one for each."
        )
    return dict(likelihood)


class Inspector:
    """Checks a network against its likelihoods as soon as its inputs are known.

    `likelihoods` has one for each output, by its head's name. A lone head's name is empty.
    """

    def __init__(
        self,
        network: keras.Layer,
        likelihoods: dict[str, Likelihood],
        signature: Signature | None = None,
    ) -> None:
        require_keras_3(network)
        _refuse_stateful(network)
        for likelihood in likelihoods.values():
            if not isinstance(likelihood, Likelihood):
                raise TypeError(
                    f"`likelihood` must be an object from `tfsvi.likelihoods`. Received: "
                    f"{likelihood!r}. Pass, for example, `tfsvi.likelihoods.Gaussian()`."
                )
        self.network, self.likelihoods = network, likelihoods
        self.memory = memory_of(network)
        self.strategy = current_strategy()
        self._declared = signature or Signature.declared_by(network)
        self.structures: dict[tuple[Signature, bool], Structure] = {}
        self._heads: dict[Signature, list[Head]] = {}
        if self._declared:
            require_variational_layers(network)
        if self.signature:
            self.heads(self.signature)

    @property
    def signature(self) -> Signature | None:
        return self._declared or self.memory.signature

    @property
    def layers(self) -> list[Any]:
        """The variational ones, in an order that nesting does not change."""
        called = self.structure(self.signature).layers if self.signature else []
        return list(dict.fromkeys([*called, *variational_layers(self.network)]))

    @property
    def owners(self) -> list[keras.Layer]:
        """All that has weights."""
        return [self.network, *self.likelihoods.values()]

    def prepare_to_predict(self) -> None:
        for likelihood in self.likelihoods.values():
            likelihood.prepare_to_predict()

    def outputs_at_means(self, signature: Signature, inputs: Sequence[Array]) -> Any:
        return outputs_for(self.network, signature, inputs)

    def graph(self, signature: Signature) -> Graph:
        return signature.graph(self.network, len(self.likelihoods))

    def structure(self, signature: Signature, *, training: bool = False) -> Structure:
        if (key := (signature, training)) not in self.structures:
            with tf.init_scope(), scope_of(self.strategy):
                self.structures[key] = structure_of(
                    self.network, signature, len(self.likelihoods), training=training
                )
        return self.structures[key]

    def heads(self, signature: Signature) -> list[Head]:
        """In the order of the network's outputs."""
        if signature not in self._heads:
            outputs = self.structure(signature).outputs
            require_outputs(len(outputs), len(self.likelihoods))
            pairs = zip(self._output_names(signature), outputs, strict=True)
            try:
                with tf.init_scope(), scope_of(self.strategy):
                    heads = [_heads.attach(name, self.likelihoods[name], *x) for name, x in pairs]
            except ValueError as error:
                raise UnsupportedNetworkError(str(error)) from None
            self._heads[signature] = heads
        return self._heads[signature]

    def _output_names(self, signature: Signature) -> list[str]:
        """The keys of a dict of outputs, or else the names of the layers that give them."""
        if len(wanted := list(self.likelihoods)) == 1:
            return wanted
        if graph := private_keras.graph_of(self.network):
            outputs, names = graph.output, list(graph.output_names)
        else:
            outputs, names = self._example_outputs(signature), []
        if isinstance(outputs, dict):
            names = keras.tree.flatten({name: name for name in outputs})
        if sorted(names) != sorted(wanted):
            raise UnsupportedNetworkError(
                f"`likelihood` has the keys {wanted}, but the network's outputs have the names "
                f"{names}. Let the network return a dict with those keys."
            )
        return names

    def _example_outputs(self, signature: Signature) -> Any:
        with tf.init_scope(), scope_of(self.strategy):
            return self.outputs_at_means(signature, signature.example(2))

    def twin(self) -> "Inspector":
        """One for a copy of the network that later changes do not reach.

        The copy has no mixed precision: draws often differ by less than 16 bits resolve.
        """
        twins, twin = twins_of(self.network), copy.copy(self)
        twin.network, twin.memory = twins[self.network], copy.copy(self.memory)
        twin.structures = {
            key: each.with_layers(lambda layer: twins.get(layer, layer))
            for key, each in self.structures.items()
        }
        for layer in filter(_is_mixed, twins.values()):
            layer.dtype_policy = "float32"
        for layer, name, tensor in tensor_attributes(twin.network):
            if tensor.dtype in (tf.float16, tf.bfloat16):
                setattr(layer, name, tf.cast(tensor, tf.float32))
        return twin

    def with_noise_scaled(self, factors: Mapping[str, Array]) -> "Inspector":
        """A copy whose likelihoods of these names have this many times their noise's variance."""
        other: Inspector = copy.copy(self)
        other.likelihoods = likelihoods = dict(self.likelihoods)
        for name, likelihood in self.likelihoods.items():
            own = factors.get(name, factors.get(""))
            if own is not None and isinstance(likelihood, LocationScale):
                likelihoods[name] = likelihood.with_noise_scaled(own)
        other._heads = {
            signature: [dataclasses.replace(x, likelihood=likelihoods[x.name]) for x in found]
            for signature, found in self._heads.items()
        }
        return other

    def signature_for(self, name: str, x: Any) -> Signature:
        """The signature through which the network takes `x`, which may be data or specs."""
        signature, memory = self._declared or self._signature_for(name, x), self.memory
        if not (memory.columns or memory.classes):
            return signature
        return dataclasses.replace(signature, columns=memory.columns, classes=memory.classes)

    def _signature_for(self, name: str, x: Any) -> Signature:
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
        last = self.signature and [tuple(spec.shape) for spec in self.signature.specs]
        known = f" It last took {last}." if last else ""
        raise ValueError(
            f"The network failed on `{name}`, of shape {shapes}.{known} Pass the columns that it "
            f"was built for, or mend the cause: {failures[-1]}"
        ) from failures[-1]

    def adopt(self, signature: Signature) -> Signature:
        """Builds the network for `signature`, and remembers it."""
        # A Sequential model's input takes its first layer's type, which must not be 16 bits.
        is_sequential = isinstance(self.network, keras.Sequential)
        first = private_keras.all_layers(self.network.layers[0]) if is_sequential else []
        policies = {layer: layer.dtype_policy for layer in first if _is_mixed(layer)}
        try:
            for layer in policies:
                layer.dtype_policy = "float32"
            self._example_outputs(signature)
        finally:
            for layer, policy in policies.items():
                layer.dtype_policy = policy
        self._declared = Signature.declared_by(self.network)
        self.heads(signature := self._declared or signature)
        self.memory.signature = signature
        share_memory(self.network, self.memory)
        return signature


def _is_mixed(layer: keras.Layer) -> bool:
    return layer.dtype_policy.name.startswith("mixed_") and not layer.quantization_mode


def tensor_attributes(network: keras.Layer) -> list[tuple[keras.Layer, str, tf.Tensor]]:
    """State outside variables: `Normalization.adapt`, for one, leaves its result in tensors."""
    return [
        (layer, name, value)
        for layer in private_keras.all_layers(network)
        for name, value in vars(layer).items()
        if isinstance(value, tf.Tensor)
    ]


def _refuse_stateful(network: keras.Layer) -> None:
    for layer in private_keras.all_layers(network):
        if getattr(layer, "stateful", False):
            raise UnsupportedNetworkError(
                f"Layer '{layer.name}' has `stateful=True`, which would make a row's answer depend "
                "on earlier batches. Pass `stateful=False`, and give each row its whole window."
            )
