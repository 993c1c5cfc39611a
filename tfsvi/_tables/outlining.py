"""Which kind each of a table's columns is, and how its text is to be read."""

import collections
from typing import Any

import numpy as np

from tfsvi._tables import levels, raw, spelling
from tfsvi._tables.kinds import MISSING_LEVEL, Category, Column, Date, Number
from tfsvi._utils.anonymity import FEWEST_ROWS, rounded_quantile

MOST_INDICATORS = 32  # so many levels lose nothing as a category


def outline(x: Any) -> list[Column]:
    """The columns of a table or a matrix, with their kinds and all their levels."""
    if not raw.is_frame(x):
        return [Number(f"x{at}") for at in range(x.shape[1])]
    return list(map(column_of, map(str, x.columns), raw.columns_of(x)))


def column_of(name: str, values: Any) -> Column:
    label, is_category = f"X[{name!r}]", values.dtype.name == "category"
    if values.dtype.kind == "M":  # zoneinfo and pytz name their zones; any other is kept as UTC
        zone = values.dt.tz
        zone = zone and (getattr(zone, "key", getattr(zone, "zone", None)) or "UTC")
        return _date(name, values, zone)
    if values.dtype.kind in "biufcm" and not is_category:
        return Number(name, about={"unit": "days"} if values.dtype.kind == "m" else {})
    try:
        _, words = raw.words(values)
    except TypeError as error:
        raise TypeError(
            f"`{label}` must hold a number, a string or a date in each row, but has an {error}. "
            "Give each part a column of its own."
        ) from None
    if is_category and values.cat.categories.dtype.kind in "biuf":
        found = np.unique(np.nan_to_num(raw.numbers(label, values, float), nan=MISSING_LEVEL))
        if (np.float32(found) == found).all():
            return Category(name, tuple(found.tolist()))
    elif len(words) and _are_dates(words, is_category=is_category):
        known = spelling.date_format(label, words)
        zone = spelling.as_times(label, words[:1], known).dt.tz and "UTC"
        return _date(name, values, zone, known)
    elif not (is_category or _are_codes(words)):
        is_any = len(words) or values.isna().all()  # "NA" and "None" alone are levels
        if is_any and (number := _number(name, values, words)):
            return number
    return Category(name, _levels(raw.text(values)))


def _are_dates(words: Any, *, is_category: bool) -> bool:
    is_iso = words.str.fullmatch(spelling.WHOLE_ISO).all()
    return bool(is_iso) if is_category else spelling.are_dates(words)


def _are_codes(words: Any) -> bool:
    """Such as postcodes: some have a leading 0, and none has a fraction."""
    return bool(words.str.fullmatch(r"0\d+").any() and not words.str.contains("[.,]").any())


def _number(name: str, values: Any, words: Any) -> Number | None:
    label, is_text = f"X[{name!r}]", np.array([isinstance(x, str | bytes) for x in values], bool)
    _, written = raw.words(values[is_text])
    if _are_numbers(values[~is_text]) and (mark := spelling.decimal_mark(label, written)):
        return Number(name, decimal=mark if len(written) else None)
    are_few = len(words) <= MOST_INDICATORS
    if not are_few and any(isinstance(x, tuple) and float in map(type, x) for x in values):
        raise TypeError(f"`{label}` holds tuples of numbers. Give each part a column of its own.")
    spelling.refuse_near_numbers(label, words, are_few=are_few)
    return None


def _are_numbers(objects: Any) -> bool:
    try:
        objects.dropna().to_numpy(float)
    except (TypeError, ValueError):
        return False
    return True


def _date(name: str, values: Any, zone: str | None, known: str = spelling.ISO) -> Date:
    days = Date(name, zone=zone, format=known).numbers(f"X[{name!r}]", values)
    present = days[~np.isnan(days)]
    origin = int(np.floor(rounded_quantile(present, 0.5))) if len(present) >= FEWEST_ROWS else 0
    return Date(name, origin=origin, zone=zone, format=known)


def _levels(texts: Any) -> tuple[str, ...]:
    """Of those that differ only in case or padding, the commonest and any that many rows have."""
    counts = collections.Counter(map(levels.trimmed, texts))
    ordered = sorted(counts, key=lambda each: (-counts[each], each))
    usual = {levels.folded(each): each for each in reversed(ordered)}
    return tuple(x for x in ordered if counts[x] >= FEWEST_ROWS or usual[levels.folded(x)] == x)
