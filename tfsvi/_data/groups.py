"""Which rows belong together: those of a user's group, or neighbours in an order that matters."""

import hashlib
from collections.abc import Iterator, Mapping, Set
from typing import Any

import numpy as np

from tfsvi._data.batch import Batch
from tfsvi._data.identities import as_numbers, identities
from tfsvi._utils.arguments import Array

_PROBED_ROWS, _STRETCH, _PROBED_COLUMNS = 1024, 16, 32
_CLEAR = 5  # standard errors, which chance passes in one of 3 million columns


def read_groups(given: Any) -> Array:
    """A hash of each row's label, alike in every process and for any other rows."""
    is_ordered = not isinstance(given, str | bytes | Mapping | Set | Iterator)
    if is_ordered and hasattr(given, "__array__"):
        labels = np.asarray(given)
        labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
    elif is_ordered and hasattr(given, "__len__"):
        labels = np.fromiter(given, object)  # which leaves a tuple whole
    else:
        labels = np.array(None)
    if labels.ndim != 1:
        shape = f" of shape {labels.shape}" if labels.ndim else ""
        raise ValueError(
            f"`groups` must have one label for each row. Received a {type(given).__name__}{shape}. "
            "Pass a list, an array or a Series, with tuples if a label has several parts."
        )
    if labels.dtype.kind == "O":
        places: dict[Any, int] = {}
        try:
            codes = np.array([places.setdefault(each, len(places)) for each in labels], int)
        except TypeError as error:
            raise TypeError(
                f"`groups` must have hashable labels ({error}). Pass strings, numbers or tuples."
            ) from None
        distinct = list(places)
    else:
        values, codes = np.unique(labels, return_inverse=True)
        distinct = values.tolist()
    is_missing = np.array([*map(_is_missing, distinct)], bool)[codes]
    if np.ma.is_masked(given):
        is_missing |= given.mask.ravel()
    if is_missing.any():
        raise ValueError(
            f"`groups` has no label for {is_missing.sum():,} row(s), first for row "
            f"{is_missing.argmax()}. Give each such row a label of its own, or drop it."
        )
    return np.array([*map(_hash, distinct)], np.int64)[codes]


def require_one_each(groups: Array, rows: int) -> None:
    if len(groups) != rows:
        raise ValueError(
            f"`groups` has {len(groups):,} labels, but `x` has {rows:,} rows. Pass one label for "
            "each row, in the rows' order."
        )


def _is_missing(label: Any) -> bool:
    try:
        return label is None or bool(label != label)
    except TypeError:  # pandas' NA
        return True


def _hash(label: Any) -> int:
    digest = hashlib.blake2b(repr(_plain(label)).encode(), digest_size=7).digest()
    return int.from_bytes(digest)


def _plain(label: Any) -> Any:
    """Equal labels print alike, whatever held them."""
    if isinstance(label, tuple):
        return tuple(map(_plain, label))
    label = label.item() if isinstance(label, np.generic) else label
    return int(label) if isinstance(label, float) and label.is_integer() else label


class OrderProbe:
    """Tests whether neighbouring rows are more alike than chance, on stretches from all over."""

    def __init__(self, rows: int) -> None:
        self._period = max(rows * _STRETCH // _PROBED_ROWS, _STRETCH)
        self._parts: list[tuple[Array, ...]] = []

    def add(self, batch: Batch, found: Array, numbers: Array) -> None:
        """Takes rows with their identities, and their numbers in the data."""
        at = np.flatnonzero((numbers % self._period < _STRETCH) & batch.counts())
        if len(at):
            columns = _columns(batch.inputs, at), _columns(batch.targets, at)
            self._parts.append((*columns, found[at], numbers[at] // self._period))

    def is_informative(self) -> bool:
        """Whether any column's side of its median has a clear autocorrelation at lag 1.

        Rows that are sorted by a target are compared only with those that share it.
        """
        if len({(x.shape[1], y.shape[1]) for x, y, *_ in self._parts}) != 1:
            self._parts = [(x[:, :1], y[:, :1], *rest) for x, y, *rest in self._parts]
        if not self._parts:
            return False
        x, y, found, stretches = map(np.concatenate, zip(*self._parts, strict=True))
        is_new = np.r_[True, found[1:] != found[:-1]]  # copies go together in any case
        values, y, stretches = np.hstack([x, y])[is_new], y[is_new], stretches[is_new]
        is_first = np.r_[True, _changes_if_sorted(y)]
        starts, strata = np.flatnonzero(is_first), np.cumsum(is_first) - 1
        median = np.sort(values, axis=0)[len(values) // 2]
        sides = (values > median).astype(np.float32) - (values < median)
        sides -= (np.add.reduceat(sides, starts) / np.bincount(strata)[:, None])[strata]
        are_neighbours = ~is_first[1:] & ((np.diff(stretches) == 0) | (self._period == _STRETCH))
        products = (sides[1:] * sides[:-1])[are_neighbours]
        # Less the mean of all pairs, which the gaps between stretches can leave above 0.
        products -= np.square(sides[1:][are_neighbours].sum(axis=0) / max(len(products), 1))
        return bool((products.sum(axis=0) > _CLEAR * np.linalg.norm(products, axis=0)).any())


def _columns(arrays: Any, at: Array) -> Array:
    """A few values of each of these rows, from all over it."""
    parts = []
    for array in arrays:
        if width := array[:1].size:
            places = np.arange(0, width, -(-width * len(arrays) // _PROBED_COLUMNS))
            index = np.unravel_index(places, array.shape[1:]) if array.ndim > 1 else ()
            parts.append(as_numbers(array[at[:, None], *index]))
    return np.hstack(parts)


def _changes_if_sorted(y: Array) -> Array:
    """Where the target that the rows are sorted by changes. Classes may come in any order."""
    changes = y[1:] != y[:-1]
    firsts = y[np.r_[True, changes.any(axis=1)]]
    if 2 * len(firsts) < len(y) and len(np.unique(identities([firsts]))) == len(firsts) > 1:
        return changes.any(axis=1)
    is_sorted = (y[1:] >= y[:-1]).all(axis=0) | (y[1:] <= y[:-1]).all(axis=0)
    return changes[:, is_sorted].any(axis=1)
