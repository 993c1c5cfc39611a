"""The kinds of a table's columns, and the features that a network gets from each.

A raw value first becomes one number: itself, a level's code, or days. Python does that in `numbers`
and a graph in `parse`. The fields of these classes are a saved format.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf

from tfsvi._tables import clock, levels, raw, spelling
from tfsvi._utils.arguments import Array
from tfsvi._utils.numerics import constant

SURPRISE = 0.5  # at a value that `fit` never saw, in standard deviations of a feature
MISSING_LEVEL = float(np.finfo(np.float32).min)  # among levels that are numbers
_WEEK = 7.0
_SURPRISE_STEP = 1 / 32


@dataclasses.dataclass(frozen=True)
class Number:
    """Gives itself, its inverse sinh if it is skewed, and whether it is missing if any was."""

    name: str
    fill: float = 0.0
    has_holes: bool = False
    knee: tuple[float, float] | None = None  # where the inverse sinh is centred, and its unit
    decimal: str | None = None  # the mark, if `fit` got text
    surprise: float = dataclasses.field(default=SURPRISE, kw_only=True)  # at a first hole

    kind: ClassVar[str] = "number"
    is_text: ClassVar[bool] = False

    def read(self, name: str, values: Any) -> Array:
        """Users' values as a graph takes them."""
        return raw.numbers(name, values, np.float32, self.decimal)

    def numbers(self, name: str, values: Any) -> Array:
        return raw.numbers(name, values, np.float64, self.decimal)

    def parse(self, values: tf.Tensor, table: Any) -> tf.Tensor:
        return values

    @property
    def indicators(self) -> list[bool]:
        """For each feature, whether it is 0 or 1, and so is not to be scaled."""
        return [False] * (1 + bool(self.knee)) + [True] * self.has_holes

    def features(self, x: tf.Tensor) -> tuple[list[tf.Tensor], Any]:
        """From `[rows, 1]` to blocks `[rows, n]`, and a surprise at what `fit` never saw."""
        is_missing = tf.not_equal(x, x)
        x, missing = (
            tf.where(is_missing, tf.constant(self.fill, x.dtype), x),
            tf.cast(is_missing, x.dtype),
        )
        blocks = self._of_filled(x, missing)
        return ([*blocks, missing], 0.0) if self.has_holes else (blocks, self.surprise * missing)

    def _of_filled(self, x: tf.Tensor, missing: tf.Tensor) -> list[tf.Tensor]:
        if not self.knee:
            return [x]
        z = (x - self.knee[0]) / self.knee[1]
        size = tf.math.log(tf.abs(z) + tf.sqrt(tf.square(z) + 1))  # TFLite has no asinh
        return [x, tf.where(z < 0, -size, size)]


@dataclasses.dataclass(frozen=True)
class Date(Number):
    """Days since `origin`, which gives a trend and the phases of the day, the week and the year."""

    origin: int = 0  # in days since 1970
    zone: str | None = None
    periods: tuple[float, ...] = ()  # in days
    format: str = spelling.ISO  # of any text that `fit` got

    kind: ClassVar[str] = "date"
    is_text: ClassVar[bool] = True

    def read(self, name: str, values: Any) -> Array:
        times = raw.times(name, values, self.zone, self.format)
        return np.where(np.isnat(times), "", np.datetime_as_string(times)).astype(object)

    def numbers(self, name: str, values: Any) -> Array:
        times = raw.times(name, values, self.zone, self.format)
        return (times - np.datetime64(self.origin, "D")) / np.timedelta64(1, "D")

    def parse(self, values: tf.Tensor, table: Any) -> tf.Tensor:
        """A string that is no date becomes infinite, so that its row gets no answer."""
        return clock.days_since(self.origin, values, self.zone)

    @property
    def indicators(self) -> list[bool]:
        return [False] + [True] * (2 * len(self.periods) + self.has_holes)

    def _of_filled(self, x: tf.Tensor, missing: tf.Tensor) -> list[tf.Tensor]:
        if not self.periods:
            return [x]
        # Whole weeks go first, or float32 would round a short period's thousands of turns.
        divides = [_WEEK * math.isclose(_WEEK / each, round(_WEEK / each)) for each in self.periods]
        rest = x - tf.floor(x / _WEEK) * tf.constant(divides, x.dtype)
        turns = rest / tf.constant(self.periods, x.dtype)
        angles = 2 * math.pi * (turns - tf.floor(turns))
        return [x, (1 - missing) * tf.sin(angles), (1 - missing) * tf.cos(angles)]


