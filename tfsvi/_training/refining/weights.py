"""Which of the network's weights a term includes, and their prior."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfsvi._prediction.mean_pass import MeanPass
from tfsvi._refinement.linearization import Linearization
from tfsvi._refinement.readings import Readings, Stage, principal_axes
from tfsvi._utils.arguments import Array

_DEAD = 1e-4  # a unit whose mean squared slope is this far below the strongest one's
_ENOUGH = 0.9  # of a layer's squared slopes, for the chosen units to stand in for all
_FLAT = 100.0  # the prior variance of the last bias, beside the targets' own
_WIDEST = 1e4  # for a prior whose variance is infinite
_FIXED = 1e-12  # of a prior's variance, for a weight that is not to move


class Included(NamedTuple):
    linearization: Linearization
    layers: list[int]  # those that it stands in for
    prior_means: Array  # of the changes, `[1 + features, columns]`
    prior_variances: Array  # likewise
    replaced_variance: float = 0.0  # that the last layer's mean-field noise gives a typical row
    last_kernel: Array | None = None  # its means for the columns, if it is included

    def without_network(self) -> "Included":
        """With a prior that cancels the last kernel and frees only its bias."""
        assert self.last_kernel is not None
        means = np.zeros_like(self.prior_means)
        means[1 : 1 + len(self.last_kernel)] = -self.last_kernel
        variances = np.vstack([self.prior_variances[:1], _FIXED * self.prior_variances[1:]])
        return self._replace(prior_means=means, prior_variances=variances)


def included_weights(
    mean_pass: MeanPass, stages: Sequence[Stage], readings: Readings, columns: Array, budget: int
) -> Included:
    """Takes layers from the last one down, each if it fits in `budget` features.

    The hidden ones are for a single output only, since each output has slopes of its own.
    """
    layers: list[Any] = [mean_pass.structure.layers[each.layer] for each in stages]
    kernels = [_Kernel.of(mean_pass.snapshot.posteriors[layer]) for layer in layers]
    hidden, size = readings.inputs[0], 1 + readings.latent[:, columns].var(axis=0)
    bias = np.zeros((1, len(columns))), _FLAT * size[None]
    if not stages or hidden.shape[1] >= budget:
        return _projected(hidden, budget - 1, bias, size)
    if layers[0].bias is None:
        bias = bias[0], _FIXED * bias[1]
    priors = [bias, (kernels[0].offset[:, columns], kernels[0].variance[:, columns])]
    room, included = budget - 1 - hidden.shape[1], [stages[0].layer]
    path = [kernels[0].mean[:, columns], *(each.mean for each in kernels[1:])]
    path = path[:-1] if len(columns) == 1 else []
    tensors = tf.nest.map_structure(tf.constant, readings)
    units: list[Array] = []
    for at, slopes in enumerate(Linearization(None, path, ()).slopes(tensors), start=1):
        strengths, kernel = np.mean(np.square(slopes), axis=0), kernels[at]
        alive = np.argsort(-strengths)[: np.sum(strengths > _DEAD * strengths.max())]
        chosen = np.sort(alive[: room // (len(kernel.mean) + 1)])
        is_enough = strengths[chosen].sum() >= _ENOUGH * strengths.sum()
        units.append(chosen if is_enough else chosen[:0])
        if is_enough:
            room -= len(chosen) * (len(kernel.mean) + 1)
            included.append(stages[at].layer)
            variances = kernel.variance[:, chosen]
            priors.append((kernel.offset[:, chosen].reshape(-1, 1), variances.reshape(-1, 1)))
            priors.append((np.zeros((len(chosen), 1)), variances.mean(axis=0)[:, None]))
    depth = max((at for at, each in enumerate(units, start=1) if len(each)), default=0)
    means, variances = map(np.concatenate, zip(*priors, strict=True))
    linearization = Linearization(None, path[:depth], units[:depth])
    replaced = np.mean(hidden**2, axis=0) @ kernels[0].own_variance[:, columns].mean(axis=1)
    last = kernels[0].mean[:, columns]
    return Included(linearization, included, means, variances, replaced, last)


class _Kernel(NamedTuple):
    """Each is `[inputs, units]`. Any prior is taken for the normal with its moments."""

    mean: Array
    offset: Array  # from the posterior's mean to the prior's
    variance: Array  # the prior's
    own_variance: Array

    @classmethod
    def of(cls, posterior: Any) -> "_Kernel":
        mean, prior = np.asarray(posterior.mean_matrix, float), posterior.prior_distribution()
        center, variance = (
            np.float64(x).reshape(mean.shape) for x in (prior.mean(), prior.variance())
        )
        own = np.square(posterior.stddev, dtype=float).reshape(mean.shape)
        return cls(mean, np.nan_to_num(center - mean), np.fmin(variance, _WIDEST), own)


def _projected(hidden: Array, count: int, bias: tuple[Array, Array], size: Array) -> Included:
    """A change along the last inputs' principal axes, on top of the layers' own noise."""
    variances, axes = principal_axes(hidden, max(count, 1))
    prior = np.ones((len(variances), 1)) * size / (variances.sum() + 1e-30)
    means, variances = np.concatenate([bias[0], 0 * prior]), np.concatenate([bias[1], prior])
    return Included(Linearization(axes, (), ()), [], means, variances)
