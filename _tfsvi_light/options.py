"""The checks of `tfsvi export`'s options that need no model."""

import argparse
import difflib
import os
from pathlib import Path
from typing import Any

# Suffixes of models and data, which no TFLite file is expected to have.
OTHER_FORMATS = {
    *(".keras", ".h5", ".hdf5", ".pb", ".onnx", ".mlmodel", ".pt", ".pth", ".safetensors", ".pkl"),
    *(".npy", ".npz", ".csv", ".json", ".txt", ".zip", ".tar", ".gz"),
}
_FILE_SUFFIXES = {*OTHER_FORMATS, ".bin", ".fb", ".litert", ".tfl", ".h"}
QUANTIZER_NAMES = "float16", "int8", "full_int8"
# The options that only a TFLite file, only a SavedModel, and only a calibration takes.
FOR_TFLITE = "max_bytes", "quantize", "batch_size"
FOR_FOLDER = ("warmup",)
FOR_COVERAGE = "level", "by", "by_class", "jointly"


def check(options: argparse.Namespace) -> None:
    is_file = is_tflite(options.output)
    if wrong := list(given(options, *(FOR_FOLDER if is_file else FOR_TFLITE))):
        remedy = "pass a folder" if is_file else "end OUTPUT in .tflite"
        raise ValueError(
            f"--{wrong[0].replace('_', '-')} does not apply to the format of OUTPUT. Received: "
            f"{options.output}. Drop that option, or {remedy}."
        )
    if (coverage := given(options, *FOR_COVERAGE)) and not options.calibration_data:
        flag = next(iter(coverage)).replace("_", "-")
        raise ValueError(f"--{flag} needs held-out rows. Pass them as `--calibration-data X Y`.")
    for path in options.models:
        if not path.exists():
            raise FileNotFoundError(f"MODEL does not exist. Received: {path}. Pass a .keras file.")


def given(options: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(options, name)) is not None}


def is_tflite(output: str) -> bool:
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
