"""Export for TF Serving."""

import contextlib
import functools
import os
import shutil
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow.core.protobuf import saved_model_pb2

from _tfsvi_light.description import ASSET, to_bytes
from tfsvi._utils.files import replacing, staging
from tfsvi.export._comparison import EXACT, Comparison
from tfsvi.export._describing import checked_labels, describe
from tfsvi.export._exportable import ensemble_of
from tfsvi.export._graph import SIGNATURE_KEY, SavedModelGraph, kept_log_level
from tfsvi.export._report import Report, checked_report
from tfsvi.predictor import Predictor

_GRAPH = "saved_model.pb"
_WARMUP = "assets.extra/tf_serving_warmup_requests"
_WARMUP_MARK = "written-by-tfsvi"  # in a field that the server does not read
# TensorFlow's first run of one row is slow, and so is its first run of several. No more than two,
# because a request past the server's `max_batch_size` would stop the version from loading.
_WARMUP_SIZES = 1, 2


def saved_model(
    predictor: Predictor | Any,
    path: str | os.PathLike[str],
    *,
    sample_inputs: Any = None,
    warmup: bool = False,
    labels: Mapping[str, Sequence[Any]] | None = None,
) -> Report:
    """Writes a SavedModel, loads it, and compares its answers with the predictor's.

    Args:
        predictor: What to export, or a fitted estimator. Its noise goes into the file as constants.
        path: The folder. It appears whole or not at all, and may replace an earlier SavedModel,
            whose folder keeps its other files. For TF Serving, end it with a version number that
            is higher than the last.
        sample_inputs: Rows for the comparison, whose rounded ranges the folder records. Without
            them, rows are made up.
        warmup: Stores requests of a made-up row, which TF Serving runs while it loads the version.
            Needs the `serving` extra.
        labels: As for `tflite`.

    Example:
        ```python
        print(tfsvi.export.saved_model(predictor, "serving/model/1", sample_inputs=x_test))
        ```
    """
    if not isinstance(warmup, bool):
        raise TypeError(
            f"`warmup` must be True or False. Received: {type(warmup).__name__}. Pass rows as "
            "`sample_inputs`."
        )
    _require_replaceable(Path(path))
    graph = SavedModelGraph(ensemble_of(predictor), sample_inputs)
    description = describe(graph, checked_labels(graph, labels), graph.inputs(), graph.outputs())
    with tempfile.TemporaryDirectory() as folder, kept_log_level():
        built, text = Path(folder, "model"), to_bytes(description)
        graph.save(built, description=_description_signature(text))
        (built / ASSET).parent.mkdir()
        (built / ASSET).write_bytes(text)
        loaded = tf.saved_model.load(os.fspath(built))
        serve = loaded.signatures[SIGNATURE_KEY]
        rows = {key: tf.constant(graph.rows[name]) for key, name in graph.user_names.items()}
        actual = {name: tensor.numpy() for name, tensor in serve(**rows).items()}
        if warmup:
            _write_warmup(built, graph, serve)
        report = checked_report(
            Comparison(graph, actual, EXACT),
            functools.partial(serve, **{name: values[:1] for name, values in rows.items()}),
            path=Path(path),
            outputs=graph.outputs(),
            size=sum(file.stat().st_size for file in built.rglob("*") if file.is_file()),
            ops=graph.count_ops(),
            description=description,
        )
        _publish(built, Path(path))
    return report


def _description_signature(text: bytes) -> tf.types.experimental.ConcreteFunction:
    """A signature for clients, which cannot read a server's files. Its batching needs rows."""

    def description(rows: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"description": tf.fill(tf.shape(rows), text)}

    traced = tf.function(description, autograph=False)
    return traced.get_concrete_function(tf.TensorSpec([None], tf.int32, "rows"))


