"""Gives a row that clips in an integer trunk the answer "I don't know".

Its features would be those of a tamer row, and so would its uncertainty.
"""

import functools

import numpy as np
import tensorflow as tf
from ai_edge_litert.schema_py_generated import TensorType

from tfsvi.export._flatbuffer import Flatbuffer, options
from tfsvi.export._graph import ServingGraph
from tfsvi.export._integers import IntegerTrunk

_MOST_ROWS = 128  # whose answers that one is wider than


def decline_clipped_rows(file: Flatbuffer, trunk: IntegerTrunk, graph: ServingGraph) -> None:
    rows, count = graph.batch_size or 1, len(trunk.watches)
    extremes = [trunk.floats(each.extremes) for each in trunk.watches]
    how = options("Pack", valuesCount=count, axis=1)
    packed = file.append("PACK", extremes, file.tensor([rows, count]), how)
    limits = file.constant(1 / np.array([each.limit for each in trunk.watches], np.float32))
    shares = file.append("MUL", [packed, limits], file.like(packed), options("Mul"))
    axis, one = file.constant(np.ones(1, np.int32)), file.constant(np.ones(1, np.float32))
    most = file.append("REDUCE_MAX", [shares, axis], file.tensor([rows]), options("Reducer"))
    clips = file.append("GREATER_EQUAL", [most, one], file.tensor([rows], "bool"))
    declined = file.append("CAST", [clips], file.tensor([rows]))
    answered = file.append("SUB", [one, declined], file.like(declined), options("Sub"))

    @functools.cache
    def spread(flags: int, rank: int) -> int:
        return file.append_reshape(flags, [rows] + [1] * (rank - 1))

    inputs = [tf.constant(x[:: -(-len(x) // _MOST_ROWS)]) for x in graph.rows.values()]
    answers = graph.ensemble.uninformed(graph.signature, *inputs)
    for name, output in file.positions("outputs").items():
        own, rank = _detached(file, output), len(file.shape(output))
        answer = np.array(answers[name], np.float32)
        if file.dtype(output) == "bool":  # a set of classes. Vela fails on a boolean output
            file.graph.tensors[output].type, answer = TensorType.FLOAT32, np.ones(1, np.float32)
            own = file.append("CAST", [own], file.like(output))
        if np.allclose(answer, answer.flat[0], atol=0):
            answer = answer.ravel()[:1]
        # Products, so that the NaN of a row without an answer stays.
        kept = file.append("MUL", [own, spread(answered, rank)], file.like(output), options("Mul"))
        factors = [spread(declined, rank), file.constant(answer)]
        size = np.broadcast_shapes(file.shape(factors[0]), answer.shape)
        instead = file.append("MUL", factors, file.tensor(size), options("Mul"))
        file.append("ADD", [kept, instead], output, options("Add"))


def _detached(file: Flatbuffer, output: int) -> int:
    """A new tensor that takes the place of `output` in every op so far."""
    other = file.like(output)
    for op in file.graph.operators:
        op.inputs, op.outputs = (
            [other if index == output else index for index in each]
            for each in (op.inputs, op.outputs)
        )
    return other
