"""From a table's values to standardised features: all that a `Columns` layer has learned."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfsvi._data.identities import identities
from tfsvi._tables import kinds, levels, raw
from tfsvi._tables.kinds import Category, Column, Number
from tfsvi._utils import arguments
from tfsvi._utils.arguments import Array
from tfsvi._utils.numerics import constant, softly_limited, standardized
from tfsvi.likelihoods._standardization import require_float32


class Scaling(NamedTuple):
    """`(x - center) * factor`, which grows only logarithmically past any `limits`."""

    center: Array | float = 0.0  # these two have a value for each feature
    factor: Array | float = 1.0
    limits: Array | None = None  # the lower ones and the upper ones

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        x = standardized(x, constant(self.center, x.dtype), constant(self.factor, x.dtype))
        if self.limits is None:
            return x
        return softly_limited(x, *(constant(each, x.dtype) for each in self.limits))


class TrainingRows(NamedTuple):
    """The features with which the rows of `adapt` train, where they differ from a new row's."""

    keys: Array  # sorted
    features: Array

    @classmethod
    def of(cls, as_new: Array, for_training: Array) -> "TrainingRows":
        differs = ~np.isclose(as_new, for_training, 1e-9, 1e-9).all(axis=1)
        keys = _keys(as_new)[differs]
        return cls(np.sort(keys), for_training[differs][np.argsort(keys)])

    def put_into(self, as_new: Array) -> Array:
        keys = _keys(as_new)
        places = np.searchsorted(self.keys, keys).clip(max=len(self.keys) - 1)
        return np.where((self.keys[places] == keys)[:, None], self.features[places], as_new)


@dataclasses.dataclass(frozen=True, eq=False)
class Encoding:
    """Each value becomes one number, each number some features, and those are scaled.

    Unless the table `is_plain`, the last feature is the surprise at what `adapt` never saw. It is 0
    in training, so its weights keep their prior, and it adds uncertainty when it is not.
    """

    columns: Sequence[Column]
    scaling: Scaling = Scaling()  # noqa: RUF009 (it is immutable)
    training_rows: TrainingRows | None = None  # never saved, since they are rows

    def get_config(self) -> dict[str, Any]:
        scaling = [None if each is None else np.asarray(each).tolist() for each in self.scaling]
        return {"columns": [*map(kinds.config_of, self.columns)], "scaling": scaling}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Encoding":
        return cls([*map(kinds.from_config, config["columns"])], Scaling(*config["scaling"]))

    @functools.cached_property
    def is_plain(self) -> bool:
        """Whether the columns are the features: complete numbers, none of them skewed."""
        return all(type(x) is Number and not (x.has_holes or x.knee) for x in self.columns)

    @functools.cached_property
    def spans(self) -> list[slice]:
        """Each column's places among the features."""
        ends = itertools.accumulate((len(each.indicators) for each in self.columns), initial=0)
        return [slice(*each) for each in itertools.pairwise(ends)]

    @property
    def width(self) -> int:
        return self.spans[-1].stop if self.is_plain else self.spans[-1].stop + 1

    @functools.cached_property
    def lookup_tables(self) -> dict[str, tf.lookup.StaticHashTable]:
        texts = (x for x in self.columns if isinstance(x, Category) and x.is_text)
        return {column.name: levels.lookup_table(column.levels) for column in texts}

    def unscaled(self, numbers: tf.Tensor | list[tf.Tensor]) -> tf.Tensor:
        """The features, from a matrix or a list of columns, `[rows, 1]`."""
        alike = {at: x for at, x in enumerate(self.columns) if type(x) is Number}
        if self.is_plain:
            return _taken(numbers, list(alike))
        blocks: list[tf.Tensor] = []
        squares, owners = [], []  # for each feature of the blocks, its column, or -1 to drop it
        if alike:  # they share a few ops, which keeps a file small
            blocks, _ = _joined(list(alike.values())).features(_taken(numbers, list(alike)))
            owners = list(alike)
            if any(x.knee for x in alike.values()):
                owners += [at if x.knee else -1 for at, x in alike.items()]
            owners += [at if x.has_holes else -1 for at, x in alike.items()]
            weights = [0 if x.has_holes else x.surprise**2 for x in alike.values()]
            squares += _weighted_sum(blocks[-1], weights)
        simple = {
            at: x
            for at, x in enumerate(self.columns)
            if isinstance(x, Category) and x.common and not (x.effects or x.added)
        }
        if simple:  # and so do the categories that give only indicators
            block, unseen = _indicators(list(simple.values()), _taken(numbers, list(simple)))
            blocks.append(block)
            squares += _weighted_sum(unseen, [x.surprise**2 / 6 for x in simple.values()])
            owners += [at for at, x in simple.items() for _ in range(x.common)]
        for at, column in enumerate(self.columns):
            if at not in alike and at not in simple:
                own, surprise = column.features(_taken(numbers, [at]))
                blocks += own
                owners += [at] * len(column.indicators)
                squares += [tf.square(surprise)] if tf.is_tensor(surprise) else []
        surprise = tf.sqrt(sum(squares)) if squares else tf.zeros_like(_taken(numbers, [0]))
        order = np.argsort([*owners, len(self.columns)], stable=True)[owners.count(-1) :]
        return _taken(tf.concat([*blocks, surprise], axis=1), order.tolist())

    def features(self, numbers: Array) -> Array:
        """Those of new rows, in float64, from what `numbers` gave."""
        return self.scaling(self.unscaled(tf.constant(numbers))).numpy()

    def training_features(self, numbers: Array) -> Array:
        """The same, but no row of `adapt` gets a level's effect that its own target went into."""
        features = self.features(numbers)
        return self.training_rows.put_into(features) if self.training_rows else features

    def numbers(self, name: str, x: Any) -> Array:
        """Each value of a table or a matrix as one number."""
        values = self._matrix_or_columns(name, x, np.float64)
        return values if isinstance(values, np.ndarray) else self.numbers_by_column(name, values)

    def numbers_by_column(self, name: str, parts: Sequence[Any]) -> Array:
        pairs = zip(self.columns, parts, strict=True)
        numbers = [x.numbers(f"{name}[{x.name!r}]", values) for x, values in pairs]
        return self.require_no_holes(name, np.column_stack(numbers))

    def matrix(self, name: str, x: Any) -> Array:
        """A table without text, as a network with one input for all columns takes it."""
        if isinstance(values := self._matrix_or_columns(name, x, np.float32), np.ndarray):
            return values
        pairs = zip(self.columns, values, strict=True)
        parts = [column.read(f"{name}[{column.name!r}]", own) for column, own in pairs]
        return self.require_no_holes(name, np.column_stack(parts))

    def coded(self, rows: dict[str, Array]) -> dict[str, Array]:
        """A network's inputs by name, with each column of text or dates as its numbers."""
        return rows | {
            x.name: x.numbers(x.name, rows[x.name]).astype(x.code_dtype)
            for x in self.columns
            if x.is_text
        }

    def require_no_holes(self, name: str, values: Array) -> Array:
        """A plain table has no feature that could tell of one."""
        if self.is_plain:
            remedy = "No training row had a hole: fill these, or fit on rows that have some."
            arguments.refuse_rows(name, values, np.isnan(values), "is missing", remedy)
        return values

    def require_float32(self, name: str) -> None:
        """Refuses columns whose variation a graph would round away."""
        scaling, firsts = self.scaling, [span.start for span in self.spans]
        center, factor = (
            np.broadcast_to(x, self.width)[firsts] for x in (scaling.center, scaling.factor)
        )
        require_float32(name, center, np.divide(1, factor, np.zeros(len(firsts)), where=factor > 0))

    def _matrix_or_columns(self, name: str, x: Any, dtype: type) -> Array | list[Any]:
        """Numbers that stand for themselves are read at once, and anything else by column."""
        x, count = raw.in_pandas(x), len(self.columns)
        are_numbers = all(type(each) is Number for each in self.columns)
        is_whole_table = raw.is_frame(x) and x.shape[1] == count
        if is_whole_table and not (are_numbers and all(each.kind in "biuf" for each in x.dtypes)):
            return raw.columns_of(x)
        remedy = "Pass the columns of `fit`; a single row is `x[None]`."
        matrix = arguments.with_shape(name, raw.numbers(name, x, dtype), (None, count), remedy)
        return self.require_no_holes(name, matrix) if are_numbers else list(matrix.T)


