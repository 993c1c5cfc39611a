"""What training, evaluation and refining can ask of their rows, wherever those come from."""

import abc
import copy
import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Self

import keras
import numpy as np

from tfsvi._data.batch import Batch, Chunk, Names, knows_classes, numbered
from tfsvi._data.blocks import Block, BlockSizer
from tfsvi._data.groups import require_one_each
from tfsvi._data.identities import identities
from tfsvi._heads import Head
from tfsvi._network.signature import Signature
from tfsvi._utils import arguments
from tfsvi._utils.arguments import Array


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
    """Checked batches, in the shapes that `signature` and `heads` take.

    The compiled loop reads blocks. Everything else previews the rows, which uses none up.
    """

    first: Batch  # of a stream, or all the rows of arrays
    batch_size: int
    steps: int | None  # in an epoch, if that is known
    is_finite = True  # as far as is known
    is_repeatable = True  # which a generator is not
    groups: Array | None = None  # a hash of each row's label
    mask: Callable[[Batch, Array], Batch] | None = None  # takes the rows' identities too

    def __init__(self, signature: Signature, heads: list[Head], batching: Batching) -> None:
        self.signature, self.heads, self.batching = signature, heads, batching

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

    @abc.abstractmethod
    def preview(self) -> Iterator[Batch]:
        """The rows, batch by batch. Of a generator, only the first few batches."""

    @abc.abstractmethod
    def chunks(self, rows: int | None = None, *, uses_up: bool = False) -> Iterator[Batch]:
        """The first rows of `preview` in few large batches. `uses_up` reads a generator on."""

    def identified(self, rows: int | None = None, *, uses_up: bool = False) -> Iterator[Chunk]:
        """`chunks`, with their identities and numbers."""
        start = 0
        for batch in self.chunks(rows, uses_up=uses_up):
            yield Chunk(batch, identities(batch.inputs), start + np.arange(batch.size))
            start += batch.size

    @property
    @abc.abstractmethod
    def size(self) -> int:
        """The rows in one pass, or the N that `count` was given if they cannot be counted."""

    def count(self, given: int | None) -> int:
        """N, the number of rows, unless it is given."""
        return given or self.size

    def reach(self) -> int:
        """The rows that can be previewed, of those that an evaluation reads."""
        return self.size

    def read_ahead(self) -> None:  # noqa: B027 (only a stream has anything to do)
        """Lets the preview of a generator reach as far as its first epoch, and no further."""

    @property
    def keeps_order(self) -> bool:
        """Whether every pass gives the same rows in the same order, as far as is known."""
        return True

    @property
    def has_error_bars(self) -> list[bool]:
        """For each head."""
        return [x.has_error_bars(y) for x, y in zip(self.heads, self.first.targets, strict=True)]

    def check_groups(self) -> None:
        if self.groups is not None:
            require_one_each(self.groups, self.size)

    def groups_of(self, ids: Array, numbers: Array) -> Array | None:
        """Those of the rows with these identities and numbers, if there are two groups or more."""
        self.check_groups()
        return self.groups[numbers] if self.groups is not None and np.ptp(self.groups) else None

    def limited(self) -> Self:
        """Cuts an epoch to Keras' `max_steps_per_epoch`, which is for trying a script out."""
        if (most := keras.config.max_steps_per_epoch()) and most < (self.steps or math.inf):
            message = f"`keras.config.max_steps_per_epoch` limits the steps to {most}."
            warnings.warn(message, stacklevel=3)
            self.batching, self.steps = dataclasses.replace(self.batching, steps=most), most
        return self

    def without(self, mask: Callable[[Batch, Array], Batch]) -> Self:
        """A copy that keeps the mask's rows from training."""
        other = copy.copy(self)
        other.mask, other.first = mask, mask(self.first, self._first_ids)
        return other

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

    @functools.cached_property
    def _first_ids(self) -> Array:
        return identities(self.first.inputs)
