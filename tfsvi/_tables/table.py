"""What an estimator learns about its table before it trains: how each column becomes features."""

import dataclasses
import itertools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.stats
import tensorflow as tf

from tfsvi._tables import raw
from tfsvi._tables.effects import level_effects, unexplained
from tfsvi._tables.kinds import (
    MISSING_LEVEL,
    SURPRISE,
    Category,
    Column,
    Date,
    Number,
    features_of,
)
from tfsvi._tables.outlining import MOST_INDICATORS, column_of
from tfsvi._tables.rows import Rows
from tfsvi._utils.anonymity import FEWEST_ROWS, rounded_quantile
from tfsvi._utils.arguments import Array

_SKEWED = 2.0
_COMMON = 16  # levels that get an indicator, where there are too many for all to
_PERIODS = {1.0: 3, 7.0: 3, 365.2425: 2}  # in days, with their harmonics
_LEAST_SURPRISE = 0.2
_MANY_RARE = 0.02  # of the rows


class Table(NamedTuple):
    columns: list[Column]
    is_by_name: bool  # or else the network takes one matrix

    @property
    def is_plain(self) -> bool:
        """Whether the columns are the features."""
        return all(type(x) is Number and not (x.has_holes or x.knee) for x in self.columns)

    @property
    def indicators(self) -> Array:
        return np.array([*(x for column in self.columns for x in column.indicators), True])

    @property
    def long_tails(self) -> Array:
        """Which features are a skewed column as it came."""
        return np.array(
            [
                *(
                    at == 0 and bool(getattr(x, "knee", None))
                    for x in self.columns
                    for at in range(len(x.indicators))
                ),
                False,
            ]
        )

    @property
    def spans(self) -> list[slice]:
        """Each column's places among the features."""
        ends = itertools.accumulate((len(each.indicators) for each in self.columns), initial=0)
        return [slice(*each) for each in itertools.pairwise(ends)]

    @property
    def measures(self) -> list[int]:
        """Each number's or date's place among the features, or that of its inverse sinh."""
        pairs = zip(self.spans, self.columns, strict=True)
        return [span.start + bool(each.knee) for span, each in pairs if isinstance(each, Number)]

    def features(self, numbers: Array) -> Array:
        parts = [tf.constant(each[:, None]) for each in numbers.T]
        return features_of(self.columns, parts).numpy()


def outline(x: Any) -> Table:
    """The columns' kinds and all their levels, which is enough for `numbers_of`."""
    if not raw.is_frame(x):
        return Table([Number(f"x{at}") for at in range(x.shape[1])], is_by_name=False)
    names = [str(each) for each in x.columns]
    columns = list(map(column_of, names, raw.columns_of(x)))
    is_raw = any(each.is_text or getattr(each, "has_holes", False) for each in columns)
    is_by_name = bool(is_raw or x.isna().any(axis=None))
    if is_by_name and len(set(names)) < len(names):
        raise ValueError(f"`X` has columns with the same name, among {names}. Rename them.")
    return Table(columns, is_by_name)


