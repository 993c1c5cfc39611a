"""A row's identity is a hash of its values, so it is the same wherever in the data the row comes.

Identities (`ids`) name the held-out rows across shuffles, fits and files, and reveal copies.
"""

import zlib
from collections.abc import Sequence

import numpy as np

from tfsvi._utils.arguments import Array

_VALUES_AT_ONCE = 2**16
_MOST_MEAN_COUNT = 10


def identities(inputs: Sequence[Array]) -> Array:
    """A hash of each row, alike in every process. Zeros that pad a row's end do not change it.

    Saved models refer to these, so a change to the hash needs a new format version.
    """
    total = np.zeros(len(inputs[0]), np.uint64)
    for index, array in enumerate(inputs):
        width = max(array[:1].size, 1)
        keys = scrambled(np.arange(1, width + 1, dtype=np.uint64) + np.uint64(index << 40)) | 1
        rows = max(_VALUES_AT_ONCE // width, 1)
        for start in range(0, len(array), rows):
            words = _words(array[start : start + rows])
            words = words.reshape(len(words), -1)
            total[start : start + rows] += scrambled(words * keys[: words.shape[1]]).sum(axis=1)
    return (scrambled(total + np.uint64(1)) >> 2).astype(np.int64)


class Copies:
    """Which rows are equal, by their identities.

    Attributes:
        ids: The distinct identities, sorted. `firsts` has the place of each one's first row, and
            `counts` the number of its rows.
        numbers: For each row, the place of its identity in `ids`.
    """

    def __init__(self, ids: Array) -> None:
        self.ids, self.firsts, self.numbers, self.counts = np.unique_all(ids)

    def agree_on(self, values: Array) -> Array:
        """For each row, whether all the rows that equal it have the same one of these values."""
        differs = values != values[self.firsts[self.numbers]]
        return np.bincount(self.numbers, differs)[self.numbers] == 0

    def sources(self, outcomes: Array | None = None) -> Array:
        """For each row, the place of the first row that it was copied from, or else its own.

        Equal rows are independent repeats, and no copies, if their `outcomes` differ, or if the
        rows take so few values that new ones will equal them too.
        """
        own = np.arange(len(self.numbers))
        if len(self.ids) < max(len(own) / _MOST_MEAN_COUNT, 2):
            return own
        firsts = self.firsts[self.numbers]
        return firsts if outcomes is None else np.where(self.agree_on(outcomes), firsts, own)

    def originals(self) -> Array:
        """The places of the rows that are not copies."""
        return np.unique(self.sources())


def are_among(ids: Array, chosen: Array) -> Array:
    """`np.isin`, but quicker, for a `chosen` that is sorted."""
    if not len(chosen):
        return np.zeros(len(ids), bool)
    return chosen.take(np.searchsorted(chosen, ids), mode="clip") == ids


def as_numbers(array: Array) -> Array:
    """In float64, with a hash for a string."""
    return (_words(array) if array.dtype.kind in "OSU" else array).astype(np.float64)


def scrambled(words: Array) -> Array:
    """The finaliser of SplitMix64: a bijection that mixes the bits, and keeps 0."""
    words = (words ^ (words >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> 27)) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> 31)


def _words(array: Array) -> Array:
    """Each value as 64 bits."""
    if array.dtype.kind in "OSU":
        texts = (x if isinstance(x, bytes) else str(x).encode() for x in array.flat)
        return np.fromiter(map(zlib.crc32, texts), np.uint64).reshape(array.shape)
    if array.dtype.kind == "f":  # a float64 twin of a network must know the same rows
        with np.errstate(over="ignore"):
            array = array.astype(np.float32)
    words = (array.astype(np.float64) + 0.0).view(np.uint64)  # the sum turns -0 into 0
    return words ^ (words >> 32)
