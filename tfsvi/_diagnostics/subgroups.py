"""The rows that have each value of a column."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfsvi._network.input_columns import column_named, input_columns
from tfsvi._network.signature import Signature
from tfsvi._tables.kinds import Category
from tfsvi._utils import arguments
from tfsvi._utils.arguments import Array

_FEW_VALUES = 20


def subgroups(by: Any, x: Any, signature: Signature, inputs: Sequence[Array]) -> dict[Any, Array]:
    """The numbers of each value's rows, in the values' order. Empty cells come last, as None."""
    labels = _column(by, x, signature, inputs) if np.isscalar(by) else by
    remedy = "Pass a column's name, or a value for each row."
    labels = arguments.with_shape("by", np.asarray(labels, object), (len(inputs[0]),), remedy)
    found: dict[Any, list[int]] = {}
    for row, label in enumerate(labels):
        found.setdefault(None if _is_empty(label) else label, []).append(row)
    if len(found) > max(_FEW_VALUES, len(labels) / 2):
        raise ValueError(
            f"`by` has {len(found):,} values in {len(labels):,} rows, which leaves too few for "
            "each. Pass ranges of them, such as `pandas.qcut(values, 4)`."
        )
    values = [each for each in found if each is not None]
    with contextlib.suppress(TypeError):  # of mixed types
        values = sorted(values)
    return {each: np.array(found[each]) for each in [*values, None] if each in found}


def _column(name: Any, x: Any, signature: Signature, inputs: Sequence[Array]) -> Any:
    """One of `x`, which the model need not take, or else one of the model's."""
    own = list(x) if isinstance(x, Mapping) else list(getattr(x, "columns", ()))
    column = input_columns(signature).get(str(name))
    column = column if name in own else column_named("by", name, signature)
    if not (column and isinstance(kind := column.kind, Category) and kind.is_text):
        return column.of(inputs) if column and name not in own else x[name]
    codes = kind.numbers("by", texts := column.of(inputs)).astype(int)  # however it is spelled
    return np.where(codes < 0, texts, np.array(kind.levels, object)[codes])


def _is_empty(label: Any) -> bool:
    try:
        return bool(label is None or label != label or label == "")
    except TypeError:  # pandas' NA
        return True
