"""Data that arrives in batches: a `tf.data.Dataset`, a `PyDataset` or a generator."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfsvi._compat import private_keras

_KEPT_BATCHES, _KEPT_BYTES = 64, 2**26  # of a generator, which cannot be read twice
_BUNDLE, _SMALL_ROW_BYTES = 128, 1024
_READER = "_tfsvi_reader"
# These show where a batch ends. A row that happened to start with one would be refused, not lost,
# since its other parts would then be longer.
_PADDINGS = {
    tf.float32: np.float32(-3.1415927e38),
    tf.float64: np.float64(-3.1415927e307),
    tf.int32: np.int32(-2_141_592_653),
    tf.int64: np.int64(-3_141_592_653_589_793_238),
}

Parts = tuple[Any, Any, Any]  # x, y and sample_weight, with None for those that are lacking


def is_stream(x: Any) -> bool:
    return isinstance(x, tf.data.Dataset | keras.utils.PyDataset | Iterator)


class Bundle(NamedTuple):
    """Batches of these sizes as one, so that their rows can be checked at once. Or a lone batch."""

    parts: Parts
    sizes: list[int] | None = None

    def batches(self) -> Iterator[Parts]:
        if self.sizes is None:
            yield self.parts
        for start, stop in itertools.pairwise(itertools.accumulate(self.sizes or [], initial=0)):
            yield tf.nest.map_structure(lambda x: x if x is None else x[start:stop], self.parts)  # noqa: B023

    def runs(self, arrays: Sequence[Any]) -> Iterator[list[Any]]:
        """Arrays with its rows, as `[batches, size, ...]` for each run of batches of one size."""
        stop = 0
        for size, alike in itertools.groupby(self.sizes or []):
            count = len(list(alike))
            start, stop = stop, stop + count * size
            yield [each[start:stop].reshape(count, size, *each.shape[1:]) for each in arrays]


class Stream:
    """Yields each batch's parts."""

    def __init__(self, name: str, source: Any) -> None:
        self.name = name
        self._source = source
        self.steps: int | None = None
        self.is_endless = False
        self.is_generator = False
        if isinstance(source, tf.data.Dataset):
            cardinality = int(source.cardinality())
            self.steps = cardinality if cardinality >= 0 else None
            self.is_endless = cardinality == tf.data.INFINITE_CARDINALITY
            if _READER not in vars(source):  # kept there, since it refers to the data set
                vars(source)[_READER] = _reader_of(source)
            self._reader = vars(source)[_READER]
        elif isinstance(source, keras.utils.PyDataset):
            self.steps = source.num_batches
            self.is_endless = self.steps is None
            self._reordered = _Reordered(source)
            self._epoch = private_keras.epochs_of(self._reordered)
        else:
            self.is_generator = True
            self._kept: list[Any] = []
            self._kept_and_used = self._kept_bytes = 0
        self._most_kept: float = _KEPT_BATCHES

    def __iter__(self) -> Iterator[Parts]:
        return (batch for bundle in self.epoch(None) for batch in bundle.batches())

    def epoch(self, shuffle_seed: list[int] | None) -> Iterator[Bundle]:
        """A generator goes on from where it stopped. Only a `PyDataset` can be shuffled."""
        if self.is_generator:
            return _singly(self._continue_generator())
        if isinstance(self._source, keras.utils.PyDataset):
            self._reordered.seed = shuffle_seed
            return _singly(self._epoch())
        return self._reader()

    def keep(self, batches: float) -> None:
        """Of a generator, previews this many. Past the usual number, only while they are small."""
        self._most_kept = batches

    def preview(self) -> Iterator[Bundle]:
        """The batches, without using any up. Of a generator, only the first few."""
        if self.is_generator:
            return _singly(self._preview_generator())
        if isinstance(self._source, keras.utils.PyDataset):
            indices = itertools.count() if self.steps is None else range(self.steps)
            return _singly(self._source[index] for index in indices)
        return self._reader()

    @functools.cached_property
    def first(self) -> Parts:
        is_dataset = isinstance(self._source, tf.data.Dataset)
        bundles = _singly(self._source.as_numpy_iterator()) if is_dataset else self.preview()
        if (first := next(bundles, None)) is None:
            raise ValueError(f"`{self.name}` has no rows. Received an empty data set.")
        return first.parts

    def example_inputs(self) -> Any:
        """The first batch's x or, where they also show which lengths vary, its specs."""
        first = self.first
        if isinstance(self._source, tf.data.Dataset):
            specs = keras.utils.unpack_x_y_sample_weight(self._source.element_spec)[0]
            if all(spec.shape.rank and spec.shape[-1] for spec in keras.tree.flatten(specs)):
                return specs
        return first[0]

    def _preview_generator(self) -> Iterator[Any]:
        """Once batches are being used, a further one would be lost to the caller."""
        for index in itertools.count():
            if index == len(self._kept) and (self._kept_and_used or not self._keep_another()):
                return
            yield self._kept[index]

    def _continue_generator(self) -> Iterator[Any]:
        while self._kept_and_used < len(self._kept) or self._keep_another():
            self._kept_and_used += 1
            yield self._kept[self._kept_and_used - 1]
        self._most_kept = 0
        yield from itertools.islice(self._source, None)  # which shields it from being closed

    def _keep_another(self) -> bool:
        count = len(self._kept)
        if count < self._most_kept and (count < _KEPT_BATCHES or self._kept_bytes < _KEPT_BYTES):
            for batch in itertools.islice(self._source, 1):
                self._kept.append(_copied(batch))
                self._kept_bytes += sum(map(_bytes, keras.tree.flatten(batch)))
        return len(self._kept) > count


