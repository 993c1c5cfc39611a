"""Checks of what users pass. Each error gives the argument, what arrived and the remedy."""

import math
import numbers
from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

Array = NDArray[Any]
Shape = tuple[int | None, ...]


def integer(name: str, value: Any, *, minimum: int, maximum: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ValueError(f"`{name}` must be an integer of at least {minimum}. Received: {value!r}.")
    if int(value) > maximum:
        raise ValueError(f"`{name}` must be at most {maximum:,}. Received: {value:,}. Pass fewer.")
    return int(value)


def optional_integer(name: str, value: Any, *, minimum: int) -> int | None:
    return None if value is None else integer(name, value, minimum=minimum)


def number(name: str, value: Any, *, minimum: float, inclusive: bool = True) -> float:
    if isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value):
        result = float(value)
        if result > minimum or (inclusive and result == minimum):
            return result
    bound = f"of at least {minimum:g}" if inclusive else f"above {minimum:g}"
    raise ValueError(f"`{name}` must be a finite number {bound}. Received: {value!r}.")


def fraction(name: str, value: Any) -> float:
    if not (isinstance(value, numbers.Real) and 0 < float(value) < 1):
        raise ValueError(f"`{name}` must lie between 0 and 1, such as 0.9. Received: {value!r}.")
    return float(value)


def choice(name: str, value: Any, options: Collection[Any]) -> None:
    if value not in options:
        raise ValueError(f"`{name}` must be one of {list(options)}. Received: {value!r}.")


def parameter(name: str, value: Any, *, positive: bool = False) -> Array:
    """A number or an array of them that parameterises a distribution."""
    array = numeric(name, value)
    with np.errstate(over="ignore"):
        rounded = array.astype(np.float32)
    valid = np.isfinite(rounded) & (rounded > 0 if positive else True)
    if not array.size or not valid.all():
        wanted = "finite and above 0" if positive else "finite"
        received = array[~valid].flat[0] if array.size else value
        raise ValueError(f"`{name}` must be {wanted} in float32. Received: {received}.")
    return array.astype(np.float64)


def numeric(name: str, value: Any) -> Array:
    """`value` as an array of booleans, integers or floats, in the type it came in."""
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        refuse_rows(
            name, value.data, np.ma.getmaskarray(value), "is masked", "Drop or fill those rows."
        )
    try:
        array = np.asarray(value)
        if array.dtype.kind in "OV":  # mixed DataFrames, and bfloat16
            array = array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"`{name}` must be a dense, rectangular array of numbers. Received a "
            f"{type(value).__name__} that is not: {error}. Encode text as numbers, fill "
            "missing values, and give every row the same length."
        ) from None
    if array.dtype.kind not in "biuf":
        raise ValueError(
            f"`{name}` must hold real numbers. Received dtype {array.dtype}. Encode it as numbers."
        )
    return array


def rows(
    name: str, value: Any, dtype: DTypeLike, remedy: str = "Drop, fill or rescale those rows."
) -> Array:
    """`value` as an array of `dtype` that has rows, and whose values survive the conversion."""
    array = numeric(name, value)
    require_rows(name, array)
    with np.errstate(over="ignore", invalid="ignore"):
        converted = array.astype(dtype, copy=False)
    if converted.dtype.kind in "fV":  # the second is bfloat16
        if not (finite := np.isfinite(converted)).all():
            problem = f"is not a finite {converted.dtype}"
            refuse_rows(name, array, ~finite, problem, remedy)
    elif converted is not array and (changed := converted != array).any():
        problem = f"is not a whole number that fits {converted.dtype}"
        refuse_rows(name, array, changed, problem, "Correct those rows.")
    return converted


def weights(name: str, value: Any, count: int, dtype: DTypeLike) -> Array:
    """As `rows`, where one number stands for each of `count` rows."""
    array = numeric(name, value)
    return rows(name, array if array.ndim else np.full(count, array), dtype)


def fitting_shape(shape: Shape, expected: Shape) -> Shape | None:
    """`shape`, with a trailing axis of 1 added or dropped if that makes it fit `expected`."""
    for candidate in (shape, (*shape, 1), shape[:-1] if shape[-1:] == (1,) else shape):
        if len(candidate) == len(expected) and all(
            None in (a, b) or a == b for a, b in zip(candidate, expected, strict=True)
        ):
            return candidate
    return None


def require_shape(name: str, shape: Shape, expected: Shape, remedy: str) -> Shape:
    if (fitted := fitting_shape(shape, expected)) is None:
        wanted = ", ".join(["rows", *map(str, expected[1:])])
        raise ValueError(f"`{name}` has shape {shape}, but the model needs ({wanted}). {remedy}")
    return fitted


def with_shape(name: str, array: Array, expected: Shape, remedy: str) -> Array:
    """`array` in the `expected` shape; never broadcast."""
    fitted = require_shape(name, array.shape, expected, remedy)
    return array.reshape([size for size in fitted if size is not None])  # as an array's all are


def require_rows(name: str, array: Array) -> None:
    if array.ndim == 0 or len(array) == 0:
        raise ValueError(
            f"`{name}` has no rows. Received shape {array.shape}. Pass at least one row, with "
            "rows along the first axis, so a single value as `[value]`."
        )


def refuse_rows(name: str, array: Array, wrong: Array, problem: str, remedy: str) -> None:
    """Raises if any of `wrong` is set, naming the first such value and its place."""
    if not wrong.any():
        return
    index = np.unravel_index(np.argmax(wrong), wrong.shape)
    place = f"row {index[0]}" + (f", column {index[1]}" if array.ndim == 2 else "")
    affected = int(wrong.reshape(len(wrong), -1).any(axis=1).sum())
    raise ValueError(
        f"`{name}` has {array[index]} in {place}, which {problem} "
        f"({affected} of {len(array)} rows are affected). {remedy}"
    )
