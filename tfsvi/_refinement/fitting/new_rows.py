"""What the rows of an `update` say, beside what the refined model believed of them."""

import abc
import dataclasses

import numpy as np
import tensorflow as tf

from tfsvi._data.batch import Batch
from tfsvi._refinement.correction import Correction
from tfsvi._refinement.fitting.extraction import FeatureExtractor, require_usable
from tfsvi._refinement.fitting.observations import ClassResponse, Observations, WorkingResponse
from tfsvi._refinement.refined import RefinedBatch
from tfsvi._refinement.refinement import Refinement
from tfsvi._utils.arguments import Array

_OUTLIER = 4.0  # deviations, past which a target counts for less unless others bear it out


@dataclasses.dataclass(frozen=True)
class NewRows(abc.ABC):
    """One head's rows of weight above 0. Its methods take `means` for the refined columns."""

    response: WorkingResponse
    correction: Correction
    numbers: Array  # of these rows among all of the batch's
    outputs: Array  # the means of the network's, `[rows, width]`
    network_variance: Array  # `[rows, columns]`, as are the next two
    prior_mean: Array  # refined, but without any patch
    prior_variance: Array
    targets: Array
    weights: Array  # `[rows, n]`
    noise_factors: Array  # on the likelihood's variance
    coordinates: Array  # in which the correction sees them
    places: Array  # and a patch
    is_unfamiliar: Array

    @property
    @abc.abstractmethod
    def deviations(self) -> Array:
        """Of a patch's prior, `[rows, columns]`, or `[rows, 1]` if the columns share one."""

    @abc.abstractmethod
    def robust_weights(self, means: Array, variance: Array, missed: Array | float = 0.0) -> Array:
        """Of the targets' log-likelihoods, `[rows, n]`, given the means and their `variance`.

        What the model cannot represent of that variance, `missed`, is noise to it.
        """

    def log_likelihood(self, means: Array) -> Array:
        logs = self.response.log_likelihood(self._outputs_with(means), self.targets).numpy()
        return np.where(self.weights > 0, logs, 0)

    def observe(self, means: Array) -> Observations:
        return self.response(self._outputs_with(means), self.targets)

    def _outputs_with(self, means: Array) -> Array:
        outputs, columns = self.outputs.copy(), self.correction.columns
        outputs[:, columns] = self.correction.within_bounds(means, tf.constant(outputs[:, columns]))
        return outputs


class NewLabels(NewRows):
    """The logits share one patch's precision, and no label is an outlier."""

    @property
    def deviations(self) -> Array:
        return np.sqrt(self.prior_variance.mean(axis=1, keepdims=True))

    def robust_weights(self, means: Array, variance: Array, missed: Array | float = 0.0) -> Array:
        return self.weights


class NewValues(NewRows):
    """An error of e deviations has the weight min(1, (r / e)²), much as under Student's t.

    r is at least the errors' 90% quantile without their largest. So one mistyped target is ignored,
    and a new regime is believed.
    """

    @property
    def deviations(self) -> Array:
        return np.sqrt(self.prior_variance)

    def robust_weights(self, means: Array, variance: Array, missed: Array | float = 0.0) -> Array:
        residuals, _, noise = self.observe(means)
        errors = np.abs(residuals) / np.sqrt(self.noise_factors * noise + variance)
        errors = np.where(self.weights > 0, errors, 0)
        usual = np.quantile(np.pad(errors, [(1, 0), (0, 0)]), 0.9, axis=0, method="lower")
        limit = np.maximum(usual, _OUTLIER)
        belief = (limit / np.maximum(errors, limit)) ** 2
        return belief / (self.noise_factors / (self.weights + 1e-30) + missed / noise)


def read_new_rows(
    extractor: FeatureExtractor, refinement: Refinement, batch: Batch
) -> list[NewRows]:
    """For each head."""
    inputs, found = list(map(tf.constant, batch.inputs)), list[NewRows]()
    trace = extractor.trace(inputs)
    refined = RefinedBatch(refinement, extractor, trace)
    is_unfamiliar = refinement.novelty.rank(refined.distances).numpy() > 0.99
    for index, (outputs, variances) in enumerate(extractor.moments(trace, inputs)):
        head, correction = extractor.heads[index], refinement.corrections[index]
        mean, variance = outputs[:, correction.columns], variances[:, correction.columns]
        prior = refined.prior(index, tf.constant(mean), tf.constant(variance))
        require_usable([places := refined.places(index), outputs, variances])
        targets, weights = extractor.targets(index, batch, trace, len(mean))
        noise_factors = np.resize(refinement.noise_factors.get(head.name, 1), weights.shape)
        if prior.noise_factor is not None:
            noise_factors = noise_factors * prior.noise_factor.numpy()
        response = extractor.response(index, outputs.shape[1])
        noise_factors = 1 + (noise_factors - 1) * response.own_shares(outputs, targets)
        by_row = {
            "outputs": outputs,
            "network_variance": variance,
            "prior_mean": prior.mean,
            "prior_variance": np.broadcast_to(prior.prior_variance, mean.shape),
            "targets": targets,
            "weights": weights,
            "noise_factors": noise_factors,
            "coordinates": refined.coordinates[index],
            "places": places,
            "is_unfamiliar": np.repeat(is_unfamiliar, len(mean) // batch.size),
        }
        numbers = np.flatnonzero(weights.any(axis=1))
        by_row = {name: np.asarray(values)[numbers] for name, values in by_row.items()}
        kind = NewLabels if isinstance(response, ClassResponse) else NewValues
        found.append(kind(response, correction, numbers, **by_row))
    return found
