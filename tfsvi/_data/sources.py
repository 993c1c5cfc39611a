"""The rows of `fit` and `evaluate`, checked once: arrays in memory, or a stream of batches."""

import abc
import contextlib
import copy
import dataclasses
import functools
import itertools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from tfsvi._data.batch import Batch, Names, knows_classes, read_batch
from tfsvi._data.blocks import (
    Block,
    BlockSizer,
    Rows,
    Runs,
    blocks_by_index,
    blocks_of_runs,
)
from tfsvi._data.classes import numbered
from tfsvi._data.groups import read_groups, require_one_each
from tfsvi._data.identities import identities
from tfsvi._data.masks import Mask
from tfsvi._data.streams import Bundle, Stream, is_stream
from tfsvi._heads import Head
from tfsvi._network.inspector import Inspector
from tfsvi._network.signature import Signature
from tfsvi._utils import arguments
from tfsvi._utils.arguments import Array

_ROUND_ROWS = 2**16  # passes over a small table are shuffled together, up to this many rows


@dataclasses.dataclass(frozen=True)
class Batching:
    """The arguments that say how rows are served, and what messages call the data."""

    batch_size: int | None
    steps: int | None = None
    steps_name: str = "steps"
    names: Names = ("x", "y", "sample_weight")
    shuffle: bool = False
    class_weight: dict[int, float] | None = None
    takes_steps: bool = True  # or else it reads one pass, of `count` rows
    has_plain_metrics: bool = False  # which take no weights

    def __post_init__(self) -> None:
        arguments.optional_integer("batch_size", self.batch_size, minimum=1)
        arguments.optional_integer(self.steps_name, self.steps, minimum=1)


class Data(abc.ABC):
    """Checked batches, in the shapes that `signature` and `heads` take."""

    first: Batch
    batch_size: int
    steps: int | None  # in an epoch, if that is known
    is_finite = True  # as far as is known
    is_repeatable = True  # whether `rows` gives the same rows again
    groups: Array | None = None  # a hash of each row's label
    mask: Mask | None = None

    def __init__(self, signature: Signature, heads: list[Head], batching: Batching) -> None:
        self.signature, self.heads, self.batching = signature, heads, batching

    @abc.abstractmethod
    def count(self, given: int | None) -> int:
        """N, the number of rows, unless it is given."""

    @property
    @abc.abstractmethod
    def size(self) -> int:
        """The rows in one pass, or the N that `count` was given if they cannot be counted."""

    @property
    def keeps_order(self) -> bool:
        """Whether every pass gives the same rows in the same order, as far as is known."""
        return True

    @abc.abstractmethod
    def reach(self) -> int:
        """The rows that can be previewed, of those that an evaluation reads."""

    def read_ahead(self) -> None:  # noqa: B027 (only a stream has anything to do)
        """Lets the preview of a generator reach as far as its first epoch, and no further."""

    @abc.abstractmethod
    def chunks(self, rows: int | None = None, *, uses_up: bool = False) -> Iterator[Batch]:
        """The first rows of `preview`, or of `rows` with `uses_up`, in few and large batches."""

    def identified(
        self, rows: int | None = None, *, uses_up: bool = False
    ) -> Iterator[tuple[Batch, Array]]:
        """`chunks`, with their identities."""
        return ((each, identities(each.inputs)) for each in self.chunks(rows, uses_up=uses_up))

    def check_groups(self) -> None:
        if self.groups is not None:
            require_one_each(self.groups, self.size)

    def groups_of(self, found: Array, numbers: Array) -> Array | None:
        """Those of the rows with these identities and numbers, if there are two groups or more."""
        self.check_groups()
        return self.groups[numbers] if self.groups is not None and np.ptp(self.groups) else None

    @abc.abstractmethod
    def preview(self) -> Iterator[Batch]:
        """The rows, without using any up."""

    def rows(self) -> Iterator[Batch]:
        """All N rows, even if that uses them up."""
        return self.preview()

    @abc.abstractmethod
    def training_blocks(
        self, seed: int, step: int, done: int, sizer: BlockSizer
    ) -> Iterator[Block]:
        """The epoch that starts at `step`, less the batches that are `done`.

        The order depends on these numbers alone, so a loaded model goes on where it stopped. With
        `steps_per_epoch`, epochs are consecutive parts of one endless series of passes.
        """

    @abc.abstractmethod
    def evaluation_blocks(self, sizer: BlockSizer) -> Iterator[Block]: ...

    def limited(self) -> Self:
        """Cuts an epoch to Keras' `max_steps_per_epoch`, which is for trying a script out."""
        if (most := keras.config.max_steps_per_epoch()) and most < (self.steps or math.inf):
            message = f"`keras.config.max_steps_per_epoch` limits the steps to {most}."
            warnings.warn(message, stacklevel=3)
            self.batching, self.steps = dataclasses.replace(self.batching, steps=most), most
        return self

    def without(self, mask: Mask) -> Self:
        """A copy that keeps the mask's rows from training."""
        other = copy.copy(self)
        other.mask, other.first = mask, mask(self.first, self._first_identities)
        return other

    def masked(self, batch: Batch) -> Batch:
        return self.mask(batch, identities(batch.inputs)) if self.mask else batch

    @functools.cached_property
    def _first_identities(self) -> Array:
        return identities(self.first.inputs)

    def weighted_by_class(self, batch: Batch) -> Batch:
        if self.batching.class_weight is None:
            return batch
        if len(self.heads) > 1:
            raise ValueError(
                "`class_weight` needs a model with one head. Pass a `sample_weight` for each head."
            )
        class_weight = dict(self.batching.class_weight)
        if knows_classes(self.signature, self.heads[0]):
            places = numbered("class_weight", list(class_weight), self.signature.classes)
            class_weight = dict(zip(places, class_weight.values(), strict=True))
        return batch.scaled(self.heads[0].class_weights(batch.targets[0], class_weight))


