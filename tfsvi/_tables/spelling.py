"""Numbers and dates as people write them. What can be read in two ways is refused.

Each function takes a column's distinct `words`, as a pandas Series without the missing ones.
"""

import functools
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
    rf"[-(<>~]?([$€£¥] ?|[A-Z]{{3}} (?=.*[.,]))?({_GROUPED['.']}|{_GROUPED[',']})"
    r"( ?[%$€£¥]| [a-z]{1,4}|[kcm][gml]|\))?|-?\d+[.,]\d+ ?\D{1,4}"
    r"|(-?\d+ days? \+?)?\d\d?:\d\d(:\d\d(\.\d+)?)?"
)
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-zA-Z]*\.?"
_DATE = (
    r"([A-Za-z]{3,9},? )?("
    r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d|\d\d[-.]\d\d[-.]\d\d"
    rf"|\d\d?[a-z.]*[- ]?{_MONTH}[-, ]*\d\d(\d\d)?|{_MONTH} (\d\d?[a-z]*,? )?([\d:]{{8}} )?\d{{4}}"
    r")([T, ].*)?|\d{4}-(0[1-9]|1[0-2])|(0?[1-9]|1[0-2])/(19|20)\d\d|\d{8}T\d{4}.*"
)
WHOLE_ISO = r"\d{4}-\d\d-\d\d([T ].*)?"
_UNGUESSED = "%b %Y", "%B %Y", "%m/%Y", "%a %b %d %H:%M:%S %Y"  # formats that pandas does not find
_OFFSET = r".*\d:\d\d(\.\d+)? ?(Z|UTC|[+-]\d\d(:?\d\d)?)"
_MOST = 0.9  # of a column's distinct values, from which the others look like mistakes
_GUESSES = 20
_AS_CATEGORY = 'or use `astype("category")` if they are codes.'


def decimal_mark(name: str, words: Any, known: str | None = None) -> str | None:
    """The mark with which all are numbers, or None. Only a `known` one is tried."""
    marks = [mark for mark, pattern in _GROUPED.items() if words.str.fullmatch(pattern).all()]
    if known:
        return known if known in marks else None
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


def refuse_near_numbers(name: str, words: Any, *, are_few: bool) -> None:
    """For words that have no `decimal_mark`. A few lose little as a category, so they only warn."""
    if (is_like := words.str.fullmatch(_QUANTITY)).mean() < _MOST:
        return
    if not are_few:
        raise not_numbers(name, words if is_like.all() else words[~is_like], _AS_CATEGORY)
    if not is_like.all():
        warnings.warn(
            f"`{name}` holds numbers, but also {words[~is_like].iloc[0]!r}, so each value is taken "
            'as a category. Replace such values with NaN, or use `astype("category")`.',
            stacklevel=8,
        )


def not_numbers(name: str, words: Any, otherwise: str = "as in `fit`.") -> ValueError:
    odd = words[~words.str.fullmatch(_PLAIN)].tolist() or words[words.str.contains(r"\.")].tolist()
    return ValueError(
        f"`{name}` must hold numbers, all written in one way, but has "
        f"{(odd or words.tolist())[0]!r}. Convert it with `pandas.to_numeric` or "
        f"`pandas.to_timedelta` (from hh:mm:ss), with NaN for a missing value, {otherwise}"
    )


def are_dates(words: Any) -> bool:
    """Whether nearly all look like dates."""
    return bool(words.str.fullmatch(_DATE).mean() >= _MOST)


def date_format(name: str, words: Any, known: str = ISO) -> str:
    """The format in which all are dates. Beside ISO's, only a `known` one is tried."""
    from pandas.tseries.api import guess_datetime_format

    formats = [known, ISO]
    if known == ISO and not words.str.fullmatch(WHOLE_ISO).all():
        some = words.iloc[:: -(-len(words) // _GUESSES)]
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            guesses = {guess_datetime_format(x, first) for x in some for first in (False, True)}
        # Nobody writes the year and then the day, and a year alone is no date.
        formats = sorted(x for x in guesses if x and "%Y" in x and not re.match("%Y(.?%d|$)", x))
        formats += [*_UNGUESSED, ISO]
    found = {each: as_times(name, words, each) for each in dict.fromkeys(formats)}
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
    parse = functools.partial(pd.to_datetime, words, utc=is_aware, errors="coerce")
    times, day = parse(format=spelling), re.sub(",? %[HI].*[^Y]$", "", spelling)
    for time in ("", " %H:%M", " %H:%M:%S") if "%d" in day and "%H" not in day else ():
        if times.isna().any():  # a spreadsheet leaves out midnight, and seconds of 0
            times = times.fillna(parse(format=day + time))
    if has_offset.any() and (times.notna() & ~has_offset).any():
        raise ValueError(
            f"`{name}` must hold dates, but only some have a time zone. Convert it with "
            "`pandas.to_datetime`."
        )
    return times
