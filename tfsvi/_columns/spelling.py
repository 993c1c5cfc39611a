"""Numbers and dates as people write them. What can be read in two ways is refused.

Each function takes a column's distinct `words`, as a pandas Series without the missing ones.
"""

import re
import warnings
from typing import Any

import numpy as np

from tfsvi._utils.arguments import Array

MISSING = "", "na", "n/a", "nan", "nat", "null", "none", "<na>"  # in lower case
ISO = "ISO8601"

_PLAIN = r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?|[+-]?(?i:inf(inity)?)"
_GROUPED = {  # by the decimal mark
    ".": r"[+-]?[1-9]\d{0,2}([,' ]\d{3})+(\.\d*)?|" + _PLAIN,
    ",": r"[+-]?([1-9]\d{0,2}([.' ]\d{3})+|\d+)(,\d+)?([eE][+-]?\d+)?",
}
_QUANTITY = (
    rf"[-(]?([$€£¥] ?)?({_GROUPED['.']}|{_GROUPED[',']})( ?[%$€£¥]| [a-z]{{1,4}}|\))?"
    r"|(-?\d+ days? \+?)?\d\d?:\d\d(:\d\d(\.\d+)?)?"
)
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-zA-Z]*\.?"
_DATE = (
    r"([A-Za-z]{3,9},? )?("
    r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d|\d\d[-.]\d\d[-.]\d\d"
    rf"|\d\d?[a-z.]*[- ]?{_MONTH}[-, ]*\d\d(\d\d)?|{_MONTH} (\d\d?[a-z]*,? )?\d{{4}}"
    r")([T, ].*)?|\d{4}-(0[1-9]|1[0-2])"
)
_OFFSET = r".*\d:\d\d(\.\d+)? ?(Z|UTC|[+-]\d\d(:?\d\d)?)"
_MOST = 0.9  # of a column's distinct values, from which the others look like mistakes
_GUESSES = 20
_AS_CATEGORY = 'or use `astype("category")` if they are codes.'


def decimal_mark(name: str, words: Any, known: str | None = None) -> str | None:
    """The mark with which all are numbers, or None. A `known` one settles any doubt."""
    marks = [mark for mark, pattern in _GROUPED.items() if words.str.fullmatch(pattern).all()]
    if known in marks:
        return known
    # 1.234 has a decimal point, but beside 512 and 3.500 the point may as well mark thousands.
    is_plain = words.str.fullmatch(_PLAIN).all() and words.str.contains(".", regex=False).all()
    if len(marks) > 1 and not is_plain:
        first, second = (as_numbers(words, mark) for mark in marks)
        if (first != second).any():
            at = np.argmax(first != second)
            raise ValueError(
                f"`{name}` has {words.iloc[at]!r}, which may be {first[at]:g} or {second[at]:g}. "
                f"Read the table with pandas' `thousands` or `decimal`, {_AS_CATEGORY}"
            )
    return marks[0] if marks else None


def as_numbers(words: Any, mark: str) -> Array:
    bare = words.str.replace(f"[{'.' if mark == ',' else ','}' ]", "", regex=True)
    return bare.str.replace(",", ".").to_numpy(object).astype(float)


def refuse_near_numbers(name: str, words: Any) -> None:
    """For words that have no `decimal_mark`."""
    if (is_like := words.str.fullmatch(_QUANTITY)).mean() >= _MOST:
        raise not_numbers(name, words[~is_like] if not is_like.all() else words, _AS_CATEGORY)


def not_numbers(name: str, words: Any, otherwise: str = "as in `fit`.") -> ValueError:
    return ValueError(
        f"`{name}` must hold numbers, all written in one way, but has "
        f"{words[~words.str.fullmatch(_PLAIN)].iloc[0]!r}. Convert it with `pandas.to_numeric` or "
        f"`pandas.to_timedelta`, with NaN for a missing value, {otherwise}"
    )


def are_dates(words: Any) -> bool:
    """Whether nearly all look like dates."""
    return bool(words.str.fullmatch(_DATE).mean() >= _MOST)


def date_format(name: str, words: Any, known: str = ISO) -> str:
    """The format in which all are dates. A `known` one settles any doubt."""
    from pandas.tseries.api import guess_datetime_format

    for each in dict.fromkeys([ISO, known]):
        if as_times(name, words, each).notna().all():
            return each
    some = words.iloc[:: -(-len(words) // _GUESSES)]
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        guesses = {guess_datetime_format(x, first) for x in some for first in (False, True)}
    # Nobody writes the year and then the day.
    formats = sorted(x for x in guesses if x and "%Y" in x and not re.match("%Y.%d", x))
    found = {each: as_times(name, words, each) for each in (ISO, *formats)}
    best, *others = sorted(found, key=lambda each: found[each].isna().sum())
    remedy = f"Convert it with `pandas.to_datetime` and its `format`, {_AS_CATEGORY}"
    if found[best].isna().any():
        raise ValueError(
            f"`{name}` must hold dates, all written in one way and with the whole year, but has "
            f"{words[found[best].isna()].iloc[0]!r}. {remedy}"
        )
    for other in (each for each in others if found[each].notna().all()):
        if (differs := found[other] != found[best]).any():
            raise ValueError(
                f"`{name}` has {words[differs].iloc[0]!r}, which may be in the format {best} or "
                f"{other}. {remedy}"
            )
    return best


def as_times(name: str, words: Any, spelling: str) -> Any:
    """With NaT for any that is not in this format. Times with offsets are in UTC."""
    import pandas as pd

    has_offset = words.str.fullmatch(_OFFSET)
    is_aware = bool(has_offset.any()) or "%z" in spelling.lower()
    times = pd.to_datetime(words, format=spelling, utc=is_aware, errors="coerce")
    if has_offset.any() and (times.notna() & ~has_offset).any():
        raise ValueError(
            f"`{name}` must hold dates, but only some have a time zone. Convert it with "
            "`pandas.to_datetime`."
        )
    return times