class ArrayData(Data):
    def __init__(
        self, signature: Signature, heads: list[Head], batching: Batching, batch: Batch
    ) -> None:
        super().__init__(signature, heads, batching)
        self._unweighted, self.first = batch, self.weighted_by_class(batch)
        self._rows, self.batch_size = batch.size, int(batching.batch_size or 32)
        self.steps = batching.steps or math.ceil(self._rows / self.batch_size)
        self._round = functools.lru_cache(1)(self._passes)

    def split(self, fraction: Any, validation: Batching) -> list[Data]:
        """The first rows, and the last `fraction` of them for validation, as in Keras."""
        fraction = arguments.number("validation_split", fraction, minimum=0)
        if not 0 < (kept := math.floor(self._rows * (1 - fraction))) < self._rows:
            raise ValueError(
                f"`validation_split` of {fraction} leaves no rows on one side of the {self._rows} "
                "that arrived. Pass a fraction between 0 and 1, or more rows."
            )
        part, rows = functools.partial(ArrayData, self.signature, self.heads), self._unweighted
        first, last = rows.map(lambda x: x[:kept]), rows.map(lambda x: x[kept:])
        sides = [part(self.batching, first), part(validation, last)]
        if self.groups is not None:
            sides[0].groups, sides[1].groups = np.split(self.groups, [kept])
        return [*sides]

    def count(self, given: int | None) -> int:
        return given or self._rows

    @property
    def size(self) -> int:
        return self._rows

    def reach(self) -> int:
        return self._rows

    def preview(self) -> Iterator[Batch]:
        yield self.first

    def chunks(self, rows: int | None = None, *, uses_up: bool = False) -> Iterator[Batch]:
        yield self.first.map(lambda each: each[:rows])

    def identified(
        self, rows: int | None = None, *, uses_up: bool = False
    ) -> Iterator[tuple[Batch, Array]]:
        yield next(self.chunks(rows)), self._first_identities[:rows]

    def training_blocks(
        self, seed: int, step: int, done: int, sizer: BlockSizer
    ) -> Iterator[Block]:
        if self.batching.steps is None:
            order = self._passes(1, seed, step)
        else:
            passes = math.ceil(_ROUND_ROWS / self._rows)
            first, start = divmod(step * self.batch_size, passes * self._rows)
            stop = start + self.batching.steps * self.batch_size
            rounds = range(first, first + math.ceil(stop / (passes * self._rows)))
            parts = [self._round(passes, seed, number, 1) for number in rounds]
            order = (parts[0] if len(parts) == 1 else np.concatenate(parts))[start:stop]
        return blocks_by_index(
            self.first.flat(), order[done * self.batch_size :], self.batch_size, sizer
        )

    def evaluation_blocks(self, sizer: BlockSizer) -> Iterator[Block]:
        order = np.arange(self._rows)[: (self.steps or 0) * self.batch_size]
        return blocks_by_index(self.first.flat(), order, self.batch_size, sizer)

    def _passes(self, count: int, *seed: int) -> Array:
        order = np.arange(self._rows)[None].repeat(count, axis=0)
        if self.batching.shuffle:
            np.random.default_rng(seed).permuted(order, axis=1, out=order)
        return order.ravel()