class _Reordered(keras.utils.PyDataset):
    """Shuffles by a seed. Keras would use Python's global state, which no other worker shares."""

    def __init__(self, source: keras.utils.PyDataset) -> None:
        super().__init__(source.workers, source.use_multiprocessing, source.max_queue_size)
        self.seed: list[int] | None = None
        self._source = source
        self._order: list[int] = []

    @property
    def num_batches(self) -> int | None:
        return self._source.num_batches

    def __getitem__(self, index: int) -> Any:
        return self._source[self._order[index] if self._order else index]

    def on_epoch_begin(self) -> None:
        self._source.on_epoch_begin()
        count = 0 if self.seed is None else self.num_batches or 0
        self._order = np.random.default_rng(self.seed).permutation(count).tolist()

    def on_epoch_end(self) -> None:
        self._source.on_epoch_end()


def _reader_of(dataset: tf.data.Dataset) -> Callable[[], Iterator[Bundle]]:
    """Fetches small rows many batches at a time: a fetch costs several of a small model's steps."""
    layout = dataset.element_spec
    specs = tf.nest.flatten(layout)
    if len(specs) < 2 or sum(map(_row_bytes, specs)) > _SMALL_ROW_BYTES:
        return lambda: _singly(dataset.as_numpy_iterator())

    @tf.autograph.experimental.do_not_convert
    def widened(*batch: Any) -> Any:
        parts = [
            x if x.dtype in _PADDINGS else tf.cast(x, tf.float32) for x in tf.nest.flatten(batch)
        ]
        return tf.nest.pack_sequence_as(layout, parts)

    # Even so small a `map` takes most of a small model's step, and twice that on another thread.
    if not all(spec.dtype in _PADDINGS for spec in specs):
        dataset = dataset.map(widened, synchronous=True)
    paddings = tf.nest.map_structure(lambda spec: _PADDINGS[spec.dtype], dataset.element_spec)
    bundles = dataset.padded_batch(_BUNDLE, padding_values=paddings).prefetch(2)

    def restored(parts: list[Any]) -> Any:
        pairs = zip(parts, specs, strict=True)
        own = [part.astype(spec.dtype.as_numpy_dtype, copy=False) for part, spec in pairs]
        return tf.nest.pack_sequence_as(layout, own)

    def read() -> Iterator[Bundle]:
        for padded in map(tf.nest.flatten, bundles.as_numpy_iterator()):
            lengths = np.column_stack([*map(_lengths, padded, tf.nest.flatten(paddings))])
            if (lengths == lengths[:, :1]).all() and lengths.all():
                is_row = np.flatnonzero(np.arange(lengths.max()) < lengths[:, :1])
                joined = [x.reshape(-1, *x.shape[2:]).take(is_row, axis=0) for x in padded]
                rows = restored(joined)
                yield Bundle(keras.utils.unpack_x_y_sample_weight(rows), lengths[:, 0].tolist())
                continue
            for index, each in enumerate(lengths):  # for the reader to refuse
                batch = [part[index, :length] for part, length in zip(padded, each, strict=True)]
                yield from _singly([restored(batch)])

    return read


def _lengths(batches: Any, padding: Any) -> Any:
    """Of `[batches, rows, ...]`, less the padding at their ends."""
    firsts = batches[:, ::-1, *[0] * (batches.ndim - 2)]
    return batches.shape[1] - np.logical_and.accumulate(firsts == padding, axis=1).sum(axis=1)


def _row_bytes(spec: Any) -> float:
    """Infinite for what cannot be bundled."""
    if not (isinstance(spec, tf.TensorSpec) and spec.shape.rank and spec.dtype.is_numeric):
        return math.inf
    fits = spec.dtype in _PADDINGS or spec.dtype.size < tf.float32.size
    return (spec.shape[1:].num_elements() or math.inf) * spec.dtype.size if fits else math.inf


def _singly(batches: Iterable[Any]) -> Iterator[Bundle]:
    return (Bundle(keras.utils.unpack_x_y_sample_weight(each)) for each in batches)


def _copied(batch: Any) -> Any:
    """Copies a batch. A generator may fill the same arrays again for its next batch."""
    return keras.tree.map_structure(lambda x: x.copy() if hasattr(x, "copy") else x, batch)


def _bytes(value: Any) -> int:
    """Roughly, for an array, a tensor, a frame or a number."""
    return getattr(value, "nbytes", None) or 8 * math.prod(getattr(value, "shape", ()))


def in_chunks(arrays: Sequence[Any], rows: int) -> Iterator[list[Any]]:
    for start in range(0, len(arrays[0]), rows):
        yield [each[start : start + rows] for each in arrays]


def joined(parts: Sequence[Any]) -> Any:
    """Like structures of arrays, as one with all their rows."""
    return tf.nest.map_structure(lambda *arrays: np.concatenate(arrays), *parts)
