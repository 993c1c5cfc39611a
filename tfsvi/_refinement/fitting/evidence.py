"""What new rows say, beside what a refined model believed of them."""

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf

from tfsvi._data.batch import Batch
from tfsvi._network.signature import Signature
from tfsvi._prediction.choosing import STEADY
from tfsvi._prediction.snapshot import Snapshot
from tfsvi._refinement.fitting.observations import Observations, Observer, targets_and_weights
from tfsvi._refinement.fitting.rows import Reader, require_usable
from tfsvi._refinement.refined import Refined
from tfsvi._refinement.refinement import Refinement
from tfsvi._utils.arguments import Array

_OUTLIER = 4.0  # deviations, past which a target counts for less unless others bear it out


@dataclasses.dataclass(frozen=True)
class Evidence:
    """One head's rows of weight above 0."""

    observer: Observer
    outputs: Array  # the means of the network's, `[rows, width]`
    targets: Array
    weights: Array  # `[rows, n]`
    coordinates: Array
    places: Array
    prior: Array  # the refined means without any patch, `[rows, columns]`
    deviations: Array  # their prior ones, which a classifier's columns share
    noise_factors: Array  # on the likelihood's variance
    bounds: Array | None
    is_unfamiliar: Array
    kept: Array  # the numbers of these rows among all
    classifies: bool

    def log_likelihood(self, means: Array) -> Array:
        logs = self.observer.log_likelihood(self._with(means), self.targets).numpy()
        return np.where(self.weights > 0, logs, 0)

    def observe(self, means: Array) -> Observations:
        return self.observer(self._with(means), self.targets)

    def weights_at(self, means: Array, variance: Array, missed: Any = 0) -> Array:
        """Of the targets' log-likelihoods, `[rows, n]`, given the means and their `variance`.

        What the model cannot represent, `missed`, is noise to it. A target that is far out counts
        as under Student's t. But the scale of that is never below the second largest error, so one
        mistyped target is ignored and a new regime is believed.
        """
        if self.classifies:
            return self.weights
        residuals, _, noise = self.observe(means)
        errors = np.abs(residuals) / np.sqrt(self.noise_factors * noise + variance)
        errors = np.where(self.weights > 0, errors, 0)
        usual = np.quantile(np.pad(errors, [(1, 0), (0, 0)]), 0.9, axis=0, method="lower")
        limit = np.maximum(usual, _OUTLIER)
        belief = (limit / np.maximum(errors, limit)) ** 2
        return belief / (self.noise_factors / (self.weights + 1e-30) + missed / noise)

    def _with(self, means: Array) -> Array:
        outputs, columns = self.outputs.copy(), self.observer.columns
        if self.bounds is not None:  # and no nearer to them than is safe for the likelihood
            own = outputs[:, columns]
            means = np.clip(
                means, *(end + (own - end) / 100 for end in self.bounds.clip(-1e30, 1e30))
            )
        outputs[:, columns] = means
        return outputs


class Examiner:
    """Reads new rows through a refined model."""

    def __init__(self, snapshot: Snapshot, signature: Signature, refinement: Refinement) -> None:
        self.reader, self.refinement = Reader(snapshot, signature), refinement
        parts = self.reader.mean_pass, self.reader.method, STEADY
        self.refined = Refined(refinement, *parts, draws_functions=False)

    def changed(self, snapshot: Snapshot | None = None, **fields: Any) -> "Examiner":
        refinement = dataclasses.replace(self.refinement, **fields)
        return Examiner(snapshot or self.reader.snapshot, self.reader.signature, refinement)

    def evidence(self, batch: Batch) -> list[Evidence]:
        """For each head."""
        reader, inputs, found = self.reader, list(map(tf.constant, batch.inputs)), []
        seen = self.refined.see(trace := reader.mean_pass.trace(inputs))
        is_unfamiliar = self.refinement.novelty.rank(seen.measures.distances).numpy() > 0.99
        for index, (mean, variance) in enumerate(reader.moments(trace, inputs)):
            head, correction = reader.heads[index], self.refinement.corrections[index]
            moments = (tf.constant(each[:, correction.columns]) for each in (mean, variance))
            change, places = self.refined.change(seen, index, *moments)
            require_usable([places, mean, variance])
            outputs = trace.outputs[index]
            targets, weights = targets_and_weights(head, batch, index, outputs, len(mean))
            prior_variance = np.broadcast_to(change.prior_variance, change.mean.shape)
            if head.classifies:
                prior_variance = prior_variance.mean(axis=1, keepdims=True)
            factors = np.resize(self.refinement.noise_factors.get(head.name, 1), weights.shape[1])
            by_row = np.ones((len(mean), 1)) if change.noise_factor is None else change.noise_factor
            kept = np.flatnonzero(weights.any(axis=1))
            evidence = Evidence(
                Observer(reader.snapshot, head, mean.shape[1]),
                outputs=mean[kept],
                targets=targets[kept],
                weights=weights[kept],
                coordinates=self.refined.coordinates(seen, index).numpy()[kept],
                places=places.numpy()[kept],
                prior=change.mean.numpy()[kept],
                deviations=np.sqrt(prior_variance)[kept],
                noise_factors=(factors * np.asarray(by_row))[kept],
                bounds=correction.bounds,
                is_unfamiliar=np.repeat(is_unfamiliar, len(mean) // batch.size)[kept],
                kept=kept,
                classifies=head.classifies,
            )
            found.append(evidence)
        return found