class StreamData(Data):
    def __init__(
        self, signature: Signature, heads: list[Head], batching: Batching, stream: Stream
    ) -> None:
        super().__init__(signature, heads, batching)
        if stream.is_endless and batching.steps is None and batching.takes_steps:
            raise ValueError(
                f"`{stream.name}` is an endless data set. Pass `{batching.steps_name}`, or a "
                "finite one."
            )
        self.steps = batching.steps or stream.steps
        self._stream, self.is_repeatable = stream, not stream.is_generator
        self.is_finite = self.is_repeatable and stream.steps is not None
        self._rows: float = math.inf
        self._batches = stream.steps  # in one pass
        self._unending: Runs | None = None
        self._by_identity: tuple[Array, Array] | None = None  # sorted identities, and their groups
        (self.first,) = self._one_pass([Bundle(stream.first)])
        self.batch_size = self.first.size

    def count(self, given: int | None) -> int:
        """Reads the stream once, unless told its size, which also checks every row."""
        self._rows = rows = given or self._counted_rows
        return rows

    @property
    def size(self) -> int:
        return self._counted_rows if self.is_finite or self._rows == math.inf else int(self._rows)

    @functools.cached_property
    def keeps_order(self) -> bool:
        return not self.is_repeatable or np.array_equal(self._identities(), self._identities())

    def reach(self) -> int:
        return sum(batch.size for batch in itertools.islice(self.preview(), self.steps))

    def read_ahead(self) -> None:
        self._stream.keep(self.batching.steps or math.inf)

    def chunks(self, rows: int | None = None, *, uses_up: bool = False) -> Iterator[Batch]:
        left, stream = rows or self.size, self._stream
        bundles = stream.epoch(None) if uses_up and stream.is_generator else stream.preview()
        for run in self._checked(bundles):
            count = len(run[0]) * run[0].shape[1]
            flat = [each.reshape(count, *each.shape[2:])[:left] for each in run]
            yield Batch.from_flat(self.signature, flat)
            if (left := left - count) <= 0:
                return

    def check_groups(self) -> None:
        """Also ties each label to its row, since a `PyDataset` may reorder itself later."""
        super().check_groups()
        if self.groups is None or not self.is_repeatable or self._by_identity:
            return
        if not self.keeps_order:
            raise ValueError(
                f"`groups` goes by the rows' order, but `{self._stream.name}` gives other rows or "
                "another order in each pass. Pass arrays, or a data set that neither shuffles nor "
                "augments. Or leave `groups` out, and pass whole groups as `validation_data`."
            )
        order = np.argsort(found := self._identities(), stable=True)
        self._by_identity = found[order], self.groups[order]

    def groups_of(self, found: Array, numbers: Array) -> Array | None:
        by_place = super().groups_of(found, numbers)
        if by_place is None or self._by_identity is None:
            return by_place
        known, groups = self._by_identity
        first, stop = (np.searchsorted(known, found, side) for side in ("left", "right"))
        return np.where(stop - first == 1, groups.take(first, mode="clip"), by_place)

    def _identities(self) -> Array:
        return np.concatenate([found for _, found in self.identified()])

    def preview(self) -> Iterator[Batch]:
        return self._one_pass(self._stream.preview())

    def rows(self) -> Iterator[Batch]:
        return self.preview() if self.is_repeatable else self._one_pass(self._stream.epoch(None))

    def training_blocks(
        self, seed: int, step: int, done: int, sizer: BlockSizer
    ) -> Iterator[Block]:
        if self.batching.steps is None:
            runs = Runs(self._pass([seed, step])).after(done)
        else:
            self._unending = self._unending or Runs(self._repeated(seed, step + done))
            runs = self._unending.take(self.batching.steps - done)
        return blocks_of_runs(runs, self.first.flat(), sizer)

    def evaluation_blocks(self, sizer: BlockSizer) -> Iterator[Block]:
        runs = Runs(self._checked(self._stream.epoch(None))).take(self.batching.steps)
        return blocks_of_runs(runs, self.first.flat(), sizer)

    def _one_pass(self, bundles: Iterable[Bundle]) -> Iterator[Batch]:
        seen = 0
        for run in self._checked(bundles):
            for arrays in zip(*run, strict=True):
                yield Batch.from_flat(self.signature, list(arrays))
                if (seen := seen + len(arrays[0])) >= self._rows:
                    return

    @functools.cached_property
    def _counted_rows(self) -> int:
        stream, steps = self._stream, self.batching.steps
        if not (stream.is_endless or stream.is_generator):
            # A data set of unknown size that comes with `steps_per_epoch` may never end.
            limit = max(10 * steps, 1000) if stream.steps is None and steps else None
            runs = Runs(self._checked(stream.preview())).take(limit)
            sizes = [run[0].shape[1] for run in runs for _ in run[0]]
            if len(sizes) != limit:
                self._batches, self.steps = len(sizes), steps or len(sizes)
                return sum(sizes)
        raise ValueError(
            f"The rows of `{stream.name}` cannot be counted, because it is endless or a generator, "
            "and the posterior depends on their number. Pass `num_examples=N`, for N distinct "
            "training rows."
        )

    def _pass(self, seed: list[int]) -> Iterator[Rows]:
        return self._checked(self._stream.epoch(seed if self.batching.shuffle else None))

    def _repeated(self, seed: int, step: int) -> Iterator[Rows]:
        """Endless passes, from the batch that `step` has reached if they have a known length."""
        first, skipped = divmod(step, self._batches) if self._batches else (0, 0)
        for number in itertools.count(first):
            if not (run := next(runs := self._pass([seed, number, 1]), None)):
                return
            yield from Runs(itertools.chain([run], runs)).after(skipped * (number == first))

    def _checked(self, bundles: Iterable[Bundle]) -> Iterator[Rows]:
        """Runs of batches of one size, as `[batches, batch, ...]`."""
        read, index = _reader(self.signature, self.heads, self.batching), 0

        def checked(parts: Any) -> Rows:
            return self.masked(self.weighted_by_class(read(*parts))).flat()

        def runs_of(bundle: Bundle) -> Iterator[Rows]:
            if bundle.sizes:
                with contextlib.suppress(ValueError):  # then one by one, to name the batch
                    return bundle.runs(checked(bundle.parts))
            return ([array[None] for array in checked(each)] for each in bundle.batches())

        for bundle in bundles:
            try:
                for run in runs_of(bundle):
                    yield run
                    index += len(run[0])
            except ValueError as error:
                raise ValueError(
                    f"In batch {index} of `{self._stream.name}`, which must yield batches of "
                    f"(x, y) or (x, y, sample_weight): {error}"
                ) from None


