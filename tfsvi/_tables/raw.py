"""One column of a user's table, as numbers, text or times. All but plain numbers need pandas."""

import numbers as abstract
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tfsvi._tables import spelling
from tfsvi._utils import arguments
from tfsvi._utils.arguments import Array

_TRUTHS = {"true": "1", "false": "0"}


def in_pandas(values: Any) -> Any:
    """A table or a column of Polars or Arrow in pandas' own types, and periods as times."""
    if hasattr(getattr(values, "dtype", None), "pyarrow_dtype"):
        import pyarrow

        return pyarrow.array(values).to_pandas().set_axis(values.index).rename(values.name)
    if str(getattr(values, "dtype", "")).startswith("period") and hasattr(values, "dt"):
        return values.dt.to_timestamp()
    return values.to_pandas() if hasattr(values, "to_pandas") else values


def is_frame(x: Any) -> bool:
    return hasattr(x, "iloc") and hasattr(x, "columns")


def columns_of(x: Any) -> list[Any]:
    """Of a DataFrame or a matrix."""
    if not is_frame(x):
        return list(np.transpose(x))
    return [in_pandas(x.iloc[:, at]).infer_objects() for at in range(x.shape[1])]


def require_distinct_names(name: str, frame: Any) -> None:
    if len(set(names := list(map(str, frame.columns)))) < len(names):
        raise ValueError(f"`{name}` has columns with the same name, among {names}. Rename them.")


def numbers(name: str, values: Any, dtype: DTypeLike, mark: str | None = None) -> Array:
    """With NaN for a missing one. `mark` is the decimal one that any text had in `fit`."""
    values = in_pandas(values)
    array = np.asarray(values) if isinstance(values, list) or hasattr(values, "isna") else values
    kind = getattr(getattr(array, "dtype", None), "kind", "")
    if kind == "m":
        array = array / np.timedelta64(1, "D")
    elif kind in ("O", "S", "U") and isinstance(array, np.ndarray):
        array = _parsed(name, array.astype(object).ravel(), mark).reshape(array.shape)
    array = arguments.numeric(name, array)
    is_missing = np.isnan(array)
    converted = arguments.rows(name, np.where(is_missing, 0, array), dtype)
    converted[is_missing] = np.nan
    return converted


def text(values: Any) -> Array:
    """With "" for a missing one. 3.0 is "3", as it was before a hole made its column floats."""
    codes, distinct = _factorized(values)
    return np.array([*map(_spelled, distinct), ""], object)[codes]


def words(values: Any) -> tuple[Array, Any]:
    """Each value's place, or -1 if it is missing, among a Series of the distinct ones as text."""
    import pandas as pd

    codes, distinct = _factorized(values)
    found = pd.Series([" ".join(_spelled(each).split()) for each in distinct], dtype=object)
    found = found.str.replace("\N{MINUS SIGN}", "-")
    is_present = ~found.str.lower().isin(spelling.MISSING).to_numpy()
    places = np.append(np.where(is_present, np.cumsum(is_present) - 1, -1), -1)
    return places[codes], found[is_present].reset_index(drop=True)


def times(name: str, values: Any, zone: str | None, known: str = spelling.ISO) -> Array:
    """The time on the clocks of `zone`, to the second, with NaT for a missing one.

    `known` is the format that any text had in `fit`.
    """
    import pandas as pd

    values = in_pandas(values)
    series = pd.Series(values if hasattr(values, "dt") else np.ravel(values))
    if series.dtype.kind != "M":
        places, distinct = words(series)
        found = spelling.as_times(name, distinct, spelling.date_format(name, distinct, known))
        series = found.reindex(places)
    if series.dt.tz is not None:
        if zone is None:
            raise ValueError(
                f"`{name}` must hold dates without a time zone, as in `fit`, but has one. Remove "
                "it with `dt.tz_localize(None)`."
            )
        series = series.dt.tz_convert(zone).dt.tz_localize(None)
    return series.to_numpy().astype("datetime64[s]")


def _parsed(name: str, cells: Array, mark: str | None) -> Array:
    """Cells of any type, with numbers for text and NaN for whatever is missing."""
    import pandas as pd

    is_text = np.array([isinstance(each, str | bytes) for each in cells], bool)
    cells = np.where(pd.isna(cells), np.nan, cells)
    if is_text.any():
        places, distinct = words(cells[is_text])
        distinct = distinct.map(lambda each: _TRUTHS.get(each.lower(), each)).astype(object)
        if not (mark := spelling.decimal_mark(name, distinct, mark)):
            raise spelling.not_numbers(name, distinct)
        cells[is_text] = np.append(spelling.as_numbers(distinct, mark), np.nan)[places]
    return cells


def _factorized(values: Any) -> tuple[Array, Array]:
    import pandas as pd

    return pd.factorize(np.asarray(in_pandas(values), object).reshape(len(values)))


def _spelled(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode()
    is_float = isinstance(value, abstract.Real) and not isinstance(value, abstract.Integral)
    return str(int(value)) if is_float and float(value).is_integer() else str(value)
