"""From a category's value to its level's code, or -1, in Python and in a graph.

Text is looked up as it is, then without stray spaces, and then without its case and padding too.
"""

import functools
import math
import re
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tfsvi._utils.arguments import Array

_PADDED = r"^0*([0-9]+?)(\.0*)?$"
_FOLDED = "\0"  # starts such a form, so that no value equals it
_MOST_COMPARED = 32


def trimmed(text: str) -> str:
    return " ".join(text.split())


def folded(text: str) -> str:
    return _FOLDED + re.sub(_PADDED, r"\1", trimmed(text).lower())


def spellings(levels: Sequence[str]) -> dict[str, int]:
    """The code for each form of a level. Where levels share one, the first has it."""
    pairs = list(enumerate(levels))[::-1]
    return {form(level): code for form in (folded, trimmed, str) for code, level in pairs}


def codes_of_text(values: Array, levels: Sequence[str]) -> Array:
    known = spellings(levels)

    @functools.cache
    def code(text: str) -> int:
        return known.get(text, known.get(trimmed(text), known.get(folded(text), -1)))

    return np.array(list(map(code, values)), float)


def lookup_table(levels: Sequence[str]) -> tf.lookup.StaticHashTable:
    known = spellings(levels)
    with tf.init_scope():
        codes = tf.constant(list(known.values()), tf.int64)
        return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([*known], codes), -1)


def looked_up(values: tf.Tensor, table: tf.lookup.StaticHashTable) -> tf.Tensor:
    trim = tf.strings.strip(tf.strings.regex_replace(values, r"[\s\v\x1c-\x1f\x85\p{Z}]+", " "))
    fold = _FOLDED + tf.strings.regex_replace(tf.strings.lower(trim, "utf-8"), _PADDED, r"\1")
    codes = table.lookup(values)
    for form in (trim, fold):
        codes = tf.where(codes >= 0, codes, table.lookup(form))
    return tf.cast(codes, tf.float32)


def searched(values: tf.Tensor, levels: Sequence[float]) -> tf.Tensor:
    """For numbers, `[rows, 1]`. Many levels take a binary search, of ops that any device has."""
    known, codes = np.array(levels, np.float32), np.arange(1, len(levels) + 1, dtype=np.float32)
    if len(levels) <= _MOST_COMPARED:
        return tf.matmul(tf.cast(tf.equal(values, known), tf.float32), codes[:, None]) - 1
    steps = math.ceil(math.log2(len(levels)))
    order = np.pad(np.argsort(known), (0, 2**steps - len(levels)), "edge")
    known, codes, values = tf.constant(known[order]), codes[order], tf.reshape(values, [-1])

    def at(table: tf.Tensor | Array, places: tf.Tensor) -> tf.Tensor:
        return tf.gather(table, tf.cast(places, tf.int32))

    places = tf.zeros_like(values)
    for step in 2.0 ** np.arange(steps)[::-1]:
        places += step * tf.cast(at(known, places + step) <= values, tf.float32)
    is_level = tf.cast(tf.equal(at(known, places), values), tf.float32)
    return tf.reshape(is_level * at(codes, places) - 1, [-1, 1])
