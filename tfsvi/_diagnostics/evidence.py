"""What the findings are judged on. Each thing is measured once, when a finding first needs it."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfsvi._data.batch import Batch
from tfsvi._diagnostics import inputs
from tfsvi._diagnostics.skill import Targets, reference_skill, targets_of
from tfsvi._heads import Head
from tfsvi._heads.base import Summary
from tfsvi._network.signature import Signature
from tfsvi._network.structure import outputs_for
from tfsvi._prediction.ensemble import Ensemble
from tfsvi._prediction.snapshot import Snapshot
from tfsvi._utils.arguments import Array
from tfsvi._utils.noise import Noise
from tfsvi.layers._affine import AffineLayer
from tfsvi.layers._base import VariationalLayer

_SAMPLES, _DRAWS = 16, 8  # of the whole network, and of one layer
_FAINT = 0.1  # a unit's variance over the rows, beside that from its weights' noise


@dataclasses.dataclass
class Evidence:
    """Of one head of a network, without any refinement, on up to `skill.MOST_ROWS` rows."""

    snapshot: Snapshot
    signature: Signature
    index: int  # of the head
    sample: Batch  # with that head's targets only
    is_steered: bool = False
    # Only `fit` knows this: that it saw noise take a layer's weights over.
    has_faded: bool = False
    # Only `diagnose` knows these. It asks the model's own predictor, on all the rows.
    is_refined: bool = False
    skill: float = math.nan
    overconfidence: float = 0.0  # promised less observed coverage, or 0 if that could be chance
    column_names: Sequence[str] = ()

    @functools.cached_property
    def network_skill(self) -> float:
        """The best that can be said for it, at its mean weights or over draws. At least 0."""
        head = self._head
        predictions = head.expectation(self._outputs), head.expectation_in(self._summary)
        return max(*(self._targets.best_skill(np.array(each)) for each in predictions), 0.0)

    @functools.cached_property
    def weight_noise(self) -> float:
        """The variance that the weights' draws add to the mean, over that of the targets."""
        return self._targets.beside_constant(np.array(self._summary.get("epistemic_variance", 0)))

    @functools.cached_property
    def reference_skill(self) -> float:
        return reference_skill(self.sample.inputs, self._targets)

    @functools.cached_property
    def switched_off(self) -> dict[str, float]:
        """The share of each layer's units, by its name, in one pass at the mean weights."""
        shares: dict[str, float] = {}

        def at_means(layer: VariationalLayer, values: Any) -> Any:
            product = layer.apply_kernel(values, layer.mean_kernel())
            shares[layer.name] = _switched_off(layer, values, product)
            return product

        outputs_for(self.snapshot.inspector.network, self.signature, self.sample.inputs, at_means)
        return shares

    @functools.cached_property
    def far_from_unit_size(self) -> dict[str, str]:
        inspector, names = self.snapshot.inspector, self.column_names
        return inputs.far_from_unit_size(inspector, self.signature, self.sample.inputs, names)

    @property
    def _head(self) -> Head:
        return self.snapshot.inspector.heads(self.signature)[self.index]

    @functools.cached_property
    def _outputs(self) -> tf.Tensor:
        """At the mean weights, with any mask."""
        outputs = self.snapshot.inspector.outputs_at_means(self.signature, self.sample.inputs)
        return keras.tree.flatten(outputs)[self.index]

    @functools.cached_property
    def _summary(self) -> Summary:
        ensemble = Ensemble([self.snapshot], _SAMPLES)
        tensors = map(tf.constant, self.sample.inputs)
        return self._head.summary_in(ensemble.summarize(self.signature, *tensors))

    @functools.cached_property
    def _targets(self) -> Targets:
        head, (_, (y,), (weights,)) = self._head, self.sample
        ones = tf.ones(head.target_shape(self._outputs.shape))
        return targets_of(head, y, head.weighted(ones, self._outputs, weights))


def _switched_off(layer: VariationalLayer, values: Any, product: Any) -> float:
    """A unit is off if its weights' noise drowns it, or if its activation never changes."""
    mean = _table(product)
    draws = (layer.apply_one_draw(values, Noise.from_seed((1, n))) for n in range(_DRAWS))
    noise = np.mean([np.mean((_table(each) - mean) ** 2, axis=0) for each in draws], axis=0)
    is_off = mean.var(axis=0) <= _FAINT * noise
    if isinstance(layer, AffineLayer):
        bias = 0 if layer.bias is None else tf.cast(layer.bias, product.dtype)
        is_off |= np.ptp(_table(layer.activation(product + bias)), axis=0) == 0
    return float(is_off.mean())


def _table(values: Any) -> Array:
    first = np.asarray(next(filter(tf.is_tensor, keras.tree.flatten(values))), float)
    return first.reshape(-1, first.shape[-1])
