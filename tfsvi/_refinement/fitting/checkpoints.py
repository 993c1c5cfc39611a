"""Gives the files that callbacks save during a fit the refinement of their own weights."""

import os
import shutil
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

import h5py
import numpy as np

from tfsvi._refinement.refinement import Refinement
from tfsvi._saving.state import KEY, ModelState
from tfsvi._utils.files import replacing

_MOST_WAITING = 4
_WEIGHTS = "model.weights.h5"  # inside a `.keras` file

Solve: TypeAlias = Callable[[], Refinement | None]


class Checkpoints:
    """Most are overwritten or deleted before the fit ends, so each is completed late."""

    def __init__(self) -> None:
        self._waiting: dict[Path, tuple[Solve, int, int]] = {}

    def note(self, path: str | os.PathLike[str], solve: Solve, checksum: int, step: int) -> None:
        """`checksum` is of the weights in the file."""
        self._waiting.pop(path := Path(path).resolve(), None)
        self._waiting[path] = solve, checksum, step
        self.complete(_MOST_WAITING)

    def saved_at(self, step: int) -> list[Path]:
        return [path for path, (*_, at) in self._waiting.items() if at == step and path.is_file()]

    def complete(self, but: int = 0) -> None:
        """All `but` this many of the latest."""
        while len(self._waiting) > but:
            solve, checksum, _ = self._waiting.pop(path := next(iter(self._waiting)))
            if path.is_file() and (refinement := solve()):
                _add_to_file(path, refinement, checksum)


def _add_to_file(path: Path, refinement: Refinement, checksum: int) -> None:
    with replacing(path) as staged:
        if path.suffix != ".keras":
            _add_to_weights(shutil.copy(path, staged), refinement, checksum)
            return
        with zipfile.ZipFile(path) as old, zipfile.ZipFile(staged, "w") as new:
            for name in old.namelist():
                part = old.extract(name, staged.parent / "parts")
                if name == _WEIGHTS:
                    _add_to_weights(part, refinement, checksum)
                new.write(part, name)


def _add_to_weights(path: str | Path, refinement: Refinement, checksum: int) -> None:
    with h5py.File(path, "r+") as file:
        state = ModelState.from_array(np.array(file["vars"][KEY]))
        state.refinement, state.refined_weights = refinement, checksum
        del file["vars"][KEY]
        file["vars"][KEY] = state.to_array()