def _joined(columns: Sequence[Number]) -> Number:
    """One whose `features` are those of all these, with a knee if any has one, and with holes."""
    fills: Any = np.array([each.fill for each in columns])
    knees: Any = tuple(np.transpose([each.knee or (0.0, 1.0) for each in columns]))
    return Number("", fills, True, knees if any(each.knee for each in columns) else None)


def _indicators(columns: Sequence[Category], codes: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """What each one's `features` gives, side by side, and 6 for each unseen level."""
    known = functools.partial(constant, dtype=codes.dtype)
    repeated = _taken(codes, [at for at, x in enumerate(columns) for _ in range(x.common)])
    is_level = tf.equal(repeated, known([code for x in columns for code in range(x.common)]))
    outside = tf.maximum(-codes, codes - known([len(x.levels) - 1 for x in columns]))
    return tf.cast(is_level, codes.dtype), tf.nn.relu6(6 * outside)


def _weighted_sum(values: tf.Tensor, weights: list[float]) -> list[tf.Tensor]:
    """One term for the surprise, or none if all the weights are 0."""
    if not any(weights):
        return []
    return [tf.reduce_sum(values * constant(weights, values.dtype), axis=1, keepdims=True)]


def _taken(values: tf.Tensor | list[tf.Tensor], columns: list[int]) -> tf.Tensor:
    """Those columns, as a matrix."""
    if not isinstance(values, list):
        is_whole = columns == list(range(values.shape[1]))
        return values if is_whole else tf.gather(values, columns, axis=1)
    if len(columns) == 1:
        return values[columns[0]]
    return tf.stack([tf.reshape(values[at], [-1]) for at in columns], axis=1)  # one op in a file


def _keys(features: Array) -> Array:
    """A hash of each row, and of how many equal ones came before it."""
    found = identities([features[:, :-1]])  # the surprise may still be raised
    order = np.argsort(found, stable=True)
    earlier = np.empty_like(found)
    earlier[order] = np.arange(len(found)) - np.searchsorted(found[order], found[order])
    return found + earlier
