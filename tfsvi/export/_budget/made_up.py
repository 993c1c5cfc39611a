"""Rows that are made up from real ones, near them and far from them."""

import math

import numpy as np

from tfsvi._refinement.mean_pass import is_embedding
from tfsvi._tables.kinds import Category
from tfsvi._utils.arguments import Array
from tfsvi._utils.columns import column_scales
from tfsvi.export._graph import Tensors, TFLiteGraph

# For each step, the share of the rows that take it, and its least and largest size.
_CROSSING = 0.6, 0.05, 0.5  # the chance for each value
_BLEND = 0.5, 0.05, 0.6  # of the way to another row, or away from it
_NOISE, _WILD_NOISE = (0.35, 0.02, 1.0), (0.02, 1.0, 10.0)  # this and the next are in spreads
_JUMP, _WILD_JUMP = (0.2, 0.5, 2.0), (0.02, 2.0, 20.0)
_UNSEEN_SHARE = 0.04


class RowMaker:
    """Sees rows as a file takes them, with all of their inputs side by side in one matrix.

    Attributes:
        real: The user's rows, in that form.
    """

    def __init__(self, graph: TFLiteGraph, rows: Tensors) -> None:
        self._like, signature = rows, graph.signature
        parts = [x.reshape(len(x), -1) for x in rows.values()]
        self.real = np.hstack(parts, dtype=np.float32)
        self._starts = np.cumsum([0, *(each.shape[1] for each in parts)])
        holed = np.ma.masked_invalid(self.real)
        known = np.where(np.ma.getmaskarray(holed), holed.mean(axis=0).filled(0), self.real)
        self._spreads = np.float32(column_scales(known))

        # A code can only be swapped for another row's, and so can a float that may be an index.
        is_code = np.concatenate([np.full(x.shape[1], x.dtype.kind != "f") for x in parts])
        if any(map(is_embedding, graph.layers())):
            is_code |= (known == np.round(known)).all(axis=0)
        self._unseen: dict[int, float] = {}  # by column, a value that a table takes as unknown
        if signature.table and not signature.table.encoding.is_plain:
            for at, column in enumerate(signature.table.encoding.columns):
                index, offset = (at, 0) if signature.takes_columns else (0, at)
                place = self._starts[signature.table_inputs[index]] + offset
                is_code[place] = isinstance(column, Category)
                self._unseen[place] = -1 if is_code[place] and column.is_text else np.nan
        self._is_number = ~is_code
        # A column of two values, such as an indicator, takes no blend and no noise.
        is_flag = ((known == known.min(axis=0)) | (known == known.max(axis=0))).all(axis=0)
        self._is_smooth = self._is_number & ~is_flag

    def around(self, seeds: Array, count: int, random: np.random.Generator) -> Array:
        """Each is one of the `seeds` after some of these steps, which are of many sizes.

        It is crossed with a second row, blended with a third, gets noise, has one value moved by
        up to many times its range, or loses one.
        """
        rows, crossed, blended = (seeds[random.integers(len(seeds), size=count)] for _ in range(3))
        width, places = rows.shape[1], np.arange(count)

        def sizes(share: float, least: float, most: float) -> Array:
            size = np.exp(random.uniform(math.log(least), math.log(most), (count, 1)))
            return (size * (random.random((count, 1)) < share)).astype(np.float32)

        rows = np.where(random.random(rows.shape, np.float32) < sizes(*_CROSSING), crossed, rows)
        signs = random.choice(np.array([-1, 1, 1], np.float32), (count, 1))
        steps = signs * sizes(*_BLEND) * np.nan_to_num(blended - rows)
        noise = self._spreads * random.standard_normal(rows.shape, np.float32)
        rows += self._is_smooth * (steps + noise * (sizes(*_NOISE) + sizes(*_WILD_NOISE)))
        moved = random.integers(width, size=count)
        jumps = (sizes(*_JUMP) + sizes(*_WILD_JUMP))[:, 0] * random.normal(size=count)
        rows[places, moved] += jumps * (self._spreads * self._is_number)[moved]
        if self._unseen:
            lost = random.integers(len(self._unseen), size=int(_UNSEEN_SHARE * count))
            columns, values = map(np.array, zip(*self._unseen.items(), strict=True))
            rows[random.integers(count, size=len(lost)), columns[lost]] = values[lost]
        return rows

    def inputs(self, rows: Array) -> Tensors:
        """The matrix as the file's inputs."""
        parts = dict(zip(self._like, np.split(rows, self._starts[1:-1], axis=1), strict=True))
        return {
            k: parts[k].reshape(-1, *x.shape[1:]).astype(x.dtype) for k, x in self._like.items()
        }


def taken(arrays: Tensors, rows: Array) -> Tensors:
    return {name: each[rows] for name, each in arrays.items()}


def are_finite(arrays: Tensors) -> Array:
    """For each row, whether all of its values are."""
    return np.all([np.isfinite(x).reshape(len(x), -1).all(axis=1) for x in arrays.values()], axis=0)