def _publish(built: Path, target: Path) -> None:
    """Puts a SavedModel in place. Of a folder that holds one, only that model's files change."""
    if not (target / _GRAPH).exists():
        with replacing(target) as staged:
            shutil.copytree(built, staged)
        return
    outdated = set(_files_of_model(target))
    with staging(target) as staged:
        shutil.copytree(built, staged, dirs_exist_ok=True)
        # The graph holds the weights, so its rename is the switch to the new model.
        for file in sorted(staged.rglob("*"), key=lambda each: each.name == _GRAPH):
            place = target / file.relative_to(staged)
            if file.is_file():
                place.parent.mkdir(exist_ok=True)
                outdated.discard(file.replace(place))
    for file in outdated:
        file.unlink()


def _files_of_model(folder: Path) -> list[Path]:
    """The files that belong to a SavedModel, and that its successor may not overwrite."""
    saved = saved_model_pb2.SavedModel()
    with contextlib.suppress(DecodeError):
        saved.ParseFromString((folder / _GRAPH).read_bytes())
    assets = {each.filename for graph in saved.meta_graphs for each in graph.asset_file_def}
    vocabularies = [file for file in folder.glob("assets/*") if file.name in assets]
    warmup = [file for file in folder.glob(_WARMUP) if _WARMUP_MARK.encode() in file.read_bytes()]
    return [*folder.glob("variables/variables.data-*"), *vocabularies, *warmup]


def _require_replaceable(path: Path) -> None:
    if path.suffix.lower() == ".tflite" and not path.exists():
        warnings.warn(
            f"`path` is named like a TFLite file, but a SavedModel is a folder. Received: {path}. "
            "For a file, call `tfsvi.export.tflite`.",
            stacklevel=3,
        )
    names = [child.name for child in path.iterdir()] if path.is_dir() else []
    if versions := [int(name) for name in names if name.isdecimal()]:
        raise FileExistsError(
            f"`path` holds numbered versions, so it is no version itself. Received: {path}. "
            f"Pass the next version's folder, {path / str(max(versions) + 1)}."
        )
    is_empty = path.is_dir() and not names
    if path.exists() and not is_empty and not (path / _GRAPH).is_file():
        free = path / "1" if path.is_dir() else path.with_name(f"{path.stem}_serving") / "1"
        raise FileExistsError(
            f"`path` holds something that is not a SavedModel. Received: {path}. Pass a new "
            f"folder, such as {free}."
        )


def _write_warmup(folder: Path, graph: SavedModelGraph, serve: Any) -> None:
    """Requests of a made-up row, which it first tries on the loaded signature `serve`."""
    try:
        from tensorflow_serving.apis import prediction_log_pb2
    except ImportError as error:
        raise ImportError(
            f"`warmup=True` needs tensorflow-serving-api, but importing it failed: {error}. "
            "Install tfsvi with its `serving` extra, or leave `warmup` out."
        ) from error
    examples = zip(graph.all_rows.items(), graph.signature.example(1), strict=True)
    rows = {name: np.resize(x, real[:1].shape) for (name, real), x in examples}
    rows |= graph.online.blank(1) if graph.online else {}
    try:
        serve(**{key: tf.constant(rows[name]) for key, name in graph.user_names.items()})
    except tf.errors.OpError as error:
        raise ValueError(
            "`warmup=True` stores a made-up row, which the network refuses, so the server could "
            f"not load it. Leave `warmup` out. TensorFlow said: {error.message[-200:]}"
        ) from error
    with tf.io.TFRecordWriter(os.fspath(folder / _WARMUP)) as writer:
        for size in _WARMUP_SIZES:
            log = prediction_log_pb2.PredictionLog()
            log.log_metadata.model_spec.name = _WARMUP_MARK
            request = log.predict_log.request
            request.model_spec.signature_name = SIGNATURE_KEY
            for name, values in rows.items():
                request.inputs[name].CopyFrom(tf.make_tensor_proto(values.repeat(size, axis=0)))
            writer.write(log.SerializeToString(deterministic=True))
