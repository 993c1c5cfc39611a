"""Prediction for many rows, a chunk at a time, so that memory does not grow with the samples."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfsvi._data.batch import in_chunks
from tfsvi._data.streams import Stream, stream_of
from tfsvi._network.signature import Signature
from tfsvi._prediction.ensemble import Ensemble
from tfsvi._prediction.snapshot import Snapshot
from tfsvi._utils import arguments
from tfsvi._utils.arguments import Array

_KERAS_BATCH_SIZE = 32  # by which `steps` count, if none is given
_Chunks = tuple[Signature, Iterator[list[Array]], int | None]  # and how many steps they make
_Reader = Callable[[Signature, Any], list[Array]]


def predict(
    ensemble: Ensemble,
    x: Any,
    batch_size: int | None = None,
    steps: int | None = None,
    *,
    live: Callable[[], Snapshot] | None = None,
    refuses_new_groups: bool = False,
    **progress: Any,
) -> dict[str, Array]:
    """The ensemble's outputs as arrays. `progress` goes to Keras' `CallbackList`.

    `live` copies the weights again once the callbacks have begun. Unless it `refuses_new_groups`,
    it answers those as an exported file does.
    """
    batch_size = arguments.optional_integer("batch_size", batch_size, minimum=1)
    steps = arguments.optional_integer("steps", steps, minimum=1)

    def read(signature: Signature, rows: Any) -> list[Array]:
        inputs = signature.arrays("x", rows)
        if refuses_new_groups and (groups := ensemble.groups(signature)):
            groups.require_known(inputs)
        return inputs

    if stream := stream_of("x", x):
        signature, chunks, total = _stream_chunks(ensemble, stream, read, batch_size, steps)
    else:
        signature, chunks, total = _array_chunks(ensemble, x, read, batch_size, steps)
    callbacks = keras.callbacks.CallbackList(
        add_progbar=progress.get("verbose", 0) != 0, epochs=1, steps=total, **progress
    )
    callbacks.on_predict_begin()
    if live:
        ensemble = dataclasses.replace(ensemble, snapshots=[live()])
    parts = collections.defaultdict(list)
    for index, chunk in enumerate(chunks):
        callbacks.on_predict_batch_begin(index)
        outputs = ensemble.function(signature)(*map(tf.constant, chunk))
        for name, tensor in outputs.items():
            parts[name].append(tensor.numpy())
        callbacks.on_predict_batch_end(index, {"outputs": outputs})
    callbacks.on_predict_end()
    summary = {name: np.concatenate(parts.pop(name)) for name in list(parts)}  # one at a time
    ensemble.check(signature, summary, chunk)
    return summary


def _array_chunks(
    ensemble: Ensemble, x: Any, read: _Reader, batch_size: int | None, steps: int | None
) -> _Chunks:
    signature = ensemble.inspector.signature_for("x", x)
    inputs = read(signature, x)
    size = batch_size or (_KERAS_BATCH_SIZE if steps else ensemble.chunk_rows(signature, inputs))
    if steps:
        inputs = [each[: steps * size] for each in inputs]
    return signature, in_chunks(inputs, size), math.ceil(len(inputs[0]) / size)


def _stream_chunks(
    ensemble: Ensemble, stream: Stream, read: _Reader, batch_size: int | None, steps: int | None
) -> _Chunks:
    signature = ensemble.inspector.signature_for("x", stream.example_inputs())
    if stream.is_endless and steps is None:
        raise ValueError("`x` is an endless data set. Pass a finite one, such as `x.take(n)`.")

    def chunks() -> Iterator[list[Array]]:
        for batch in itertools.islice(stream, steps):
            inputs = read(signature, batch[0])
            yield from in_chunks(inputs, batch_size or ensemble.chunk_rows(signature, inputs))

    return signature, chunks(), steps or stream.steps
