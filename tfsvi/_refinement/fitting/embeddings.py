"""Lets new rows reach their own items: in a variational embedding, and in the novelty."""

import dataclasses
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import scipy.optimize
import tensorflow as tf

from tfsvi._data.batch import Batch
from tfsvi._prediction.snapshot import Snapshot
from tfsvi._refinement.fitting.extraction import FeatureExtractor
from tfsvi._refinement.fitting.new_rows import read_new_rows
from tfsvi._refinement.fitting.observations import by_column
from tfsvi._refinement.mean_pass import MeanPass, is_embedding
from tfsvi._refinement.refined import RefinedBatch, picked
from tfsvi._refinement.refinement import Refinement
from tfsvi._refinement.views import is_sequence
from tfsvi._utils.anonymity import FEWEST_ROWS
from tfsvi._utils.arguments import Array
from tfsvi.posteriors import MeanField

_MOST_PASSES = 20
_PROBES = 8  # random sums of the rows, whose squared gradients estimate the curvature

Pullback = Callable[[list[Array]], Array]  # from a factor for each mean to their sum's gradient


def with_items_learned(
    extractor: FeatureExtractor, refinement: Refinement, batch: Batch
) -> FeatureExtractor:
    """A diagonal Laplace approximation, with the items' present posteriors as the prior."""
    if not any(map(is_embedding, extractor.snapshot.posteriors)):
        return extractor
    tables = _Tables(extractor, refinement, batch)
    curvature = tables.curvature(tables.mean)
    if not len(reached := np.flatnonzero(curvature)):
        return extractor
    stddev = tables.stddev[reached]
    units = (stddev**-2 + curvature[reached]) ** -0.5  # in which the search is quick

    def moved(steps: Array) -> Array:
        values = tables.mean.copy()
        values[reached] += units * steps
        return values

    def loss(steps: Array) -> tuple[float, Array]:
        log_likelihood, gradient = tables.log_likelihood(moved(steps))
        z = units * steps / stddev
        return z @ z / 2 - log_likelihood, units * (z / stddev - gradient[reached])

    options = {"maxfun": _MOST_PASSES, "ftol": 1e-4}
    found = scipy.optimize.minimize(loss, 0 * units, method="L-BFGS-B", jac=True, options=options)
    mode = moved(found.x)
    after = tables.posteriors(mode, (tables.stddev**-2 + tables.curvature(mode)) ** -0.5)
    snapshot = extractor.snapshot.with_posteriors({x: own.frozen() for x, own in after.items()})
    return FeatureExtractor(snapshot, extractor.signature)


