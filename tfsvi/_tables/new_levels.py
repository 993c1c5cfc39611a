"""Lets `update` tell a category's new levels apart, from one another and from unseen ones."""

import collections
import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfsvi._tables.encoding import Encoding
from tfsvi._tables.kinds import MISSING_LEVEL, Category
from tfsvi._tables.levels import folded, trimmed
from tfsvi._utils.anonymity import FEWEST_ROWS
from tfsvi._utils.arguments import Array


def with_new_levels(encoding: Encoding, parts: Sequence[Any]) -> tuple[Encoding, Array]:
    """With those that enough rows of these columns share, and which rows can be learned from.

    The others have a level that is too rare to store, so they would speak for every unseen one.
    """
    columns, is_usable = [], np.ones(len(parts[0]), bool)
    for column, values in zip(encoding.columns, parts, strict=True):
        if isinstance(column, Category):
            name = f"X[{column.name!r}]"
            new = _shared(column.read(name, values)[column.numbers(name, values) < 0])
            levels, added = (*column.levels, *new), column.added + len(new)
            column = dataclasses.replace(column, levels=levels, added=added)
            if column.surprise and (is_rare := column.numbers(name, values) < 0).any():
                is_usable &= ~is_rare
                warnings.warn(
                    f"`update` leaves out {is_rare.sum():,} row(s), whose level of `{name}` is new "
                    f"and in under {FEWEST_ROWS} of them. Pass them again with more of their "
                    "level, or call `fit` on all the rows.",
                    stacklevel=5,
                )
        columns.append(column)
    return dataclasses.replace(encoding, columns=columns), is_usable


def _shared(values: Array) -> list[Any]:
    """Each in its commonest spelling."""
    spellings = collections.defaultdict[Any, list[Any]](list)
    if values.dtype.kind == "f":
        for each in np.nan_to_num(values, nan=MISSING_LEVEL).tolist():
            spellings[each].append(each)
    else:
        for each in values:
            spellings[folded(each)].append(trimmed(each))
    counts = (collections.Counter(x) for x in spellings.values() if len(x) >= FEWEST_ROWS)
    return [each.most_common(1)[0][0] for each in counts]
