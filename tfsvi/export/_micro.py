"""Runs a TFLite file in TFLite Micro, where the `micro` extra is installed.

Micro may abort its process, so `run` starts this module as a script. It imports no tfsvi, which
would take that process seconds.
"""

import importlib.util
import multiprocessing
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

_LARGEST_ARENA, _STEP = 2**28, 256


class RefusedError(Exception):
    """Holds what Micro said."""


class Trial(NamedTuple):
    arena_bytes: int  # the smallest that Micro accepts, to 1%
    outputs: dict[str, np.ndarray]


def is_installed() -> bool:
    return importlib.util.find_spec("tflite_micro") is not None


def run(content: bytes, inputs: Sequence[np.ndarray], output_names: Sequence[str]) -> Trial:
    """`inputs` are `[batches, *shape]`. They and the names are in the file's order."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.tflite").write_bytes(content)
        np.savez(Path(folder, "inputs.npz"), *inputs)
        command = [sys.executable, "-P", __file__, folder, str(len(output_names))]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if result.returncode:
            said = result.stderr.split("Traceback")[0].strip() or result.stderr[-200:]
            raise RefusedError(" ".join(said.split())[:200] or "it crashed")
        with np.load(Path(folder, "outputs.npz")) as found:
            outputs = dict(zip(output_names, found.values(), strict=True))
    return Trial(int(result.stdout.split()[-1]), outputs)


def _script(folder: Path, outputs: int) -> None:
    """Finds the arena by bisection and prints it, and writes the outputs by position."""
    from tflite_micro.python.tflite_micro.runtime import Interpreter

    content = (folder / "model.tflite").read_bytes()

    def allocate(steps: int) -> None:
        os.close(sys.stderr.fileno())
        Interpreter.from_bytes(content, arena_size=steps * _STEP)

    Interpreter.from_bytes(content, arena_size=_LARGEST_ARENA)  # which says why, if it fails
    low, high = 4, _LARGEST_ARENA // _STEP
    while high > max(low + 1, 1.01 * low):
        middle = max(low + 1, int((low * high) ** 0.5))
        attempt = multiprocessing.get_context("fork").Process(target=allocate, args=[middle])
        attempt.start()
        attempt.join()
        low, high = (low, middle) if attempt.exitcode == 0 else (middle, high)

    interpreter, answers = Interpreter.from_bytes(content, arena_size=high * _STEP), []
    for batch in zip(*np.load(folder / "inputs.npz").values(), strict=True):
        for position, values in enumerate(batch):
            interpreter.set_input(values, position)
        interpreter.invoke()
        answers.append([np.array(interpreter.get_output(at)) for at in range(outputs)])
    np.savez(folder / "outputs.npz", *map(np.concatenate, zip(*answers, strict=True)))
    print(high * _STEP)


if __name__ == "__main__":
    _script(Path(sys.argv[1]), int(sys.argv[2]))
