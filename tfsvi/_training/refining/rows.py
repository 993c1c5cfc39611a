"""The rows of `refine` and `update`, as the network sees them, a chunk at a time."""

import contextlib
import dataclasses
import functools
import itertools
import operator
import pickle
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfsvi._network.batch import Batch
from tfsvi._network.graph import UnsupportedNetworkError
from tfsvi._network.signature import Signature
from tfsvi._prediction.mean_pass import MeanPass
from tfsvi._prediction.snapshot import Snapshot
from tfsvi._refinement.readings import Readings, Stage, View
from tfsvi._training.data.identities import identities
from tfsvi._training.data.sources import Data
from tfsvi._utils import arguments
from tfsvi._utils.arguments import Array
from tfsvi._utils.streams import in_chunks, joined

_CHUNK_ROWS, _CHUNK_VALUES = 2048, 2**22
_QUIET_SECONDS = 2.0
_MOST_POSITIONS = 2**28


class Rows(NamedTuple):
    """Rows of weight above 0. Where the outputs are a sequence, each position counts as one."""

    readings: Readings
    targets: Array  # `[rows, n]`, or `[rows, n, values]` for soft labels and bounds
    weights: Array
    shares: Array  # of each target's weight in its row's, `[rows, n]`, which average 1
    identities: Array  # equal where the inputs and the position are

    @property
    def target_weights(self) -> Array:
        """`[rows, n]`."""
        return self.weights[:, None] * self.shares

    def are_among(self, chosen: Array) -> Array:
        """Whether each is, or is a position of, a row with one of the `chosen` identities."""
        starts = np.sort([-_MOST_POSITIONS, *chosen])
        nearest = starts[np.searchsorted(starts, self.identities, side="right") - 1]
        return self.identities - nearest < _MOST_POSITIONS

    def of_targets(self, places: Array) -> "Rows":
        """With the weights of these targets, which may be 0."""
        return self._replace(weights=self.weights * self.shares[:, places].mean(axis=1))

    def take(self, index: Any) -> "Rows":
        return tf.nest.map_structure(lambda each: each[index], self)


class Chunk(NamedTuple):
    rows: Rows
    views: list[View]
    identities: Array  # of the views' rows: equal where the inputs are


