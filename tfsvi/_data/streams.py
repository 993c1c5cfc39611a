"""The three kinds of source that yield batches: a `tf.data.Dataset`, a `PyDataset`, a generator."""

import abc
import functools
import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfsvi._compat import private_keras
from tfsvi._data.blocks import Stack
from tfsvi._utils.arguments import Array

_KEPT_BATCHES, _KEPT_BYTES = 64, 2**26  # of a generator
_FEWEST_BUNDLED = 64  # batches, which take as long one by one as setting bundles up does
_BUNDLED = 128  # batches, at most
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


def is_stream(x: Any) -> bool:
    return isinstance(x, tf.data.Dataset | keras.utils.PyDataset | Iterator)


def stream_of(name: str, x: Any) -> "Stream | None":
    """`x` as a stream, which messages call `name`. None if it holds arrays."""
    if isinstance(x, tf.data.Dataset):
        return _DatasetStream(name, x)
    if isinstance(x, keras.utils.PyDataset):
        return _PyDatasetStream(name, x)
    return _GeneratorStream(name, x) if isinstance(x, Iterator) else None


class Stream(abc.ABC):
    """A source's batches, unchecked. Iterating gives the parts of each."""

    steps: int | None = None  # in a pass, if that is known
    is_endless = False  # as far as is known
    is_generator = False

    def __init__(self, name: str, source: Any) -> None:
        self.name, self._source = name, source

    def __iter__(self) -> Iterator[Parts]:
        return (batch for bundle in self.epoch() for batch in bundle.batches())

    @abc.abstractmethod
    def epoch(self, shuffle_seed: list[int] | None = None) -> Iterator[Bundle]:
        """A pass, to train or evaluate on. Only a `PyDataset` can be shuffled."""

    def preview(self) -> Iterator[Bundle]:
        """The batches, without using any up."""
        return self.epoch()

    def keep(self, batches: float) -> None:  # noqa: B027 (only a generator keeps any)
        """Lets the preview of a generator have this many batches."""

    @functools.cached_property
    def first(self) -> Parts:
        if (bundle := next(self._one_by_one(), None)) is None:
            raise ValueError(f"`{self.name}` has no rows. Received an empty data set.")
        return bundle.parts

    def example_inputs(self) -> Any:
        """What shows the shapes and types of `x`."""
        return self.first[0]

    def _one_by_one(self) -> Iterator[Bundle]:
        return self.preview()


class _DatasetStream(Stream):
    """Fetches batches many at a time, since one fetch costs several small steps."""

    def __init__(self, name: str, source: tf.data.Dataset) -> None:
        super().__init__(name, source)
        cardinality = int(source.cardinality())
        self.steps = cardinality if cardinality >= 0 else None
        self.is_endless = cardinality == tf.data.INFINITE_CARDINALITY
        self._batches_wanted = 0.0  # in all passes so far

    def epoch(self, shuffle_seed: list[int] | None = None) -> Iterator[Bundle]:
        self._batches_wanted += math.inf if self.steps is None else self.steps
        layout = self._source.element_spec
        is_long = self._batches_wanted >= _FEWEST_BUNDLED
        if is_long and sum(map(_row_bytes, tf.nest.flatten(layout))) <= _SMALL_ROW_BYTES:
            return _bundles_of(self._masked, layout)
        return self._one_by_one()

    def example_inputs(self) -> Any:
        """The specs if they are complete enough, since they also show which lengths vary."""
        first = super().example_inputs()
        specs = keras.utils.unpack_x_y_sample_weight(self._source.element_spec)[0]
        has_widths = all(spec.shape.rank and spec.shape[-1] for spec in keras.tree.flatten(specs))
        return specs if has_widths else first

    def _one_by_one(self) -> Iterator[Bundle]:
        return _singly(self._source.as_numpy_iterator())

    @functools.cached_property
    def _masked(self) -> tf.data.Dataset:
        """Many batches, padded to one length. A part is `[batches, 2, rows, ...]`: values and mask.

        The first padding sets a batch of ones beside each batch, and the second extends both with
        zeros. A `map` could note the lengths instead, but would take as long as a small step.
        """
        layout, each_part = self._source.element_spec, tf.nest.map_structure
        shapes = each_part(lambda spec: tf.TensorShape([2, None, *spec.shape[1:]]), layout)
        ones = each_part(lambda spec: tf.ones((), spec.dtype), layout)
        pairs = self._source.batch(1).padded_batch(1, shapes, ones)
        if any(x.shape.rank > _HIGHEST_PADDED_RANK for x in tf.nest.flatten(pairs.element_spec)):
            pairs = pairs.unbatch()
        return pairs.padded_batch(_BUNDLED).prefetch(2)