@dataclasses.dataclass(frozen=True)
class Category:
    """Gives an indicator of each common level and, if there are others, each level's `effects`."""

    name: str
    levels: tuple[Any, ...]  # the commonest first; a code is a place here, or -1
    common: int = 0
    effects: tuple[tuple[float, ...], ...] = ()  # of an unseen level, and then of each
    surprise: float = SURPRISE
    added: int = 0  # the last levels, from `update`: unseen ones, each with a surprise of its own

    kind: ClassVar[str] = "category"

    @property
    def is_text(self) -> bool:
        return isinstance(self.levels[0], str)

    def read(self, name: str, values: Any) -> Array:
        return raw.text(values) if self.is_text else raw.numbers(name, values, np.float32)

    def numbers(self, name: str, values: Any) -> Array:
        given = self.read(name, values)
        if self.is_text:
            return levels.codes_of_text(given, self.levels)
        codes = {level: code for code, level in enumerate(self.levels)}
        given = np.nan_to_num(given, nan=MISSING_LEVEL)
        return np.array([codes.get(each, -1) for each in given.tolist()], float)

    def parse(self, values: tf.Tensor, table: Any) -> tf.Tensor:
        if self.is_text:
            return levels.looked_up(values, table)
        values = tf.where(tf.not_equal(values, values), MISSING_LEVEL, values)
        return levels.searched(values, self.levels)

    @property
    def indicators(self) -> list[bool]:
        return [True] * self.common + [False] * (len(self.effects[0]) if self.effects else 0)

    def features(self, x: tf.Tensor) -> tuple[list[tf.Tensor], Any]:
        is_known = tf.logical_and(x >= 0, x < len(self.levels) - self.added)
        blocks = [tf.cast(tf.equal(x, tf.constant(np.arange(self.common), x.dtype)), x.dtype)]
        known = tf.cast(is_known, x.dtype)
        if self.effects:
            places = tf.cast(tf.where(is_known, x + 1, tf.zeros_like(x)), tf.int32)
            blocks.append(
                tf.gather(constant(np.array(self.effects), x.dtype), tf.reshape(places, [-1]))
            )
        surprise = self.surprise * (1 - known)
        if self.added:
            number = tf.nn.relu(x + 1 + self.added - len(self.levels))
            surprise += _SURPRISE_STEP * number * tf.cast(x < len(self.levels), x.dtype)
        return blocks, surprise


Column = Number | Date | Category


def features_of(columns: list[Column], numbers: list[tf.Tensor]) -> tf.Tensor:
    """The last is 0 in training, so its weights keep their prior, and it adds uncertainty."""
    blocks, surprises = zip(
        *(x.features(n) for x, n in zip(columns, numbers, strict=True)), strict=True
    )
    surprise = sum((each * each for each in surprises), tf.zeros_like(numbers[0]))
    return tf.concat([*(block for each in blocks for block in each), tf.sqrt(surprise)], axis=1)


def numbers_of(columns: Sequence[Column], x: Any) -> Array:
    """Each value of a DataFrame or a matrix as one number."""
    pairs = zip(columns, raw.columns_of(x), strict=True)
    return np.column_stack([each.numbers(f"X[{each.name!r}]", values) for each, values in pairs])


def with_text_read(x: Any, facts: Mapping[str, list[Any]]) -> Any:
    """For a table of plain numbers, whose estimator's `facts` have each column's decimal mark."""
    if not raw.is_frame(x) or all(each.kind in "biuf" for each in x.dtypes):
        return x
    if len(marks := [each.get("decimal") for each in facts.get("ranges", ())]) != x.shape[1]:
        marks = [None] * x.shape[1]
    return numbers_of([Number(str(k), decimal=v) for k, v in zip(x.columns, marks, strict=True)], x)


def config_of(column: Column) -> dict[str, Any]:
    return {"kind": column.kind, **vars(column)}


def from_config(config: dict[str, Any]) -> Column:
    kinds: Any = {kind.kind: kind for kind in (Number, Date, Category)}
    return kinds[config["kind"]](**{k: v for k, v in config.items() if k != "kind"})
