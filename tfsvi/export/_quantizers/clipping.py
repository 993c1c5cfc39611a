"""Gives a row that clips in an integer trunk the answer "I don't know", and says so.

Its features would be those of a tamer row, and so would its uncertainty.
"""

import functools

import numpy as np
from ai_edge_litert.schema_py_generated import PackOptionsT, TensorType

from tfsvi.export._flatbuffer import Flatbuffer
from tfsvi.export._graph import ServingGraph
from tfsvi.export._head_outputs import uninformed_outputs
from tfsvi.export._quantizers.integers import IntegerTrunk


def decline_clipped_rows(file: Flatbuffer, trunk: IntegerTrunk, graph: ServingGraph) -> None:
    """Adds the output `clipped`, and makes the others (1 - clipped) own + clipped uninformed.

    They are products, and no selection, so that the NaN of a row without an answer stays.
    """
    rows, one = graph.batch_size or 1, file.constant(np.ones(1, np.float32))
    clipped = _append_clipped(file, trunk, rows)
    unclipped = file.append("SUB", [one, clipped], file.like(clipped))

    @functools.cache
    def spread(flags: int, rank: int) -> int:
        return file.append_reshape(flags, [rows] + [1] * (rank - 1))

    uninformed = uninformed_outputs(graph)
    for name, output in file.positions("outputs").items():
        if name not in uninformed:  # an online file's state, and its drift
            continue
        own, rank = _detached(file, output), len(file.shape(output))
        answer = np.array(uninformed[name], np.float32, ndmin=1)
        if file.dtype(output) == "bool":  # a set of classes. Vela fails on a boolean output
            file.graph.tensors[output].type = TensorType.FLOAT32
            own = file.append("CAST", [own], file.like(output))
        blend = output
        if file.dtype(output) == "int32":  # an action
            blend = file.tensor(file.shape(output))
            own = file.append("CAST", [own], file.like(blend))
        kept = file.append("MUL", [own, spread(unclipped, rank)], file.like(blend))
        factors = [spread(clipped, rank), file.constant(answer)]
        size = np.broadcast_shapes(file.shape(factors[0]), answer.shape)
        file.append("ADD", [kept, file.append("MUL", factors, file.tensor(size))], blend)
        if blend != output:
            file.append("CAST", [blend], output)
    file.add_output("clipped", clipped)


def _append_clipped(file: Flatbuffer, trunk: IntegerTrunk, rows: int) -> int:
    """`[rows]`: 1 where the largest of extreme / limit is at least 1, and else 0."""
    extremes = list(map(trunk.floats, trunk.clip_limits))
    options = PackOptionsT(valuesCount=len(extremes), axis=1)
    packed = file.append("PACK", extremes, file.tensor([rows, len(extremes)]), options)
    inverses = file.constant(1 / np.array(list(trunk.clip_limits.values()), np.float32))
    shares = file.append("MUL", [packed, inverses], file.like(packed))
    axis, one = file.constant(np.ones(1, np.int32)), file.constant(np.ones(1, np.float32))
    most = file.append("REDUCE_MAX", [shares, axis], file.tensor([rows]))
    clips = file.append("GREATER_EQUAL", [most, one], file.tensor([rows], "bool"))
    return file.append("CAST", [clips], file.tensor([rows]))


def _detached(file: Flatbuffer, output: int) -> int:
    """A new tensor that takes the place of `output` in every op so far."""
    other = file.like(output)
    for op in file.graph.operators:
        op.inputs = [other if index == output else index for index in op.inputs]
        op.outputs = [other if index == output else index for index in op.outputs]
    return other
