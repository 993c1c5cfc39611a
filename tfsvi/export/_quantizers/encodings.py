"""Smaller ways to store a constant. They depend on its values alone, never on data."""

import dataclasses

import numpy as np

from tfsvi._utils.arguments import Array

_OP_BYTES = 120  # what one more op, with its tensors, adds to a file
_FLOAT16 = np.finfo(np.float16)


@dataclasses.dataclass(frozen=True, eq=False)
class Encoding:
    """x @ kernel = ((x * input_scales) @ projection @ values) * output_scales + x @ shared.

    A part that is None is left out. `values` has the original's layout.
    """

    label: str
    values: Array
    step: float | None = None  # what 1 stands for, if `values` holds integers
    rounds_inputs: bool = False  # for the quicker integer product
    input_scales: Array | None = None
    projection: Array | None = None
    output_scales: Array | None = None
    shared: Array | None = None

    @property
    def size(self) -> int:
        parts = self.values, self.input_scales, self.projection, self.output_scales, self.shared
        return sum(each.nbytes + _OP_BYTES for each in parts if each is not None)


def table_encodings(table: Array) -> list[Encoding]:
    """For noise and embeddings, which have no product to take their scales."""
    encodings, peak = [], float(np.abs(table).max())
    # An embedding's rows may differ in size, and the rows that check a file need not look them up.
    weakest = np.abs(table).max(axis=-1).min()
    if 0 < peak <= 8 * weakest:
        encodings.append(Encoding("int8", _integers(table / peak), step=peak / 127))
    if _fits_float16(table):
        encodings.append(Encoding("float16", table.astype(np.float16)))
    return encodings


def kernel_encodings(kernel: Array, output_axis: int, input_axis: int | None) -> list[Encoding]:
    """int8 and float16, for any product whose inputs and outputs have their channels last.

    A trained posterior's variances span six orders of magnitude, and int8 spans two. So each
    input and each output gets a scale, which leaves only the range within a row and a column.
    """
    inputs = np.ones((1,), np.float32) if input_axis is None else _peaks(kernel, input_axis)
    inputs = inputs / inputs.max()
    outputs = _peaks(kernel / inputs, output_axis)
    int8 = Encoding(
        "int8",
        _integers(kernel / inputs / outputs),
        step=1 / 127,
        input_scales=None if input_axis is None else inputs.ravel(),
        output_scales=outputs.ravel(),
    )
    if _fits_float16(kernel):
        return [int8, Encoding("float16", kernel.astype(np.float16))]
    outputs = _peaks(kernel, output_axis) / 2**15  # the top of the range leaves most room below
    values = (kernel / outputs).astype(np.float16)
    return [int8, Encoding("float16", values, output_scales=outputs.ravel())]


def dense_encodings(kernel: Array) -> list[Encoding]:
    """For `[outputs, inputs]`, which also has an integer product and may have a low rank."""
    int8, float16 = kernel_encodings(kernel, output_axis=0, input_axis=1)
    quick = dataclasses.replace(int8, label="int8 arithmetic", rounds_inputs=True)
    rank = min(32, kernel.size // (8 * sum(kernel.shape)))  # half the bytes of int8, or fewer
    if rank < 4 or kernel.min() <= 0:
        return [quick, int8, float16]
    small, medium, large = (_factored(kernel, factor * rank) for factor in (1, 2, 3))
    return [small, medium, quick, int8, large, float16]


def stack_encodings(kernels: Array) -> list[Encoding]:
    """For `[draws, inputs, outputs]`. Rounding whole draws would drown their differences."""
    shared = kernels.mean(axis=0)
    encodings = kernel_encodings(kernels - shared, output_axis=2, input_axis=1)
    return [dataclasses.replace(each, shared=shared) for each in encodings]


def _factored(kernel: Array, rank: int) -> Encoding:
    """Keeps `rank - 1` rows or columns of a positive kernel exactly, and the rest as one product.

    That suits trained variances: the data narrows those of a few units, and the others stay near
    the prior's. Both factors are nonnegative, so no input can give a negative variance.
    """
    logs = np.log(kernel)
    rest = [np.arange(size) for size in kernel.shape]
    for _ in range(rank - 1):
        block = logs[np.ix_(*rest)]
        block -= block.mean(axis=0)
        block -= block.mean(axis=1, keepdims=True)
        misfits = [np.square(block).sum(axis=1 - axis) for axis in (0, 1)]
        axis = int(misfits[1].max() > misfits[0].max())
        rest[axis] = np.delete(rest[axis], misfits[axis].argmax())
    rows, columns = (
        np.isin(np.arange(n), each) for n, each in zip(kernel.shape, rest, strict=True)
    )
    levels = kernel[:, columns].mean(axis=1) * rows
    profile = (kernel[rows] / levels[rows, None]).mean(axis=0) * columns
    row_picks, column_picks = (
        np.equal.outer(np.flatnonzero(~each), np.arange(len(each))) for each in (rows, columns)
    )
    left = np.column_stack([levels, row_picks.T, kernel[:, ~columns] * rows[:, None]])
    right = np.vstack([profile, kernel[~rows], column_picks])
    return Encoding(f"rank {rank}", left, projection=right)


def _peaks(kernel: Array, axis: int) -> Array:
    others = tuple(each for each in range(kernel.ndim) if each != axis)
    return np.maximum(np.abs(kernel).max(axis=others, keepdims=True), np.float32(1e-25))


def _integers(fractions: Array) -> Array:
    return np.round(127 * fractions).astype(np.int8)


def _fits_float16(values: Array) -> bool:
    """A positive constant may be a variance, whose smallest values count as much as its largest."""
    peak = np.abs(values).max()
    smallest = values[values > 0].min(initial=peak) if values.min() >= 0 else peak / 256
    return bool(_FLOAT16.smallest_normal <= smallest and peak <= _FLOAT16.max)
