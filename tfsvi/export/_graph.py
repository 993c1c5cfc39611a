"""The graph that both formats hold, and the rows that check it."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tfsvi import _private_keras
from tfsvi._arguments import Array
from tfsvi._prediction.predictor import Predictor
from tfsvi.export._report import Report

SIGNATURE_KEY = "serving_default"
_CHECKED_ROWS = 64
_MADE_UP_ROWS = 7


class ServingGraph:
    def __init__(self, predictor: Predictor, sample_inputs: Any, batch_size: int | None) -> None:
        if not isinstance(predictor, Predictor):
            raise TypeError(
                f"`predictor` must be a `tfsvi.Predictor`. Received: {type(predictor).__name__}. "
                "Pass `tfsvi.Predictor(model)`."
            )
        inspector = predictor._inspector
        if sample_inputs is not None:
            signature = inspector.signature_for("sample_inputs", sample_inputs)
            rows = [x[:_CHECKED_ROWS] for x in signature.arrays("sample_inputs", sample_inputs)]
        elif inspector.signature:
            signature = inspector.signature
            rows = signature.example(_MADE_UP_ROWS)
        else:
            raise ValueError(
                "A subclassed network does not declare its inputs. Pass a few rows as "
                "`sample_inputs`."
            )
        self._predictor = predictor
        self._signature = signature
        self._specs = [
            tf.TensorSpec((batch_size, *spec.shape[1:]), spec.dtype, spec.name)
            for spec in signature.specs
        ]
        if batch_size:
            rows = [each.take(np.arange(batch_size), axis=0, mode="wrap") for each in rows]
        self.rows: dict[str, Array] = {s.name: x for s, x in zip(self._specs, rows, strict=True)}
        self.expected = predictor.predict(signature.pack(rows))
        self._function = tf.function(self._serve, autograph=False).get_concrete_function(
            *self._specs
        )
        _refuse_unservable(self._function.graph)

    def save(self, folder: Path) -> None:
        module = tf.Module()
        module.serve = self._function
        layers = _private_keras.all_layers(self._predictor._inspector.network)
        module.tables = [each.lookup_table for each in layers if hasattr(each, "lookup_table")]
        module.captured = list(self._function.variables)
        tf.saved_model.save(module, os.fspath(folder), signatures={SIGNATURE_KEY: self._function})

    def report(self, path: Any, size: int, errors: dict[str, float]) -> Report:
        def described(value: Any) -> Any:
            return tuple(value.shape), value.dtype.name

        outputs = self._function.structured_outputs
        return Report(
            path=Path(path),
            size=size,
            inputs={spec.name: described(spec) for spec in self._specs},
            outputs={name: described(outputs[name]) for name in self.expected},
            errors=errors,
        )

    def _serve(self, *inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        return self._predictor._summarize(self._signature, inputs)


def _refuse_unservable(graph: tf.Graph) -> None:
    definition = graph.as_graph_def()
    nodes = [*definition.node, *(n for f in definition.library.function for n in f.node_def)]
    for node in nodes:
        if any(word in node.op for word in ("Random", "Multinomial", "TruncatedNormal")):
            raise ValueError(
                f"The network draws random numbers of its own in prediction, at '{node.name}'. An "
                "exported file must give the same answer every time: let that layer follow its "
                "`training` argument."
            )
        if "_XlaMustCompile" in node.attr and node.attr["_XlaMustCompile"].b:
            raise ValueError(
                f"The network calls a function that demands XLA, at '{node.name}', and neither "
                "TF Serving nor TFLite has it. Remove that `jit_compile=True`."
            )
