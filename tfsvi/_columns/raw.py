"""One column of a user's table, as numbers, text or times. Text and times need pandas."""

import numbers as abstract
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tfsvi._utils import arguments
from tfsvi._utils.arguments import Array

_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|[12]\d)|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
LOCAL_TIME = r"\d{4}-" + _DAY + r"([T ]([01]\d|2[0-3]):[0-5]\d(:[0-5]\d(\.\d+)?)?)?"
OFFSET = r"(Z|[+-]\d\d:?\d\d)"


def numbers(name: str, values: Any, dtype: DTypeLike) -> Array:
    """With NaN for a missing one."""
    if hasattr(values, "isna"):
        if values.to_numpy().dtype.kind == "m":
            values = values / np.timedelta64(1, "D")
        is_plain = values.to_numpy().dtype.kind in "biuf"
        values = values if is_plain else np.where(values.isna(), np.nan, values.astype(object))
    array = arguments.numeric(name, values)
    is_missing = np.isnan(array)
    converted = arguments.rows(name, np.where(is_missing, 0, array), dtype)
    converted[is_missing] = np.nan
    return converted


def text(values: Any) -> Array:
    """With "" for a missing one. 3.0 is "3", as it was before a hole made its column floats."""
    import pandas as pd

    codes, distinct = pd.factorize(np.asarray(values, object).reshape(len(values)))
    return np.array([*map(_spelled, distinct), ""], object)[codes]


def times(name: str, values: Any, zone: str | None) -> Array:
    """The time on the clocks of `zone`, to the second, with NaT for a missing one."""
    import pandas as pd

    series = pd.Series(values if hasattr(values, "dt") else np.ravel(values))
    try:
        if series.dtype.kind != "M":
            series = pd.Series(text(series))
            has_offsets = series.str.fullmatch(LOCAL_TIME + OFFSET)
            if has_offsets.any() and not (has_offsets | (series == "")).all():
                raise ValueError("only some have a time zone")
            series = pd.to_datetime(series, format="ISO8601", utc=bool(has_offsets.any()))
        if series.dt.tz is not None:
            if zone is None:
                raise ValueError("they have a time zone, and those of `fit` had none")
            series = series.dt.tz_convert(zone).dt.tz_localize(None)
    except ValueError as error:
        raise ValueError(
            f"`{name}` must hold dates, but {str(error).splitlines()[0]}. Convert it with "
            "`pandas.to_datetime`."
        ) from None
    return series.to_numpy().astype("datetime64[s]")


def _spelled(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode()
    is_float = isinstance(value, abstract.Real) and not isinstance(value, abstract.Integral)
    return str(int(value)) if is_float and float(value).is_integer() else str(value)
