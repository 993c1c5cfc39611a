"""Measures the loss of the posterior's predictions, row by row, in the middle of a fit."""

import math
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from tfsvi import likelihoods
from tfsvi._data.batch import Batch
from tfsvi._data.streams import in_chunks
from tfsvi._data.subsets import Subset
from tfsvi._network.signature import Signature
from tfsvi._training.objective import Objective
from tfsvi._utils.arguments import Array
from tfsvi._utils.interrupts import uninterrupted
from tfsvi.layers._base import kl_divergence

DRAWS = 4
_VALUES_PER_CHUNK = 2**22


class Losses(NamedTuple):
    sums: Array  # of each row's weighted losses
    weights: Array  # their sum for each row
    kl: float
    squares: Array  # `[rows, 2]`: like the first two, of a draw's error under `SquaredError`


def is_squared_error(likelihood: likelihoods.Likelihood) -> bool:
    return isinstance(likelihood, likelihoods.SquaredError)


class Gauge:
    """Its noise is always the same, so a change of the loss is one of the model."""

    def __init__(self, objective: Objective, signature: Signature) -> None:
        self._objective, self._signature = objective, signature
        self._heads = objective.inspector.heads(signature)
        self._functions: dict[Any, Any] = {}

    def __call__(self, subset: Subset, variance: float = 1.0) -> Losses:
        """A squared error counts as the loss under normal noise of this variance."""
        structure, parts = self._objective.inspector.structure(self._signature), []
        for batch in subset:
            rows = structure.rows_within(_VALUES_PER_CHUNK, batch.inputs, self._signature)
            specs = tuple(batch.specs(self._signature, self._heads))
            for chunk in in_chunks(batch.flat(), rows):
                tensors = map(tf.constant, chunk, [spec.dtype for spec in specs])
                parts.append(self._function(specs)(tf.constant(variance, tf.float32), *tensors))
        losses, weights, kls, squares = zip(*parts, strict=True)
        sums = np.concatenate(losses, dtype=float)
        return Losses(
            sums, np.concatenate(weights), float(kls[0]), np.concatenate(squares, dtype=float)
        )

    def _function(self, specs: tuple[tf.TensorSpec, ...]) -> Any:
        if specs not in self._functions:
            with uninterrupted():
                function = tf.function(self._measure, autograph=False)
                self._functions[specs] = function.get_concrete_function(tf.TensorSpec([]), *specs)
        return self._functions[specs]

    def _measure(self, variance: tf.Tensor, *flat: tf.Tensor) -> tuple[tf.Tensor, ...]:
        inputs, targets, weights = Batch.from_flat(self._signature, flat)

        def one_draw(number: tf.Tensor) -> tuple[tf.Tensor, ...]:
            drawn, parts = self._objective.draw(self._signature, inputs, fixed=number), []
            squares = tf.zeros([tf.shape(inputs[0])[0], 2])
            for head, y, own, outputs in zip(self._heads, targets, weights, drawn, strict=True):
                losses = head.losses(y, outputs)
                both = losses, head.weighted(tf.ones_like(losses), outputs, own)
                losses, shares = (tf.reshape(x, [tf.shape(x)[0], -1]) for x in both)
                if is_squared_error(head.likelihood):
                    squares += tf.reduce_sum(tf.stack([losses * shares, shares], axis=1), axis=2)
                    losses = (losses / variance + tf.math.log(2 * math.pi * variance)) / 2
                parts.append([losses, shares])
            return *(tf.concat(each, axis=1) for each in zip(*parts, strict=True)), squares

        types = (tf.float32,) * 3
        losses, shares, squares = tf.map_fn(one_draw, tf.range(DRAWS), fn_output_signature=types)
        mixed = tf.math.multiply_no_nan(-tfp.math.reduce_logmeanexp(-losses, axis=0), shares[0])
        sums = (tf.reduce_sum(each, axis=1) for each in (mixed, shares[0]))
        kl = kl_divergence(self._objective.inspector.network)
        return *sums, kl, tf.reduce_mean(squares, axis=0)
