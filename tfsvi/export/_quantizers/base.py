"""What `tflite` asks of a quantiser."""

from tfsvi.export import _litert
from tfsvi.export._comparison import EXACT, Comparison
from tfsvi.export._graph import CHECKED_ROWS, ServingGraph
from tfsvi.export._quantizers.weights import Weight, find_weights

_AIM = 0.6  # of the tolerance, which leaves room for rows that were not checked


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
