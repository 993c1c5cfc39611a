"""Export for TF Serving."""

import os
from pathlib import Path
from typing import Any

import tensorflow as tf

from tfsvi._files import replacing
from tfsvi._prediction.predictor import Predictor
from tfsvi.export._graph import SIGNATURE_KEY, ServingGraph
from tfsvi.export._report import Report, report_on_saved_model
from tfsvi.export._warmup import write_warmup


def saved_model(
    predictor: Predictor,
    path: str | os.PathLike[str],
    *,
    sample_inputs: Any = None,
    warmup: bool = False,
) -> Report:
    """Writes a SavedModel, loads it, and compares its answers with the predictor's.

    Args:
        predictor: What to export. Its noise goes into the file as constants.
        path: The folder. It appears whole or not at all, and may replace an earlier SavedModel.
            For TF Serving, end it with a version number that is higher than the last.
        sample_inputs: Rows for the comparison. Without them, rows are made up.
        warmup: Stores the first of those rows in requests that TF Serving runs while it loads
            the version. Needs the `serving` extra.
    """
    if not isinstance(warmup, bool):
        raise TypeError(
            f"`warmup` must be True or False. Received: {type(warmup).__name__}. Pass rows as "
            "`sample_inputs`."
        )
    _require_replaceable(Path(path))
    graph = ServingGraph(predictor, sample_inputs, batch_size=None)
    with replacing(path) as staged:
        graph.save(staged)
        if warmup:
            write_warmup(staged, graph.rows)
        loaded = tf.saved_model.load(os.fspath(staged))
        size = sum(file.stat().st_size for file in staged.rglob("*") if file.is_file())
        return report_on_saved_model(graph, loaded.signatures[SIGNATURE_KEY], path, size)


def _require_replaceable(path: Path) -> None:
    names = [child.name for child in path.iterdir()] if path.is_dir() else []
    if versions := [int(name) for name in names if name.isdecimal()]:
        raise FileExistsError(
            f"`path` holds numbered versions, which the export would delete. Received: {path}. "
            f"Pass the next version's folder, {path / str(max(versions) + 1)}."
        )
    is_empty = path.is_dir() and not names
    if path.exists() and not is_empty and not (path / "saved_model.pb").is_file():
        free = path / "1" if path.is_dir() else path.with_name(f"{path.stem}_serving") / "1"
        raise FileExistsError(
            f"`path` holds something that is not a SavedModel, which the export would delete. "
            f"Received: {path}. Pass a new folder, such as {free}."
        )
