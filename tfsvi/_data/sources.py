"""The one door through which users' rows enter. Nothing behind it sees their raw data."""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tfsvi._data.base import Batching, Data
from tfsvi._data.batch import Batch, Chunk, read_batch
from tfsvi._data.blocks import (
    Block,
    BlockSizer,
    Stack,
    StackReader,
    blocks_by_index,
    blocks_of_stacks,
)
from tfsvi._data.error_bars import with_error_bars
from tfsvi._data.groups import read_groups
from tfsvi._data.identities import identities
from tfsvi._data.streams import Bundle, Parts, Stream, stream_of
from tfsvi._heads import Head
from tfsvi._network.inspector import Inspector
from tfsvi._network.signature import Signature
from tfsvi._utils import arguments
from tfsvi._utils.arguments import Array

_ROUND_ROWS = 2**16  # passes over a small table are shuffled together, up to this many rows


def read_data(
    inspector: Inspector,
    parts: tuple[Any, Any, Any],
    batching: Batching,
    *,
    like: Data | None = None,
    groups: Any = None,
    noise_stddev: Any = None,
) -> Data:
    """Checks (x, y, sample_weight) in any form that `fit` takes. Columns follow those of `like`."""
    (x, y, weights), names = parts, batching.names
    if isinstance(x, tf.distribute.DistributedDataset):
        raise TypeError(
            f"`{names[0]}` must not be distributed already. Received a {type(x).__name__}. Pass "
            "the whole data set, in global batches: each replica takes its own rows."
        )
    stream = stream_of(names[0].removesuffix("[0]"), x)
    for name, value in zip(names[1:], (y, weights), strict=True):
        if stream and value is not None:
            raise ValueError(
                f"`{name}` cannot be given beside a data set. Received a {type(value).__name__}. "
                "Put it in the batches: (x, y) or (x, y, sample_weight)."
            )
    noise_name = "validation_data[3]" if like else "noise_stddev"
    if stream and noise_stddev is not None:
        raise ValueError(f"`{noise_name}` cannot be given beside a data set. Pass arrays.")
    signature = inspector.signature_for(names[0], stream.example_inputs() if stream else x)
    if like:
        signature = dataclasses.replace(signature, columns=like.signature.columns)
    signature = signature.with_columns_of(names[0], *(stream.first if stream else parts)[:2])
    heads, has_metrics = inspector.heads(signature), batching.has_plain_metrics
    data: Data
    if stream:
        data = StreamData(signature, heads, batching, stream)
    else:
        batch = read_batch(signature, heads, x, y, weights, names, has_plain_metrics=has_metrics)
        batch = with_error_bars(signature, heads, batch, noise_name, noise_stddev)
        data = ArrayData(signature, heads, batching, batch)
    if like and like.has_error_bars != data.has_error_bars:
        raise ValueError(
            "`validation_data` must have a known noise just where `noise_stddev` gives one. Pass "
            "arrays (x, y, sample_weight or None, noise_stddev), with 0 for rows that have none."
        )
    if groups is not None:
        data.groups = read_groups(groups)
        if not stream:  # whose length may not be known yet
            data.check_groups()
    return data


