"""Runs a file in TFLite Micro, which may abort its process: `_micro_probe.py FOLDER OUTPUTS`.

Reads `model.tflite` and `inputs.npz`, `[batches, ...]` by position. Writes `outputs.npz` likewise,
and prints the smallest arena.
"""

import multiprocessing
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np

_LARGEST_ARENA, _STEP = 2**28, 256


def main(folder: Path, outputs: int) -> None:
    from tflite_micro.python.tflite_micro.runtime import Interpreter

    content, inputs = (folder / "model.tflite").read_bytes(), np.load(folder / "inputs.npz")

    def answers(arena: int) -> list[Any]:
        interpreter, found = Interpreter.from_bytes(content, arena_size=arena), []
        for batch in zip(*inputs.values(), strict=True):
            for position, values in enumerate(batch):
                interpreter.set_input(values, position)
            interpreter.invoke()
            found.append([np.array(interpreter.get_output(at)) for at in range(outputs)])
        return [np.concatenate(each) for each in zip(*found, strict=True)]

    def allocate(arena: int) -> None:
        os.close(sys.stderr.fileno())
        Interpreter.from_bytes(content, arena_size=arena)

    def fits(steps: int) -> bool:
        attempt = multiprocessing.get_context("fork").Process(target=allocate, args=[steps * _STEP])
        attempt.start()
        attempt.join()
        return attempt.exitcode == 0

    low, high = 4, _LARGEST_ARENA // _STEP
    Interpreter.from_bytes(content, arena_size=_LARGEST_ARENA)
    while high > max(low + 1, 1.01 * low):
        middle = max(low + 1, int((low * high) ** 0.5))
        low, high = (low, middle) if fits(middle) else (middle, high)
    np.savez(folder / "outputs.npz", *answers(high * _STEP))
    print(high * _STEP)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
