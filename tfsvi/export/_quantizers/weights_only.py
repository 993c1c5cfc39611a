"""`"float16"` and `"int8"`, which store the weights smaller and leave activations in float32."""

import functools
import warnings

from tfsvi.export._comparison import Tolerance
from tfsvi.export._graph import ServingGraph
from tfsvi.export._quantizers.base import Quantizer
from tfsvi.export._quantizers.encodings import Encoding
from tfsvi.export._quantizers.weights import Weight, find_weights, rewrite

_FEWEST_ROWS = 32  # a 95th percentile of fewer says little


class Float16(Quantizer):
    """Stores each weight as small as the measured error of the outputs allows.

    The search is greedy. Each weight starts at its smallest encoding. While the file is too far
    off, a weight that is so by itself moves to its next, or else the one that gains the most
    accuracy for its bytes. After its last encoding, a weight stays in float32.
    """

    tolerance = Tolerance(worst=0.1, mean=0.02, stddev=0.01)
    checked_rows = 512

    def __init__(self, graph: ServingGraph, content: bytes) -> None:
        super().__init__(graph, content)
        remaining = {weight: self._candidates(weight) for weight in find_weights(content)}

        @functools.cache
        def excess(*plan: tuple[Weight, Encoding]) -> float:
            return self.excess(rewrite(content, dict(plan)))

        while plan := [(weight, each[0]) for weight, each in remaining.items() if each]:
            if not excess(*plan) > 1:
                break
            alone = {weight: excess((weight, encoding)) for weight, encoding in plan}
            # Errors add in squares.
            best_buy, _ = max(plan, key=lambda step: alone[step[0]] ** 2 / _bytes_at_stake(*step))
            for weight in [each for each in alone if alone[each] > 1] or [best_buy]:
                del remaining[weight][0]
        self._plan = dict(plan)

    def allows(self, weight: Weight, encoding: Encoding) -> bool:
        return encoding.label == "float16"

    def apply(self, graph: ServingGraph, content: bytes) -> bytes:
        return rewrite(content, self._plan) if self._plan else content

    def storage(self, weight: Weight) -> str:
        return self._plan[weight].label if weight in self._plan else "float32"

    def _candidates(self, weight: Weight) -> list[Encoding]:
        """Those that are allowed, and no larger than float32 or the most exact of them."""
        encodings = [each for each in weight.encodings() if self.allows(weight, each)]
        limit = min([weight.values.nbytes, *(each.size for each in encodings[-1:])])
        return [each for each in encodings if each.size <= limit]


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


def _bytes_at_stake(weight: Weight, encoding: Encoding) -> int:
    """If it leaves this encoding. Without its integer product, each call reads four a value."""
    return weight.values.size * (4 if encoding.rounds_inputs else 1)
