"""Gives the files that callbacks save during a fit the refinement of their own weights."""

import os
import shutil
import zipfile
from collections.abc import Callable
from pathlib import Path

import h5py

from tfsvi._refinement import state
from tfsvi._refinement.refinement import Refinement
from tfsvi._utils.arguments import Array
from tfsvi._utils.files import replacing

_MOST_WAITING = 4
_WEIGHTS = "model.weights.h5"  # inside a `.keras` file


class Checkpoints:
    """Most are overwritten or deleted before the fit ends, so each is completed late."""

    def __init__(self) -> None:
        self._waiting: dict[Path, tuple[Callable[[], Refinement | None], int]] = {}

    def note(
        self, path: str | os.PathLike[str], solve: Callable[[], Refinement | None], checksum: int
    ) -> None:
        self._waiting.pop(path := Path(path).resolve(), None)
        self._waiting[path] = solve, checksum
        self.complete(_MOST_WAITING)

    def complete(self, but: int = 0) -> None:
        """All `but` this many of the latest."""
        while len(self._waiting) > but:
            solve, checksum = self._waiting.pop(path := next(iter(self._waiting)))
            if path.is_file() and (refinement := solve()):
                _add_to_file(path, state.as_array(refinement, checksum))


def _add_to_file(path: Path, refinement: Array) -> None:
    with replacing(path) as staged:
        if path.suffix != ".keras":
            _add_to_weights(shutil.copy(path, staged), refinement)
            return
        with zipfile.ZipFile(path) as old, zipfile.ZipFile(staged, "w") as new:
            for name in old.namelist():
                part = old.extract(name, staged.parent / "parts")
                if name == _WEIGHTS:
                    _add_to_weights(part, refinement)
                new.write(part, name)


def _add_to_weights(path: str | Path, refinement: Array) -> None:
    with h5py.File(path, "r+") as file:
        file["vars"].pop(state.KEY, None)
        file["vars"][state.KEY] = refinement
