"""The requests that TF Serving runs on a new version before it sends it any traffic."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tfsvi.export._graph import SIGNATURE_KEY, ServingGraph

# TensorFlow's first run of one row is slow, and so is its first run of several. No more than two,
# because a request past the server's `max_batch_size` would stop the version from loading.
_BATCH_SIZES = (1, 2)
_FILE = "assets.extra/tf_serving_warmup_requests"
_MARK = "written-by-tfsvi"  # in a field that the server does not read


def own_warmup(folder: Path) -> list[Path]:
    """The folder's warm-up file, unless somebody else wrote it."""
    return [file for file in folder.glob(_FILE) if _MARK.encode() in file.read_bytes()]


def write_warmup(folder: Path, graph: ServingGraph, serve: Any) -> None:
    """Of a made-up row, which it first tries on the loaded signature `serve`."""
    try:
        from tensorflow_serving.apis import prediction_log_pb2
    except ImportError as error:
        raise ImportError(
            f"`warmup=True` needs tensorflow-serving-api, but importing it failed: {error}. "
            "Install tfsvi with its `serving` extra, or leave `warmup` out."
        ) from error
    examples = zip(graph.rows.items(), graph.signature.example(1), strict=True)
    rows = {name: np.resize(x, real[:1].shape) for (name, real), x in examples}
    try:
        serve(**{key: tf.constant(rows[name]) for key, name in graph.user_names.items()})
    except tf.errors.OpError as error:
        raise ValueError(
            "`warmup=True` stores a made-up row, which the network refuses, so the server could "
            f"not load it. Leave `warmup` out. TensorFlow said: {error.message[-200:]}"
        ) from error
    file = folder / _FILE
    with tf.io.TFRecordWriter(os.fspath(file)) as writer:
        for size in _BATCH_SIZES:
            log = prediction_log_pb2.PredictionLog()
            log.log_metadata.model_spec.name = _MARK
            request = log.predict_log.request
            request.model_spec.signature_name = SIGNATURE_KEY
            for name, values in rows.items():
                request.inputs[name].CopyFrom(tf.make_tensor_proto(values.repeat(size, axis=0)))
            writer.write(log.SerializeToString(deterministic=True))
