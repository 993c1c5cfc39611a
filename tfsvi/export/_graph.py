"""A predictor traced for export, with the rows that will check its file."""

import collections
import contextlib
import copy
import dataclasses
import keyword
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

from tfsvi._compat import private_keras, private_tfp
from tfsvi._online.ensemble import OnlineEnsemble
from tfsvi._prediction import chunks, guard
from tfsvi._prediction.ensemble import Ensemble
from tfsvi._tables.layer import Columns
from tfsvi._utils.arguments import Array, Shape
from tfsvi.export._exportable import refuse_oversized, refuse_unservable
from tfsvi.export._online import OnlineInputs
from tfsvi.layers._each_sample import unrolled

SIGNATURE_KEY = "serving_default"
CHECKED_ROWS = 64
_FEWEST_ROWS = 7  # never a lone row, since a batch of 1 hides faults by broadcasting
_OWN_NAME = "tfsvi_input_"
_NOT_COMPUTING = {"Const", "Identity", "NoOp", "Placeholder"}

Tensors = dict[str, Array]
Specs = dict[str, tuple[Shape, str]]  # shapes and types


class ServingGraph:
    """What both formats share. A subclass for each says how its graph takes the inputs.

    Attributes:
        all_rows: All of `sample_inputs`, or a few made-up rows, by input name.
        raw_rows: Up to `most_rows` of those, which check the file, as the predictor takes them.
        rows: The same as the graph takes them, by input name, and then any of `online`.
        online: The states and the targets of an `OnlinePredictor`.
        real_rows: How many of them the user gave.
        expected: The predictor's outputs for them.
        rounding: The most that float32 moves each of those in a refinement, whose sums cancel.
        user_names: The inputs' names, by the arguments that they are in Python.
    """

    def __init__(
        self,
        ensemble: Ensemble,
        sample_inputs: Any,
        batch_size: int | None = None,
        most_rows: int = CHECKED_ROWS,
    ) -> None:
        if sample_inputs is None:
            signature = ensemble.inspector.signature
            assert signature  # or there would be no predictor
            arrays = signature.example(_FEWEST_ROWS)
        else:
            signature = ensemble.inspector.signature_for("sample_inputs", sample_inputs)
            arrays = signature.arrays("sample_inputs", sample_inputs)
        refuse_oversized(ensemble, signature)
        self.ensemble, self.signature, self.batch_size = ensemble, signature, batch_size
        self.heads = ensemble.heads(signature)

        given = len(arrays[0])
        count = min(max(given, _FEWEST_ROWS), most_rows)
        checked = np.linspace(0, given, count, endpoint=False, dtype=int)  # as rows may be sorted
        self.all_rows = {spec.name: x for spec, x in zip(signature.specs, arrays, strict=True)}
        self.raw_rows = signature.pack([each[checked] for each in arrays])
        self.real_rows = 0 if sample_inputs is None else min(given, most_rows)
        self.rows, self.online = self.network_rows(self.raw_rows), None
        self.expected = _finite_outputs(ensemble, self.raw_rows)
        if isinstance(ensemble, OnlineEnsemble):
            self.online = OnlineInputs(ensemble, self.expected, self.all_rows)
            self.rows |= self.online.rows
            self.expected = self.online.answers(self.expected)
        self.rounding = self._rounding()

        self.user_names = _by_argument_name(list(self.rows))
        inputs = self.inputs()
        specs = [tf.TensorSpec(*inputs[name], key) for key, name in self.user_names.items()]
        self._function = tf.function(self.serve, autograph=False).get_concrete_function(*specs)
        refuse_unservable(self._nodes())

    def serve(self, *inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        """What the file computes."""
        if isinstance(self.ensemble, OnlineEnsemble):
            *own, state, target = inputs
            return self.ensemble.step(self.ensemble.summarize(self.signature, *own), state, target)
        return self.ensemble.summarize(self.signature, *inputs)

    def answers_with(self, **options: Any) -> Tensors:
        """For `rows`, of the predictor with these fields of its ensemble changed."""
        outputs = chunks.predict(dataclasses.replace(self.ensemble, **options), self.raw_rows)
        return self.online.answers(outputs) if self.online else outputs

    def thresholds(self, places: Array) -> dict[int, Any]:
        """Each calibrated head's, for the `rows` at these places."""
        if self.online:
            return self.online.thresholds(places)
        inputs = [each.take(places, axis=0, mode="wrap") for each in self.rows.values()]
        return self.ensemble.thresholds(self.signature, inputs)

    def rows_of(self, x: Any) -> Tensors:
        """Users' rows as the graph takes them, an online one before any outcome."""
        rows = self.network_rows(x)
        return rows | self.online.blank(len(next(iter(rows.values())))) if self.online else rows

    def network_rows(self, x: Any) -> Tensors:
        arrays = zip(self.signature.specs, self.signature.arrays("x", x), strict=True)
        return {spec.name: array for spec, array in arrays}

    def inputs(self) -> Specs:
        declared = {spec.name: spec.shape for spec in self.signature.specs}
        return {
            name: ((self.batch_size, *declared.get(name, x.shape)[1:]), tf.as_dtype(x.dtype).name)
            for name, x in self.rows.items()
        }

    def outputs(self) -> Specs:
        tensors = self._function.structured_outputs
        return {x: (tuple(tensors[x].shape), tensors[x].dtype.name) for x in self.expected}

    def layers(self) -> list[keras.Layer]:
        networks = [each.inspector.network for each in self.ensemble.snapshots]
        return [layer for network in networks for layer in private_keras.all_layers(network)]

    def count_ops(self) -> dict[str, int]:
        names = collections.Counter(node.op for node in self._nodes())
        return {name: names[name] for name in sorted(names.keys() - _NOT_COMPUTING)}

    def save(self, folder: Path, **signatures: Any) -> None:
        """As a SavedModel, which is also what TFLite's converter reads."""
        module = tf.Module()
        module.serve, module.tables = self._function, self._lookup_tables()
        module.captured = list(self._function.variables)
        tf.saved_model.save(module, str(folder), {SIGNATURE_KEY: self._function, **signatures})
        if any(argument != name for argument, name in self.user_names.items()):
            _rename_inputs(folder / "saved_model.pb", self.user_names)

    def _rounding(self) -> dict[str, float]:
        if not self.ensemble.is_refined:
            return {}
        precise, own = self.answers_with(is_precise=True), self.expected
        return {k: np.abs(v - precise[k]).max() for k, v in own.items() if v.dtype.kind == "f"}

    def _lookup_tables(self) -> list[tf.lookup.StaticHashTable]:
        return [each.lookup_table for each in self.layers() if hasattr(each, "lookup_table")]

    def _nodes(self) -> list[tf.compat.v1.NodeDef]:
        definition = self._function.graph.as_graph_def()
        return [*definition.node, *(n for f in definition.library.function for n in f.node_def)]


class SavedModelGraph(ServingGraph):
    """Takes a table's text as it is, and refuses wrong shapes, which TF Serving lets through."""

    def serve(self, *inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        with tf.control_dependencies(_shape_checks(inputs, list(self.rows))):
            checked = list(map(tf.identity, inputs))
        return super().serve(*checked)

    def _lookup_tables(self) -> list[tf.lookup.StaticHashTable]:
        tables = (each for each in self.layers() if isinstance(each, Columns))
        of_columns = [each for x in tables for each in x.encoding.lookup_tables.values()]
        return super()._lookup_tables() + of_columns


class TFLiteGraph(ServingGraph):
    """Takes a table's text as codes and its dates as days, and has no loop over the samples."""

    def serve(self, *inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        with unrolled(True):
            return super().serve(*inputs)

    def network_rows(self, x: Any) -> Tensors:
        rows, table = super().network_rows(x), self.signature.table
        return table.encoding.coded(rows) if table else rows


@contextlib.contextmanager
def kept_log_level() -> Iterator[None]:
    """Saving resets the level of Abseil's logger, which users often set."""
    logger = logging.getLogger("absl")
    level = logger.level
    try:
        yield
    finally:
        logger.setLevel(level)


def _finite_outputs(ensemble: Ensemble, x: Any) -> Tensors:
    try:
        return chunks.predict(ensemble, x)
    except guard.NoFiniteAnswerError:
        raise ValueError(
            "The predictor's outputs are not finite on the rows that check the export, so nothing "
            "was written. Pass a few real rows as `sample_inputs`."
        ) from None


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


def _shape_checks(inputs: Sequence[tf.Tensor], names: Sequence[str]) -> list[tf.Operation]:
    """Assertions that each input has the shape that it declares, and as many rows as the first."""
    # An optimiser takes a declared shape on trust, and would fold its check away.
    shapes = [tf.shape(tf.raw_ops.PlaceholderWithDefault(input=x, shape=None)) for x in inputs]
    rows = tf.concat([shapes[0], [-1]], 0)[0]
    others = ", with as many rows as the other inputs" if len(inputs) > 1 else ""
    checks = []
    for x, name, shape in zip(inputs, names, shapes, strict=True):
        rank = x.shape.rank
        sizes = tf.concat([shape, [-1] * rank], 0)[:rank]
        rest = [sizes[axis] if x.shape[axis] is None else x.shape[axis] for axis in range(1, rank)]
        fits = tf.equal(tf.size(shape), rank) & tf.reduce_all(tf.equal(sizes, [rows, *rest]))
        axes = ", ".join(["rows", *(str(size or "any") for size in x.shape[1:])])
        message = f"The input {name!r} must have the shape [{axes}]{others}. Received:"
        checks.append(tf.raw_ops.Assert(condition=fits, data=[message, shape], summarize=8))
    return checks
