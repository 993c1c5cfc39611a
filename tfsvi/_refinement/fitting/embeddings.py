"""Lets new rows reach the posteriors of their own items in a variational embedding."""

import dataclasses
from typing import Any

import keras
import numpy as np
import scipy.optimize
import tensorflow as tf

from tfsvi._data.batch import Batch
from tfsvi._prediction.snapshot import Snapshot
from tfsvi._refinement.fitting.evidence import Examiner
from tfsvi._refinement.mean_pass import MeanPass, is_embedding
from tfsvi._refinement.novelty import is_sequence
from tfsvi._refinement.refined import picked
from tfsvi._utils.anonymity import FEWEST_ROWS
from tfsvi._utils.arguments import Array

_MOST_PASSES = 20
_PROBES = 8  # random sums of the rows, whose squared slopes estimate the curvature


def with_items_learned(examiner: Examiner, batch: Batch) -> Examiner:
    """A diagonal Laplace approximation, with the items' present posteriors as the prior."""
    snapshot, signature = examiner.reader.snapshot, examiner.reader.signature
    inputs = list(map(tf.constant, batch.inputs))
    examiner = _with_items_familiar(examiner, inputs)
    if not (before := {x: own for x, own in snapshot.posteriors.items() if is_embedding(x)}):
        return examiner
    evidence = examiner.evidence(batch)

    def moved(tables: list[tf.Tensor]) -> list[tf.Tensor]:
        """Each head's refined means at these tables, by a pass at the means."""
        pairs = zip(before.items(), tables, strict=True)
        changed = {layer: dataclasses.replace(own, mean=table) for (layer, own), table in pairs}
        trace = MeanPass(snapshot.with_posteriors(changed), signature, tf.float64).trace(inputs)
        seen, found = examiner.refined.see(trace), []
        for index, own in enumerate(evidence):
            rows = examiner.refined.as_rows(trace, index, trace.outputs[index][None])[0]
            mean = picked(rows, own.observer.columns)
            change = examiner.refined.change(seen, index, mean, tf.zeros_like(mean))
            found.append(tf.gather(examiner.refined.patched(*change, index).mean, own.kept))
        return found

    def means_and_slopes(tables: list[tf.Tensor]) -> tuple[list[Array], Any]:
        """The second takes a factor for each mean to the slopes of their sum, as one vector."""
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(tables)
            means = moved(tables)

        def slopes(factors: list[Array]) -> Array:
            found = tape.gradient(means, tables, list(map(tf.constant, factors)), "zero")
            return np.concatenate([np.ravel(tf.convert_to_tensor(each)) for each in found])

        return [each.numpy() for each in means], slopes

    mean, stddev = (
        np.concatenate([np.ravel(getattr(each, name)) for each in before.values()], dtype=float)
        for name in ("mean", "stddev")
    )

    def as_tables(flat: Array) -> list[tf.Tensor]:
        shapes = [each.mean.shape for each in before.values()]
        parts = np.split(flat, np.cumsum([each.num_elements() for each in shapes[:-1]], dtype=int))
        triples = zip(parts, shapes, before.values(), strict=True)
        return [tf.constant(x.reshape(shape), own.mean.dtype) for x, shape, own in triples]

    def curvature(means: list[Array], slopes: Any, weights: list[Array]) -> Array:
        random, triples = np.random.default_rng(0), zip(evidence, means, weights, strict=True)
        roots = [np.sqrt(_by_column(w, x) * own.observe(x).precisions) for own, x, w in triples]
        probes = ([x * random.choice([-1, 1], x.shape) for x in roots] for _ in range(_PROBES))
        return np.mean([slopes(each) ** 2 for each in probes], axis=0)

    start, slopes = means_and_slopes(as_tables(mean))
    moments = examiner.reader.moments(examiner.reader.mean_pass.trace(inputs), inputs)
    weights = [
        own.weights_at(x, variance[own.kept][:, own.observer.columns])
        for own, x, (_, variance) in zip(evidence, start, moments, strict=True)
    ]
    reached = np.flatnonzero(first := curvature(start, slopes, weights))
    units = (stddev**-2 + first)[reached] ** -0.5  # in which the search is quick

    def at(steps: Array) -> Array:
        flat = mean.copy()
        flat[reached] += units * steps
        return flat

    def loss(steps: Array) -> tuple[float, Array]:
        means, slopes = means_and_slopes(as_tables(at(steps)))
        triples = list(zip(evidence, means, weights, strict=True))
        fit = sum(np.sum(w * own.log_likelihood(x)) for own, x, w in triples)
        pulls = [_by_column(w, x) * np.multiply(*own.observe(x)[:2]) for own, x, w in triples]
        z = units * steps / stddev[reached]
        return z @ z / 2 - fit, units * (z / stddev[reached] - slopes(pulls)[reached])

    if not len(reached):
        return examiner
    options = {"maxfun": _MOST_PASSES, "ftol": 1e-4}
    found = scipy.optimize.minimize(loss, 0 * units, method="L-BFGS-B", jac=True, options=options)
    tables = as_tables(at(found.x))
    stddevs = as_tables((stddev**-2 + curvature(*means_and_slopes(tables), weights)) ** -0.5)
    after = {
        layer: dataclasses.replace(own, mean=table, stddev=spread).frozen()
        for (layer, own), table, spread in zip(before.items(), tables, stddevs, strict=True)
    }
    return examiner.changed(snapshot.with_posteriors(after))


def assign_embeddings(snapshot: Snapshot, layers: list[keras.Layer]) -> None:
    """Writes the snapshot's posteriors into a model's own `layers`, for the items that differ."""
    for layer in filter(is_embedding, layers):
        after, before = snapshot.posteriors[snapshot.own(layer)], layer.posterior()
        rho, is_same = layer.kernel_rho.numpy(), np.equal(after.stddev, before.stddev)
        layer.set_kernel_posterior(after.mean, after.stddev)
        layer.kernel_rho.assign(np.where(is_same, rho, layer.kernel_rho.numpy()))


def _with_items_familiar(examiner: Examiner, inputs: list[tf.Tensor]) -> Examiner:
    """An item with enough new rows is no rarer than the rarest that counted as seen."""
    novelty, tables = examiner.refinement.novelty, []
    tokens = examiner.reader.mean_pass.trace(inputs).tokens.values() if novelty.surprisals else ()
    for values, table in zip(tokens, novelty.surprisals, strict=True):
        items, counts = np.unique(np.asarray(values, int), return_counts=True)
        items = items[(counts >= FEWEST_ROWS) & (items >= 0)]
        seen = table[table < table.max()]
        if len(items) and len(seen) and not is_sequence(values) and table[-1] == table.max():
            table = np.pad(table, (0, max(items.max() + 2 - len(table), 0)), "edge")
            table[items] = np.minimum(table[items], seen.max())
        tables.append(table)
    return examiner.changed(novelty=dataclasses.replace(novelty, surprisals=tables))


def _by_column(weights: Array, means: Array) -> Array:
    return weights.repeat(means.shape[1] // weights.shape[1], axis=1)
