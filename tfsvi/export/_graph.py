"""The graph that both formats hold, and the rows that check it."""

import collections
import contextlib
import copy
import dataclasses
import keyword
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

from tfsvi._compat import private_keras, private_tfp
from tfsvi._network.signature import Signature
from tfsvi._prediction import chunks, guard
from tfsvi._prediction.ensemble import Ensemble
from tfsvi._prediction.snapshot import Snapshot
from tfsvi._saving.format_3.refinement import Refinement as Format3Refinement
from tfsvi._tables.layer import TableFeatures
from tfsvi._tables.limits import SoftLimits
from tfsvi._tables.ramps import Ramps
from tfsvi._utils.arguments import Array, Shape
from tfsvi.export._shapes import with_checked_shapes
from tfsvi.layers._each_sample import unrolled
from tfsvi.predictor import Predictor

SIGNATURE_KEY = "serving_default"
_OWN_NAME = "tfsvi_input_"
_FEWEST_ROWS = 7
_INTERVAL = 0.05, 0.95
_LARGEST_FILE = 2**31 - 2**22  # protobufs and flatbuffers end at 2 GB, and the ops need some room
_NOT_COMPUTING = {"Const", "Identity", "NoOp", "Placeholder"}

Tensors = dict[str, Array]
Specs = dict[str, tuple[Shape, str]]  # shapes and types


