"""Measures the loss of the posterior's predictions, row by row, in the middle of a fit."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from tfsvi import likelihoods
from tfsvi._data.batch import Batch, in_chunks, joined
from tfsvi._data.held_out import NO_ROWS, Survey
from tfsvi._data.identities import identities
from tfsvi._data.subsets import Subset, joined_by_shape, size_of
from tfsvi._network.signature import Signature
from tfsvi._training.objective import Objective
from tfsvi._utils.arguments import Array
from tfsvi._utils.interrupts import uninterrupted
from tfsvi.layers._base import kl_divergence

DRAWS = 4
_VALUES_PER_CHUNK = 2**22


class MonitoredRows:
    """Held-out or validation rows and a few trained ones, joined so that one call measures both.

    Attributes:
        held_out: The places of the held-out rows in `batches`, in an order that depends only on
            their values. So their losses can be paired with those of an earlier fit.
        trained: The places of the others.
        groups: Of the rows in `held_out`, numbered from 0. Without any, each row is its own.
        checksum: Of the held-out inputs. A file keeps it.
        fingerprint: Equal for the same held-out inputs, targets and weights.
    """

    def __init__(self, held_out: Subset, trained: Subset, survey: Survey | None) -> None:
        """`survey` is that of the data which the held-out rows were taken from, if any."""
        self.batches, order = joined_by_shape([*held_out, *trained])
        ids = np.concatenate([NO_ROWS, *(identities(each.inputs) for each in held_out)])
        whole = np.concatenate([NO_ROWS, *(identities(each.flat()) for each in held_out)])
        by_value = np.argsort(whole, stable=True)
        self.held_out = np.argsort(order)[by_value]
        self.trained = np.flatnonzero(order >= size_of(held_out))
        self.groups = np.arange(len(ids))
        if survey and survey.groups is not None:
            sorter = np.argsort(survey.ids)
            places = sorter[np.searchsorted(survey.ids, ids[by_value], sorter=sorter)]
            self.groups = np.unique(survey.groups[places], return_inverse=True)[1]
        self.checksum, self.fingerprint = int(ids.sum()) % 2**52, whole[by_value].tobytes()


class Measurement(NamedTuple):
    held_out: Array  # the losses of `MonitoredRows.held_out`
    groups: Array  # of those
    trained: Array
    kl: float
    variance: float  # of the trained rows' errors, if a head has `SquaredError`


def is_squared_error(likelihood: likelihoods.Likelihood) -> bool:
    return isinstance(likelihood, likelihoods.SquaredError)


class HeldOutLoss:
    """-log mean_s p(y | x, w_s), over a few draws w_s of the weights.

    Their noise is always the same, so a change of the loss is one of the model. A squared error
    counts as the loss under normal noise of a given variance.
    """

    def __init__(self, objective: Objective, signature: Signature) -> None:
        self._objective, self._signature = objective, signature
        self._heads = objective.inspector.heads(signature)
        self._functions: dict[tuple[tf.TensorSpec, ...], Callable[..., list[tf.Tensor]]] = {}

    def __call__(self, rows: MonitoredRows, variance: float) -> Measurement:
        """`variance` is that of the last measurement, or 0 before the first."""
        sums, weights, kl, squares = self.by_row(rows.batches, variance or 1.0)
        counts = weights > 0  # a sequence may be masked from end to end
        held_out, trained = (each[counts[each]] for each in (rows.held_out, rows.trained))
        total, weight = squares[trained].sum(axis=0)
        return Measurement(
            _per_weight(sums[held_out], weights[held_out]),
            rows.groups[counts[rows.held_out]],
            _per_weight(sums[trained], weights[trained]),
            kl,
            total / weight if weight and 0 < total < np.inf else variance,
        )

    def by_row(self, subset: Subset, variance: float = 1.0) -> tuple[Array, Array, float, Array]:
        """Each row's sum of weighted losses, its sum of weights, the KL, and `squares`.

        That is `[rows, 2]`: like the first two, of a draw's error under `SquaredError`.
        """
        structure, parts = self._objective.inspector.structure(self._signature), []
        for batch in subset:
            rows = structure.rows_within(_VALUES_PER_CHUNK, batch.inputs, self._signature)
            specs = tuple(batch.specs(self._signature, self._heads))
            for chunk in in_chunks(batch.flat(), rows):
                tensors = map(tf.constant, chunk, [spec.dtype for spec in specs])
                parts.append(self._function(specs)(tf.constant(variance, tf.float32), *tensors))
        sums, weights, squares = joined([each[:-1] for each in parts])
        return sums.astype(float), weights, float(parts[0][-1]), squares.astype(float)

    def _function(self, specs: tuple[tf.TensorSpec, ...]) -> Callable[..., list[tf.Tensor]]:
        if specs not in self._functions:
            with uninterrupted():
                function = tf.function(self._measure, autograph=False)
                self._functions[specs] = function.get_concrete_function(tf.TensorSpec([]), *specs)
        return self._functions[specs]

    def _measure(self, variance: tf.Tensor, *flat: tf.Tensor) -> list[tf.Tensor]:
        batch = Batch.from_flat(self._signature, flat)
        losses, weights, squares = tf.map_fn(
            lambda number: self._one_draw(batch, number, variance),
            tf.range(DRAWS),
            fn_output_signature=(tf.float32,) * 3,
        )
        mixed = tf.math.multiply_no_nan(-tfp.math.reduce_logmeanexp(-losses, axis=0), weights[0])
        sums = (tf.reduce_sum(each, axis=1) for each in (mixed, weights[0]))
        kl = kl_divergence(self._objective.inspector.network)
        return [*sums, tf.reduce_mean(squares, axis=0), kl]

    def _one_draw(
        self, batch: Batch, number: tf.Tensor, variance: tf.Tensor
    ) -> tuple[tf.Tensor, ...]:
        """The loss and the weight of all the heads' targets, `[rows, targets]`, and `squares`."""
        drawn, parts = self._objective.draw(self._signature, batch.inputs, fixed=number), []
        rows = tf.shape(batch.inputs[0])[0]
        squares = tf.zeros([rows, 2])
        for head, y, given, outputs in zip(self._heads, *batch[1:], drawn, strict=True):
            losses = head.losses(y, outputs)
            weights = head.weighted(tf.ones_like(losses), outputs, given)
            losses, weights = (tf.reshape(each, [rows, -1]) for each in (losses, weights))
            if is_squared_error(head.likelihood):
                squares += tf.reduce_sum(tf.stack([losses * weights, weights], axis=1), axis=2)
                losses = (losses / variance + tf.math.log(2 * math.pi * variance)) / 2
            parts.append([losses, weights])
        return *(tf.concat(each, axis=1) for each in zip(*parts, strict=True)), squares


def _per_weight(losses: Array, weights: Array) -> Array:
    """Values whose mean is the weighted mean loss, and whose spread is that of its terms."""
    if not len(losses):
        return losses
    mean = losses.sum() / weights.sum()
    return mean + (losses - mean * weights) / weights.mean()
