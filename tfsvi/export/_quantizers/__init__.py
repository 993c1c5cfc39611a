"""The values of `quantize`, each of which rewrites a float32 TFLite file.

To add one, subclass `Quantizer` and list it in `QUANTIZERS`. Then add its name to `QUANTIZER_NAMES`
in `_tfsvi_light/options.py`, for the command line, which cannot import this.

One that only stores weights smaller subclasses `Float16`, as `Int8` does. `encodings.py` has the
ways to store a constant and their sizes, and `weights.py` the ops that read it. A type that NumPy
lacks, such as 4 bits, must also be packed where `_flatbuffer.py` makes a tensor.
"""

import functools
import warnings

import numpy as np

from tfsvi.export import _litert
from tfsvi.export._comparison import EXACT, Comparison, Tolerance
from tfsvi.export._flatbuffer import Flatbuffer
from tfsvi.export._graph import CHECKED_ROWS, ServingGraph
from tfsvi.export._quantizers.clipping import decline_clipped_rows
from tfsvi.export._quantizers.encodings import Encoding
from tfsvi.export._quantizers.integers import IntegerTrunk
from tfsvi.export._quantizers.trunk import TrunkValues, find_trunk
from tfsvi.export._quantizers.weights import Weight, find_weights, rewrite

_AIM = 0.6  # of the tolerance, which leaves room for rows that were not checked
_ROWS_FOR_ERRORS = 32  # a 95th percentile of fewer says little
_ROWS_FOR_RANGES = 100


class Quantizer:
    """Leaves a file in float32. A subclass makes its choices in `__init__`, and then applies them.

    They are two steps because a calibrated predictor is converted twice: the second file has the
    threshold that the first one's outputs gave, and must be quantised in the same way.

    Args:
        graph: The traced predictor, with the user's rows and its answers for them.
        content: Its float32 file.
    """

    tolerance = EXACT  # past which `tflite` refuses the result
    checked_rows = CHECKED_ROWS
    batch_size: int | None = None  # unless the user gives one

    def __init__(self, graph: ServingGraph, content: bytes) -> None:
        self.graph = graph

    def apply(self, graph: ServingGraph, content: bytes) -> bytes:
        """The file that a float32 conversion of this network becomes."""
        return content

    def storage(self, weight: Weight) -> str:
        """What the report says of how a large constant is stored."""
        return "float32"

    def excess(self, content: bytes) -> float:
        """A candidate file's error over the error to aim for. Up to 1, it is good enough."""
        outputs = _litert.run(content, self.graph.rows, self.graph.batch_size)
        return Comparison(self.graph, outputs, self.tolerance).share / _AIM

    def weights_in(self, content: bytes) -> dict[str, str]:
        """The `storage` of each large constant of a float32 file, under a name of its own."""
        found: dict[str, str] = {}
        for weight in find_weights(content):
            name = f"{weight.name} {list(weight.values.shape)}"
            while name in found:
                name += "'"
            found[name] = self.storage(weight)
        return found


class Float16(Quantizer):
    """Stores each weight as small as the outputs' measured error allows. Activations stay float32.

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
            # Errors add in squares. Without its integer product, a call reads four bytes a value.
            at_stake = {x: x.values.size * (4 if how.rounds_inputs else 1) for x, how in plan}
            best_buy = max(alone, key=lambda weight: alone[weight] ** 2 / at_stake[weight])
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
        if graph.real_rows < _ROWS_FOR_ERRORS:
            warnings.warn(
                f'`quantize="int8"` has {graph.real_rows} real rows to measure its error on, so '
                "the file may be out of tolerance on real data, and variances stay in float16. "
                f"Pass at least {_ROWS_FOR_ERRORS} rows as `sample_inputs`, and a few hundred if "
                "you have them.",
                stacklevel=4,
            )
        super().__init__(graph, content)

    def allows(self, weight: Weight, encoding: Encoding) -> bool:
        if self.graph.real_rows >= _ROWS_FOR_ERRORS:
            return True
        # On any row, float16 bounds the relative error of a product of positive numbers.
        if weight.values.min() >= 0:
            return super().allows(weight, encoding)
        return not encoding.rounds_inputs


class NoTrunkError(ValueError):
    """A network has no layer that could run in integers."""


class FullInt8(Quantizer):
    """Runs the layers before the variational ones in integers, or those behind `values_of`.

    Kernels have 8 bits. Activations have the first of `activation_bits` that is good enough.
    """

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

    def __init__(
        self, graph: ServingGraph, content: bytes, values_of: TrunkValues | None = None
    ) -> None:
        super().__init__(graph, content)
        if graph.real_rows < _ROWS_FOR_RANGES:
            raise ValueError(
                f'`quantize="full_int8"` takes its ranges from `sample_inputs`, and needs at least '
                f"{_ROWS_FOR_RANGES} real rows. Received: {graph.real_rows}. Pass training rows."
            )
        self._trunk_of = functools.cache(functools.partial(find_trunk, values_of=values_of))
        if not self._trunk_of(graph, content).products:
            raise NoTrunkError(
                '`quantize="full_int8"` needs plain convolutions or dense layers before the first '
                "variational one, and `predictor` has none. Integers would drown the differences "
                "between its draws. Make only the last layers variational, as `tfsvi.bayesianize` "
                "does by default. Or pass `max_bytes`, as an estimator must, for a plain student."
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


QUANTIZERS: dict[str | None, type[Quantizer]] = {
    None: Quantizer,
    "float16": Float16,
    "int8": Int8,
    "full_int8": FullInt8,
}
