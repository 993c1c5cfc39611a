"""The rows of `refine` and `update`, as the network sees them, a chunk at a time."""

import contextlib
import itertools
import math
import pickle
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfsvi._compat import private_keras
from tfsvi._network.batch import Batch
from tfsvi._network.graph import UnsupportedNetworkError
from tfsvi._prediction.mean_pass import MeanPass
from tfsvi._prediction.snapshot import Snapshot
from tfsvi._refinement.readings import Readings, Stage, View
from tfsvi._training.data.sources import Data
from tfsvi._utils import arguments
from tfsvi._utils.arguments import Array
from tfsvi._utils.numerics import spread_over
from tfsvi._utils.streams import in_chunks

SAMPLE_ROWS = 4096
_CHUNK_ROWS, _CHUNK_VALUES = 2048, 2**22
_QUIET_SECONDS = 2.0


class Rows(NamedTuple):
    """Rows of weight above 0. Where the outputs are a sequence, each position counts as one."""

    readings: Readings
    targets: Array  # `[rows, n]`
    weights: Array

    def take(self, index: Any) -> "Rows":
        return tf.nest.map_structure(lambda each: each[index], self)


class Sample(NamedTuple):
    rows: Rows  # in a random order
    views: list[View]
    is_everything: bool


class Reader:
    """Reads data any number of times, through the network."""

    def __init__(
        self,
        mean_pass: MeanPass,
        data: Data,
        read: Callable[[], Iterable[Batch]],
        count: int,
        verbose: Any,
    ) -> None:
        self.mean_pass, self.count, self._read = mean_pass, count, read
        self._signature, self._verbose = data.signature, verbose

    def sample(self, stages: Sequence[Stage]) -> Sample:
        """Rows from all over the data, which are the same however it is batched."""
        random, start, parts, dropped = np.random.default_rng(0), 0, [], self.count > SAMPLE_ROWS
        is_chosen = np.sort(random.choice(self.count, min(self.count, SAMPLE_ROWS), replace=False))

        def chosen() -> Iterator[Batch]:
            nonlocal start
            for batch in self._shown(self._read()):
                first, start = start, start + len(batch.weights)
                index = is_chosen[slice(*np.searchsorted(is_chosen, [first, start]))] - first
                yield batch.map(lambda each: each[index])  # noqa: B023 (it is called at once)

        for rows, views in self._through_network(chosen(), stages):
            most = len(views[0].values) * math.ceil(SAMPLE_ROWS / self.count)
            dropped |= len(rows.weights) > most
            parts.append((rows.take(np.sort(random.permutation(len(rows.weights))[:most])), views))
        if not parts:
            raise ValueError("`sample_weight` is 0 for every row. Give some row a weight above 0.")
        rows = _joined([each for each, _ in parts])
        values = _joined([[view.values for view in views] for _, views in parts])
        order = np.random.default_rng(1).permutation(len(values[0]))
        views = [
            view._replace(values=x[order]) for view, x in zip(parts[0][1], values, strict=True)
        ]
        rows = rows.take(np.random.default_rng(1).permutation(len(rows.weights)))
        return Sample(rows, views, not dropped)

    def chunks(self, stages: Sequence[Stage]) -> Iterator[tuple[Rows, list[View]]]:
        return self._through_network(self._shown(self._read()), stages)

    def stages(self) -> list[Stage]:
        first = next(self._rebatched(self._read()), None)
        if first is None:
            return []
        inputs = [tf.constant(each[:256]) for each in first.inputs]
        return self.mean_pass.stages(self.mean_pass.trace(inputs))

    def _through_network(
        self, batches: Iterable[Batch], stages: Sequence[Stage]
    ) -> Iterator[tuple[Rows, list[View]]]:
        for batch in self._rebatched(batches):
            trace = self.mean_pass.trace(list(map(tf.constant, batch.inputs)))
            readings, views = self.mean_pass.read(trace, stages)
            readings = tf.nest.map_structure(np.asarray, readings)
            views = [view._replace(values=view.values.numpy()) for view in views]
            positions = trace.outputs.shape[:-1]
            weights = np.broadcast_to(spread_over(batch.weights, len(positions)), positions)
            if (mask := private_keras.get_mask(trace.outputs)) is not None:
                weights = weights * spread_over(mask.numpy(), len(positions))
            _require_usable(readings, views, len(batch.weights))
            count = len(readings.latent)
            weights = weights.reshape(count, -1).mean(axis=-1, dtype=float)
            rows = Rows(readings, batch.targets[0].reshape(count, -1), weights)
            yield rows.take(weights > 0), views

    def _rebatched(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Without the rows of weight 0, in chunks of a size that suits the network."""
        for _, alike in itertools.groupby(batches, lambda b: [x.shape[1:] for x in b.flat()]):
            waiting: list[list[Array]] = []
            for batch in alike:
                size = self.mean_pass.structure.rows_within(
                    _CHUNK_VALUES, batch.inputs, self._signature
                )
                size = min(size, _CHUNK_ROWS)
                for chunk in in_chunks(batch.flat(), size):
                    counts = chunk[-1].reshape(len(chunk[-1]), -1).any(axis=-1)
                    waiting += [[each[counts] for each in chunk]] * int(counts.any())
                    if 2 * sum(len(each[-1]) for each in waiting) > size:
                        yield Batch.from_flat(self._signature, _joined(waiting))
                        waiting = []
            if waiting:
                yield Batch.from_flat(self._signature, _joined(waiting))

    def _shown(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Shows a progress bar, by default once a pass turns out to be long."""
        bar, done, start = None, 0, time.monotonic()
        for batch in batches:
            for chunk in in_chunks(batch.flat(), _CHUNK_ROWS):
                yield Batch.from_flat(self._signature, chunk)
                done += len(chunk[-1])
                is_long = time.monotonic() > start + _QUIET_SECONDS
                if self._verbose and (is_long or self._verbose != "auto"):
                    bar = bar or keras.utils.Progbar(self.count, unit_name="row")
                    bar.update(min(done, self.count))


@contextlib.contextmanager
def reading(
    snapshot: Snapshot, data: Data, num_examples: int | None = None, verbose: Any = 0
) -> Iterator[Reader]:
    """The rows for one solve, whose failure it explains."""
    count = data.count(arguments.optional_integer("num_examples", num_examples, minimum=1))
    with _reader(MeanPass(snapshot, data.signature, tf.float64), data, count, verbose) as reader:
        try:
            yield reader
        except np.linalg.LinAlgError as error:
            raise ValueError(
                f"tfsvi could not solve for the posterior ({error}), so the model is as it was. "
                "Scale the inputs to about unit size, train for longer, or use a lower `rank`."
            ) from error


@contextlib.contextmanager
def _reader(mean_pass: MeanPass, data: Data, count: int, verbose: Any) -> Iterator[Reader]:
    """A generator's rows, which come only once, wait in a temporary file."""
    if data.is_repeatable:
        yield Reader(mean_pass, data, data.rows, count, verbose)
        return
    with tempfile.TemporaryFile() as file:
        ends = []
        for batch in data.rows():
            pickle.dump(batch, file)
            ends.append(len(batch.weights))

        def replay() -> Iterator[Batch]:
            file.seek(0)
            return (pickle.load(file) for _ in ends)

        if not ends:
            raise ValueError("`x` is a generator that has run out of rows. Pass a new one.")
        yield Reader(mean_pass, data, replay, sum(ends), verbose)


def _joined(parts: Sequence[Any]) -> Any:
    return tf.nest.map_structure(lambda *arrays: np.concatenate(arrays), *parts)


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
