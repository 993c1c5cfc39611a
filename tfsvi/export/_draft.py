"""A TFLite file in memory: converted, quantised and described, but not yet checked."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tfsvi._prediction import conformal
from tfsvi._prediction.ensemble import Ensemble
from tfsvi.export import _litert
from tfsvi.export._converter import convert, make_portable
from tfsvi.export._describing import checked_labels, describe
from tfsvi.export._flatbuffer import Flatbuffer
from tfsvi.export._graph import Specs, TFLiteGraph
from tfsvi.export._metadata import with_metadata
from tfsvi.export._quantizers import QUANTIZERS, Quantizer


class Request(NamedTuple):
    """The arguments of `tflite` that every draft of a file shares."""

    sample_inputs: Any
    batch_size: int | None
    quantize: str | None
    labels: Mapping[str, Sequence[Any]] | None
    max_bytes: int | None = None
    reduced: str | None = None  # what stands in for the predictor, to fit `max_bytes`

    def graph(self, ensemble: Ensemble) -> TFLiteGraph:
        rows = QUANTIZERS[self.quantize].checked_rows
        graph = TFLiteGraph(ensemble, self.sample_inputs, self.batch_size, rows)
        checked_labels(graph, self.labels)  # before the slow conversion
        return graph


class Draft:
    """What `quantizer` makes of `original`, the float32 conversion of `graph`.

    Attributes:
        content: The whole file, with its metadata.
        description: What it says about itself.
        outputs: Its own, in the predictor's order. A quantiser may add or retype outputs.
    """

    def __init__(
        self, request: Request, graph: TFLiteGraph, original: bytes, quantizer: Quantizer
    ) -> None:
        self.request, self.graph = request, graph
        self.original, self.quantizer = original, quantizer
        self.content = self.finished(Flatbuffer(quantizer.apply(graph, original)))

    @classmethod
    def of(cls, ensemble: Ensemble, request: Request) -> "Draft":
        original = convert(graph := request.graph(ensemble))
        return cls(request, graph, original, QUANTIZERS[request.quantize](graph, original))

    def finished(self, file: Flatbuffer) -> bytes:
        graph, request = self.graph, self.request
        make_portable(file)
        if request.max_bytes:
            file.drop_inner_names()
        inputs, outputs = _specs_in(file, graph)
        self.outputs = {name: outputs[name] for name in graph.expected} | outputs
        self.description = describe(graph, checked_labels(graph, request.labels), inputs, outputs)
        self.description["quantize"] = request.quantize
        if request.reduced:
            self.description["reduced"] = request.reduced
        return with_metadata(file, self.description)

    def recalibrated(self, x: Any, y: Any) -> "Draft":
        """The same file, with the threshold that its own outputs give on these held-out rows."""
        graph, content, asked = self.graph, self.content, self.graph.ensemble.calibration
        assert asked
        if any(head.is_skewed for head in graph.heads.values()):  # whose scores need other outputs
            content = self._converted(conformal.probing(graph.ensemble, asked)).content

        def predict(rows: Any) -> Any:
            return _litert.run(content, graph.rows_of(rows), graph.batch_size)

        return self._converted(conformal.calibrated(graph.ensemble, x, y, asked, predict))

    def _converted(self, ensemble: Ensemble) -> "Draft":
        graph = self.request.graph(ensemble)
        return Draft(self.request, graph, convert(graph), self.quantizer)


def _specs_in(file: Flatbuffer, graph: TFLiteGraph) -> tuple[Specs, Specs]:
    """The inputs and the outputs, in the file's order."""
    inputs, traced = graph.inputs(), graph.outputs()
    outputs = {
        name: (traced[name][0] if name in traced else tuple(file.shape(index)), file.dtype(index))
        for name, index in file.positions("outputs").items()
    }
    return {name: inputs[name] for name in file.positions("inputs")}, outputs
