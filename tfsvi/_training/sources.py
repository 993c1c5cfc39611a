"""Where the rows of `fit` and `evaluate` come from: arrays in memory, or a stream of batches."""

import copy
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tfsvi import _arguments
from tfsvi._arguments import Array
from tfsvi._network.inspector import Inspector
from tfsvi._streams import Stream, is_stream
from tfsvi._training.data import Block, Cleaner, Pace, Rows, blocks_by_index, blocks_of_batches

TRAINING_NAMES = ("x", "y", "sample_weight")
VALIDATION_NAMES = ("validation_data[0]", "validation_data[1]", "validation_data[2]")
_ROUND_ROWS = 2**16  # passes over a small table are shuffled together, up to this many rows


class ArraySource:
    def __init__(
        self, clean: Cleaner, rows: Rows, batch_size: int, steps: int | None, shuffle: bool
    ) -> None:
        self.signature = clean.signature
        self.columns = clean.columns
        self._clean, self._unweighted = clean, rows
        self.steps: int | None = steps or math.ceil(len(rows[0]) / batch_size)
        self._rows = clean.with_class_weights(rows)
        self._batch_size = batch_size
        self._steps_given = steps
        self._shuffle = shuffle
        self._last_round: tuple[Any, Array] = (None, np.zeros(0, np.int64))

    def split(
        self, fraction: Any, batch_size: int | None, steps: int | None
    ) -> list["ArraySource"]:
        """The first rows, and the last `fraction` of them for validation, as in Keras."""
        fraction = _arguments.number("validation_split", fraction, minimum=0)
        total = len(self._rows[0])
        kept = math.floor(total * (1 - fraction))
        if not 0 < kept < total:
            raise ValueError(
                f"`validation_split` of {fraction} leaves no rows on one side of the {total} "
                "that arrived. Pass a fraction between 0 and 1, or more rows."
            )
        first, last = ([a[part] for a in self._unweighted] for part in (np.s_[:kept], np.s_[kept:]))
        plain = copy.copy(self._clean)
        plain._class_weight = None
        return [
            ArraySource(self._clean, first, self._batch_size, self._steps_given, self._shuffle),
            ArraySource(plain, last, batch_size or self._batch_size, steps, False),
        ]

    def count(self, given: int | None) -> int:
        return given or len(self._rows[0])

    def preview(self) -> Iterator[Rows]:
        yield self._rows

    def training_blocks(self, seed: int, step: int, done: int, pace: Pace) -> Iterator[Block]:
        """The epoch that starts at `step`, less the batches that are `done`.

        The order depends on these numbers alone, so a loaded model goes on where it stopped. With
        `steps_per_epoch`, epochs are consecutive parts of one endless series of passes.
        """
        rows, size = len(self._rows[0]), self._batch_size
        if self._steps_given is None:
            order = self._passes(1, [seed, step])
        else:
            passes = math.ceil(_ROUND_ROWS / rows)
            first, start = divmod(step * size, passes * rows)
            stop = start + self._steps_given * size
            rounds = range(first, first + math.ceil(stop / (passes * rows)))
            parts = [self._round(passes, [seed, number, 1]) for number in rounds]
            order = (parts[0] if len(parts) == 1 else np.concatenate(parts))[start:stop]
        return blocks_by_index(self._rows, order[done * size :], size, pace)

    def evaluation_blocks(self, pace: Pace) -> Iterator[Block]:
        order = np.arange(len(self._rows[0]))[: (self.steps or 0) * self._batch_size]
        return blocks_by_index(self._rows, order, self._batch_size, pace)

    def _round(self, passes: int, seed: list[int]) -> Array:
        if self._last_round[0] != seed:
            self._last_round = (seed, self._passes(passes, seed))
        return self._last_round[1]

    def _passes(self, count: int, seed: list[int]) -> Array:
        order = np.arange(len(self._rows[0]))[None].repeat(count, axis=0)
        if self._shuffle:
            np.random.default_rng(seed).permuted(order, axis=1, out=order)
        return order.ravel()