class ArrayData(Data):
    """Rows that are all in memory."""

    def __init__(
        self, signature: Signature, heads: list[Head], batching: Batching, batch: Batch
    ) -> None:
        super().__init__(signature, heads, batching)
        self._unweighted, self.first = batch, self.weighted_by_class(batch)
        self.batch_size = int(batching.batch_size or 32)
        self.steps = batching.steps or math.ceil(self.size / self.batch_size)
        self._round = functools.lru_cache(1)(self._order)  # which many short epochs share

    @property
    def size(self) -> int:
        return self.first.size

    def split(self, fraction: Any, validation: Batching) -> list[Data]:
        """The first rows, and the last `fraction` of them for validation, as in Keras."""
        fraction = arguments.number("validation_split", fraction, minimum=0)
        if not 0 < (kept := math.floor(self.size * (1 - fraction))) < self.size:
            raise ValueError(
                f"`validation_split` of {fraction} leaves no rows on one side of the {self.size} "
                "that arrived. Pass a fraction between 0 and 1, or more rows."
            )
        return [self._part(slice(kept), self.batching), self._part(slice(kept, None), validation)]

    def preview(self) -> Iterator[Batch]:
        yield self.first

    def chunks(self, rows: int | None = None, *, uses_up: bool = False) -> Iterator[Batch]:
        yield self.first.map(lambda each: each[:rows])

    def identified(self, rows: int | None = None, *, uses_up: bool = False) -> Iterator[Chunk]:
        ids = self._first_ids[:rows]
        yield Chunk(next(self.chunks(rows)), ids, np.arange(len(ids)))

    def training_blocks(
        self, seed: int, step: int, done: int, sizer: BlockSizer
    ) -> Iterator[Block]:
        if self.batching.steps is None:
            order = self._order(1, seed, step)
        else:
            order = self._stretch(seed, step * self.batch_size, self.batching.steps)
        order = order[done * self.batch_size :]
        return blocks_by_index(self.first.flat(), order, self.batch_size, sizer)

    def evaluation_blocks(self, sizer: BlockSizer) -> Iterator[Block]:
        order = np.arange(self.size)[: (self.steps or 0) * self.batch_size]
        return blocks_by_index(self.first.flat(), order, self.batch_size, sizer)

    def _part(self, rows: slice, batching: Batching) -> Data:
        batch = self._unweighted.map(lambda each: each[rows])
        part = ArrayData(self.signature, self.heads, batching, batch)
        part.groups = None if self.groups is None else self.groups[rows]
        return part

    def _stretch(self, seed: int, start: int, steps: int) -> Array:
        """The rows of these steps, from row `start` of an endless series of passes."""
        passes = math.ceil(_ROUND_ROWS / self.size)
        first, start = divmod(start, passes * self.size)
        stop = start + steps * self.batch_size
        numbers = range(first, first + math.ceil(stop / (passes * self.size)))
        rounds = [self._round(passes, seed, number, 1) for number in numbers]
        return (rounds[0] if len(rounds) == 1 else np.concatenate(rounds))[start:stop]

    def _order(self, passes: int, *seed: int) -> Array:
        order = np.arange(self.size)[None].repeat(passes, axis=0)
        if self.batching.shuffle:
            np.random.default_rng(seed).permuted(order, axis=1, out=order)
        return order.ravel()


