"""A table's column names, which put later tables in the order of `fit`'s, and their ranges."""

import warnings
from typing import Any

import numpy as np

from tfsvi._utils.anonymity import FEWEST_ROWS, rounded_range
from tfsvi._utils.arguments import Array


def names_of(table: Any) -> list[str]:
    """Empty for anything but a table of several columns, whose order could be mistaken."""
    names = [str(label) for label in getattr(table, "columns", ())]
    return names if len(names) > 1 else []


def range_of(values: Array) -> dict[str, Any]:
    """The rounded range of those that are not missing, if they are enough, and if all are whole."""
    if (known := values[np.isfinite(values)] + 0.0).size < FEWEST_ROWS:
        return {}
    found = {name: float(f"{x:.7g}") for name, x in rounded_range(known)._asdict().items()}
    if (known != np.floor(known)).any():
        return found
    return found | {"typical": float(round(found["typical"])), "whole": True}


def in_order(name: str, table: Any, wanted: list[str] | None) -> Any:
    """`table` with the `wanted` columns. Anything that has no names is taken by position."""
    if not wanted or not (given := names_of(table)) or given == wanted:
        return table
    is_named = not _are_made_up(given)
    if is_named and all(given.count(x) == wanted.count(x) == 1 for x in wanted):
        return table[[table.columns[given.index(each)] for each in wanted]]
    if _are_made_up(wanted) or not (is_named or set(given) == set(wanted)):
        return table
    moved = [each for each in given if each in wanted and given.index(each) != wanted.index(each)]
    if len(given) == len(wanted) and not (is_named and moved):
        warnings.warn(
            f"`{name}` has the columns {given}, but the model was fitted on {wanted}. They are "
            "taken by position. If that is right, pass `.to_numpy()`.",
            stacklevel=2,
        )
        return table
    raise ValueError(
        f"`{name}` must have, once each, the columns that the model was fitted on: {wanted}. "
        f"Received: {given}. Rename them, or pass `.to_numpy()` to take them by position."
    )


def _are_made_up(names: list[str]) -> bool:
    """Whether they are the numbers that a DataFrame gives to columns without names."""
    return names == [str(index) for index in range(len(names))]
