"""`tfsvi export`: from files of models and rows to a call of `tfsvi.export`."""

import argparse
import importlib
import json
import zipfile
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from _tfsvi_light.options import FOR_COVERAGE, FOR_FOLDER, FOR_TFLITE, given, is_tflite
from tfsvi import export
from tfsvi.model import BayesianModel
from tfsvi.predictor import Predictor


def export_models(options: argparse.Namespace) -> export.Report:
    try:
        return _export(options)
    except tf.errors.OpError as error:
        raise OSError(str(error)) from error


def _export(options: argparse.Namespace) -> export.Report:
    own, coverage = given(options, *FOR_TFLITE, *FOR_FOLDER), given(options, *FOR_COVERAGE)
    options.progress("Reading the files")
    rows = options.sample_inputs and _read_arrays("--sample-inputs", options.sample_inputs)
    held_out = [_read_arrays("--calibration-data", each) for each in options.calibration_data or []]
    labels = options.labels and _read_json(
        "--labels", options.labels, '{"classes": ["cat", "dog"]}'
    )
    costs = options.costs and _read_json("--costs", options.costs, "[[0, 5], [1, 0]]")
    for module in options.modules:
        _import(module)
    models = [_read_model(path) for path in options.models]

    settings = given(options, "samples", "seed", "method", "quantiles", "output_draws")
    predictor = Predictor(models, costs=costs, **settings)
    rows = _as_inputs(predictor, rows)
    if held_out:
        options.progress("Calibrating")
        predictor, x, y = _calibrate(predictor, held_out, options.calibration_data, coverage)
        rows = x if rows is None else rows
        if options.quantize or options.max_bytes:
            own["calibration_data"] = x, y
    options.progress("Converting and checking")
    write = export.tflite if is_tflite(options.output) else export.saved_model
    return write(predictor, options.output, sample_inputs=rows, labels=labels, **own)


def _calibrate(
    predictor: Predictor, arrays: list[Any], paths: list[Path], coverage: dict[str, Any]
) -> tuple[Predictor, Any, Any]:
    """The calibrated predictor, with the rows and the targets that it took."""

    def attempt(x: Any, y: Any) -> tuple[Predictor, Any, Any]:
        x, y = _as_inputs(predictor, x), _as_targets(predictor, y)
        return predictor.calibrate(x, y, **coverage), x, y

    try:
        return attempt(*arrays)
    except ValueError as error:
        try:
            attempt(*reversed(arrays))
        except ValueError:
            message = f"In --calibration-data, `x` is from {paths[0]} and `y` from {paths[1]}: "
            raise ValueError(f"{message}{error}") from error
        raise ValueError(
            f"--calibration-data takes the rows and then their targets. Received them swapped. "
            f"Pass `--calibration-data {paths[1]} {paths[0]}`."
        ) from error


def _as_inputs(predictor: Predictor, loaded: Any) -> Any:
    """Gives an archive's only array to a network's only input, whatever their names."""
    signature = predictor.ensemble.inspector.signature
    if not (isinstance(loaded, dict) and signature and len(loaded) == len(signature.specs) == 1):
        return loaded
    (array,) = loaded.values()
    return signature.pack([array])


def _as_targets(predictor: Predictor, loaded: Any) -> Any:
    if not isinstance(loaded, dict) or any(predictor.ensemble.inspector.likelihoods):
        return loaded
    if len(loaded) != 1:
        raise ValueError(
            f"`y` must be one array. Received an archive of {list(loaded)}. Write the targets "
            "alone with `numpy.save`."
        )
    (array,) = loaded.values()
    return array


def _import(module: str) -> None:
    try:
        importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"--import {module} failed: {error}. Install it, or put its folder on PYTHONPATH."
        ) from error


def _read_json(option: str, path: Path, example: str) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(
            f"{option} must be a JSON file such as {example}. Received: {path}: {error}."
        ) from error


def _read_arrays(option: str, path: Path) -> Any:
    try:
        with path.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
    except OSError as error:
        raise ValueError(f"{option} cannot read {path}: {error.strerror}.") from error
    except Exception as error:  # a damaged file can raise nearly anything
        if "pickle" not in str(error):
            raise ValueError(
                f"{option} cannot read {path}, which seems cut short or damaged. Copy or write it "
                f"again. NumPy said: {error}"
            ) from error
        # NumPy's own message would suggest loading the pickle.
        raise ValueError(
            f"{option} must be a .npy or .npz file of numbers or text, without Python objects. "
            f"Received: {path}. Write it with `numpy.save` or `numpy.savez`."
        ) from error


def _is_whole_archive(path: Path) -> bool:
    """A model's archive holds other archives, so a file that is cut short can look like one."""
    try:
        with zipfile.ZipFile(path) as archive:
            return "config.json" in archive.namelist()
    except zipfile.BadZipFile:
        return False


def _read_model(path: Path) -> BayesianModel:
    # Keras would call an unreadable or damaged file missing.
    if path.suffix == ".keras" and path.is_file() and not _is_whole_archive(path):
        raise ValueError(
            f"MODEL cannot be loaded. Received: {path}. It is not a whole archive, so it was cut "
            "short or is of another format. Copy it or `model.save` it again."
        )
    try:
        model = keras.saving.load_model(path.resolve(), compile=False)
    except Exception as error:  # a damaged file can raise nearly anything
        cause: BaseException = error
        while cause.__context__:  # each layer that wraps the fault adds its whole config
            cause = cause.__context__
        raise ValueError(
            f"MODEL cannot be loaded. Received: {path}. Pass a file from `model.save`, and "
            f"`--import` the module of any custom layer. Keras said: {str(cause)[:200]}"
        ) from error
    if not isinstance(model, BayesianModel):
        raise ValueError(
            f"MODEL must hold a `tfsvi.BayesianModel`. Received a {type(model).__name__} in "
            f"{path}. Save the model that wraps the network."
        )
    return model
