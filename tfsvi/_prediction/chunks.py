"""Prediction for many rows, a chunk at a time, so that memory does not grow with the samples."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
import tensorflow as tf

from tfsvi import _arguments
from tfsvi._arguments import Array
from tfsvi._streams import Stream, is_stream

if TYPE_CHECKING:
    from tfsvi._prediction.predictor import Predictor


def in_chunks(inputs: Sequence[Any], rows: int) -> Iterator[list[Any]]:
    for start in range(0, len(inputs[0]), rows):
        yield [each[start : start + rows] for each in inputs]


def predict_in_chunks(
    predictor: "Predictor",
    x: Any,
    *,
    batch_size: int | None,
    verbose: Any,
    steps: int | None = None,
    callbacks: Any = None,
    model: keras.Model | None = None,
) -> dict[str, Array]:
    batch_size = _arguments.optional_integer("batch_size", batch_size, minimum=1)
    steps = _arguments.optional_integer("steps", steps, minimum=1)
    stream = Stream("x", x) if is_stream(x) else None
    signature = predictor._inspector.signature_for("x", stream.example_inputs() if stream else x)

    def chunks_of(inputs: list[Array]) -> Iterator[list[Array]]:
        return in_chunks(inputs, batch_size or predictor._chunk_rows(signature, inputs))

    chunks: Iterator[list[Array]]
    if stream:
        if stream.is_endless and steps is None:
            raise ValueError("`x` is an endless data set. Pass a finite one, such as `x.take(n)`.")
        batches = (signature.arrays("x", each[0]) for each in itertools.islice(stream, steps))
        chunks = itertools.chain.from_iterable(map(chunks_of, batches))
        total, rows = steps or stream.steps, None
    else:
        inputs = signature.arrays("x", x)
        size = batch_size or (32 if steps else predictor._chunk_rows(signature, inputs))
        rows = min(len(inputs[0]), steps * size) if steps else len(inputs[0])
        chunks, total = in_chunks([each[:rows] for each in inputs], size), math.ceil(rows / size)

    progress = keras.callbacks.CallbackList(
        callbacks, add_progbar=verbose != 0, verbose=verbose, epochs=1, steps=total, model=model
    )
    gathered = _Gathered(rows)
    progress.on_predict_begin()
    if callbacks and model is not None:  # which may have swapped the weights
        predictor = type(predictor)(model._inspector)
    for index, chunk in enumerate(chunks):
        progress.on_predict_batch_begin(index)
        outputs = predictor._run(signature, [tf.constant(each) for each in chunk])
        gathered.add({name: tensor.numpy() for name, tensor in outputs.items()})
        progress.on_predict_batch_end(index, {"outputs": outputs})
    progress.on_predict_end()
    predictor._check(result := gathered.result(), chunk)
    return result


class _Gathered:
    """Where the number of rows is known, chunks go straight to their place, with no second copy."""

    def __init__(self, rows: int | None) -> None:
        self._rows = rows
        self._filled = 0
        self._parts: list[dict[str, Array]] = []

    def add(self, chunk: dict[str, Array]) -> None:
        if self._rows is None:
            self._parts.append(chunk)
            return
        if not self._parts:
            shapes = {name: (self._rows, *value.shape[1:]) for name, value in chunk.items()}
            self._parts.append({name: np.empty(shapes[name], chunk[name].dtype) for name in chunk})
        for name, value in chunk.items():
            self._parts[0][name][self._filled : self._filled + len(value)] = value
        self._filled += len(value)

    def result(self) -> dict[str, Array]:
        first, *rest = self._parts
        if not rest:
            return first
        return {name: np.concatenate([part[name] for part in self._parts]) for name in first}