def read_data(
    inspector: Inspector,
    parts: tuple[Any, Any, Any],
    batching: Batching,
    *,
    like: Data | None = None,
    groups: Any = None,
) -> Data:
    """The door through which (x, y, sample_weight) enter. Columns follow those of `like`."""
    (x, y, weights), names = parts, batching.names
    if isinstance(x, tf.distribute.DistributedDataset):
        raise TypeError(
            f"`{names[0]}` must not be distributed already. Received a {type(x).__name__}. Pass "
            "the whole data set, in global batches: each replica takes its own rows."
        )
    stream = Stream(names[0].removesuffix("[0]"), x) if is_stream(x) else None
    for name, value in zip(names[1:], (y, weights), strict=True):
        if stream and value is not None:
            raise ValueError(
                f"`{name}` cannot be given beside a data set. Received a {type(value).__name__}. "
                "Put it in the batches: (x, y) or (x, y, sample_weight)."
            )
    signature = inspector.signature_for(names[0], stream.example_inputs() if stream else x)
    if like:
        signature = dataclasses.replace(signature, columns=like.signature.columns)
    signature = signature.with_columns_of(names[0], *(stream.first if stream else parts)[:2])
    heads = inspector.heads(signature)
    data: Data
    if stream:
        data = StreamData(signature, heads, batching, stream)
    else:
        read = _reader(signature, heads, batching)
        data = ArrayData(signature, heads, batching, read(x, y, weights, names))
    if groups is not None:
        data.groups = read_groups(groups)
        if not stream:  # whose length may not be known yet
            data.check_groups()
    return data


def _reader(signature: Signature, heads: list[Head], batching: Batching) -> Callable[..., Batch]:
    return functools.partial(
        read_batch, signature, heads, has_plain_metrics=batching.has_plain_metrics
    )
