"""Fits an `ExactCorrection`, and fits it anew with further rows."""

import dataclasses
import math

import numpy as np
import scipy.linalg
import scipy.optimize
import tensorflow as tf

from tfsvi._refinement.correction import Metric
from tfsvi._refinement.exact import ExactCorrection, ExactProcess, Kernel, matern_5_2
from tfsvi._refinement.fitting.extraction import HeadData
from tfsvi._refinement.fitting.features import fit_metric
from tfsvi._refinement.fitting.new_rows import NewRows
from tfsvi._refinement.fitting.observations import WorkingResponse
from tfsvi._utils.arguments import Array
from tfsvi._utils.columns import column_scales

_MOST_ROWS = 2048  # of more it keeps a random subset, and the latest of `update`
_MOST_COLUMNS = 64  # of more it sees the principal directions in the network's metric
_TUNING_ROWS = 128
_EXACT = 1e-7  # a noise's variance below this share of the targets' stands only for rounding
_LEAST_NUGGET = 5e-10
_PRIOR_STDDEV = 1.5  # of the logarithms of the amplitude and the lengths


def fit_exact(
    response: WorkingResponse, rows: HeadData, rank: int, bounds: Array | None
) -> ExactCorrection:
    if len(rows.location) > _MOST_ROWS:
        rows = rows.take(np.random.default_rng(0).permutation(len(rows.location)))
    metric = _metric(rows, rank)
    points = metric.coordinates(tf.constant(rows.location)).numpy()
    residuals, _, noises = response(rows.mean, rows.targets)
    targets, processes = rows.mean + residuals, []
    for y, is_known, noise in zip(targets.T, rows.weights.T > 0, noises[0], strict=True):
        given = 0.0 if noise < _EXACT * _spread(y[is_known]) ** 2 else float(noise)
        processes.append(_fit_process(points[is_known], y[is_known], given))
    widest = np.array([(1 + x.kernel.amplitude) * x.kernel.scale**2 for x in processes])
    return ExactCorrection(response.head.name, response.columns, metric, widest, bounds, processes)


def with_rows(correction: ExactCorrection, rows: NewRows) -> ExactCorrection:
    targets, processes = rows.prior_mean + rows.observe(rows.prior_mean).residuals, []
    for old, y, is_known in zip(correction.processes, targets.T, rows.weights.T > 0, strict=True):
        points = np.r_[old.points, rows.coordinates[is_known]]
        processes.append(_fit_process(points, np.r_[old.targets, y[is_known]], old.noise))
    return dataclasses.replace(correction, processes=processes)


def _metric(rows: HeadData, rank: int) -> Metric:
    if rows.location.shape[1] <= _MOST_COLUMNS:
        return Metric(1, rows.location.mean(axis=0), np.diag(1 / column_scales(rows.location)))
    learned = fit_metric(rows.location, rows.gradients, rank, rows.mean.shape[1])
    unit = math.sqrt(learned.projection.shape[1])  # so that a coordinate has a spread of about 1
    return Metric(learned.stride, learned.center, unit * learned.projection)


def _spread(targets: Array) -> float:
    """That of constant targets is the network's own unit."""
    spread = float(targets.std())
    return spread if spread > 1e-9 else 1.0


def _fit_process(points: Array, targets: Array, noise: float) -> ExactProcess:
    points, targets = points[-_MOST_ROWS:], targets[-_MOST_ROWS:]
    level, scale = float(targets.mean()), _spread(targets)
    nugget = max(noise / scale**2, _LEAST_NUGGET)
    some = np.random.default_rng(0).permutation(len(points))[:_TUNING_ROWS]
    shape = _most_probable_kernel(points[some], (targets[some] - level) / scale, nugget)
    return ExactProcess(Kernel(level, scale, *shape), points, targets, noise, nugget)


def _most_probable_kernel(points: Array, y: Array, nugget: float) -> tuple[float, Array]:
    """The amplitude and the lengths that maximise the marginal likelihood times a log-normal prior.

    A handful of rows needs that prior. The loss is (yᵀ K⁻¹ y + log det K) / 2, and its slope along
    a parameter is the sum of (K⁻¹ - K⁻¹ y yᵀ K⁻¹) ∘ ∂K / 2.
    """
    width, identity = points.shape[1], np.eye(len(points))
    prior_mean = np.log([1, *[2 * math.sqrt(width)] * width])
    squares = 5 * (points[:, None] - points) ** 2

    def loss_and_slopes(logs: Array) -> tuple[float, Array]:
        amplitude, inverse_squares = math.exp(logs[0]), np.exp(-2 * logs[1:])
        distances = np.sqrt(squares @ inverse_squares)
        matern = amplitude * matern_5_2(distances)
        factor = scipy.linalg.cho_factor(1 + matern + nugget * identity)
        inverse, coefficients = (scipy.linalg.cho_solve(factor, each) for each in (identity, y))
        z = (logs - prior_mean) / _PRIOR_STDDEV
        loss = (y @ coefficients + z @ z) / 2 + np.log(np.diag(factor[0])).sum()

        pulls = (inverse - np.outer(coefficients, coefficients)) / 2
        decay = amplitude * (1 + distances) * np.exp(-distances) / 3
        along_lengths = np.tensordot(pulls * decay, squares) * inverse_squares
        return loss, np.r_[np.vdot(pulls, matern), along_lengths] + z / _PRIOR_STDDEV

    # Without these bounds, a steep start throws the lengths to where no two rows are alike.
    near = prior_mean[:, None] + 3 * _PRIOR_STDDEV * np.array([-1, 1])
    found = scipy.optimize.minimize(loss_and_slopes, prior_mean - 1, jac=True, bounds=near)
    return math.exp(found.x[0]), np.exp(found.x[1:])
