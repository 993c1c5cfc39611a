"""Export for LiteRT, the runtime of TFLite files."""

import os
import re
import tempfile
from pathlib import Path
from typing import Any

import tensorflow as tf

from tfsvi import _arguments, _private_keras
from tfsvi._files import replacing
from tfsvi._prediction import conformal
from tfsvi._prediction.predictor import Predictor
from tfsvi.export import _litert, _quantization
from tfsvi.export._devices import find_obstacles
from tfsvi.export._errors import TOLERANCES
from tfsvi.export._flatbuffer import Flatbuffer
from tfsvi.export._graph import SIGNATURE_KEY, ServingGraph, Tensors, require_predictor
from tfsvi.export._report import Report, checked_report
from tfsvi.export._weights import rewrite

# Suffixes of models and data, which no TFLite file is expected to have.
OTHER_FORMATS = {
    *(".keras", ".h5", ".hdf5", ".pb", ".onnx", ".mlmodel", ".pt", ".pth", ".safetensors", ".pkl"),
    *(".npy", ".npz", ".csv", ".json", ".txt", ".zip", ".tar", ".gz"),
}


def tflite(
    predictor: Predictor,
    path: str | os.PathLike[str],
    *,
    quantize: str | None = None,
    batch_size: int | None = None,
    sample_inputs: Any = None,
    calibration_data: tuple[Any, Any] | None = None,
) -> Report:
    """Writes a TFLite file of built-in ops, runs it, and compares its answers with the predictor's.

    Args:
        predictor: What to export. Its noise goes into the file as constants.
        path: The file. It appears whole or not at all, and never replaces a saved Keras model.
        quantize: `"float16"` or `"int8"` shrinks the stored weights; inputs and outputs keep
            their types. A weight stays more exact where the measured error demands it, which the
            report's `weights` shows.
        batch_size: Fixes the batch size. Without it, the file takes any.
        sample_inputs: Rows for the comparison; for `"int8"` pass a few hundred real ones. Without
            them, those of `calibration_data` serve, or else rows are made up.
        calibration_data: Held-out `(x, y)`, on which a calibrated predictor's threshold is found
            again from the file's own outputs. Quantising such a predictor needs it.
    """
    _arguments.choice("quantize", quantize, list(TOLERANCES))
    batch_size = _arguments.optional_integer("batch_size", batch_size, minimum=1)
    _require_replaceable(Path(path))
    require_predictor(predictor)
    held_out = _checked_calibration_data(predictor, quantize, calibration_data)
    if sample_inputs is None and held_out:
        sample_inputs = held_out[0]
    options = {"most_rows": _quantization.CHECKED_ROWS} if quantize else {}

    graph = ServingGraph(predictor, sample_inputs, batch_size, **options)
    original = _convert(graph)
    plan = _quantization.choose_encodings(graph, original, quantize) if quantize else {}
    content = rewrite(original, plan) if plan else original
    if held_out:
        calibrated = _calibrated_on(content, graph, *held_out)
        graph = ServingGraph(calibrated, sample_inputs, batch_size, **options)
        original = _convert(graph)
        content = rewrite(original, plan) if plan else original

    file = Flatbuffer(content)
    report = checked_report(
        graph,
        _litert.run(content, graph.rows, batch_size),
        _litert.one_call(content, graph.rows, batch_size),
        quantize,
        path=Path(path),
        size=len(content),
        ops=file.count_ops(),
        weights=_quantization.describe(original, plan) if quantize else {},
        obstacles=find_obstacles(file),
    )
    with replacing(path) as staged:
        staged.write_bytes(content)
    return report


def _require_replaceable(path: Path) -> None:
    if path.is_dir():
        raise IsADirectoryError(f"`path` is a folder. Received: {path}. Pass a file's name.")
    if path.is_file() and (suffix := path.resolve().suffix.lower()) in OTHER_FORMATS:
        with path.open("rb") as file:
            if file.read(8)[4:] not in (b"TFL3", b""):  # an earlier export, or an empty file
                raise FileExistsError(
                    f"`path` is a {suffix} file, which the export would overwrite. Received: "
                    f"{path}. Pass another name, such as {path.with_suffix('.tflite').name}."
                )


def _checked_calibration_data(
    predictor: Predictor, quantize: str | None, data: Any
) -> tuple[Any, Any, float] | None:
    """The rows, their targets and the level."""
    if data is None:
        if quantize and predictor.level:
            raise ValueError(
                f'`quantize="{quantize}"` moves the outputs that `predictor` was calibrated on, '
                "so its threshold must be found again. Pass the held-out rows as "
                "`calibration_data=(x, y)`."
            )
        return None
    if predictor.level is None:
        raise ValueError(
            "`calibration_data` was given, but `predictor` is not calibrated. Pass "
            "`predictor.calibrate(x, y)` for intervals or sets, or pass the rows as "
            "`sample_inputs` if they are to guide quantisation."
        )
    if not (isinstance(data, tuple | list) and len(data) == 2):
        raise ValueError(
            f"`calibration_data` must be a pair. Received a {type(data).__name__} that is not. "
            "Pass held-out rows and their targets as `(x, y)`."
        )
    try:
        x, y = predictor._labelled_rows(*data)
        conformal.require_calibratable(predictor._output_shape(x), len(y), predictor.level)
    except ValueError as error:
        raise ValueError(f"In `calibration_data=(x, y)`: {error}") from None
    return x, y, predictor.level


def _calibrated_on(content: bytes, graph: ServingGraph, x: Any, y: Any, level: float) -> Predictor:
    def predict(inputs: Any) -> Tensors:
        rows = dict(zip(graph.rows, graph.signature.arrays("x", inputs), strict=True))
        return _litert.run(content, rows, graph.batch_size)

    return graph.predictor._calibrated(x, y, level, predict)


def _convert(graph: ServingGraph) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        graph.save(Path(folder))
        converter = tf.lite.TFLiteConverter.from_saved_model(folder, signature_keys=[SIGNATURE_KEY])
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
        try:
            return converter.convert()
        except Exception as error:  # its ConverterError has no public name
            raise ValueError(_why_unconverted(graph, str(error))) from error


def _why_unconverted(graph: ServingGraph, said: str) -> str:
    """An error message for what the converter `said`, which lists the ops that it has left."""
    left = re.findall(r"^\ttf\.(\w+)(\(.*)", said, re.MULTILINE)
    if in_float64 := sorted({op for op, types in left if "f64>" in types}):
        networks = [each.inspector.network for each in graph.predictor._snapshots]
        layers = [layer for each in networks for layer in _private_keras.all_layers(each)]
        names = [spec.name for spec in graph.signature.specs if spec.dtype == tf.float64]
        names += [layer.name for layer in layers if layer.compute_dtype == "float64"]
        return (
            f"`predictor` has a network that computes in float64, for which TFLite has no "
            f"{', '.join(in_float64)}. Received these inputs and layers in float64: "
            f"{list(dict.fromkeys(names))}. Build the network in float32, or export a SavedModel."
        )
    return (
        "`predictor` has a network that TFLite's built-in ops cannot run. A recurrent layer needs "
        "`batch_size` here, or `unroll=True`; otherwise replace the layer behind what the "
        "converter names, or export a SavedModel.\n"
        + (", ".join(sorted({op for op, _ in left})) or said[-1500:])
    )
