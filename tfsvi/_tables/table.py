"""What an estimator learns about its table before it trains: how each column becomes features."""

import contextlib
import dataclasses
import itertools
import re
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.stats
import tensorflow as tf

from tfsvi._columns import raw
from tfsvi._columns.kinds import MISSING_LEVEL, Category, Column, Date, Number, features_of
from tfsvi._tables.effects import level_effects, unexplained
from tfsvi._tables.rows import Rows
from tfsvi._utils.arguments import Array

_SKEWED = 2.0
_MOST_INDICATORS, _COMMON = 32, 16  # with more levels than the first, that many get one
_PERIODS = {1.0: 3, 7.0: 3, 365.2425: 2}  # in days, with their harmonics
_LEAST_SURPRISE = 0.2
_STRAY = 0.1  # of a column's distinct values, below which they look like mistakes
_NUMBER = r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?"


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


def fitted(outline: Table, rows: Rows, as_numbers: Callable[[Array], Array]) -> tuple[Table, Rows]:
    """The whole table, and the evened rows to train on, with their features.

    In those, no row's level has an effect that its own target went into. `as_numbers` turns targets
    into the columns that effects are about.
    """
    typical = rows.evened()
    columns = list(map(_completed, outline.columns, typical.x.T))
    if (table := outline._replace(columns=columns)).is_plain:
        return table, typical
    rows, many = rows.shuffled(), []  # and not yet split, since a copy would leak the target
    for at, (old, new) in enumerate(zip(outline.columns, columns, strict=True)):
        if isinstance(old, Category) and isinstance(new, Category):
            codes = {level: code for code, level in enumerate(new.levels)}
            rows.x[:, at] = np.array([codes[each] for each in old.levels])[
                rows.x[:, at].astype(int)
            ]
            many += [at] * (new.common < len(new.levels))
    residuals = unexplained(table.features(rows.x), as_numbers(rows.y)) if many else rows.y
    unseen = {}
    for at in many:
        effects, unseen[at], spread = level_effects(rows.x[:, at].astype(int), residuals)
        # Where most rows have a level of their own, a new one is no surprise.
        repeats = 1 - len(effects) / (len(residuals) + 1)
        changes: Any = {
            "effects": effects.tolist(),
            "surprise": max(spread, _LEAST_SURPRISE * repeats),
        }
        columns[at] = dataclasses.replace(columns[at], **changes)
    features, ends = table.features(rows.x), [span.stop for span in table.spans]
    for at, values in unseen.items():
        features[:, ends[at] - values.shape[1] : ends[at]] = values
    return table, rows._replace(x=features).evened()


def _columns_of(x: Any) -> list[Any]:
    return (
        [x.iloc[:, at].infer_objects() for at in range(x.shape[1])]
        if is_frame(x)
        else list(np.transpose(x))
    )


def _outline(name: str, values: Any) -> Column:
    label, is_category = f"X[{name!r}]", values.dtype.name == "category"
    if values.dtype.kind == "M":  # zoneinfo and pytz name their zones; any other is kept as UTC
        zone = values.dt.tz
        return _date(
            name, values, zone and (getattr(zone, "key", getattr(zone, "zone", None)) or "UTC")
        )
    if values.dtype.kind in "biufcm" and not is_category:
        return Number(name)
    try:
        words = sorted(set(raw.text(values)))
    except TypeError as error:
        raise TypeError(
            f"`{label}` must hold a number, a string or a date in each row, but has an {error}. "
            "Give each part a column of its own."
        ) from None
    if is_category and values.cat.categories.dtype.kind in "biuf":
        levels = np.unique(np.nan_to_num(raw.numbers(label, values, float), nan=MISSING_LEVEL))
        is_exact = (np.float32(levels) == levels).all()
        return Category(name, tuple(levels.tolist() if is_exact else words))
    if not (is_category or any(re.fullmatch(r"0\d+", each) for each in words)):  # as a postcode
        with contextlib.suppress(ValueError):
            raw.numbers(label, values, np.float64)
            return Number(name)
    present = [each for each in words if each]
    for kind, pattern in {"dates": f"{raw.LOCAL_TIME}{raw.OFFSET}?", "numbers": _NUMBER}.items():
        others = [each for each in present if not re.fullmatch(pattern, each)]
        if kind == "dates" and present and not others:
            return _date(name, values, None if re.fullmatch(raw.LOCAL_TIME, words[-1]) else "UTC")
        if 0 < len(others) < _STRAY * len(present) and not is_category:
            warnings.warn(
                f"`{label}` holds {kind}, but also {others[0]!r}, so each value is taken as a "
                'category. Replace such values with NaN, or use `astype("category")`.',
                stacklevel=5,
            )
    return Category(name, tuple(words))


def _date(name: str, values: Any, zone: str | None) -> Date:
    days = Date(name, zone=zone).numbers(f"X[{name!r}]", values)
    known = days[~np.isnan(days)]
    return Date(name, origin=int(np.floor(np.median(known))) if len(known) else 0, zone=zone)


def _completed(column: Column, values: Array) -> Column:
    if isinstance(column, Category):
        counts = np.bincount(values.astype(int), minlength=len(column.levels))
        order = np.argsort(-counts, kind="stable")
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