class _PyDatasetStream(Stream):
    def __init__(self, name: str, source: keras.utils.PyDataset) -> None:
        super().__init__(name, source)
        self.steps, self.is_endless = source.num_batches, source.num_batches is None
        self._reordered = _Reordered(source)
        self._epoch = private_keras.epochs_of(self._reordered)

    def epoch(self, shuffle_seed: list[int] | None = None) -> Iterator[Bundle]:
        self._reordered.seed = shuffle_seed
        return _singly(self._epoch())

    def preview(self) -> Iterator[Bundle]:
        """Without its workers, and without the hooks that tell it of an epoch."""
        indices = itertools.count() if self.steps is None else range(self.steps)
        return _singly(self._source[index] for index in indices)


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


class _GeneratorStream(Stream):
    """A generator can be read only once, so copies of its first batches are kept for previews."""

    is_generator = True

    def __init__(self, name: str, source: Iterator[Any]) -> None:
        super().__init__(name, source)
        self._kept: list[Any] = []
        self._most_kept: float = _KEPT_BATCHES
        self._kept_and_used = self._kept_bytes = 0

    def epoch(self, shuffle_seed: list[int] | None = None) -> Iterator[Bundle]:
        """Goes on from where the last one stopped."""
        while self._kept_and_used < len(self._kept) or self._keep_another():
            self._kept_and_used += 1
            yield from _singly([self._kept[self._kept_and_used - 1]])
        self._most_kept = 0
        yield from _singly(self._source)

    def preview(self) -> Iterator[Bundle]:
        """Once batches are being used it keeps no more, since the caller would lose them."""
        for index in itertools.count():
            if index == len(self._kept) and (self._kept_and_used or not self._keep_another()):
                return
            yield from _singly([self._kept[index]])

    def keep(self, batches: float) -> None:
        """Past the usual number, they are kept only while they are small."""
        self._most_kept = batches

    def _keep_another(self) -> bool:
        count = len(self._kept)
        if count < self._most_kept and (count < _KEPT_BATCHES or self._kept_bytes < _KEPT_BYTES):
            for batch in itertools.islice(self._source, 1):
                self._kept.append(keras.tree.map_structure(_copied, batch))
                self._kept_bytes += sum(map(_bytes, keras.tree.flatten(batch)))
        return len(self._kept) > count


def _copied(value: Any) -> Any:
    """A generator may fill the same arrays again for its next batch."""
    return value.copy() if hasattr(value, "copy") else value


def _bytes(value: Any) -> int:
    """Roughly, for an array, a tensor, a frame or a number."""
    return getattr(value, "nbytes", None) or 8 * math.prod(getattr(value, "shape", ()))


def _singly(batches: Iterable[Any]) -> Iterator[Bundle]:
    return (Bundle(keras.utils.unpack_x_y_sample_weight(each)) for each in batches)


def _bundles_of(masked: tf.data.Dataset, layout: Any) -> Iterator[Bundle]:
    """Reads what `_masked` made of a data set whose `element_spec` is `layout`."""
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
            yield from _singly([tf.nest.pack_sequence_as(layout, parts)])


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
