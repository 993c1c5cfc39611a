"""The kinds of a table's columns, and the features that a network gets from each.

A raw value first becomes one number: itself, a level's code, or days. Python does that in `numbers`
and a graph in `parse`. The fields of these classes are a saved format.
"""

import dataclasses
import math
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf

from tfsvi._columns import raw
from tfsvi._utils.arguments import Array

SURPRISE = 0.5  # at a value that `fit` never saw, in standard deviations of a feature
MISSING_LEVEL = float(np.finfo(np.float32).min)  # among levels that are numbers


@dataclasses.dataclass(frozen=True)
class Number:
    """Gives itself, its inverse sinh if it is skewed, and whether it is missing if any was."""

    name: str
    fill: float = 0.0
    has_holes: bool = False
    knee: tuple[float, float] | None = None  # where the inverse sinh is centred, and its unit

    kind: ClassVar[str] = "number"
    is_text: ClassVar[bool] = False

    def read(self, name: str, values: Any) -> Array:
        """Users' values as a graph takes them."""
        return raw.numbers(name, values, np.float32)

    def numbers(self, name: str, values: Any) -> Array:
        return raw.numbers(name, values, np.float64)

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
        return ([*blocks, missing], 0.0) if self.has_holes else (blocks, SURPRISE * missing)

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

    kind: ClassVar[str] = "date"
    is_text: ClassVar[bool] = True

    def read(self, name: str, values: Any) -> Array:
        times = raw.times(name, values, self.zone)
        return np.where(np.isnat(times), "", np.datetime_as_string(times)).astype(object)

    def numbers(self, name: str, values: Any) -> Array:
        since = raw.times(name, values, self.zone) - np.datetime64(self.origin, "D")
        return since / np.timedelta64(1, "D")

    def parse(self, values: tf.Tensor, table: Any) -> tf.Tensor:
        """A string that is no date becomes infinite, so that its row gets no answer."""
        is_date = tf.strings.regex_full_match(values, raw.LOCAL_TIME + "Z?" * (self.zone == "UTC"))
        digits = tf.strings.regex_replace(tf.where(is_date, values, "0"), r"\..*|\D", "") + "0" * 14
        year, month, day, hour, minute, second = (
            tf.strings.to_number(tf.strings.substr(digits, start, length), tf.float64)
            for start, length in ((0, 4), (4, 2), (6, 2), (8, 2), (10, 2), (12, 2))
        )
        # Years that start in March have their leap day last.
        year, month = year + (month - 3) // 12, (month - 3) % 12
        days = 365 * year + year // 4 - year // 100 + year // 400 + (153 * month + 2) // 5 + day
        days += (hour + (minute + second / 60) / 60) / 24 - 719469 - self.origin
        other = tf.where(tf.equal(values, ""), math.nan, math.inf)
        return tf.where(is_date, tf.cast(days, tf.float32), other)

    @property
    def indicators(self) -> list[bool]:
        return [False] + [True] * (2 * len(self.periods) + self.has_holes)

    def _of_filled(self, x: tf.Tensor, missing: tf.Tensor) -> list[tf.Tensor]:
        if not self.periods:
            return [x]
        turns = x / tf.constant(self.periods, x.dtype)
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

    kind: ClassVar[str] = "category"

    @property
    def is_text(self) -> bool:
        return isinstance(self.levels[0], str)

    def read(self, name: str, values: Any) -> Array:
        return raw.text(values) if self.is_text else raw.numbers(name, values, np.float32)

    def numbers(self, name: str, values: Any) -> Array:
        given = self.read(name, values)
        given = given if self.is_text else np.nan_to_num(given, nan=MISSING_LEVEL)
        codes = {level: code for code, level in enumerate(self.levels)}
        return np.array([codes.get(each, -1) for each in given.tolist()], float)

    def parse(self, values: tf.Tensor, table: Any) -> tf.Tensor:
        if self.is_text:
            return tf.cast(table.lookup(values), tf.float32)
        values = tf.where(tf.not_equal(values, values), MISSING_LEVEL, values)
        matches = tf.cast(tf.equal(values, tf.constant(self.levels)), tf.float32)
        return tf.matmul(matches, np.arange(1, len(self.levels) + 1, dtype="float32")[:, None]) - 1

    @property
    def indicators(self) -> list[bool]:
        return [True] * self.common + [False] * (len(self.effects[0]) if self.effects else 0)

    def features(self, x: tf.Tensor) -> tuple[list[tf.Tensor], Any]:
        is_known = tf.logical_and(x >= 0, x < len(self.levels))
        blocks = [tf.cast(tf.equal(x, tf.constant(np.arange(self.common), x.dtype)), x.dtype)]
        known = tf.cast(is_known, x.dtype)
        if self.effects:
            places = tf.cast(tf.where(is_known, x + 1, tf.zeros_like(x)), tf.int32)
            blocks.append(tf.gather(tf.constant(self.effects, x.dtype), tf.reshape(places, [-1])))
        return blocks, self.surprise * (1 - known)


Column = Number | Date | Category


def features_of(columns: list[Column], numbers: list[tf.Tensor]) -> tf.Tensor:
    """The last is 0 in training, so its weights keep their prior, and it adds uncertainty."""
    blocks, surprises = zip(
        *(x.features(n) for x, n in zip(columns, numbers, strict=True)), strict=True
    )
    surprise = sum((each * each for each in surprises), tf.zeros_like(numbers[0]))
    return tf.concat([*(block for each in blocks for block in each), tf.sqrt(surprise)], axis=1)


def config_of(column: Column) -> dict[str, Any]:
    return {"kind": column.kind, **vars(column)}


def from_config(config: dict[str, Any]) -> Column:
    kinds: Any = {kind.kind: kind for kind in (Number, Date, Category)}
    return kinds[config["kind"]](**{k: v for k, v in config.items() if k != "kind"})
