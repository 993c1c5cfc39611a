"""Small parts of the data, in memory: an even sample, and the rows that training leaves out."""

import collections
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfsvi._network.batch import Batch
from tfsvi._training.data.identities import identities
from tfsvi._training.data.sources import Data
from tfsvi._utils.arguments import Array
from tfsvi._utils.streams import joined

_MOST_ROWS, _FEWEST_ROWS, _MOST_BYTES = 512, 32, 2**26
MOST_COPIES = 3  # of a held-out input; a common one may be a category, which must be learned
_MOST_OF_A_CLASS = 1 / 3

Subset = Sequence[Batch]  # one for each shape of row


def size_of(subset: Subset) -> int:
    return sum(batch.size for batch in subset)


def most_rows(data: Data) -> int:
    """How many a subset may have."""
    row_bytes = sum(each[:1].nbytes for each in data.first.flat())
    return int(np.clip(_MOST_BYTES // row_bytes, _FEWEST_ROWS, _MOST_ROWS))


def even_sample(data: Data, most: int, total: int) -> Subset:
    """Up to `most` rows of weight above 0, spread over the first `total`."""
    places = np.linspace(0, total - 1, min(most, total)).round()
    return _gathered(data.preview(), lambda _, numbers: np.isin(numbers, places), stop=total)


def rows_with(data: Data, chosen: Array) -> Subset:
    """The rows whose identities are among `chosen`."""
    return _gathered(data.preview(), lambda batch, _: np.isin(identities(batch.inputs), chosen))


def choose_held_out(data: Data, batches: Iterable[Batch] | None = None) -> Array:
    """The identities of a fifth of a few rows, and of a falling share of more.

    The lowest are taken, so the choice does not depend on the rows' order, and a row that was
    trained on is not held out when others join it. Rows with equal inputs go together. `batches`
    stand in for those of a generator.
    """
    by_class = data.heads[0].classifies and set(data.heads[0].target_shape()[1:]) <= {1}
    parts = []
    for batch in batches or data.preview():
        labels = batch.targets[0].reshape(batch.size, -1)
        if labels.dtype.kind == "f":
            labels = np.round(labels) if labels.shape[1] == 1 else labels.argmax(axis=1)
        labels = labels.ravel().astype(int) if by_class else np.zeros(batch.size, int)
        parts.append(np.stack([identities(batch.inputs), labels])[:, batch.counts()])
    found, labels = np.concatenate(parts, axis=1)
    room = min(len(found) // 5, round(1.4 * len(found) ** (2 / 3)), most_rows(data))
    spare = np.bincount(labels) * _MOST_OF_A_CLASS
    distinct, firsts, copies = np.unique(found, return_index=True, return_counts=True)
    chosen = []
    for at in np.flatnonzero(copies <= MOST_COPIES):
        if room <= 0:
            break
        if spare[label := labels[firsts[at]]] >= copies[at]:
            chosen.append(distinct[at])
            spare[label] -= copies[at]
            room -= copies[at]
    return np.array(chosen, np.int64)


def joined_by_shape(parts: Iterable[Any]) -> list[Any]:
    """Joins those structures of arrays whose rows have the same shapes."""
    groups = collections.defaultdict(list)
    for part in parts:
        groups[tuple(each.shape[1:] for each in tf.nest.flatten(part))].append(part)
    return list(map(joined, groups.values()))


def _gathered(
    batches: Iterable[Batch], is_wanted: Callable[[Batch, Array], Array], stop: float = math.inf
) -> Subset:
    """`is_wanted` takes a batch, and its rows' numbers."""
    parts, start = [], 0
    for batch in batches:
        numbers = start + np.arange(batch.size)
        if (keeps := is_wanted(batch, numbers) & batch.counts()).any():
            parts.append(batch.map(operator.itemgetter(keeps)))
        if (start := start + len(numbers)) >= stop:
            break
    return joined_by_shape(parts)