class _Tables:
    """All of a network's variational embeddings as one vector, and what new rows say of it."""

    def __init__(self, extractor: FeatureExtractor, refinement: Refinement, batch: Batch) -> None:
        self._extractor, self._refinement = extractor, refinement
        self._inputs = list(map(tf.constant, batch.inputs))
        self._before = {k: v for k, v in extractor.snapshot.posteriors.items() if is_embedding(k)}
        self.mean = _flat([each.mean for each in self._before.values()])
        self.stddev = _flat([each.stddev for each in self._before.values()])
        self._heads = read_new_rows(extractor, refinement, batch)
        pairs = zip(self._heads, self._refined_means(self.mean)[0], strict=True)
        self._weights = [rows.robust_weights(x, rows.network_variance) for rows, x in pairs]

    def posteriors(self, mean: Array, stddev: Array) -> dict[Any, MeanField]:
        found, start = {}, 0
        for layer, own in self._before.items():
            end = start + own.mean.shape.num_elements()
            both = np.reshape([mean[start:end], stddev[start:end]], (2, *own.mean.shape))
            table, spread = tf.unstack(tf.constant(both, own.mean.dtype))
            found[layer] = dataclasses.replace(own, mean=table, stddev=spread)
            start = end
        return found

    def log_likelihood(self, values: Array) -> tuple[float, Array]:
        """With its gradient."""
        (means, pullback), total, scores = self._refined_means(values), 0.0, []
        for rows, mean, weights in zip(self._heads, means, self._weights, strict=True):
            residuals, precisions, _ = rows.observe(mean)
            total += np.sum(weights * rows.log_likelihood(mean))
            scores.append(by_column(weights, mean.shape[1]) * residuals * precisions)
        return total, pullback(scores)

    def curvature(self, values: Array) -> Array:
        """The diagonal of the Gauss-Newton matrix, by Hutchinson's estimator."""
        (means, pullback), random = self._refined_means(values), np.random.default_rng(0)
        roots = [
            np.sqrt(by_column(weights, mean.shape[1]) * rows.observe(mean).precisions)
            for rows, mean, weights in zip(self._heads, means, self._weights, strict=True)
        ]
        probes = ([x * random.choice([-1, 1], x.shape) for x in roots] for _ in range(_PROBES))
        return np.mean([pullback(each) ** 2 for each in probes], axis=0)

    def _refined_means(self, values: Array) -> tuple[list[Array], Pullback]:
        """Each head's with these in the tables, by a pass at the means."""
        posteriors, means = self.posteriors(values, self.stddev), []
        snapshot = self._extractor.snapshot.with_posteriors(posteriors)
        mean_pass = MeanPass(snapshot, self._extractor.signature, tf.float64)
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(tables := [each.mean for each in posteriors.values()])
            trace = mean_pass.trace(self._inputs)
            refined = RefinedBatch(self._refinement, mean_pass, trace)
            for index, rows in enumerate(self._heads):
                outputs = mean_pass.draws_as_rows(trace, index, trace.outputs[index][None])[0]
                mean = picked(outputs, rows.correction.columns)
                change = refined.posterior(index, mean, tf.zeros_like(mean))
                means.append(tf.gather(change.mean, rows.numbers))

        def pullback(factors: list[Array]) -> Array:
            return _flat(tape.gradient(means, tables, list(map(tf.constant, factors)), "zero"))

        return [each.numpy() for each in means], pullback


def assign_embeddings(snapshot: Snapshot, layers: list[keras.Layer]) -> None:
    """Writes the snapshot's posteriors into a model's own `layers`, for the items that differ."""
    for layer in filter(is_embedding, layers):
        after, before = snapshot.posteriors[snapshot.own(layer)], layer.posterior()
        rho, is_same = layer.kernel_rho.numpy(), np.equal(after.stddev, before.stddev)
        layer.set_kernel_posterior(after.mean, after.stddev)
        layer.kernel_rho.assign(np.where(is_same, rho, layer.kernel_rho.numpy()))


def with_items_familiar(
    extractor: FeatureExtractor, refinement: Refinement, batch: Batch
) -> Refinement:
    """An item with enough new rows is no rarer than the rarest that counted as seen."""
    if not refinement.novelty.surprisals:
        return refinement
    tokens, tables = extractor.trace(list(map(tf.constant, batch.inputs))).tokens, []
    for values, table in zip(tokens.values(), refinement.novelty.surprisals, strict=True):
        items, counts = np.unique(np.asarray(values, int), return_counts=True)
        items = items[(counts >= FEWEST_ROWS) & (items >= 0)]
        seen = table[table < table.max()]
        if len(items) and len(seen) and not is_sequence(values) and table[-1] == table.max():
            table = np.pad(table, (0, max(items.max() + 2 - len(table), 0)), "edge")
            table[items] = np.minimum(table[items], seen.max())
        tables.append(table)
    novelty = dataclasses.replace(refinement.novelty, surprisals=tables)
    return dataclasses.replace(refinement, novelty=novelty)


def _flat(tensors: list[Any]) -> Array:
    return np.concatenate([np.ravel(tf.convert_to_tensor(x)) for x in tensors], dtype=float)
