"""Measures the loss of the posterior's predictions, row by row, in the middle of a fit."""

from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from tfsvi._network.batch import Batch
from tfsvi._network.signature import Signature
from tfsvi._training.data.subsets import Subset
from tfsvi._training.objective import Objective
from tfsvi._utils.arguments import Array
from tfsvi._utils.interrupts import uninterrupted
from tfsvi._utils.streams import in_chunks
from tfsvi.layers._base import kl_divergence

DRAWS = 4
_VALUES_PER_CHUNK = 2**22


class Gauge:
    """Its noise is always the same, so a change of the loss is one of the model."""

    def __init__(self, objective: Objective, signature: Signature) -> None:
        self._objective, self._signature = objective, signature
        self._heads = objective.inspector.heads(signature)
        self._functions: dict[Any, Any] = {}

    def __call__(self, subset: Subset) -> tuple[Array, Array, float]:
        """Each row's weighted sum of losses, the sum of its weights, and the KL."""
        structure, parts = self._objective.inspector.structure(self._signature), []
        for batch in subset:
            rows = structure.rows_within(_VALUES_PER_CHUNK, batch.inputs, self._signature)
            specs = tuple(batch.specs(self._signature, self._heads))
            for chunk in in_chunks(batch.flat(), rows):
                tensors = map(tf.constant, chunk, [spec.dtype for spec in specs])
                parts.append(self._function(specs)(*tensors))
        losses, weights, kls = zip(*parts, strict=True)
        return np.concatenate(losses, dtype=float), np.concatenate(weights), float(kls[0])

    def _function(self, specs: tuple[tf.TensorSpec, ...]) -> Any:
        if specs not in self._functions:
            with uninterrupted():
                function = tf.function(self._measure, autograph=False)
                self._functions[specs] = function.get_concrete_function(*specs)
        return self._functions[specs]

    def _measure(self, *flat: tf.Tensor) -> tuple[tf.Tensor, ...]:
        inputs, targets, weights = Batch.from_flat(self._signature, flat)

        def one_draw(number: tf.Tensor) -> tuple[tf.Tensor, ...]:
            drawn, parts = self._objective.draw(self._signature, inputs, fixed=number), []
            for head, y, own, outputs in zip(self._heads, targets, weights, drawn, strict=True):
                losses = head.losses(y, outputs)
                both = losses, head.weighted(tf.ones_like(losses), outputs, own)
                parts.append([tf.reshape(x, [tf.shape(x)[0], -1]) for x in both])
            return tuple(tf.concat(each, axis=1) for each in zip(*parts, strict=True))

        both = (tf.float32, tf.float32)
        losses, shares = tf.map_fn(one_draw, tf.range(DRAWS), fn_output_signature=both)
        mixed = tf.math.multiply_no_nan(-tfp.math.reduce_logmeanexp(-losses, axis=0), shares[0])
        sums = (tf.reduce_sum(each, axis=1) for each in (mixed, shares[0]))
        return *sums, kl_divergence(self._objective.inspector.network)
