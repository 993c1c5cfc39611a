"""The single values among a network's inputs, by the names that users know them by."""

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tfsvi._network.signature import Signature
from tfsvi._tables.kinds import Column
from tfsvi._utils import arguments


class InputColumn(NamedTuple):
    name: str
    input: int  # among the signature's `specs`
    place: tuple[int, ...]  # within one row of that input
    kind: Column | None  # how a `Columns` layer reads it, if one does

    def of(self, inputs: Sequence[Any]) -> Any:
        """Its values, `[rows]`, among checked arrays or tensors."""
        return inputs[self.input][:, *self.place]


def input_columns(signature: Signature, inputs: Sequence[Any] = ()) -> dict[str, InputColumn]:
    """By a table's names, or else as `x[2]`, with the input's name if there are several.

    An input of open length has columns only if `inputs` give its shape.
    """
    columns = signature.table.encoding.columns if signature.table else ()
    found = {}
    for index, spec in enumerate(signature.specs):
        shape = (inputs[index] if inputs else spec).shape[1:]
        places = list(np.ndindex(*(size or 0 for size in shape)))
        stem = spec.name if len(signature.specs) > 1 or signature.takes_columns else "x"
        names = signature.columns.get(str(index), [])
        if len(names) != len(places) or len(set(names)) < len(names):
            names = [stem if len(places) == 1 else f"{stem}{list(place)}" for place in places]
        kinds: Sequence[Column | None] = [None] * len(places)
        if index in signature.table_inputs:
            at = signature.table_inputs.index(index)
            kinds = columns[at : at + len(places)]
        for name, place, kind in zip(names, places, kinds, strict=True):
            key = f"{stem}.{name}" if name in found else name  # two tables may share a name
            found[key] = InputColumn(key, index, place, kind)
    return found


def column_named(argument: str, given: Any, signature: Signature) -> InputColumn:
    """By its name, or else its position. A lone column also has its input's name."""
    columns, name = input_columns(signature), str(given)
    if len(columns) == 1 and name == signature.specs[0].name:
        name = next(iter(columns))
    elif name not in columns and isinstance(given, numbers.Integral):
        name = list(columns)[
            arguments.integer(argument, given, minimum=0, maximum=len(columns) - 1)
        ]
    if name not in columns:
        raise ValueError(
            f"`{argument}` must name one of the model's columns, {list(columns)!s:.500}. "
            f"Received: {given!r}."
        )
    return columns[name]
