"""A model's posterior at one moment."""

import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfsvi._compat import private_keras
from tfsvi._network.inspector import Inspector
from tfsvi._network.signature import Signature
from tfsvi._network.units import load_units, units_text
from tfsvi._refinement.refinement import AnyRefinement, Refinement
from tfsvi._saving.network import network_config, pop_network, require_loadable
from tfsvi.posteriors import MeanField


class Snapshot:
    """A twin of a network with copies of its weights, so that its graphs hold only constants."""

    refinement: AnyRefinement | None = None

    def __init__(self, inspector: Inspector) -> None:
        if not inspector.signature:
            raise ValueError(
                "`model` has no weights yet, or a subclassed network whose inputs are not known. "
                "Call `fit`, call the model on a batch, or start its network with `keras.Input`."
            )
        self.inspector = inspector = inspector.twin()
        self.posteriors = {
            each: each.posterior().frozen() for each in inspector.layers if each.built
        }
        variables = (each for owner in inspector.owners for each in owner.variables)
        self.state = [(each, tf.constant(each.numpy())) for each in variables]
        self.state_bytes = sum(math.prod(x.shape) * x.dtype.size for _, x in self.state)

    def refined(self, refinement: AnyRefinement | None) -> "Snapshot":
        """A copy that predicts with `refinement`, which must belong to these weights."""
        if refinement is None:
            return self
        replaced = () if isinstance(refinement, Refinement) else refinement.held
        layers = [self.inspector.layers[at] for at in replaced]
        snapshot = self.with_posteriors({x: self.posteriors[x].without_spread() for x in layers})
        snapshot.refinement, factors = refinement, refinement.noise_factors
        if not isinstance(refinement, Refinement):  # whose one head may have a name
            factors = {name: x for name in self.inspector.likelihoods for x in factors.values()}
        snapshot.inspector = self.inspector.with_noise_scaled(factors)
        return snapshot

    def with_posteriors(self, posteriors: dict[Any, MeanField]) -> "Snapshot":
        """A copy in which these layers have these."""
        vars(snapshot := object.__new__(Snapshot)).update(vars(self))
        snapshot.posteriors = self.posteriors | posteriors
        return snapshot

    def own(self, layer: Any) -> Any:
        """The twin of a variational layer. A closure in the network still calls the original."""
        return next(each for each in self.posteriors if each.kernel_rho is layer.kernel_rho)

    def frozen(self) -> keras.StatelessScope:
        """Inside, and for this thread alone, the variables have the values that were copied."""
        return keras.StatelessScope(self.state)

    def __getstate__(self) -> dict[str, Any]:
        """Keras' configs, and the copied values as each layer would save them."""
        inspector, stores = self.inspector, []
        require_loadable(inspector.network)
        with self.frozen():
            for layer in _layers(inspector):
                layer.save_own_variables(store := dict[str, Any]())
                stores.append({name: np.array(value) for name, value in store.items()})
        return {
            **network_config(inspector.network),
            "likelihoods": keras.saving.serialize_keras_object(inspector.likelihoods),
            "signature": inspector.signature and inspector.signature.get_config(),
            "columns": inspector.memory.columns,
            "facts": inspector.memory.facts,
            "units": units_text(inspector.network),
            "stores": stores,
            "refinement": self.refinement,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        network = pop_network(state, safe_mode=False)  # a pickle can run any code anyway
        inspector = Inspector(network, keras.saving.deserialize_keras_object(state["likelihoods"]))
        if not inspector.signature:
            inspector.adopt(Signature.from_config(state["signature"]))
        inspector.memory.columns = state["columns"]
        inspector.memory.facts = state.get("facts", {})
        load_units(network, state.get("units", ""))
        for layer, store in zip(_layers(inspector), state["stores"], strict=True):
            layer.load_own_variables(store)
        vars(self).update(vars(Snapshot(inspector).refined(state.get("refinement"))))


def _layers(inspector: Inspector) -> list[keras.Layer]:
    return [layer for owner in inspector.owners for layer in private_keras.all_layers(owner)]
