"""`method="auto"` for a regression on dense layers.

There moments have less error than a few hundred samples, and take the time of a few passes. They
make the outputs normal, so they stand in only where the shape of the outputs' tails hardly counts.
Their own error grows with depth and with the posterior's width, and no samples lower it.
"""

import functools
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tfsvi._heads import Head, RegressionHead
from tfsvi._network.graph import Call, UnsupportedNetworkError
from tfsvi._prediction.method import Draws
from tfsvi._prediction.moments import activations
from tfsvi._prediction.moments.method import MOST_CORRELATED_OUTPUTS, Moments, activation_in
from tfsvi._prediction.noise import white_points
from tfsvi._utils.arguments import Array
from tfsvi._utils.numerics import constant
from tfsvi.layers._dense import DENSE_LAYERS

_MOST_SAMPLES = 256  # more are as accurate as moments, and only their error goes on falling
_ONLY_TO_FIRST_ORDER = keras.layers.LayerNormalization, keras.layers.RMSNormalization


class RegressionMoments(Moments):
    """Moments, with the predictor's samples as the points of the outputs' normal."""

    def suits(self) -> bool:
        if self.samples > _MOST_SAMPLES or self._hidden_layers == 0:  # whose samples are exact
            return False
        if self._hidden_layers == 1 and self.needs_quadrature:  # which costs more than samples
            return False
        heads_suit = all(map(self._suits_head, self.heads, self.graph.outputs))
        return heads_suit and not self._is_rough() and self._has_rules()

    def draws(self, inputs: Sequence[tf.Tensor], *, for_summary: bool) -> Draws:
        outputs, features = self.walk(inputs)
        draws = []
        for output, head, points in zip(outputs, self.heads, self._points, strict=True):
            is_marginal = self._is_read_by_unit(head, for_summary)
            values = output.marginal_values if is_marginal else output.joint_values
            draws.append(values(constant(points[:, None], output.mean.dtype)))
        return Draws(draws, features)

    def points(self, width: int) -> int:
        return self.samples

    @property
    def is_refined(self) -> bool:
        """A refinement reads only the draws' means and variances."""
        return self.snapshot.refinement is not None

    @property
    def _hidden_layers(self) -> int:
        return len(self.structure.layers) - 1

    @functools.cached_property
    def _points(self) -> list[Array]:
        """For each head, `[samples, width]`."""
        widths = enumerate(head.output_shape[-1] or 1 for head in self.heads)
        return [white_points(self.samples, width, [*self.seed, 0, 2, at]) for at, width in widths]

    def _is_read_by_unit(self, head: Head, for_summary: bool) -> bool:
        """Whether nothing will read how the outputs correlate, which is costly to find."""
        if self.is_refined and head.likelihood.has_location_and_scale:
            return True
        return for_summary and head.likelihood.has_additive_noise

    def _suits_head(self, head: Head, output: keras.KerasTensor) -> bool:
        # A classifier's doubt lies in the tails of its logits, and so does some of a noise that
        # varies. Only the sum of one layer's independent units has tails like a normal's.
        ignores_tails = self.is_refined or head.likelihood.has_additive_noise
        if not (isinstance(head, RegressionHead) and (ignores_tails or self._hidden_layers == 1)):
            return False
        layer = next((x.operation for x in self.graph.calls if x.outputs[0] is output), None)
        if not isinstance(layer, DENSE_LAYERS) or layer.activation is not keras.activations.linear:
            return False
        return layer.units <= min(self.samples - 1, MOST_CORRELATED_OUTPUTS)  # for their covariance

    def _is_rough(self) -> bool:
        """Whether a row is normalised, or an activation takes another's output for a normal."""
        calls = list(filter(self.is_uncertain, self.graph.calls))
        activated = {id(call.outputs[0]) for call in calls if activation_in(call)}
        for call in calls:
            if isinstance(call.operation, _ONLY_TO_FIRST_ORDER):
                return True
            is_activation = isinstance(call.operation, activations.LAYERS) and activation_in(call)
            if is_activation and not activated.isdisjoint(map(id, call.args)):
                return True
        return False

    def _has_rules(self) -> bool:
        """Tries the uncertain calls on a row of zeros, without running the trunk."""

        def visit(call: Call, args: Any, kwargs: Any) -> Any:
            if self.is_uncertain(call):
                return self.apply(call, args, kwargs, [])
            return list(map(_row_of_zeros, call.outputs))

        try:
            with tf.init_scope(), self.snapshot.frozen():
                self.graph.walk(map(_row_of_zeros, self.graph.inputs), visit)
        except UnsupportedNetworkError:
            return False
        return True


class SteadyMoments(RegressionMoments):
    """Those of a network that is about to be refined."""

    is_refined = True


def _row_of_zeros(symbol: keras.KerasTensor | None) -> tf.Tensor | None:
    if symbol is None:
        return None
    return tf.zeros([1 if n is None else n for n in symbol.shape], symbol.dtype)
