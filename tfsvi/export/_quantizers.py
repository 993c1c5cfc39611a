"""How a TFLite file stores its weights. Each value of `quantize` is one class."""

import functools
import warnings

from tfsvi.export import _litert
from tfsvi.export._encodings import Encoding
from tfsvi.export._errors import EXACT, Comparison, Tolerance
from tfsvi.export._graph import ServingGraph
from tfsvi.export._weights import Weight, find_weights, rewrite

_FEWEST_ROWS = 32  # a 95th percentile of fewer says little
_AIM = 0.6  # of the tolerance, which leaves room for rows that were not checked


class Quantizer:
    """Leaves a file in float32. A subclass is made from one conversion, and can rewrite others."""

    tolerance = EXACT
    checked_rows = 64

    def __init__(self, graph: ServingGraph, content: bytes) -> None:
        self.graph = graph

    def apply(self, content: bytes) -> bytes:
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

    def apply(self, content: bytes) -> bytes:
        return rewrite(content, self.plan) if self.plan else content

    def describe(self, content: bytes) -> dict[str, str]:
        labels: dict[str, str] = {}
        for weight in find_weights(content):
            name = f"{weight.name} {list(weight.values.shape)}"
            while name in labels:
                name += "'"
            labels[name] = self.plan[weight].label if weight in self.plan else "float32"
        return labels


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


QUANTIZERS = {None: Quantizer, "float16": Float16, "int8": Int8}


def _price_of_leaving(weight: Weight, encoding: Encoding) -> int:
    """The bytes at stake. Without its integer product, each call reads four bytes a value."""
    return weight.values.size * (4 if encoding.rounds_inputs else 1)
