"""The groups of `calibrate(by=)`: the values of one input column, each with its own threshold."""

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfsvi._network.input_columns import column_named, input_columns
from tfsvi._network.signature import Signature
from tfsvi._prediction.calibration import Calibration
from tfsvi._tables.kinds import MISSING_LEVEL, Category, Date
from tfsvi._utils import arguments
from tfsvi._utils.arguments import Array


def grouped_by(calibration: Calibration, by: Any, signature: Signature) -> Calibration:
    """With the name and the place of the column that a user's `by` means."""
    if not isinstance(by, str | numbers.Integral):
        raise TypeError(
            "`by` must be the name or the position of one of the model's input columns, since an "
            f"exported file sees nothing else. Received a {type(by).__name__}. Pass one of "
            f"{list(input_columns(signature))!s:.500}."
        )
    column = column_named("by", by, signature)
    if isinstance(column.kind, Date):
        raise ValueError(f"`by` is a date, {by!r}. Add its month, say, as a column, and pass that.")
    return calibration._replace(by=column.name, column=(column.input, *column.place))


class Groups(NamedTuple):
    """A row's key is its value in the column, or the code of a table's text, as TFLite takes it."""

    signature: Signature
    calibration: Calibration

    def keys(self, inputs: Sequence[Any]) -> tf.Tensor:
        """`[rows, 1]`."""
        keys, table = tf.reshape(self._values(inputs), [-1, 1]), self.signature.table
        if table and (text := self._text):
            lookup = table.encoding.lookup_tables[text.name]
            return text.parse(keys, lookup) if keys.dtype == tf.string else tf.cast(keys, "float32")
        if table and keys.dtype == tf.float32:  # a table's holes are a group too
            return tf.where(keys > MISSING_LEVEL, keys, MISSING_LEVEL)
        return keys

    def memberships(self, inputs: Sequence[Any]) -> tf.Tensor:
        """`[rows, groups]` of 0 and 1."""
        keys = self.keys(inputs)
        return tf.cast(tf.equal(keys, tf.constant(self.calibration.groups, keys.dtype)), tf.float32)

    def thresholds(self, inputs: Sequence[Any], by_group: Array) -> tf.Tensor:
        """Each row's. A row of no group gets the widest of all, since a graph cannot refuse it."""
        members, flat = self.memberships(inputs), by_group.reshape(len(by_group), -1)
        is_stranger = 1 - tf.reduce_max(members, axis=1, keepdims=True)
        choices = np.vstack([flat, flat.max(axis=0)])
        chosen = tf.matmul(tf.concat([members, is_stranger], axis=1), choices, name="thresholds")
        return tf.reshape(chosen, [-1, *by_group.shape[1:]])

    def label(self, key: Any) -> Any:
        """A group as users know it, and None for missing values."""
        if self._text:
            return self._text.levels[int(key)] or None
        return None if key == MISSING_LEVEL else _plain(key)

    @property
    def labels(self) -> list[Any]:
        return list(map(self.label, self.calibration.groups))

    def require_known(self, inputs: Sequence[Any]) -> None:
        """Refuses the rows of a group that has no threshold."""
        problem = f"is none of the groups that `calibrate` saw, {self.labels!s:.200}"
        remedy = "Calibrate on rows of every group, or without `by`."
        self._refuse(inputs, ~self.memberships(inputs).numpy().any(axis=1), problem, remedy)

    def require_levels(self, inputs: Sequence[Any]) -> None:
        """Refuses the text that a table's layer, and so a file, cannot tell from other text."""
        problem = "is a level that fewer than five training rows had, so the model does not know it"
        remedy = "Merge rare levels into one and fit again, or drop those rows."
        if self._text:
            self._refuse(inputs, self.keys(inputs).numpy()[:, 0] < 0, problem, remedy)

    def _refuse(self, inputs: Sequence[Any], is_wrong: Array, problem: str, remedy: str) -> None:
        if is_wrong.any():
            shown = np.array([repr(_plain(x)) for x in np.asarray(self._values(inputs)).tolist()])
            arguments.refuse_rows(f"x[{self.calibration.by!r}]", shown, is_wrong, problem, remedy)

    def _values(self, inputs: Sequence[Any]) -> Any:
        index, *place = self.calibration.column
        return inputs[index][:, *place]

    @property
    def _text(self) -> Category | None:
        table, places = self.signature.table, self.signature.table_inputs
        if not (table and self.signature.takes_columns and self.calibration.column[0] in places):
            return None
        column = table.encoding.columns[places.index(self.calibration.column[0])]
        return column if isinstance(column, Category) and column.is_text else None


def _plain(value: Any) -> Any:
    """As a user would type it: 0.1 for the float32 nearest to that, and 7 for 7.0."""
    if isinstance(value, float):
        return int(value) if value.is_integer() else float(str(np.float32(value)))
    return value.decode() if isinstance(value, bytes) else value
