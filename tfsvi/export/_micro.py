"""Tries a TFLite file in TFLite Micro, where the `micro` extra is installed."""

import importlib.util
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tfsvi._utils.arguments import Array


class Trial(NamedTuple):
    """`arena_bytes` is None if Micro refused the file, and `complaint` is then what it said."""

    arena_bytes: int | None
    outputs: list[Array]
    complaint: str = ""


def is_installed() -> bool:
    return importlib.util.find_spec("tflite_micro") is not None


def run(content: bytes, inputs: Sequence[Array], outputs: int) -> Trial:
    """`inputs` are `[batches, *shape]`. They and the outputs go by position."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.tflite").write_bytes(content)
        np.savez(Path(folder, "inputs.npz"), *inputs)
        probe = Path(__file__).with_name("_micro_probe.py")
        command = [sys.executable, "-P", str(probe), folder, str(outputs)]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if result.returncode:
            said = result.stderr.split("Traceback")[0].strip() or result.stderr[-200:]
            return Trial(None, [], " ".join(said.split())[:200] or "it crashed")
        with np.load(Path(folder, "outputs.npz")) as found:
            return Trial(int(result.stdout.split()[-1]), list(found.values()))
