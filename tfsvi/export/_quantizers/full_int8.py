"""`"full_int8"`, which runs the layers before the variational ones in integers.

`trunk` finds those layers' ops and measures their ranges, `integers` rewrites them, and `clipping`
adds the answer for a row that leaves the ranges.
"""

import functools

import numpy as np

from tfsvi.export._comparison import Tolerance
from tfsvi.export._flatbuffer import Flatbuffer
from tfsvi.export._graph import ServingGraph
from tfsvi.export._quantizers.base import Quantizer
from tfsvi.export._quantizers.clipping import decline_clipped_rows
from tfsvi.export._quantizers.integers import IntegerTrunk
from tfsvi.export._quantizers.trunk import find_trunk
from tfsvi.export._quantizers.weights import Weight

_FEWEST_ROWS = 100


class FullInt8(Quantizer):
    """Kernels have 8 bits. Activations have the first of `activation_bits` that is good enough."""

    tolerance = Tolerance(
        worst=1.0,
        averages={"log_likelihood": 0.02, "epistemic_stddev": 0.1, "novelty": 0.04},
        remedy="Kernels of 8 bits are too coarse for this network. Look in `sample_inputs` for "
        "wild rows, which stretch the ranges; put its inputs on one scale with `Normalization`; "
        "train with some weight decay; or export in float32.",
    )
    checked_rows = 1024
    batch_size = 1
    activation_bits: tuple[int, ...] = 8, 16

    def __init__(self, graph: ServingGraph, content: bytes) -> None:
        super().__init__(graph, content)
        if graph.real_rows < _FEWEST_ROWS:
            raise ValueError(
                f'`quantize="full_int8"` takes its ranges from `sample_inputs`, and needs at least '
                f"{_FEWEST_ROWS} real rows. Received: {graph.real_rows}. Pass training rows."
            )
        self._trunk_of = functools.cache(find_trunk)
        if not self._trunk_of(graph, content).products:
            raise ValueError(
                '`quantize="full_int8"` needs plain convolutions or dense layers before the first '
                "variational one, and `predictor` has none. Integers would drown the differences "
                "between its draws. Make only the last layers variational, as `tfsvi.bayesianize` "
                "does by default. Or export in float32 with `batch_size=1`, as an estimator must."
            )
        for bits in self.activation_bits:
            self._bits = bits
            if bits == self.activation_bits[-1] or self.excess(self.apply(graph, content)) <= 1:
                break

    def apply(self, graph: ServingGraph, content: bytes) -> bytes:
        file, measured = Flatbuffer(content), self._trunk_of(graph, content)
        trunk = IntegerTrunk(file, measured, self._bits, graph.batch_size or 1)
        self._kernels = {np.array(file.floats(index)).tobytes() for index in trunk.kernels}
        decline_clipped_rows(file, trunk, graph)
        file.drop_inner_names()
        return file.content()

    def storage(self, weight: Weight) -> str:
        return f"int8 x int{self._bits}" if weight.values.tobytes() in self._kernels else "float32"
