"""Export for LiteRT, the runtime of TFLite files."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from _tfsvi_light.options import OTHER_FORMATS
from tfsvi._prediction import conformal
from tfsvi._prediction.ensemble import Ensemble
from tfsvi._utils import arguments
from tfsvi._utils.files import replacing
from tfsvi.export import _litert
from tfsvi.export._budget.judge import costs
from tfsvi.export._budget.search import Search
from tfsvi.export._comparison import Comparison
from tfsvi.export._draft import Draft, Request
from tfsvi.export._exportable import ensemble_of
from tfsvi.export._flatbuffer import Flatbuffer
from tfsvi.export._obstacles import find_obstacles, micro_verdict
from tfsvi.export._quantizers import QUANTIZERS
from tfsvi.export._report import Report, checked_report
from tfsvi.predictor import Predictor


def tflite(
    predictor: Predictor | Any,
    path: str | os.PathLike[str],
    *,
    max_bytes: int | None = None,
    quantize: str | None = None,
    batch_size: int | None = None,
    sample_inputs: Any = None,
    calibration_data: tuple[Any, Any] | None = None,
    labels: Mapping[str, Sequence[Any]] | None = None,
) -> Report:
    """Writes a TFLite file of built-in ops, runs it, and compares its answers with the predictor's.

    Args:
        predictor: What to export, or a fitted estimator. Its noise goes into the file as constants.
        path: The file. It appears whole or not at all, and never replaces a saved Keras model.
        max_bytes: Writes the most faithful file of at most this size, or refuses and gives the
            least. That may have fewer draws, be quantised, or be a small network that is taught
            the predictor's answers. The report says which, and what it costs. Pass the training
            rows as `sample_inputs`.
        quantize: `"float16"` or `"int8"` shrinks the stored weights; inputs and outputs keep
            their types. A weight stays more exact where the measured error demands it, which the
            report's `weights` shows. `"full_int8"` runs the layers before the variational ones in
            integers, for an NPU or a microcontroller.
        batch_size: Fixes the batch size. Without it, the file takes any, or 1 for `"full_int8"`.
        sample_inputs: Rows for the comparison, whose rounded ranges the file records. To
            quantise, pass hundreds of real ones. Without them, those of `calibration_data` serve,
            or else rows are made up.
        calibration_data: Held-out `(x, y)`, on which a calibrated predictor's threshold is found
            again from the file's own outputs. Quantising or shrinking such a predictor needs it.
        labels: Lists of names for the file's description: under `"classes"`, `"targets"`,
            `"actions"`, or an input's name for its values. With several heads, under
            `"price_targets"` and the like.

    Example:
        ```python
        print(tfsvi.export.tflite(predictor, "model.tflite", sample_inputs=x_test))
        ```
    """
    arguments.choice("quantize", quantize, list(QUANTIZERS))
    batch_size = arguments.optional_integer("batch_size", batch_size, minimum=1)
    _require_replaceable(Path(path))
    max_bytes = arguments.optional_integer("max_bytes", max_bytes, minimum=1)
    kind = QUANTIZERS[quantize]
    ensemble = _calibrated(ensemble_of(predictor), quantize, calibration_data)
    batch_size = batch_size or kind.batch_size
    if sample_inputs is None and calibration_data:
        sample_inputs = calibration_data[0]
    request = Request(sample_inputs, batch_size, quantize, labels, max_bytes)
    if max_bytes:
        draft, choice, judge = Search(ensemble, request, calibration_data).best()
    else:
        draft, choice, judge = Draft.of(ensemble, request), None, None
        draft = draft.recalibrated(*calibration_data) if calibration_data else draft

    graph, content, description = draft.graph, draft.content, draft.description
    actual, file = _litert.run(content, graph.rows, batch_size), Flatbuffer(content)
    comparison = judge.comparison(content) if judge else Comparison(graph, actual, kind.tolerance)
    if max_bytes and not judge:
        comparison.averages = costs(graph, actual)
    report = checked_report(
        comparison,
        _litert.one_call(content, graph.rows, batch_size),
        path=Path(path),
        outputs=draft.outputs,
        size=len(content),
        ops=file.count_ops(),
        weights=draft.quantizer.weights_in(draft.original) if draft.request.quantize else {},
        max_bytes=max_bytes,
        choice=choice,
        description=description,
    )
    obstacles = find_obstacles(file)
    arena_bytes, obstacles["tflite_micro"] = micro_verdict(
        graph, content, description, actual, kind.tolerance, known=obstacles["tflite_micro"]
    )
    with replacing(path) as staged:
        staged.write_bytes(content)
    return dataclasses.replace(report, obstacles=obstacles, arena_bytes=arena_bytes)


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


def _calibrated(ensemble: Ensemble, quantize: str | None, data: Any) -> Ensemble:
    """On any `calibration_data`, which this checks."""
    # An online predictor has a level, but keeps it by itself.
    is_calibrated = bool(ensemble.calibration and ensemble.calibration.thresholds)
    if data is None:
        if quantize and is_calibrated:
            raise ValueError(
                f'`quantize="{quantize}"` moves the outputs that `predictor` was calibrated on, '
                "so its threshold must be found again. Pass the held-out rows as "
                "`calibration_data=(x, y)`."
            )
        return ensemble
    if not (ensemble.calibration and is_calibrated):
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
        return conformal.calibrated(ensemble, data[0], data[1], ensemble.calibration)
    except ValueError as error:
        raise ValueError(f"In `calibration_data=(x, y)`: {error}") from None
