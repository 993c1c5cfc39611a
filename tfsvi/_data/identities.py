"""Numbers that tell rows apart by their inputs, wherever in the data they come."""

import zlib
from collections.abc import Sequence

import numpy as np

from tfsvi._utils.arguments import Array

_VALUES_AT_ONCE = 2**16
_MOST_COPIES = 10  # on average; with more, the rows take few values, and fresh ones repeat them


def identities(inputs: Sequence[Array]) -> Array:
    """A hash of each row, alike in every process. Zeros that pad a row's end do not change it.

    Models save these for their held-out rows, so a change to the hash needs a new format version.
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


def are_among(found: Array, chosen: Array) -> Array:
    """`np.isin`, but quicker, for a `chosen` that is sorted."""
    if not len(chosen):
        return np.zeros(len(found), bool)
    return chosen.take(np.searchsorted(chosen, found), mode="clip") == found


def as_numbers(array: Array) -> Array:
    """In float64, with a hash for a string."""
    return (_words(array) if array.dtype.kind in "OSU" else array).astype(np.float64)


def without_copies(found: Array) -> Array:
    """The places of the first rows with these identities, or of all if they take few values."""
    firsts = np.sort(np.unique(found, return_index=True)[1])
    return np.arange(len(found)) if len(firsts) < max(len(found) / _MOST_COPIES, 2) else firsts


def _words(array: Array) -> Array:
    if array.dtype.kind in "OSU":
        texts = (x if isinstance(x, bytes) else str(x).encode() for x in array.flat)
        return np.fromiter(map(zlib.crc32, texts), np.uint64).reshape(array.shape)
    if array.dtype.kind == "f":  # a float64 twin of a network must know the same rows
        with np.errstate(over="ignore"):
            array = array.astype(np.float32)
    words = (array.astype(np.float64) + 0.0).view(np.uint64)  # the sum turns -0 into 0
    return words ^ (words >> 32)


def scrambled(words: Array) -> Array:
    """A bijection that keeps 0, with the constants of SplitMix64."""
    words = (words ^ (words >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> 27)) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> 31)
