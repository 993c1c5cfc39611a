"""Export for LiteRT, the runtime of TFLite files."""

import functools
import json
import os
import re
import tempfile
from pathlib import Path
from typing import Any

import tensorflow as tf

from tfsvi._prediction import conformal
from tfsvi._prediction.ensemble import Ensemble
from tfsvi._utils import arguments
from tfsvi._utils.files import replacing
from tfsvi.export import _litert
from tfsvi.export._devices import find_obstacles
from tfsvi.export._flatbuffer import Flatbuffer
from tfsvi.export._graph import SIGNATURE_KEY, ServingGraph, Tensors, ensemble_of
from tfsvi.export._quantizers import QUANTIZERS
from tfsvi.export._report import Report, checked_report
from tfsvi.predictor import Predictor

_CODES = "tfsvi_codes"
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

    Example:
        ```python
        print(tfsvi.export.tflite(predictor, "model.tflite", sample_inputs=x_test))
        ```
    """
    arguments.choice("quantize", quantize, list(QUANTIZERS))
    batch_size = arguments.optional_integer("batch_size", batch_size, minimum=1)
    _require_replaceable(Path(path))
    ensemble, kind = ensemble_of(predictor), QUANTIZERS[quantize]
    _check_calibration_data(ensemble, quantize, calibration_data)
    if sample_inputs is None and calibration_data:
        sample_inputs = calibration_data[0]

    calibration = calibration_data and ensemble.calibration
    first = conformal.probing(ensemble, calibration) if calibration else ensemble
    options: Any = {"batch_size": batch_size, "most_rows": kind.checked_rows, "takes_codes": True}
    graph = ServingGraph(first, sample_inputs, **options)
    quantizer = kind(graph, original := _convert(graph))
    content = quantizer.apply(original)
    if calibration_data and calibration:
        predict = functools.partial(_outputs_of, content, graph)
        calibrated = conformal.calibrated(ensemble, *calibration_data, calibration, predict)
        graph = ServingGraph(calibrated, sample_inputs, **options)
        content = quantizer.apply(original := _convert(graph))

    file = Flatbuffer(content)
    if graph.signature.table:
        file.add_metadata(_CODES, json.dumps(graph.codes).encode())
        content = file.content()
    report = checked_report(
        graph,
        _litert.run(content, graph.rows, batch_size),
        _litert.one_call(content, graph.rows, batch_size),
        kind.tolerance,
        path=Path(path),
        size=len(content),
        ops=file.count_ops(),
        weights=quantizer.describe(original),
        codes=graph.codes,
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


def _check_calibration_data(ensemble: Ensemble, quantize: str | None, data: Any) -> None:
    if data is None:
        if quantize and ensemble.level:
            raise ValueError(
                f'`quantize="{quantize}"` moves the outputs that `predictor` was calibrated on, '
                "so its threshold must be found again. Pass the held-out rows as "
                "`calibration_data=(x, y)`."
            )
        return
    if ensemble.calibration is None:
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
        conformal.calibrated(ensemble, data[0], data[1], ensemble.calibration)
    except ValueError as error:
        raise ValueError(f"In `calibration_data=(x, y)`: {error}") from None


def _outputs_of(content: bytes, graph: ServingGraph, x: Any) -> Tensors:
    return _litert.run(content, graph.rows_of(x), graph.batch_size)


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
        names = [spec.name for spec in graph.signature.specs if spec.dtype == tf.float64]
        names += [layer.name for layer in graph.layers() if layer.compute_dtype == "float64"]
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