class StreamData(Data):
    """Rows that arrive in batches, and are checked as they come."""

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
        self.is_finite = stream.steps is not None
        self._count: int | None = None  # N, once it is known
        self._batches = stream.steps  # in one pass
        self._unending: StackReader | None = None  # with `steps_per_epoch`
        self._by_identity: tuple[Array, Array] | None = None  # sorted identities, and their groups
        (self.first,) = self._batches_of([Bundle(stream.first)])
        self.batch_size = self.first.size

    def training_blocks(
        self, seed: int, step: int, done: int, sizer: BlockSizer
    ) -> Iterator[Block]:
        if self.batching.steps is None:
            stacks = StackReader(self._pass([seed, step])).after(done)
        else:
            self._unending = self._unending or StackReader(self._passes(seed, step + done))
            stacks = self._unending.take(self.batching.steps - done)
        return blocks_of_stacks(stacks, self.first.flat(), sizer)

    def evaluation_blocks(self, sizer: BlockSizer) -> Iterator[Block]:
        stacks = StackReader(self._stacks_of(self._stream.epoch())).take(self.batching.steps)
        return blocks_of_stacks(stacks, self.first.flat(), sizer)

    def preview(self) -> Iterator[Batch]:
        return self._batches_of(self._stream.preview())

    def chunks(self, rows: int | None = None, *, uses_up: bool = False) -> Iterator[Batch]:
        left, stream = rows or self.size, self._stream
        bundles = stream.epoch() if uses_up and stream.is_generator else stream.preview()
        for stack in self._stacks_of(bundles):
            count = math.prod(stack[0].shape[:2])
            flat = [each.reshape(count, *each.shape[2:])[:left] for each in stack]
            yield Batch.from_flat(self.signature, flat)
            if (left := left - count) <= 0:
                return

    @property
    def size(self) -> int:
        return self._counted_rows if self.is_finite or self._count is None else self._count

    def count(self, given: int | None) -> int:
        """Reads the stream once, unless told its size, which also checks every row."""
        self._count = given or self._counted_rows
        return self._count

    def reach(self) -> int:
        return sum(batch.size for batch in itertools.islice(self.preview(), self.steps))

    def read_ahead(self) -> None:
        self._stream.keep(self.batching.steps or math.inf)

    @functools.cached_property
    def keeps_order(self) -> bool:
        return not self.is_repeatable or np.array_equal(self._read_ids(), self._read_ids())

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
        ids = self._read_ids()
        order = np.argsort(ids, stable=True)
        self._by_identity = ids[order], self.groups[order]

    def groups_of(self, ids: Array, numbers: Array) -> Array | None:
        by_place = super().groups_of(ids, numbers)
        if by_place is None or self._by_identity is None:
            return by_place
        known, groups = self._by_identity
        first, stop = (np.searchsorted(known, ids, side) for side in ("left", "right"))
        return np.where(stop - first == 1, groups.take(first, mode="clip"), by_place)

    def _read_ids(self) -> Array:
        return np.concatenate([chunk.ids for chunk in self.identified()])

    @functools.cached_property
    def _counted_rows(self) -> int:
        stream, steps = self._stream, self.batching.steps
        if not (stream.is_endless or stream.is_generator):
            # A data set of unknown size that comes with `steps_per_epoch` may never end.
            limit = max(10 * steps, 1000) if stream.steps is None and steps else None
            stacks = StackReader(self._stacks_of(stream.preview())).take(limit)
            sizes = [len(batch) for stack in stacks for batch in stack[0]]
            if len(sizes) != limit:
                self._batches, self.steps = len(sizes), steps or len(sizes)
                return sum(sizes)
        raise ValueError(
            f"The rows of `{stream.name}` cannot be counted, because it is endless or a generator, "
            "and the posterior depends on their number. Pass `num_examples=N`, for N distinct "
            "training rows."
        )

    def _pass(self, seed: list[int]) -> Iterator[Stack]:
        return self._stacks_of(self._stream.epoch(seed if self.batching.shuffle else None))

    def _passes(self, seed: int, step: int) -> Iterator[Stack]:
        """Endless passes, from the batch that `step` has reached if they have a known length."""
        first, skipped = divmod(step, self._batches) if self._batches else (0, 0)
        for number in itertools.count(first):
            stacks = self._pass([seed, number, 1])
            if (stack := next(stacks, None)) is None:
                return
            yield from StackReader(itertools.chain([stack], stacks)).after(skipped)
            skipped = 0

    def _batches_of(self, bundles: Iterable[Bundle]) -> Iterator[Batch]:
        """Until they have N rows."""
        rows = 0
        for stack in self._stacks_of(bundles):
            for arrays in zip(*stack, strict=True):
                yield Batch.from_flat(self.signature, list(arrays))
                rows += len(arrays[0])
                if rows >= (self._count or math.inf):
                    return

    def _stacks_of(self, bundles: Iterable[Bundle]) -> Iterator[Stack]:
        index = 0
        for bundle in bundles:
            try:
                for stack in self._checked_stacks(bundle):
                    yield stack
                    index += len(stack[0])
            except ValueError as error:
                raise ValueError(
                    f"In batch {index} of `{self._stream.name}`, which must yield batches of "
                    f"(x, y) or (x, y, sample_weight): {error}"
                ) from None

    def _checked_stacks(self, bundle: Bundle) -> Iterator[Stack]:
        """Checks all its rows at once. If one is wrong, it goes batch by batch to find which."""
        if bundle.sizes:
            with contextlib.suppress(ValueError):
                return bundle.stacks(self._checked(bundle.parts))
        return ([array[None] for array in self._checked(each)] for each in bundle.batches())

    def _checked(self, parts: Parts) -> list[Array]:
        has_metrics = self.batching.has_plain_metrics
        batch = read_batch(self.signature, self.heads, *parts, has_plain_metrics=has_metrics)
        batch = self.weighted_by_class(batch)
        return (self.mask(batch, identities(batch.inputs)) if self.mask else batch).flat()
