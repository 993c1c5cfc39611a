"""Training noise, as a hash of a key and a counter.

TensorFlow's generators are slow under XLA on a CPU, and give other values there than outside it.
A hash costs a few integer operations, and is the same eagerly, in a graph and under XLA.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

_GOLDEN_RATIO = 0x9E3779B9  # 2**32 / phi, which spreads small integers over all 32 bits
_BITS_OF_ONE = 0x3F800000
# A fit of sqrt(2) * erfinv(u) / u, as a function of -log(1 - u^2), within 0.001%.
_NUMERATOR = [0.008023986, 0.075656874, 0.42209459, 1.2533111]
_DENOMINATOR = [0.00041973679, 0.028033479, 0.074881594, 1.0]


@dataclasses.dataclass(frozen=True)
class Noise:
    """Random values that depend only on a 64-bit key and, where rows differ, on the row's number.

    `first_row` is the number of the batch's first row, so a row gets the same values however
    the data is cut into batches.
    """

    key: tuple[tf.Tensor, tf.Tensor]
    first_row: tf.Tensor | int = 0

    @classmethod
    def from_seed(
        cls, seed: tf.Tensor | tuple[int, int], first_row: tf.Tensor | int = 0
    ) -> "Noise":
        """`seed` is a pair of integers, such as a `SeedGenerator`'s (seed, counter)."""
        words = tf.cast(seed, tf.uint32)
        high = _scramble(words[0] + _word(_GOLDEN_RATIO))
        low = _scramble(words[1] + high)
        return cls((_scramble(high + low), low), first_row)

    def stream(self, number: ArrayLike) -> "Noise":
        """Noise that is independent of this, and of every other `number`."""
        offset = _word(_GOLDEN_RATIO * (np.asarray(number) + 1))
        return Noise((_scramble(self.key[0] + offset), self.key[1] + offset), self.first_row)

    def normal(self, shape: tf.TensorShape) -> tf.Tensor:
        """Standard normal values that all rows share."""
        shared = Noise(self.key).normal_for_rows(math.prod(shape[:-1]), shape[-1])
        return tf.reshape(shared, shape)

    def normal_for_rows(self, rows: tf.Tensor | int, width: int) -> tf.Tensor:
        """Standard normal values, `[rows, width]`."""
        columns = tf.cast(tf.range(width), tf.uint32) * _word(_GOLDEN_RATIO)
        return _to_normal(_scramble(self._row_words(rows) + columns))

    def signs_for_rows(self, rows: tf.Tensor | int, widths: Sequence[int]) -> list[tf.Tensor]:
        """For each width, -1 or 1 in `[rows, width]`, from one random word of each row."""
        words = self.stream(range(len(widths)))._row_words(rows)  # noqa: SLF001 (its own class)
        return list(map(_to_signs, tf.split(words, len(widths), axis=1), widths))

    def _row_words(self, rows: tf.Tensor | int) -> tf.Tensor:
        """`[rows, keys]`. With one round, every key would read a window of one sequence."""
        row = tf.cast(tf.range(rows), tf.uint32)[:, None] + tf.cast(self.first_row, tf.uint32)
        return _scramble(tf.bitwise.bitwise_xor(_scramble(row + self.key[0]), self.key[1]))


def _word(value: Any) -> tf.Tensor:
    return tf.constant(np.uint32(value % 2**32))


def _scramble(words: tf.Tensor) -> tf.Tensor:
    """A bijection in which each input bit flips half the output bits (MurmurHash3's constants)."""

    def fold(words: tf.Tensor, shift: int) -> tf.Tensor:
        return tf.bitwise.bitwise_xor(words, tf.bitwise.right_shift(words, _word(shift)))

    return fold(fold(fold(words, 16) * _word(0x85EBCA6B), 13) * _word(0xC2B2AE35), 16)


def _to_signs(words: tf.Tensor, width: int) -> tf.Tensor:
    # An odd multiplier keeps a word uniform, and each brings other bits of it to the top.
    multipliers = np.random.RandomState(0).randint(2**32, size=width, dtype=np.uint32) | 1
    sign_bit = tf.bitwise.bitwise_and(words * multipliers, _word(1 << 31))
    return tf.bitcast(tf.bitwise.bitwise_or(sign_bit, _word(_BITS_OF_ONE)), tf.float32)


def _to_normal(bits: tf.Tensor) -> tf.Tensor:
    # The midpoints of 2**23 equal cells are exact in float32, symmetric, and never reach -1 or 1.
    cell = tf.cast(tf.bitcast(tf.bitwise.right_shift(bits, _word(9)), tf.int32), tf.float32)
    uniform = (cell + (0.5 - 2.0**22)) * 2.0**-22
    depth = -tf.math.log((1 - uniform) * (1 + uniform))
    # XLA repeats cheap arithmetic in every op that uses its result, but never a division.
    return uniform * tf.math.polyval(_NUMERATOR, depth) / tf.math.polyval(_DENOMINATOR, depth)
