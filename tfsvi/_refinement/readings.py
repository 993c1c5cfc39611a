"""What a refinement reads from one pass through a network, with every kernel at its mean."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg

from tfsvi._utils.arguments import Array


@dataclasses.dataclass(frozen=True)
class Stage:
    """A dense variational layer of the stack that ends the network."""

    layer: int  # its place in the order of calls
    activation: int  # 0 for its own, or else which of the network's activation layers follows it


class Readings(NamedTuple):
    """Tensors or arrays. Where the outputs are a sequence, each position counts as a row."""

    latent: Any  # the outputs before any last activation, `[rows, width]`
    inputs: list[Any]  # of the last layer, and then of each stage below it, `[rows, units]`
    slopes: list[Any]  # of the activations that gave those inputs, where a stage gave them
    location: Any  # where the kernel term sees a row, `[rows, coordinates]`


class View(NamedTuple):
    """One description of a batch, in which novelty measures distances."""

    values: Any  # `[batch, width]`
    kind: str  # "inputs", "channels" or "hidden"


def principal_axes(centered: Array, count: int) -> tuple[Array, Array]:
    """Up to `count` leading variances of `[rows, width]`, and their axes as columns."""
    rows, width = centered.shape
    if width <= 4 * count:
        basis = np.eye(width)
    else:  # a few rounds of subspace iteration are then much quicker
        basis = np.random.default_rng(0).normal(size=(width, 2 * count))
        for _ in range(3):
            basis = scipy.linalg.qr(centered.T @ (centered @ basis), mode="economic")[0]
    projected = centered @ basis
    variances, axes = np.linalg.eigh(projected.T @ projected / rows)
    return np.maximum(variances[::-1][:count], 0), basis @ axes[:, ::-1][:, :count]


def column_scales(values: Array) -> Array:
    """Each column's spread. A rare value is at most ten of them out, and any change is far."""
    size = np.maximum(np.abs(values).max(axis=0), 1)
    spread = np.maximum(values.std(axis=0), np.ptp(values, axis=0) / 10)
    return np.where(spread > 1e-7 * np.abs(values).max(axis=0), spread, 0.1 * size)
