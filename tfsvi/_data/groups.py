"""Reads the `groups` of `fit`: a label for each row, such as its patient."""

import hashlib
from collections.abc import Iterator, Mapping, Set
from typing import Any

import numpy as np

from tfsvi._utils.arguments import Array


def read_groups(given: Any) -> Array:
    """A hash of each row's label, alike in every process and for any other rows."""
    labels = _one_for_each_row(given)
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
    is_missing = np.array([*map(is_empty, distinct)], bool)[codes]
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


def _one_for_each_row(given: Any) -> Array:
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
    return labels


def is_empty(label: Any) -> bool:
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
