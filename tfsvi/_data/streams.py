"""The three kinds of source that yield batches: a `tf.data.Dataset`, a `PyDataset`, a generator."""

import abc
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfsvi._compat import private_keras
from tfsvi._data.bundles import Bundle, Parts, bundles_of, can_bundle, singly, with_masks

_KEPT_BATCHES, _KEPT_BYTES = 64, 2**26  # of a generator
_FEWEST_BUNDLED = 64  # batches, which take as long one by one as setting bundles up does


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
    def __init__(self, name: str, source: tf.data.Dataset) -> None:
        super().__init__(name, source)
        cardinality = int(source.cardinality())
        self.steps = cardinality if cardinality >= 0 else None
        self.is_endless = cardinality == tf.data.INFINITE_CARDINALITY
        self._batches_wanted = 0.0  # in all passes so far

    def epoch(self, shuffle_seed: list[int] | None = None) -> Iterator[Bundle]:
        self._batches_wanted += math.inf if self.steps is None else self.steps
        if self._batches_wanted >= _FEWEST_BUNDLED and can_bundle(self._source):
            return bundles_of(self._masked, self._source.element_spec)
        return self._one_by_one()

    def example_inputs(self) -> Any:
        """The specs if they are complete enough, since they also show which lengths vary."""
        first = super().example_inputs()
        specs = keras.utils.unpack_x_y_sample_weight(self._source.element_spec)[0]
        has_widths = all(spec.shape.rank and spec.shape[-1] for spec in keras.tree.flatten(specs))
        return specs if has_widths else first

    def _one_by_one(self) -> Iterator[Bundle]:
        return singly(self._source.as_numpy_iterator())

    @functools.cached_property
    def _masked(self) -> tf.data.Dataset:
        return with_masks(self._source)


class _PyDatasetStream(Stream):
    def __init__(self, name: str, source: keras.utils.PyDataset) -> None:
        super().__init__(name, source)
        self.steps, self.is_endless = source.num_batches, source.num_batches is None
        self._reordered = _Reordered(source)
        self._epoch = private_keras.epochs_of(self._reordered)

    def epoch(self, shuffle_seed: list[int] | None = None) -> Iterator[Bundle]:
        self._reordered.seed = shuffle_seed
        return singly(self._epoch())

    def preview(self) -> Iterator[Bundle]:
        """Without its workers, and without the hooks that tell it of an epoch."""
        indices = itertools.count() if self.steps is None else range(self.steps)
        return singly(self._source[index] for index in indices)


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
            yield from singly([self._kept[self._kept_and_used - 1]])
        self._most_kept = 0
        yield from singly(self._source)

    def preview(self) -> Iterator[Bundle]:
        """Once batches are being used it keeps no more, since the caller would lose them."""
        for index in itertools.count():
            if index == len(self._kept) and (self._kept_and_used or not self._keep_another()):
                return
            yield from singly([self._kept[index]])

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
