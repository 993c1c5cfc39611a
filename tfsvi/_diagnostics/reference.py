"""The skill of a quick regression, which shows how much there is to learn in some rows."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial.distance import pdist, squareform

from tfsvi._data.identities import Copies, identities
from tfsvi._diagnostics.skill import Targets
from tfsvi._utils.arguments import Array
from tfsvi._utils.columns import principal_axes
from tfsvi._utils.ridge import LeaveOutRidge

MOST_ROWS, _FEWEST_ROWS = 384, 8
_RIDGES = np.geomspace(1e-6, 1e2, 17)
_ORDERS, _LEVEL, _TESTED_COLUMNS = 1000, 0.005, 3  # of the permutation test
_FAR = 5.0  # standard deviations, at which an input is cut off


def reference_skill(inputs: Sequence[Array], targets: Targets) -> float:
    """That of kernel ridge regression, with each row left out in turn, or 0 if it could be chance.

    A model that falls far short of it has missed something. Text inputs are not read.
    """
    numeric = [each.reshape(len(each), -1) for each in inputs if each.dtype.kind not in "OSU"]
    if not numeric:
        return 0.0
    x = np.hstack(numeric).astype(float)
    kept = Copies(identities([x, targets.values])).originals()
    if len(kept) < _FEWEST_ROWS:
        return 0.0
    y = targets.centered()[kept]
    y -= y.mean(axis=0)
    strengths, axes = np.linalg.eigh(_centered_kernel(x[kept]))
    if _could_be_chance(np.abs(strengths), axes, y):
        return 0.0
    rows, ones = np.arange(len(y)), np.ones(len(y))
    # The large constant feature leaves each row out of the level too.
    regression = LeaveOutRidge(np.c_[axes * np.abs(strengths) ** 0.5, 100 * ones], ones, rows, ones)
    best = min(np.sum((y - regression.fit(y, ridge).left_out) ** 2) for ridge in _RIDGES[:, None])
    of_constant = np.sum(y**2) / (1 - 1 / len(y)) ** 2
    return max(float(1 - np.sqrt(best / of_constant)), 0.0)


def _centered_kernel(x: Array) -> Array:
    """A Gaussian one on standardised columns, as wide as the rows' mean distance."""
    known = np.ma.masked_invalid(x)
    x = np.clip(((known - known.mean(axis=0)) / (known.std(axis=0) + 1e-30)).filled(0), -_FAR, _FAR)
    distances = squareform(pdist(x, "sqeuclidean"))
    kernel = np.exp(-distances / (2 * distances.mean() + 1e-30))
    kernel -= kernel.mean(axis=0)
    return kernel - kernel.mean(axis=1, keepdims=True)


def _could_be_chance(strengths: Array, axes: Array, y: Array) -> bool:
    """A permutation test of the marginal likelihood, whose level holds for noise of any shape."""
    y = y @ principal_axes(y, _TESTED_COLUMNS)[1]
    orders = np.random.default_rng(0).permuted(np.indices([_ORDERS, len(y)])[1], axis=1)
    orders[0] = np.arange(len(y))
    squares = sum((column[orders] @ axes) ** 2 for column in y.T)
    variances = 1 + strengths[:, None] / _RIDGES
    losses = (len(y) - 1) * np.log(squares @ (1 / variances) + 1e-30) + np.log(variances).sum(0)
    best = losses.min(axis=1)
    return bool(np.mean(best <= best[0] + 1e-6) > _LEVEL)
