"""Export for TF Serving."""

import os
from pathlib import Path
from typing import Any

import tensorflow as tf

from tfsvi._files import replacing
from tfsvi._prediction.predictor import Predictor
from tfsvi.export._graph import SIGNATURE_KEY, ServingGraph
from tfsvi.export._report import Report, report_on_saved_model


def saved_model(
    predictor: Predictor, path: str | os.PathLike[str], *, sample_inputs: Any = None
) -> Report:
    """Writes a SavedModel, loads it, and compares its answers with the predictor's.

    Args:
        predictor: What to export. Its noise goes into the file as constants.
        path: The folder. It appears whole or not at all, and may replace an earlier SavedModel.
        sample_inputs: Rows for the comparison. Without them, rows are made up.
    """
    _require_replaceable(Path(path))
    graph = ServingGraph(predictor, sample_inputs, batch_size=None)
    with replacing(path) as staged:
        graph.save(staged)
        loaded = tf.saved_model.load(os.fspath(staged))
        size = sum(file.stat().st_size for file in staged.rglob("*") if file.is_file())
        return report_on_saved_model(graph, loaded.signatures[SIGNATURE_KEY], path, size)


def _require_replaceable(path: Path) -> None:
    is_empty = path.is_dir() and not any(path.iterdir())
    if path.exists() and not is_empty and not (path / "saved_model.pb").is_file():
        raise FileExistsError(
            f"`path` holds something that is not a SavedModel, which the export would delete. "
            f"Received: {path}. Pass a new folder, such as {path / '1'}."
        )
