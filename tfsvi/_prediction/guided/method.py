"""`method="local"` for a regression on a stack of dense layers."""

import functools
import math
from collections.abc import Sequence

import tensorflow as tf

from tfsvi._network.graph import Graph, run
from tfsvi._prediction.guided.dense_stack import Stage, dense_stack
from tfsvi._prediction.guided.paths import NODES_PER_PATH, SLOPE_RANK, Paths
from tfsvi._prediction.local import LocalNoise
from tfsvi._prediction.method import Draws
from tfsvi.layers._base import VariationalLayer

_FEWEST_PATHS = 7  # LiteRT multiplies up to 7 rows at once, so an eighth can double the time
_SAMPLES_PER_PATH = 5
_FEWEST_UNITS_PER_SAMPLE = 4  # in all paths together, or a narrow layer could go unseen
_RELU_TEMPORARIES = 4  # alive at once in `rectified`
_MOST_OUTPUTS = 32  # each costs a backward pass


class GuidedSamples(LocalNoise):
    """Runs the trunk, and hands its features to a few paths that the samples share."""

    def suits(self) -> bool:
        head, *others = self.heads
        # A classifier's error is in the tails of its logits, which two moments do not pin down.
        if others or head.classifies or self.samples == 1:
            return False
        if len(self.structure.once_per_row) != len(self.posteriors) or not self.stages:
            return False
        if len(self.stages) > 2:
            return bool(self.stages[-1].layer.units <= _MOST_OUTPUTS)
        return self.stages[0].is_relu  # one that needs quadrature is sampled for less

    def draws(self, inputs: Sequence[tf.Tensor], *, for_summary: bool) -> Draws:
        trunk = Graph(self.graph.inputs, self.graph.calls, self.stages[0].call.args).by_depth()
        with self.snapshot.frozen():
            features = trunk.walk(inputs, run)
            outputs = self._paths.outputs(*features, moments_suffice=self._suffice(for_summary))
        return Draws([outputs], features)

    def copies(self, *, for_summary: bool) -> int:
        """The most samples, quadrature nodes or outputs' slopes that a unit holds at once."""
        *hidden, outputs = (each.layer.units for each in self.stages)
        share = outputs / max(*hidden, outputs) if self._suffice(for_summary) else 1
        nodes = 1 if all(each.is_relu for each in self.stages[:-1]) else NODES_PER_PATH
        slopes = outputs if len(hidden) > 1 else 0
        return max(math.ceil(self.samples * share), nodes * self._count, slopes, _RELU_TEMPORARIES)

    def extra_values(self, layer: VariationalLayer) -> int:
        is_inner = layer in self.structure.layers[1:-1]
        return super().extra_values(layer) + is_inner * SLOPE_RANK * sum(layer.kernel_mean.shape)

    @functools.cached_property
    def stages(self) -> list[Stage]:
        return dense_stack(self.graph)

    @functools.cached_property
    def _paths(self) -> Paths:
        posteriors = [self.posteriors[stage.layer] for stage in self.stages]
        return Paths(self.stages, posteriors, self._count, self.samples, self.seed)

    @property
    def _count(self) -> int:
        """The number of paths. With one hidden layer there is only the row."""
        if len(self.stages) == 2:
            return 1
        narrowest = min(each.layer.units for each in self.stages[:-2])
        sharing = min(_SAMPLES_PER_PATH, narrowest / _FEWEST_UNITS_PER_SAMPLE)
        return min(self.samples, max(_FEWEST_PATHS, math.ceil(self.samples / sharing)))

    def _suffice(self, for_summary: bool) -> bool:
        """Whether the outputs' means and variances are all that is needed."""
        return for_summary and self.heads[0].likelihood.has_additive_noise