class ServingGraph:
    """A predictor, traced for export.

    Attributes:
        rows: Up to `most_rows` of `sample_inputs`, or made-up ones, by input name.
        raw_rows: The same as the predictor takes them.
        all_rows: Every one of them, with text as it came.
        user_names: The inputs' names, by the arguments that they are in Python.
        real_rows: How many of them the user gave.
        expected: The predictor's outputs for them.
        rounding: The most that float32 moves each of those in a refinement, whose sums cancel.
    """

    def __init__(
        self,
        ensemble: Ensemble,
        sample_inputs: Any,
        batch_size: int | None,
        most_rows: int = 64,
        *,
        for_tflite: bool = False,
    ) -> None:
        signature: Any = ensemble.inspector.signature
        if sample_inputs is None:
            rows = signature.example(_FEWEST_ROWS)
        else:
            signature = ensemble.inspector.signature_for("sample_inputs", sample_inputs)
            rows = signature.arrays("sample_inputs", sample_inputs)
        _refuse_oversized(ensemble, signature)
        self.ensemble, self.heads = ensemble, ensemble.heads(signature)
        self.signature = signature
        self.batch_size, self._for_tflite = batch_size, for_tflite
        columns = signature.table.columns if for_tflite and signature.table else ()
        self._coded = {each.name for each in columns if each.is_text}
        self.all_rows = {spec.name: x for spec, x in zip(signature.specs, rows, strict=True)}
        given = len(rows[0])
        self.real_rows = 0 if sample_inputs is None else min(given, most_rows)
        # From all over, since rows are often sorted. Never a lone row, since a batch of 1 hides
        # faults by broadcasting.
        checked = np.linspace(0, given, min(max(given, _FEWEST_ROWS), most_rows), False, dtype=int)
        self.raw_rows = signature.pack(rows := [each[checked] for each in rows])
        self.rows = self.rows_of(self.raw_rows)
        self._specs = [
            tf.TensorSpec(
                (batch_size, *spec.shape[1:]), x.dtype if name in self._coded else spec.dtype, name
            )
            for spec, (name, x) in zip(signature.specs, self.rows.items(), strict=True)
        ]
        try:
            self.expected = chunks.predict(ensemble, self.raw_rows)
        except guard.NoFiniteAnswerError:
            raise ValueError(
                "The predictor's outputs are not finite on the rows that check the export, so "
                "nothing was written. Pass a few real rows as `sample_inputs`."
            ) from None
        self.rounding = _rounding(ensemble, self.raw_rows, self.expected)
        self.user_names = _by_argument_name(list(self.rows))
        specs = [
            tf.TensorSpec(spec.shape, spec.dtype, name)
            for spec, name in zip(self._specs, self.user_names, strict=True)
        ]
        with unrolled(for_tflite):
            self._function = tf.function(self._serve, autograph=False).get_concrete_function(*specs)
        _refuse_unservable(self._function.graph)

    def rows_of(self, x: Any) -> Tensors:
        """Users' rows as the graph takes them."""
        arrays = zip(self.signature.specs, self.signature.arrays("x", x), strict=True)
        rows = {spec.name: array for spec, array in arrays}
        return self.signature.table.coded(rows) if self._coded else rows

    def save(self, folder: Path, **signatures: Any) -> None:
        module = tf.Module()
        module.serve = self._function
        module.tables = [
            each.lookup_table for each in self.layers() if hasattr(each, "lookup_table")
        ]
        if self.signature.table and not self._coded:
            module.tables += [
                x for each in self.layers() for x in getattr(each, "lookup_tables", {}).values()
            ]
        module.captured = list(self._function.variables)
        tf.saved_model.save(
            module, os.fspath(folder), {SIGNATURE_KEY: self._function, **signatures}
        )
        if any(argument != name for argument, name in self.user_names.items()):
            _rename_inputs(folder / "saved_model.pb", self.user_names)

    def layers(self) -> list[Any]:
        networks = [each.inspector.network for each in self.ensemble.snapshots]
        return [layer for network in networks for layer in private_keras.all_layers(network)]

    def inputs(self) -> Specs:
        return {spec.name: (tuple(spec.shape), spec.dtype.name) for spec in self._specs}

    def outputs(self) -> Specs:
        tensors = self._function.structured_outputs
        return {
            name: (tuple(tensors[name].shape), tensors[name].dtype.name) for name in self.expected
        }

    def count_ops(self) -> dict[str, int]:
        names = collections.Counter(node.op for node in _nodes(self._function.graph))
        return {name: names[name] for name in sorted(names.keys() - _NOT_COMPUTING)}

    def _serve(self, *inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        checked = inputs if self._for_tflite else with_checked_shapes(inputs, list(self.rows))
        return self.ensemble.summarize(self.signature, *checked)


@contextlib.contextmanager
def kept_log_level() -> Iterator[None]:
    """Saving resets the level of Abseil's logger, which users often set."""
    logger = logging.getLogger("absl")
    level = logger.level
    try:
        yield
    finally:
        logger.setLevel(level)


def ensemble_of(predictor: Any) -> Ensemble:
    if hasattr(type(predictor), "model_"):  # an estimator, whose module needs an extra
        quantiles = _INTERVAL if hasattr(predictor, "predict_interval") else ()
        predictor = Predictor(predictor.model_, quantiles=quantiles)
    if not isinstance(predictor, Predictor):
        raise TypeError(
            f"`predictor` must be a `tfsvi.Predictor`. Received: {type(predictor).__name__}. "
            "Pass `tfsvi.Predictor(model)`, or a fitted estimator."
        )
    for snapshot in predictor.ensemble.snapshots:
        _refuse_rows_in(snapshot)
    return dataclasses.replace(predictor.ensemble, is_kept=False)  # the export has its own trace


def _refuse_rows_in(snapshot: Snapshot) -> None:
    """What format 3 saved of its rows cannot be taken out without them."""
    start = "`predictor` comes from tfsvi 0.2.0, and holds"
    layers = private_keras.all_layers(snapshot.inspector.network)
    is_encoded = any(isinstance(each, TableFeatures | SoftLimits | Ramps) for each in layers)
    if is_encoded and "columns" in snapshot.inspector.memory.facts:
        raise ValueError(
            f"{start} values of single training rows, which a file would give away. Fit the "
            "estimator again, and export that."
        )
    if isinstance(snapshot.refinement, Format3Refinement):
        raise ValueError(
            f"{start} training rows, which a file would give away. Call `model.refine(x, y)` "
            "again, or fit an estimator again, and export that."
        )


def _rounding(ensemble: Ensemble, x: Any, outputs: Tensors) -> dict[str, float]:
    if not ensemble.is_refined:
        return {}
    precise = chunks.predict(dataclasses.replace(ensemble, is_precise=True), x)
    return {k: np.abs(v - precise[k]).max() for k, v in outputs.items() if v.dtype.kind == "f"}


def _refuse_oversized(ensemble: Ensemble, signature: Signature) -> None:
    if (size := sum(each.constant_bytes() for each in ensemble.methods(signature))) > _LARGEST_FILE:
        raise ValueError(
            f"`predictor` needs {size / 2**30:,.1f} GB of float32 constants, past the 2 GB that "
            f'the format can hold. It has `samples={ensemble.samples}` and `method="'
            f'{ensemble.method}"`. Take fewer samples or a smaller network: `method="weights"`, '
            "a shared layer and a layer on sequences store a kernel for each sample."
        )


def _by_argument_name(names: list[str]) -> dict[str, str]:
    """Users' names by the Python identifiers that a function's arguments must be.

    A graph does not tell these apart by their case.
    """
    arguments = [private_tfp.argument_name(name) if name else "" for name in names]
    counts = collections.Counter(each.lower() for each in arguments)

    def is_usable(argument: str) -> bool:
        is_free = counts[argument.lower()] == 1 and not argument.lower().startswith(_OWN_NAME)
        return is_free and argument.isascii() and argument not in ("", "self", *keyword.kwlist)

    return {
        argument if is_usable(argument) else f"{_OWN_NAME}{index}": name
        for index, (argument, name) in enumerate(zip(arguments, names, strict=True))
    }


def _rename_inputs(file: Path, names: dict[str, str]) -> None:
    saved = saved_model_pb2.SavedModel.FromString(file.read_bytes())
    inputs = saved.meta_graphs[0].signature_def[SIGNATURE_KEY].inputs
    tensors = {name: copy.deepcopy(inputs[argument]) for argument, name in names.items()}
    inputs.clear()
    for name, tensor in tensors.items():
        inputs[name].CopyFrom(tensor)
    file.write_bytes(saved.SerializeToString())


def _nodes(graph: tf.Graph) -> list[Any]:
    definition = graph.as_graph_def()
    return [*definition.node, *(n for f in definition.library.function for n in f.node_def)]


def _refuse_unservable(graph: tf.Graph) -> None:
    for node in _nodes(graph):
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
