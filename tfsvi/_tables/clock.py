"""From dates in ISO 8601 to days, in a graph."""

import functools
import math

import numpy as np
import tensorflow as tf

from tfsvi._utils.arguments import Array

_DAY = r"\d{4}-((0[1-9]|1[0-2])-(0[1-9]|[12]\d)|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_TIME = r"[T ]([01]\d|2[0-3]):[0-5]\d(:[0-5]\d(\.\d+)?)?"
_OFFSET = r"(Z|[+-]([01]\d|2[0-3])(:?[0-5]\d)?)"
_YEARS = "1900", "2100"  # in which a zone's changes are known
_SECONDS = 86_400


def days_since(origin: int, values: tf.Tensor, zone: str | None) -> tf.Tensor:
    """On the clocks of `zone`. "" gives NaN, and any other string that is no date infinity."""
    values = tf.strings.regex_replace(
        tf.strings.strip(values), r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3"
    )
    is_date = tf.strings.regex_full_match(values, f"{_DAY}({_TIME}{f'{_OFFSET}?' * bool(zone)})?")
    dates = tf.where(is_date, values, "")
    offsets = tf.strings.regex_replace(dates, f"^{_DAY}({_TIME})?", "")
    local = tf.strings.regex_replace(dates, f"({_TIME}){_OFFSET}$", r"\1")
    year, month, day, hour, minute, second = _fields(local, 4, 2, 2, 2, 2, 2)
    # Years that start in March have their leap day last.
    year, month = year + (month - 3) // 12, (month - 3) % 12
    days = 365 * year + year // 4 - year // 100 + year // 400 + (153 * month + 2) // 5 + day
    seconds = (days - 719469) * _SECONDS + 3600 * hour + 60 * minute + second
    if zone:
        hours, minutes = _fields(offsets, 2, 2)
        is_west = tf.strings.regex_full_match(offsets, "-.*")
        utc = seconds + (2 * tf.cast(is_west, tf.float64) - 1) * (3600 * hours + 60 * minutes)
        changes, shifts = _shifts(zone)
        places = tf.searchsorted(changes, tf.reshape(utc, [-1]), "right")
        shift = tf.reshape(tf.gather(shifts, places), tf.shape(utc))
        seconds = tf.where(tf.equal(offsets, ""), seconds, utc + shift)
    other = tf.where(tf.equal(values, ""), math.nan, math.inf)
    return tf.where(is_date, tf.cast(seconds / _SECONDS - origin, tf.float32), other)


def _fields(text: tf.Tensor, *lengths: int) -> list[tf.Tensor]:
    """Numbers of these many digits, up to any fraction. Those that are left out are 0."""
    digits = tf.strings.regex_replace(text, r"\..*|\D", "") + "0" * sum(lengths)
    places = zip(np.cumsum([0, *lengths]).tolist(), lengths, strict=False)
    return [tf.strings.to_number(tf.strings.substr(digits, *each), tf.float64) for each in places]


@functools.cache
def _shifts(zone: str) -> tuple[Array, Array]:
    """When a zone's shift from UTC changes, and the shifts before and after, all in seconds."""
    import pandas as pd

    def shifts(seconds: Array) -> Array:
        local = pd.to_datetime(seconds, unit="s", utc=True).tz_convert(zone).tz_localize(None)
        return local.to_numpy().astype("datetime64[s]").astype(np.int64) - seconds

    days = np.arange(*_YEARS, dtype="datetime64[D]").astype(np.int64) * _SECONDS
    starts = days[np.flatnonzero(np.diff(shifts(days)))]
    times = np.append(days[0], starts[:, None] + np.arange(0, _SECONDS + 1, 900))
    is_change = np.append(True, np.diff(found := shifts(times)) != 0)
    return times[is_change].astype(float), np.append(found[0], found[is_change]).astype(float)
