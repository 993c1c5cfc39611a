"""The `tfsvi` command, for build pipelines."""

import argparse
import contextlib
import difflib
import errno
import importlib
import os
import sys
import warnings
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import keras
import numpy as np
import tensorflow as tf

from tfsvi import export
from tfsvi.export._tflite import OTHER_FORMATS
from tfsvi.model import BayesianModel
from tfsvi.predictor import Predictor

_FAILED_CHECK, _BAD_INPUT = 1, 2
_FILE_SUFFIXES = {*OTHER_FORMATS, ".bin", ".fb", ".litert", ".tfl"}
# As text, since TensorFlow's errors have no `errno`.
_NO_ROOM = [os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)]


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        # Libraries print, and the standard output is for the report alone.
        with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say("warning", message)
            report = _export(options)
    except (ValueError, TypeError, OSError, ImportError, RuntimeError, tf.errors.OpError) as error:
        if causes := [cause for cause in _NO_ROOM if cause in str(error)]:
            return _fail(
                f"There is no room to write {options.output}: {causes[0]}. Free some space there "
                "and in the temporary folder, which TMPDIR sets."
            )
        return _fail(error, _FAILED_CHECK if isinstance(error, RuntimeError) else _BAD_INPUT)
    try:
        print(report.to_json() if options.json else report, flush=True)
    except OSError as error:
        with contextlib.suppress(OSError):
            sys.stdout.close()  # or Python would try the rest again at exit
        return _fail(
            f"{options.output} was written, but its report was not: {error.strerror}. Send the "
            "standard output somewhere that can take it."
        )
    return 0


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        _say("error", f"{message}. See `tfsvi export --help`.")
        self.exit(_BAD_INPUT)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="tfsvi", description="Bayesian neural networks for Keras.")
    command = parser.add_subparsers(dest="command", required=True).add_parser(
        "export",
        help="write a saved model's predictor as a TFLite file or a SavedModel",
        description="Writes a predictor, runs what it wrote, and prints a report. Rows come from "
        "a .npy file, or a .npz file from `numpy.savez(file, INPUT_NAME=x)`.",
        epilog=f"Exit status: 0 if written, {_FAILED_CHECK} if the file failed its check, "
        f"{_BAD_INPUT} for bad input or a failed write.",
        allow_abbrev=False,
    )
    add = command.add_argument
    add("models", nargs="+", type=Path, metavar="MODEL.keras", help="several give their mixture")
    add("output", metavar="OUTPUT", help="NAME.tflite, or a SavedModel's folder: NAME or NAME/")
    add("--samples", type=int, help="posterior samples (default: 64)")
    add("--seed", type=int, help="fixes the noise (default: 0)")
    add("--method", help="local (the default), weights or moments")
    add("--quantiles", type=float, nargs="+", metavar="LEVEL", help="adds these to the outputs")
    add("--sample-inputs", type=Path, metavar="X", help="real rows on which to check the export")
    add("--calibration-data", nargs=2, type=Path, metavar=("X", "Y"), help="held-out rows and "
        "targets, which add intervals or sets to the outputs")  # fmt: skip
    add("--level", type=float, help="their coverage (default: 0.9)")
    add("--by-class", action="store_true", default=None, help="holds it for each class")
    add("--jointly", action="store_true", default=None, help="holds it for whole rows")
    add("--quantize", choices=["float16", "int8"], help="TFLite only: shrinks the stored weights")
    add("--batch-size", type=int, help="TFLite only: fixes the batch size")
    add("--warmup", action="store_true", default=None, help="SavedModel only: for TF Serving")
    add("--import", action="append", default=[], dest="modules", metavar="MODULE",
        help="registers custom layers; may be repeated")  # fmt: skip
    add("--json", action="store_true", help="prints the report as JSON")
    return parser


def _export(options: argparse.Namespace) -> export.Report:
    is_tflite = _is_tflite(options.output)
    for_tflite, for_folder = _given(options, "quantize", "batch_size"), _given(options, "warmup")
    if wrong := list(for_folder if is_tflite else for_tflite):
        remedy = "pass a folder" if is_tflite else "end OUTPUT in .tflite"
        raise ValueError(
            f"--{wrong[0].replace('_', '-')} does not apply to the format of OUTPUT. Received: "
            f"{options.output}. Drop that option, or {remedy}."
        )
    coverage = _given(options, "level", "by_class", "jointly")
    if coverage and not options.calibration_data:
        flag = next(iter(coverage)).replace("_", "-")
        raise ValueError(f"--{flag} needs held-out rows. Pass them as `--calibration-data X Y`.")
    rows = options.sample_inputs and _read_arrays("--sample-inputs", options.sample_inputs)
    held_out = [_read_arrays("--calibration-data", each) for each in options.calibration_data or []]
    for module in options.modules:
        _import(module)
    models = [_read_model(path) for path in options.models]

    predictor = Predictor(models, **_given(options, "samples", "seed", "method", "quantiles"))
    rows = _as_inputs(predictor, rows)
    if held_out:
        predictor, x, y = _calibrate(predictor, held_out, options.calibration_data, coverage)
        rows = x if rows is None else rows
        if options.quantize:
            for_tflite["calibration_data"] = x, y
    if is_tflite:
        return export.tflite(predictor, options.output, sample_inputs=rows, **for_tflite)
    return export.saved_model(predictor, options.output, sample_inputs=rows, **for_folder)


def _is_tflite(output: str) -> bool:
    """Whether OUTPUT names a TFLite file or a folder. Refuses a name that suggests neither."""
    if output.endswith(("/", os.sep)):
        return False
    path = Path(output)
    suffix = path.suffix.lower()
    if suffix == ".tflite":
        return True
    is_typo = difflib.SequenceMatcher(a=suffix, b=".tflite").ratio() > 0.8
    if (is_typo or suffix in _FILE_SUFFIXES) and not path.exists():
        raise ValueError(
            f"OUTPUT is named like a file, but does not end in .tflite. Received: {output}. Pass "
            f"{path.with_suffix('.tflite')} for a TFLite file, or {output}/ for a SavedModel."
        )
    return False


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


def _given(options: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(options, name)) is not None}


def _import(module: str) -> None:
    try:
        importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"--import {module} failed: {error}. Install it, or put its folder on PYTHONPATH."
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


def _read_model(path: Path) -> BayesianModel:
    if not path.exists():
        raise FileNotFoundError(f"MODEL does not exist. Received: {path}. Pass a .keras file.")
    if path.suffix == ".keras" and path.is_file():
        with path.open("rb") as file:  # Keras would call an unreadable or damaged file missing
            if not zipfile.is_zipfile(file):
                raise ValueError(
                    f"MODEL cannot be loaded. Received: {path}. It is not a whole archive, so it "
                    "was cut short or is of another format. Copy it or `model.save` it again."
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


def _fail(message: Any, status: int = _BAD_INPUT) -> int:
    _say("error", message)
    return status


def _say(kind: str, message: Any) -> None:
    print(f"tfsvi: {kind}:", *str(message).split(), file=sys.stderr)
