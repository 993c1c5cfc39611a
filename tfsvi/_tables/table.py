"""What an estimator learns about its table before it trains: how each column becomes features."""

import dataclasses
import re
from typing import Any, NamedTuple

import numpy as np
import scipy.stats
import tensorflow as tf

from tfsvi._columns import raw
from tfsvi._columns.kinds import MISSING_LEVEL, Category, Column, Date, Number, features_of
from tfsvi._tables.effects import level_effects, unexplained
from tfsvi._utils.arguments import Array

_SKEWED = 2.0
_MOST_INDICATORS, _COMMON = 32, 16  # with more levels than the first, that many get one
_PERIODS = {1.0: 3, 7.0: 3, 365.2425: 2}  # in days, with their harmonics
_LEAST_SURPRISE = 0.2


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

    def numbers(self, x: Any) -> Array:
        """Each value of a DataFrame or a matrix as one number."""
        pairs = zip(self.columns, _columns_of(x), strict=True)
        return np.column_stack(
            [each.numbers(f"X[{each.name!r}]", values) for each, values in pairs]
        )

    def features(self, numbers: Array) -> Array:
        parts = [tf.constant(each[:, None]) for each in numbers.T]
        return features_of(self.columns, parts).numpy()


def is_frame(x: Any) -> bool:
    return hasattr(x, "iloc") and hasattr(x, "columns")


def outline(x: Any) -> Table:
    """The columns' kinds and levels, which is enough for `numbers`."""
    names = (
        [str(each) for each in x.columns] if is_frame(x) else [f"x{i}" for i in range(x.shape[1])]
    )
    pairs = zip(names, _columns_of(x), strict=True)
    columns = [_outline(*pair) if is_frame(x) else Number(pair[0]) for pair in pairs]
    is_by_name = is_frame(x) and (any(each.is_text for each in columns) or x.isna().any(axis=None))
    if is_by_name and len(set(names)) < len(names):
        raise ValueError(f"`X` has columns with the same name, among {names}. Rename them.")
    return Table(columns, bool(is_by_name))


def fitted(table: Table, numbers: Array, targets: Array) -> tuple[Table, Array]:
    """The whole table, and the features to train on.

    In those, no row's level has an effect that its own target went into.
    """
    numbers = numbers.copy()
    columns = [
        _completed(column, values) for column, values in zip(table.columns, numbers.T, strict=True)
    ]
    if (table := table._replace(columns=columns)).is_plain:
        return table, numbers
    many = [
        i for i, x in enumerate(columns) if isinstance(x, Category) and x.common < len(x.levels)
    ]
    residuals = unexplained(table.features(numbers), targets) if many else targets
    unseen = {}
    for at in many:
        effects, unseen[at], share = level_effects(numbers[:, at].astype(int), residuals)
        changes: Any = {"effects": effects.tolist(), "surprise": max(share, _LEAST_SURPRISE)}
        columns[at] = dataclasses.replace(columns[at], **changes)
    features, ends = table.features(numbers), np.cumsum([len(x.indicators) for x in columns])
    for at, values in unseen.items():
        features[:, ends[at] - values.shape[1] : ends[at]] = values
    return table, features


def _columns_of(x: Any) -> list[Any]:
    return [x.iloc[:, at] for at in range(x.shape[1])] if is_frame(x) else list(np.transpose(x))


def _outline(name: str, values: Any) -> Column:
    label, is_category = f"X[{name!r}]", values.dtype.name == "category"
    if values.dtype.kind == "M":
        return _date(name, values, values.dt.tz and str(values.dt.tz))
    if values.dtype.kind in "biufcm" and not is_category:
        return Number(name)
    try:
        numbers = raw.numbers(label, values, np.float64)
        if not is_category:
            return Number(name)
        levels = np.unique(np.nan_to_num(numbers, nan=MISSING_LEVEL))
        if (np.float32(levels) == levels).all() and values.cat.categories.dtype.kind in "biuf":
            return Category(name, tuple(levels.tolist()))
    except ValueError:
        pass
    try:
        words = sorted(set(raw.text(values)))
    except TypeError as error:
        raise TypeError(
            f"`{label}` must hold a number, a string or a date in each row, but has an {error}. "
            "Give each part a column of its own."
        ) from None
    if all(re.fullmatch(f"({raw.LOCAL_TIME}{raw.OFFSET}?)?", each) for each in words) and any(
        words
    ):
        is_local = re.fullmatch(raw.LOCAL_TIME, words[-1])
        return _date(name, values, None if is_local else "UTC")
    return Category(name, tuple(words))


def _date(name: str, values: Any, zone: str | None) -> Date:
    days = Date(name, zone=zone).numbers(f"X[{name!r}]", values)
    known = days[~np.isnan(days)]
    return Date(name, origin=int(np.floor(np.median(known))) if len(known) else 0, zone=zone)


def _completed(column: Column, values: Array) -> Column:
    """A category's levels go in order of their frequency, and so `values` change to match."""
    if isinstance(column, Category):
        counts = np.bincount(values.astype(int), minlength=len(column.levels))
        order = np.argsort(-counts, kind="stable")
        values[:] = np.argsort(order)[values.astype(int)]
        common = len(order) if len(order) <= _MOST_INDICATORS else _COMMON
        return Category(column.name, tuple(column.levels[at] for at in order), common)
    known = values[~np.isnan(values)]
    if not len(known):
        return dataclasses.replace(column, has_holes=True)
    column = dataclasses.replace(
        column, fill=float(np.median(known)), has_holes=len(known) < len(values)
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
    end = np.quantile(values, 0.01 if skew > 0 else 0.99)
    distances = np.abs(values - end)
    return float(end), float(np.quantile(distances[distances > 0], 0.25))
