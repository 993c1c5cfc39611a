"""The column names of DataFrames, by which later tables are put in the order of `fit`'s."""

from typing import Any


def names_of(table: Any) -> list[str]:
    """Empty for anything but a table of several columns, whose order could be mistaken."""
    names = [str(label) for label in getattr(table, "columns", ())]
    return names if len(names) > 1 else []


def in_order(name: str, table: Any, wanted: list[str] | None) -> Any:
    """`table` with the `wanted` columns. Anything that has no names is taken by position."""
    if not wanted or not (given := names_of(table)) or given == wanted:
        return table
    if all(given.count(each) == wanted.count(each) == 1 for each in wanted):
        return table[[table.columns[given.index(each)] for each in wanted]]
    if any(names == [str(index) for index in range(len(names))] for names in (given, wanted)):
        return table  # numbers that a DataFrame makes up are no names
    raise ValueError(
        f"`{name}` must have, once each, the columns that the model was fitted on: {wanted}. "
        f"Received: {given}. Rename them, or pass `.to_numpy()` to take them by position."
    )
