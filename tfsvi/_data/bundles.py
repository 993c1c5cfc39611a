"""Fetches a `tf.data.Dataset`'s batches many at a time. One fetch costs several small steps."""

import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfsvi._data.blocks import Stack
from tfsvi._utils.arguments import Array

_BATCHES = 128
_SMALL_ROW_BYTES = 1024  # a step on larger rows takes far longer than their fetch
_HIGHEST_PADDED_RANK = 5  # that `padded_batch` takes

Parts = tuple[Any, Any, Any]  # x, y and sample_weight, with None for those that are lacking


class Bundle(NamedTuple):
    """Batches of these sizes as one, so that their rows can be checked at once. Or a lone batch."""

    parts: Parts
    sizes: Sequence[int] = ()

    def batches(self) -> Iterator[Parts]:
        if not self.sizes:
            yield self.parts
        for ends in itertools.pairwise(itertools.accumulate(self.sizes, initial=0)):
            cut = operator.itemgetter(slice(*ends))
            x, y, weights = (p if p is None else tf.nest.map_structure(cut, p) for p in self.parts)
            yield x, y, weights

    def stacks(self, arrays: Sequence[Array]) -> Iterator[Stack]:
        """Cuts arrays that have its rows into a stack for each run of batches of one size."""
        stop = 0
        for size, alike in itertools.groupby(self.sizes):
            count = len(list(alike))
            start, stop = stop, stop + count * size
            yield [each[start:stop].reshape(count, size, *each.shape[1:]) for each in arrays]


def singly(batches: Iterable[Any]) -> Iterator[Bundle]:
    return (Bundle(keras.utils.unpack_x_y_sample_weight(each)) for each in batches)


def can_bundle(dataset: tf.data.Dataset) -> bool:
    return sum(map(_row_bytes, tf.nest.flatten(dataset.element_spec))) <= _SMALL_ROW_BYTES


def with_masks(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Pads many batches to one length. Each part is `[batches, 2, rows, ...]`: values and mask.

    The first padding sets a batch of ones beside each batch, and the second extends both with
    zeros. A `map` could note the lengths instead, but would take as long as a small model's step.
    """
    layout = dataset.element_spec
    shapes = tf.nest.map_structure(lambda spec: tf.TensorShape([2, None, *spec.shape[1:]]), layout)
    ones = tf.nest.map_structure(lambda spec: tf.ones((), spec.dtype), layout)
    pairs = dataset.batch(1).padded_batch(1, shapes, ones)
    if any(spec.shape.rank > _HIGHEST_PADDED_RANK for spec in tf.nest.flatten(pairs.element_spec)):
        pairs = pairs.unbatch()
    return pairs.padded_batch(_BATCHES).prefetch(2)


def bundles_of(masked: tf.data.Dataset, layout: Any) -> Iterator[Bundle]:
    """Reads what `with_masks` made of a data set whose `element_spec` is `layout`."""
    ranks = [spec.shape.rank for spec in tf.nest.flatten(layout)]
    for padded in masked.as_numpy_iterator():
        values, masks = zip(*map(_value_and_mask, tf.nest.flatten(padded), ranks), strict=True)
        sizes = masks[0].sum(axis=1)
        if sizes.all() and all(np.array_equal(each, masks[0]) for each in masks[1:]):
            rows = tf.nest.pack_sequence_as(layout, [_rows(each, masks[0]) for each in values])
            yield Bundle(keras.utils.unpack_x_y_sample_weight(rows), sizes.tolist())
            continue
        for at in range(len(sizes)):  # a batch is empty or uneven, which the checks must see
            parts = [each[at][mask[at]] for each, mask in zip(values, masks, strict=True)]
            yield from singly([tf.nest.pack_sequence_as(layout, parts)])


def _value_and_mask(padded: Array, rank: int) -> tuple[Array, Array]:
    """Of shapes `[batches, rows, ...]` and `[batches, rows]`."""
    value, mask = padded.reshape(len(padded), 2, *padded.shape[-rank:]).swapaxes(0, 1)
    return value, mask[:, :, *[0] * (rank - 1)] != 0


def _rows(values: Array, mask: Array) -> Array:
    """`values[mask]`, but quicker."""
    rows = values.reshape(mask.size, *values.shape[2:])
    return rows if mask.all() else rows.take(np.flatnonzero(mask), axis=0)


def _row_bytes(spec: Any) -> float:
    """Infinite for what cannot be bundled."""
    is_dense = isinstance(spec, tf.TensorSpec) and (spec.dtype.is_numeric or spec.dtype.is_bool)
    if not (is_dense and 0 < (spec.shape.rank or 0) < _HIGHEST_PADDED_RANK):
        return math.inf
    return (spec.shape[1:].num_elements() or math.inf) * spec.dtype.size