@dataclasses.dataclass
class Reader:
    """Reads data any number of times, through the network."""

    mean_pass: MeanPass
    signature: Signature
    read: Callable[[], Iterable[Batch]]
    count: int
    weight: float  # of every row
    verbose: Any

    def stages(self) -> list[Stage]:
        return self.mean_pass.stages(self.first.inputs)

    def chunks(
        self, stages: Sequence[Stage], only: Array | None = None, also: Any = ()
    ) -> Iterator[Chunk]:
        """Of all the rows, or `only` those of these rising numbers and `also` these identities."""

        def chosen() -> Iterator[Batch]:
            start = 0
            for batch in self._shown(self.read()):
                first, start = start, start + batch.size
                if only is not None:
                    index = only[slice(*np.searchsorted(only, [first, start]))] - first
                    if len(also):
                        index = np.union1d(
                            index, np.flatnonzero(np.isin(identities(batch.inputs), also))
                        )
                    batch = batch.map(operator.itemgetter(index))
                yield batch

        return (self._chunk(batch, stages) for batch in self._rebatched(chosen()))

    def values_per_row(self, stages: Sequence[Stage]) -> int:
        """In the widest of what it reads."""
        rows, views, _ = self._chunk(self.first.map(lambda each: each[:1]), stages)
        arrays = [*tf.nest.flatten(rows.readings), *(view.values for view in views)]
        return max(each.shape[-1] for each in arrays)

    @functools.cached_property
    def first(self) -> Batch:
        if (first := next(self._rebatched(self.read()), None)) is None:
            raise ValueError("`sample_weight` is 0 for every row. Give some row a weight above 0.")
        return first

    def _chunk(self, batch: Batch, stages: Sequence[Stage]) -> Chunk:
        trace = self.mean_pass.trace(list(map(tf.constant, batch.inputs)))
        readings, views = self.mean_pass.read(trace, stages)
        readings = tf.nest.map_structure(np.asarray, readings)
        views = [view._replace(values=view.values.numpy()) for view in views]
        head, (y,) = self.mean_pass.head, batch.targets
        ones = tf.constant(np.ones(head.target_shape(trace.outputs.shape), np.float32))
        by_target = np.asarray(head.weighted(ones, trace.outputs, *batch.weights), float)
        _require_usable(readings, views, batch.size)
        count, by_row = len(readings.latent), identities(batch.inputs)
        targets = y.reshape(count, -1, *y.shape[by_target.ndim :])
        by_target = by_target.reshape(count, -1)
        weights = by_target.mean(axis=1)
        shares = by_target / np.where(weights > 0, weights, 1)[:, None]
        by_position = (by_row[:, None] + np.arange(count // len(by_row))).ravel()
        rows = Rows(readings, targets, self.weight * weights, shares, by_position)
        return Chunk(rows.take(weights > 0), views, by_row)

    def _rebatched(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Without the rows of weight 0, in chunks of a size that suits the network."""
        for _, alike in itertools.groupby(batches, lambda b: [x.shape[1:] for x in b.flat()]):
            waiting: list[list[Array]] = []
            for batch in alike:
                size = self.mean_pass.structure.rows_within(
                    _CHUNK_VALUES, batch.inputs, self.signature
                )
                size = min(size, _CHUNK_ROWS)
                for chunk in in_chunks(batch.flat(), size):
                    counts = chunk[-1].reshape(len(chunk[-1]), -1).any(axis=-1)
                    waiting += [[each[counts] for each in chunk]] * int(counts.any())
                    if 2 * sum(len(each[-1]) for each in waiting) > size:
                        yield Batch.from_flat(self.signature, joined(waiting))
                        waiting = []
            if waiting:
                yield Batch.from_flat(self.signature, joined(waiting))

    def _shown(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Shows a progress bar, by default once a pass turns out to be long."""
        bar, done, start = None, 0, time.monotonic()
        for batch in batches:
            for chunk in in_chunks(batch.flat(), _CHUNK_ROWS):
                yield Batch.from_flat(self.signature, chunk)
                done += len(chunk[-1])
                is_long = time.monotonic() > start + _QUIET_SECONDS
                if self.verbose and (is_long or self.verbose != "auto"):
                    bar = bar or keras.utils.Progbar(self.count, unit_name="row")
                    bar.update(min(done, self.count))


@contextlib.contextmanager
def reading(
    snapshot: Snapshot, data: Data, num_examples: int | None = None, verbose: Any = 0
) -> Iterator[Reader]:
    """The rows for one solve, whose failure it explains.

    `num_examples` ends an endless stream. Rows that outnumber it count for less, as in `fit`.
    """
    given = arguments.optional_integer("num_examples", num_examples, minimum=1)
    count = data.count(None if data.is_finite else given)
    with _repeatable(data) as read:
        if given and not data.is_finite and not (count := sum(x.size for x in read())):
            raise ValueError("`x` is a generator that has run out of rows. Make a new one.")
        weight = min((given or count) / count, 1.0) if data.is_finite else 1.0
        mean_pass = MeanPass(snapshot, data.signature, tf.float64)
        try:
            yield Reader(mean_pass, data.signature, read, count, weight, verbose)
        except np.linalg.LinAlgError as error:
            raise ValueError(
                f"tfsvi could not solve for the posterior ({error}), so the model is as it was. "
                "Scale the inputs to about unit size, train for longer, or use a lower `rank`."
            ) from error


@contextlib.contextmanager
def _repeatable(data: Data) -> Iterator[Callable[[], Iterable[Batch]]]:
    """A generator's rows, which come only once, wait in a temporary file."""
    if data.is_repeatable:
        yield data.rows
        return
    with tempfile.TemporaryFile() as file:
        batches = 0
        for batch in data.rows():
            pickle.dump(batch, file)
            batches += 1

        def replay() -> Iterator[Batch]:
            file.seek(0)
            return (pickle.load(file) for _ in range(batches))

        yield replay


def _require_usable(readings: Readings, views: list[View], rows: int) -> None:
    if any(len(view.values) != rows for view in views):
        raise UnsupportedNetworkError(
            "`refine` needs the batch as the first axis of the last layers' inputs, but `network` "
            "moves or merges it. Keep that axis: dense layers take sequences as they are."
        )
    arrays = [*tf.nest.flatten(readings), *(view.values for view in views)]
    if not all((np.abs(each) < 1e15).all() for each in arrays):
        raise ValueError(
            "`x` has rows that overflow the network. Drop those rows, or scale the inputs to about "
            "unit size, as `Normalization` does."
        )