def fitted(outline: Table, rows: Rows, as_numbers: Callable[[Array], Array]) -> tuple[Table, Rows]:
    """The whole table, and the evened rows to train on, with their features.

    In those, no row's level has an effect that its own target went into, and a level that is too
    rare to store is an unseen one. `as_numbers` turns targets into the columns that effects are
    about.
    """
    typical = rows.evened()
    pairs = zip(outline.columns, typical.distinct().x.T, strict=True)
    columns = [_completed(x, values) if isinstance(x, Number) else x for x, values in pairs]
    if (table := outline._replace(columns=columns)).is_plain:
        return table, typical
    rows, many = rows.shuffled(), []  # and not yet split, since a copy would leak the target
    for at, column in enumerate(outline.columns):
        if isinstance(column, Category):
            codes = rows.x[:, at].astype(int)
            columns[at], rows.x[:, at] = _with_shared_levels(column, codes, rows.weights)
            if len(column.levels) > MOST_INDICATORS:
                many.append(at)
    residuals = unexplained(table.features(rows.x), as_numbers(rows.y)) if many else rows.y
    unseen = {}
    for at in many:
        stored: Any = columns[at]
        codes, count = rows.x[:, at].astype(int), len(stored.levels)
        effects, by_row, spread = level_effects(codes, residuals)
        changes: Any = {"surprise": stored.surprise and max(spread, _LEAST_SURPRISE)}
        if count > stored.common:
            changes["effects"] = effects[: 1 + count].tolist()
            unseen[at] = np.where(codes[:, None] < count, by_row, effects[0])
        columns[at] = dataclasses.replace(stored, **changes)
    features, ends = table.features(rows.x), [span.stop for span in table.spans]
    features[:, -1] = 0  # the surprise, whose weights are to keep their prior
    for at, values in unseen.items():
        features[:, ends[at] - values.shape[1] : ends[at]] = values
    return table, rows._replace(x=features).evened()


def _with_shared_levels(column: Category, codes: Array, weights: Array) -> tuple[Category, Array]:
    """With the levels that enough rows share, and the rows' new codes. Other levels' follow those.

    Where many rows have those, training learns what such a level means, so it is no surprise.
    """
    missing = "" if column.is_text else MISSING_LEVEL
    levels = list(dict.fromkeys([*column.levels, missing]))
    counts, totals = (np.bincount(codes, each, len(levels)) for each in (None, weights))
    is_stored = counts >= FEWEST_ROWS
    is_stored[levels.index(missing)] |= not is_stored.any()  # since a category needs a level
    order = np.lexsort([-totals, ~is_stored])
    stored = tuple(levels[at] for at in order[: is_stored.sum()])
    is_no_name = (totals >= FEWEST_ROWS) | (len(column.levels) <= MOST_INDICATORS)
    if totals[is_no_name & ~is_stored].sum() > totals.sum() / 2:
        warnings.warn(
            f"`X[{column.name!r}]` tells little, since most of its levels are in under "
            f"{FEWEST_ROWS} rows, whatever their weights, and so are not stored. Merge levels, or "
            "pass a row for each case.",
            stacklevel=5,
        )
    common = len(stored) if len(stored) <= MOST_INDICATORS else _COMMON
    is_learned = counts[~is_stored].sum() >= max(FEWEST_ROWS, _MANY_RARE * len(codes))
    surprise = 0.0 if is_learned else SURPRISE
    return Category(column.name, stored, common, surprise=surprise), np.argsort(order)[codes]


def _completed(column: Number, values: Array) -> Number:
    known = values[~np.isnan(values)]
    if not len(known):
        return dataclasses.replace(column, has_holes=True)
    column = dataclasses.replace(
        column, fill=rounded_quantile(known, 0.5), has_holes=len(known) < len(values)
    )
    if isinstance(column, Date):
        return dataclasses.replace(column, periods=_periods(known))
    return dataclasses.replace(column, knee=_knee(known))


def _periods(days: Array) -> tuple[float, ...]:
    """Those that the dates cover more than once, and at more than one phase."""
    return tuple(
        period / harmonic
        for period, harmonics in _PERIODS.items()
        if np.ptp(days) > 1.5 * period and np.ptp(days % period) > 1e-6
        for harmonic in range(1, harmonics + 1)
    )


def _knee(values: Array) -> tuple[float, float] | None:
    """For a skewed column, its short end and a typical distance from there."""
    if len(np.unique(values)) < 8:
        return None
    skew = scipy.stats.skew((values - np.median(values)) / np.ptp(values))
    if not abs(skew) > _SKEWED:
        return None
    end = rounded_quantile(values, 0.01 if skew > 0 else 0.99)
    distances = np.abs(values - end)
    return end, rounded_quantile(distances[distances > 0], 0.25)
