"""A model's posterior at one moment."""

import copy
import math
from typing import Any

import keras
import tensorflow as tf

from tfsvi._network.inspector import Inspector
from tfsvi._network.signature import Signature
from tfsvi._refinement.interface import AnyRefinement
from tfsvi.posteriors import MeanField


class Snapshot:
    """A twin of a network with copies of its weights, so that its graphs hold only constants."""

    def __init__(self, inspector: Inspector) -> None:
        if not inspector.signature:
            raise ValueError(
                "`model` has no weights yet, or a subclassed network whose inputs are not known. "
                "Call `fit`, call the model on a batch, or start its network with `keras.Input`."
            )
        self.inspector = inspector = inspector.twin()
        self.refinement: AnyRefinement | None = None
        self.posteriors = {
            each: each.posterior().frozen() for each in inspector.layers if each.built
        }
        variables = (each for owner in inspector.owners for each in owner.variables)
        self.state = [(each, tf.constant(each.numpy())) for each in variables]
        self.state_bytes = sum(math.prod(x.shape) * x.dtype.size for _, x in self.state)

    @property
    def signature(self) -> Signature:
        assert self.inspector.signature
        return self.inspector.signature

    def refined(self, refinement: AnyRefinement | None) -> "Snapshot":
        """A copy that predicts with `refinement`, which must belong to these weights."""
        if refinement is None:
            return self
        layers = [self.inspector.layers[at] for at in refinement.replaced_layers]
        snapshot = self.with_posteriors({x: self.posteriors[x].without_spread() for x in layers})
        snapshot.refinement = refinement
        snapshot.inspector = self.inspector.with_noise_scaled(refinement.noise_factors)
        return snapshot

    def with_posteriors(self, posteriors: dict[Any, MeanField]) -> "Snapshot":
        """A copy in which these layers have these."""
        snapshot = copy.copy(self)
        snapshot.posteriors = self.posteriors | posteriors
        return snapshot

    def own(self, layer: Any) -> Any:
        """The twin of a variational layer. A closure in the network still calls the original."""
        return next(each for each in self.posteriors if each.kernel_rho is layer.kernel_rho)

    def frozen(self) -> keras.StatelessScope:
        """Inside, and for this thread alone, the variables have the values that were copied."""
        return keras.StatelessScope(self.state)
