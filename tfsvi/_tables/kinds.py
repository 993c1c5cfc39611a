"""The kinds of a table's columns, and the features that a network gets from each.

A value first becomes one number (itself, a level's code, or days), and that becomes features. So a
kind reads one column: a pair, such as latitude and longitude, is two.

A new kind is a class here with a `kind` of its own, listed in `Column` and `KINDS`, which
`outlining.column_of` must recognise. Subclass `Number`, as `Date` does, and replace what differs:

    is_text      whether the network's input for it is a string
    read         users' values, as that input takes them
    numbers      users' values as numbers, in Python
    parse        that input as the same numbers, in a graph
    _shape       what it learns from the training rows, rounded by `_utils/anonymity.py`
    _of_filled   its features, the number itself first; `indicators` marks those not to be scaled
    described    its entry in an exported file's description

A kind whose input is text also needs its numbers in the clients of the top-level `export/` folder,
since a TFLite file takes those. The fields of these classes are a saved format.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import scipy
import tensorflow as tf

from tfsvi._network.column_names import range_of
from tfsvi._tables import clock, levels, raw, spelling
from tfsvi._utils.anonymity import rounded_quantile
from tfsvi._utils.arguments import Array
from tfsvi._utils.numerics import constant

SURPRISE = 0.5  # at a value that `fit` never saw, in standard deviations of a feature
MISSING_LEVEL = float(np.finfo(np.float32).min)  # among levels that are numbers
_SKEWED = 2.0
_WEEK = 7.0
_PERIODS = {1.0: 3, _WEEK: 3, 365.2425: 2}  # in days, with their harmonics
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
    # For a file's description: the rounded range, and any unit.
    about: dict[str, Any] = dataclasses.field(default_factory=dict, kw_only=True)

    kind: ClassVar[str] = "number"
    is_text: ClassVar[bool] = False
    code_dtype: ClassVar[type] = np.float32  # in which TFLite takes its numbers

    def adapted(self, values: Array, distinct: Array) -> "Number":
        """With what it learns from its numbers in all the rows, and in the distinct ones."""
        known = distinct[~np.isnan(distinct)]
        about, has_holes = self.about | range_of(values), len(known) < len(distinct)
        column = dataclasses.replace(self, about=about, has_holes=has_holes)
        if not len(known):
            return column
        return dataclasses.replace(column, fill=rounded_quantile(known, 0.5), **self._shape(known))

    def _shape(self, values: Array) -> dict[str, Any]:
        """A skewed column's knee: its short end, and a typical distance from there."""
        if len(np.unique(values)) < 8:
            return {}
        skew = scipy.stats.skew((values - np.median(values)) / np.ptp(values))
        if not abs(skew) > _SKEWED:
            return {}
        end = rounded_quantile(values, 0.01 if skew > 0 else 0.99)
        distances = np.abs(values - end)
        return {"knee": (end, rounded_quantile(distances[distances > 0], 0.25))}

    def described(self) -> dict[str, Any]:
        """Its entry in a file's description."""
        mark = {"decimal": self.decimal} if self.decimal else {}
        return {"label": self.name, **self.about, **mark}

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
        return ([False, False] if self.knee else [False]) + ([True] if self.has_holes else [])

    def features(self, x: tf.Tensor) -> tuple[list[tf.Tensor], Any]:
        """From `[rows, 1]` to blocks `[rows, n]`, and a surprise at what `fit` never saw."""
        # Only NaN fails these tests. A GPU refuses `x != x`, and a test that two ops read.
        zero = tf.zeros((), x.dtype)
        missing = tf.where(x <= math.inf, zero, 1 + zero)
        x = tf.where(x >= -math.inf, x, zero) + missing * tf.constant(self.fill, x.dtype)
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

    def _shape(self, values: Array) -> dict[str, Any]:
        """The periods that the dates cover more than once, and at more than one phase."""
        periods = (
            period / harmonic
            for period, harmonics in _PERIODS.items()
            if np.ptp(values) > 1.5 * period and np.ptp(values % period) > 1e-6
            for harmonic in range(1, harmonics + 1)
        )
        return {"periods": tuple(periods)}

    def described(self) -> dict[str, Any]:
        origin = str(np.datetime64(self.origin, "D"))
        spelled = {} if self.format == spelling.ISO else {"date_format": self.format}
        return super().described() | {"days_since": origin, "time_zone": self.zone} | spelled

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
        return [False] + [True, True] * len(self.periods) + ([True] if self.has_holes else [])

    def _of_filled(self, x: tf.Tensor, missing: tf.Tensor) -> list[tf.Tensor]:
        if not self.periods:
            return [x]
        # Whole weeks go first, or float32 would round a short period's thousands of turns.
        divides = [math.isclose(_WEEK / each, round(_WEEK / each)) for each in self.periods]
        rest = x - tf.floor(x / _WEEK) * tf.constant(np.where(divides, _WEEK, 0), x.dtype)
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
    code_dtype: ClassVar[type] = np.int32

    @property
    def is_text(self) -> bool:
        return isinstance(self.levels[0], str)

    def described(self) -> dict[str, Any]:
        levels = [None if each == MISSING_LEVEL else each for each in self.levels]
        return {"label": self.name, "levels": levels}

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
        surprise = self.surprise * (1 - known) if self.surprise else 0.0
        if self.added:
            number = tf.nn.relu(x + 1 + self.added - len(self.levels))
            surprise += _SURPRISE_STEP * number * tf.cast(x < len(self.levels), x.dtype)
        return blocks, surprise


Column = Number | Date | Category
KINDS: dict[str, type[Column]] = {"number": Number, "date": Date, "category": Category}


def numbers_of(columns: Sequence[Column], x: Any) -> Array:
    """Each value of a DataFrame or a matrix as one number."""
    pairs = zip(columns, raw.columns_of(x), strict=True)
    return np.column_stack([each.numbers(f"X[{each.name!r}]", values) for each, values in pairs])


def config_of(column: Column) -> dict[str, Any]:
    fields = {each.name: getattr(column, each.name) for each in dataclasses.fields(column)}
    return {"kind": column.kind, **fields}


def from_config(config: dict[str, Any]) -> Column:
    return KINDS[config["kind"]](**{key: value for key, value in config.items() if key != "kind"})
