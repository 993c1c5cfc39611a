"""Gives a row that clips in an integer trunk the answer "I don't know", and says so.

Its features would be those of a tamer row, and so would its uncertainty.
"""

import functools
from typing import Any

import numpy as np
from ai_edge_litert.schema_py_generated import TensorType

from tfsvi.export._flatbuffer import Flatbuffer, options
from tfsvi.export._graph import ServingGraph
from tfsvi.export._integers import IntegerTrunk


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

    answers: dict[str, Any] = {"novelty": 1.0}
    for head in graph.heads.values():
        familiar = head.summary_in(graph.expected)
        answers |= head.labelled(head.uninformed(familiar, graph.ensemble.quantiles))
    for name, output in file.positions("outputs").items():
        own, rank = _detached(file, output), len(file.shape(output))
        answer = np.array(answers[name], np.float32, ndmin=1)
        if file.dtype(output) == "bool":  # a set of classes. Vela fails on a boolean output
            file.graph.tensors[output].type = TensorType.FLOAT32
            own = file.append("CAST", [own], file.like(output))
        # Products, so that the NaN of a row without an answer stays.
        kept = file.append("MUL", [own, spread(answered, rank)], file.like(output), options("Mul"))
        factors = [spread(declined, rank), file.constant(answer)]
        size = np.broadcast_shapes(file.shape(factors[0]), answer.shape)
        instead = file.append("MUL", factors, file.tensor(size), options("Mul"))
        file.append("ADD", [kept, instead], output, options("Add"))
    file.add_output("clipped", declined)


def _detached(file: Flatbuffer, output: int) -> int:
    """A new tensor that takes the place of `output` in every op so far."""
    other = file.like(output)
    for op in file.graph.operators:
        op.inputs, op.outputs = (
            [other if index == output else index for index in each]
            for each in (op.inputs, op.outputs)
        )
    return other
