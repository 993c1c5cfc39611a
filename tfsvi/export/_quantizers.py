"""How a TFLite file stores its weights. Each value of `quantize` is one class."""

import functools
import warnings
from collections.abc import Callable

import numpy as np

from tfsvi.export import _litert
from tfsvi.export._clipping import decline_clipped_rows
from tfsvi.export._encodings import Encoding
from tfsvi.export._errors import EXACT, Comparison, Tolerance
from tfsvi.export._flatbuffer import Flatbuffer
from tfsvi.export._graph import ServingGraph
from tfsvi.export._integers import IntegerTrunk
from tfsvi.export._trunk import find_trunk
from tfsvi.export._weights import Weight, find_weights, rewrite

_FEWEST_ROWS = 32  # a 95th percentile of fewer says little
_FEWEST_FOR_RANGES = 100
_AIM = 0.6  # of the tolerance, which leaves room for rows that were not checked


class Quantizer:
    """Leaves a file in float32. A subclass is made from one conversion, and can rewrite others."""

    tolerance = EXACT
    checked_rows = 64
    batch_size: int | None = None  # unless the user gives one

    def __init__(self, graph: ServingGraph, content: bytes) -> None:
        self.graph = graph

    def apply(self, graph: ServingGraph, content: bytes) -> bytes:
        """The file that a float32 conversion of this network becomes."""
        return content

    def describe(self, content: bytes) -> dict[str, str]:
        """How each large constant of that conversion is stored."""
        return {}


class Float16(Quantizer):
    """Stores each weight as small as the measured error of the outputs allows."""

    tolerance = Tolerance(worst=0.1, mean=0.02, stddev=0.01)
    checked_rows = 512

    def __init__(self, graph: ServingGraph, content: bytes) -> None:
        super().__init__(graph, content)
        ladders = {}
        for weight in find_weights(content):
            encodings = [each for each in weight.encodings() if self.allows(weight, each)]
            limit = min([weight.values.nbytes, *(each.size for each in encodings[-1:])])
            ladders[weight] = [each for each in encodings if each.size <= limit]

        @functools.cache
        def excess(*plan: tuple[Weight, Encoding]) -> float:
            outputs = _litert.run(rewrite(content, dict(plan)), graph.rows, graph.batch_size)
            return Comparison(graph, outputs, self.tolerance).share / _AIM

        while (plan := [(w, each[0]) for w, each in ladders.items() if each]) and excess(*plan) > 1:
            alone = {weight: excess((weight, encoding)) for weight, encoding in plan}
            # Errors add in squares, so this buys the most accuracy for its price.
            best_buy, _ = max(plan, key=lambda step: alone[step[0]] ** 2 / _price_of_leaving(*step))
            for weight in [each for each in alone if alone[each] > 1] or [best_buy]:
                del ladders[weight][0]
        self.plan = dict(plan)  # a weight that is left out stays in float32

    def allows(self, weight: Weight, encoding: Encoding) -> bool:
        return encoding.label == "float16"

    def apply(self, graph: ServingGraph, content: bytes) -> bytes:
        return rewrite(content, self.plan) if self.plan else content

    def describe(self, content: bytes) -> dict[str, str]:
        return _by_name(content, lambda x: self.plan[x].label if x in self.plan else "float32")


class Int8(Float16):
    """Starts from integers and low ranks, where there are real rows to measure them on."""

    tolerance = Tolerance(worst=0.3, mean=0.1, stddev=0.05)

    def __init__(self, graph: ServingGraph, content: bytes) -> None:
        if graph.real_rows < _FEWEST_ROWS:
            warnings.warn(
                f'`quantize="int8"` has {graph.real_rows} real rows to measure its error on, so '
                "the file may be out of tolerance on real data, and variances stay in float16. "
                f"Pass at least {_FEWEST_ROWS} rows as `sample_inputs`, and a few hundred if you "
                "have them.",
                stacklevel=3,
            )
        super().__init__(graph, content)

    def allows(self, weight: Weight, encoding: Encoding) -> bool:
        if self.graph.real_rows >= _FEWEST_ROWS:
            return True
        # On any row, float16 bounds the relative error of a product of positive numbers.
        if weight.values.min() >= 0:
            return super().allows(weight, encoding)
        return not encoding.rounds_inputs


class FullInt8(Quantizer):
    """Runs the trunk in integers: with activations of 8 bits, or of 16 if those spoil it."""

    tolerance = Tolerance(
        worst=1.0,
        averages={"log_likelihood": 0.02, "epistemic_stddev": 0.1, "novelty": 0.04},
        remedy="Kernels of 8 bits are too coarse for this network. Look in `sample_inputs` for "
        "wild rows, which stretch the ranges; put its inputs on one scale with `Normalization`; "
        "train with some weight decay; or export in float32.",
    )
    checked_rows = 1024
    batch_size = 1

    def __init__(self, graph: ServingGraph, content: bytes) -> None:
        super().__init__(graph, content)
        if graph.real_rows < _FEWEST_FOR_RANGES:
            raise ValueError(
                f'`quantize="full_int8"` takes its ranges from `sample_inputs`, and needs at least '
                f"{_FEWEST_FOR_RANGES} real rows. Received: {graph.real_rows}. Pass training rows."
            )
        self._trunks = functools.cache(find_trunk)
        if not self._trunks(graph, content).products:
            raise ValueError(
                '`quantize="full_int8"` needs plain convolutions or dense layers before the first '
                "variational one, and `predictor` has none. Integers would drown the differences "
                "between its draws. Make only the last layers variational, as `tfsvi.bayesianize` "
                "does by default. Or export in float32 with `batch_size=1`, as an estimator must."
            )
        self.bits = 8
        outputs = _litert.run(self.apply(graph, content), graph.rows, graph.batch_size)
        if not Comparison(graph, outputs, self.tolerance).share <= _AIM:
            self.bits = 16

    def apply(self, graph: ServingGraph, content: bytes) -> bytes:
        file = Flatbuffer(content)
        trunk = IntegerTrunk(file, self._trunks(graph, content), self.bits, graph.batch_size or 1)
        self._kernels = {np.array(file.floats(index)).tobytes() for index in trunk.kernels}
        decline_clipped_rows(file, trunk, graph)
        return file.content()

    def describe(self, content: bytes) -> dict[str, str]:
        label = f"int8 x int{self.bits}"
        return _by_name(
            content, lambda x: label if x.values.tobytes() in self._kernels else "float32"
        )


QUANTIZERS = {None: Quantizer, "float16": Float16, "int8": Int8, "full_int8": FullInt8}


def _by_name(content: bytes, storage: Callable[[Weight], str]) -> dict[str, str]:
    labels: dict[str, str] = {}
    for weight in find_weights(content):
        name = f"{weight.name} {list(weight.values.shape)}"
        while name in labels:
            name += "'"
        labels[name] = storage(weight)
    return labels


def _price_of_leaving(weight: Weight, encoding: Encoding) -> int:
    """The bytes at stake. Without its integer product, each call reads four bytes a value."""
    return weight.values.size * (4 if encoding.rounds_inputs else 1)
