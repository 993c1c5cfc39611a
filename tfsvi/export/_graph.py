"""The graph that both formats hold, and the rows that check it."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

from tfsvi import _private_keras, _private_tfp
from tfsvi._arguments import Array
from tfsvi._prediction.predictor import Predictor
from tfsvi.export._report import Report

SIGNATURE_KEY = "serving_default"
_CHECKED_ROWS = 64
_FEWEST_ROWS = 7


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
            rows = signature.example(_FEWEST_ROWS)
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
        # Never a lone row unless it is fixed, since a batch of 1 hides faults by broadcasting.
        checked = np.arange(batch_size or max(len(rows[0]), _FEWEST_ROWS))
        rows = [each.take(checked, axis=0, mode="wrap") for each in rows]
        self.rows: dict[str, Array] = {s.name: x for s, x in zip(self._specs, rows, strict=True)}
        self.expected = predictor.predict(signature.pack(rows))
        self._user_names = _by_argument_name(list(self.rows))
        arguments = [
            tf.TensorSpec(spec.shape, spec.dtype, name)
            for spec, name in zip(self._specs, self._user_names, strict=True)
        ]
        self._function = tf.function(self._serve, autograph=False).get_concrete_function(*arguments)
        _refuse_unservable(self._function.graph)

    def save(self, folder: Path) -> None:
        module = tf.Module()
        module.serve = self._function
        networks = [each.inspector.network for each in self._predictor._snapshots]
        layers = [layer for network in networks for layer in _private_keras.all_layers(network)]
        module.tables = [each.lookup_table for each in layers if hasattr(each, "lookup_table")]
        module.captured = list(self._function.variables)
        tf.saved_model.save(module, os.fspath(folder), signatures={SIGNATURE_KEY: self._function})
        if any(argument != name for argument, name in self._user_names.items()):
            _rename_inputs(folder / "saved_model.pb", self._user_names)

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


def _by_argument_name(names: list[str]) -> dict[str, str]:
    """A function's arguments are Python identifiers, which users' names need not be."""
    by_argument = {_private_tfp.argument_name(name): name for name in names}
    if len(by_argument) < len(names) or not all(map(str.isascii, by_argument)):
        raise ValueError(
            f"TensorFlow cannot export the input names {names}. Give each `keras.Input` a `name` "
            "in ASCII that differs from the others in more than punctuation."
        )
    return by_argument


def _rename_inputs(file: Path, names: dict[str, str]) -> None:
    saved = saved_model_pb2.SavedModel.FromString(file.read_bytes())
    inputs = saved.meta_graphs[0].signature_def[SIGNATURE_KEY].inputs
    for argument, name in names.items():
        if argument != name:
            inputs[name].CopyFrom(inputs[argument])
            del inputs[argument]
    file.write_bytes(saved.SerializeToString())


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
