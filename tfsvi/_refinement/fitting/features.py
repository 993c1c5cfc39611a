"""The Gaussian process's features: a metric from the network, and random Fourier features in it."""

import numpy as np
import scipy.stats

from tfsvi._refinement.correction import FourierFeatures, Metric
from tfsvi._utils.arguments import Array
from tfsvi._utils.columns import are_constant, column_scales, principal_axes

LENGTH = 0.7  # of the kernel, where the rows have a total variance of 1
_COORDINATES = 19  # and one for each output, up to as many again
_LEAST_RELEVANCE = 0.25  # of a column, beside the average one


def fit_metric(location: Array, gradients: Array, rank: int, outputs: int) -> Metric:
    """From the network's gradients, as in recursive feature machines, so nothing is searched for.

    Half of it scales each column by its root mean square gradient. Half is the root of the
    gradients' mean outer product, which also finds directions that no one column has. The
    coordinates are the rows' leading principal components in that metric.
    """
    stride = -(-location.shape[1] // (2 * rank))
    location, gradients = location[:, ::stride], gradients[:, ::stride]
    center, scales = location.mean(axis=0), column_scales(location)
    varies, width = ~are_constant(location), location.shape[1]
    standard, gradients = (location - center) / scales * varies, gradients * scales * varies
    count = _COORDINATES + min(outputs, _COORDINATES)

    relevance = np.sqrt(np.mean(gradients**2, axis=0))
    relevance = relevance / (relevance.mean() + 1e-30) + _LEAST_RELEVANCE
    relevance /= _total_deviation(standard * relevance)
    strengths, directions = principal_axes(gradients, count)
    directions = directions * np.sqrt(strengths)
    directions /= _total_deviation(standard @ directions)

    halves = np.hstack([standard * relevance, standard @ directions])
    variances, axes = principal_axes(halves, min(count, width, rank // 4))
    projection = axes[:width] * relevance[:, None] + directions @ axes[width:]
    projection *= (varies / scales)[:, None] / np.sqrt(max(variances.sum(), 1e-12)) / LENGTH
    return Metric(stride, center, projection)


def fourier_features(metric: Metric, rank: int) -> FourierFeatures:
    """About `rank` of them for Matérn 3/2, with frequencies that are orthogonal and stratified."""
    coordinates = metric.projection.shape[1]
    waves = (rank - coordinates) // 2
    shape = -(-waves // coordinates), coordinates, coordinates
    directions = np.hstack([*np.linalg.qr(np.random.default_rng(0).normal(size=shape)).Q])
    edges = _spectral_tails(coordinates, waves)
    squares = coordinates * scipy.stats.f.isf((edges[1:] + edges[:-1]) / 2, coordinates, 3)
    frequencies = directions[:, :waves] * np.sqrt(squares)
    return FourierFeatures(metric.stride, metric.center, metric.projection, frequencies)


def amplitudes_of(features: FourierFeatures) -> Array:
    """Each wave's is the root of the share of the spectrum that it stands for."""
    coordinates, waves = features.frequencies.shape
    shares = -np.diff(_spectral_tails(coordinates, waves))
    return np.sqrt(np.concatenate([shares, shares, np.ones(coordinates)]))


def _spectral_tails(coordinates: int, waves: int) -> Array:
    """The shares of the spectrum above the edges of the waves' strata.

    In few dimensions rows lie close together, so more of the waves go to high frequencies. With
    equal strata, a process in one dimension is too smooth, and overshoots between rows.
    """
    return np.linspace(1, 0, waves + 1) ** (1 + 2 / coordinates)


def _total_deviation(columns: Array) -> float:
    return np.sqrt(columns.var(axis=0).sum()) + 1e-30