class StreamSource:
    def __init__(
        self, stream: Stream, clean: Cleaner, steps: int | None, steps_name: str, shuffle: bool
    ) -> None:
        if stream.is_endless and steps is None:
            raise ValueError(
                f"`{stream.name}` is an endless data set. Pass `{steps_name}`, or a finite one."
            )
        self.signature = clean.signature
        self.steps = steps or stream.steps
        self._stream = stream
        self._clean = clean
        self._steps_given = steps
        self._rows: int | None = None
        self._shuffle = shuffle
        self._batches = stream.steps  # in one pass
        self._unending: Iterator[Rows] | None = None
        self._first = next(self.preview())
        self.columns = clean.columns

    def count(self, given: int | None) -> int:
        """Reads the stream once, unless told its size, which also checks every row."""
        self._rows = given or self._count_rows()
        return self._rows

    def preview(self) -> Iterator[Rows]:
        seen = 0
        for rows in self._cleaned(self._stream.preview()):
            yield rows
            seen += len(rows[0])
            if self._rows is not None and seen >= self._rows:
                return

    def training_blocks(self, seed: int, step: int, done: int, pace: Pace) -> Iterator[Block]:
        if self._steps_given is None:
            batches = itertools.islice(self._pass([seed, step]), done, None)
        else:
            self._unending = self._unending or self._repeated(seed, step + done)
            batches = itertools.islice(self._unending, max(self._steps_given - done, 0))
        return blocks_of_batches(batches, self._first, pace)

    def evaluation_blocks(self, pace: Pace) -> Iterator[Block]:
        batches = itertools.islice(self._stream, self._steps_given)
        return blocks_of_batches(self._cleaned(batches), self._first, pace)

    def _count_rows(self) -> int:
        stream = self._stream
        if not (stream.is_endless or stream.is_generator):
            # A data set of unknown size that comes with `steps_per_epoch` may never end.
            unsure = stream.steps is None and self._steps_given
            limit = max(10 * self._steps_given, 1000) if unsure and self._steps_given else None
            batches = itertools.islice(self._cleaned(stream.preview()), limit)
            sizes = [len(rows[0]) for rows in batches]
            if len(sizes) != limit:
                self._batches = len(sizes)
                self.steps = self._steps_given or len(sizes)
                return sum(sizes)
        raise ValueError(
            f"The rows of `{stream.name}` cannot be counted, because it is endless or a generator, "
            "and the KL term is divided by their number. Pass `num_examples=N`, for N distinct "
            "training rows."
        )

    def _pass(self, seed: list[int]) -> Iterator[Rows]:
        return self._cleaned(self._stream.epoch(seed if self._shuffle else None))

    def _repeated(self, seed: int, step: int) -> Iterator[Rows]:
        """From the batch that `step` has reached, if the passes have a known length."""
        first, skipped = divmod(step, self._batches) if self._batches else (0, 0)
        for number in itertools.count(first):
            index = -1
            for index, rows in enumerate(self._pass([seed, number, 1])):
                if number > first or index >= skipped:
                    yield rows
            if index < 0:
                return

    def _cleaned(self, batches: Iterator[tuple[Any, Any, Any]]) -> Iterator[Rows]:
        for index, batch in enumerate(batches):
            try:
                rows = self._clean.with_class_weights(self._clean(*batch))
            except ValueError as error:
                raise ValueError(
                    f"In batch {index} of `{self._stream.name}`, which must yield batches of "
                    f"(x, y) or (x, y, sample_weight): {error}"
                ) from None
            yield rows


Source = ArraySource | StreamSource


def source_of(
    inspector: Inspector,
    data: tuple[Any, Any, Any],
    *,
    batch_size: int | None,
    steps: int | None,
    steps_name: str,
    names: tuple[str, str, str] = TRAINING_NAMES,
    shuffle: bool = False,
    class_weight: dict[int, float] | None = None,
    columns: Any = None,
) -> Source:
    batch_size = _arguments.optional_integer("batch_size", batch_size, minimum=1)
    steps = _arguments.optional_integer(steps_name, steps, minimum=1)
    x = data[0]
    if isinstance(x, tf.distribute.DistributedDataset):
        raise TypeError(
            f"`{names[0]}` must not be distributed already. Received a {type(x).__name__}. Pass "
            "the whole data set, in global batches: each replica takes its own rows."
        )
    if not is_stream(x):
        clean = Cleaner(
            inspector, inspector.signature_for(names[0], x), names, class_weight, columns
        )
        return ArraySource(clean, clean(*data), batch_size or 32, steps, shuffle)
    stream = Stream(names[0].removesuffix("[0]"), x)
    for name, value in zip(names[1:], data[1:], strict=True):
        if value is not None:
            raise ValueError(
                f"`{name}` cannot be given beside a data set. Received a {type(value).__name__}. "
                "Put it in the batches: (x, y) or (x, y, sample_weight)."
            )
    signature = inspector.signature_for(stream.name, stream.example_inputs())
    clean = Cleaner(inspector, signature, TRAINING_NAMES, class_weight, columns)
    return StreamSource(stream, clean, steps, steps_name, shuffle)
