"""A Gaussian process on random features, and what it predicts for rows that it leaves out."""

import functools
from typing import NamedTuple

import numpy as np
import scipy.stats
import tensorflow as tf

from tfsvi._refinement.correction import FourierFeatures, Linear
from tfsvi._utils.arguments import Array
from tfsvi._utils.columns import are_constant, column_scales, principal_axes

LENGTH = 0.7  # of the kernel, where the rows have a total variance of 1
_COORDINATES = 19  # and one for each output, up to as many again
_LEAST_RELEVANCE = 0.25  # of a column, beside the average one
_DRAWS = 32
_RIDGES = np.geomspace(1e-6, 1e3, 19)  # the noise's variance beside the kernel's


def fitted_features(location: Array, slopes: Array, rank: int, outputs: int) -> FourierFeatures:
    """With a metric from the network's slopes, as in recursive feature machines.

    Half of it scales each column by its root mean square slope, and half is the root of the slopes'
    mean outer product, which also finds directions that no one column has.
    """
    stride = -(-location.shape[1] // (2 * rank))
    location, slopes = location[:, ::stride], slopes[:, ::stride]
    center, scales = location.mean(axis=0), column_scales(location)
    varies = ~are_constant(location)
    standard, slopes = (location - center) / scales * varies, slopes * scales * varies

    relevance = np.sqrt(np.mean(slopes**2, axis=0))
    relevance = relevance / (relevance.mean() + 1e-30) + _LEAST_RELEVANCE
    count = _COORDINATES + min(outputs, _COORDINATES)
    strengths, directions = principal_axes(slopes, count)
    directions = directions * np.sqrt(strengths)
    halves = [standard * relevance, standard @ directions]
    by_column, by_direction = (np.sqrt(each.var(axis=0).sum()) + 1e-30 for each in halves)
    joined = np.hstack([halves[0] / by_column, halves[1] / by_direction])
    variances, axes = principal_axes(joined, min(count, len(center), rank // 4))
    projection = axes[: len(center)] * (relevance / by_column)[:, None]
    projection += directions / by_direction @ axes[len(center) :]
    projection *= (varies / scales)[:, None] / np.sqrt(max(variances.sum(), 1e-12)) / LENGTH
    waves = (rank - len(variances)) // 2
    return FourierFeatures(stride, center, projection, matern_frequencies(len(variances), waves))


def matern_frequencies(coordinates: int, waves: int) -> Array:
    """Of Matérn 3/2 with a length of 1, in orthogonal blocks."""
    random, blocks = np.random.default_rng(0), -(-waves // coordinates)
    directions = np.hstack(
        [*np.linalg.qr(random.normal(size=(blocks, coordinates, coordinates))).Q]
    )
    edges = _spectral_tails(coordinates, waves)
    squares = coordinates * scipy.stats.f.isf((edges[1:] + edges[:-1]) / 2, coordinates, 3)
    return directions[:, :waves] * np.sqrt(squares)


def amplitudes_of(features: FourierFeatures) -> Array:
    """Each wave's is the root of the share of the spectrum that it stands for."""
    coordinates, waves = features.frequencies.shape
    shares = -np.diff(_spectral_tails(coordinates, waves))
    return np.sqrt(np.concatenate([shares, shares, np.ones(coordinates)]))


def _spectral_tails(coordinates: int, waves: int) -> Array:
    """The shares of the spectrum above the edges of the waves' strata.

    In few dimensions rows lie close together, so more of the waves go to high frequencies.
    """
    return np.linspace(1, 0, waves + 1) ** (1 + 2 / coordinates)


def design_of(features: FourierFeatures, location: Array) -> Array:
    return features(features.coordinates(tf.constant(location))).numpy() * amplitudes_of(features)


class Fit(NamedTuple):
    function: Linear  # of the design
    left_out: Array  # `[judges, columns]`, each as if its group had not been there


class Process:
    """Ridge regression. Rows of weight 0 teach it nothing, and `judges` choose its ridges."""

    def __init__(self, design: Array, weights: Array, groups: Array, judges: Array) -> None:
        """`judges` has each row's weight as one, and holds whole groups."""
        self._weights, self._judges = weights, np.flatnonzero(judges)
        self._votes = judges[self._judges]
        rooted = design * np.sqrt(weights)[:, None]
        strengths, self._axes = np.linalg.eigh(rooted.T @ rooted)
        self._strengths, self._design = np.maximum(strengths, 0), design
        self._judged = design[self._judges] @ self._axes
        # The judges' places, as `[groups, size]` for each size of group.
        _, numbers, sizes = np.unique(groups[self._judges], return_inverse=True, return_counts=True)
        order = np.argsort(numbers, kind="stable")
        self._blocks = [order[sizes[numbers[order]] == n].reshape(-1, n) for n in np.unique(sizes)]
        self._influences = functools.cache(self._new_influences)

    def fit(self, targets: Array, ridges: Array = _RIDGES) -> Fit:
        """With, for each column, the one of `ridges` that has the least squared error left out."""
        offsets = self._levels(targets, ridges.max())
        pulls = self._axes.T @ (self._design.T @ ((targets - offsets) * self._weights[:, None]))
        own = targets[self._judges] - offsets
        errors = [self._votes @ (own - self._left_out(own, pulls, x)) ** 2 for x in ridges]
        chosen, left_out = ridges[np.argmin(errors, axis=0)], np.empty_like(own)
        for ridge in np.unique(chosen):
            these = chosen == ridge
            left_out[:, these] = self._left_out(own[:, these], pulls[:, these], ridge)
        slopes = self._axes @ (pulls / (self._strengths[:, None] + chosen))
        return Fit(Linear(slopes, offsets), offsets + left_out)

    def draws(self, ridge: float) -> tuple[Array, Array]:
        """Of the coefficients, whose squares sum to a variance; and the judges' left-out ones."""
        variances = ridge / (self._strengths + ridge)
        signs = np.random.default_rng(0).choice([-1, 1], (len(variances), _DRAWS))
        draws = np.sqrt(variances / _DRAWS)[:, None] * signs
        exact, left_out = self._judged**2 @ variances, np.zeros(len(self._judges))
        for block, (influence, covariance) in zip(
            self._blocks, self._influences(ridge), strict=True
        ):
            left_out[block] = exact[block] + ridge * np.sum(influence * covariance, axis=-1)
        return self._axes @ draws, left_out / exact * np.sum((self._judged @ draws) ** 2, axis=1)

    def _levels(self, targets: Array, ridge: float) -> Array:
        """By generalised least squares, in which a crowd of rows counts little more than one."""
        ones = self._axes @ (self._weights @ self._design @ self._axes / (self._strengths + ridge))
        return np.average(targets, axis=0, weights=self._weights * (1 - self._design @ ones))

    def _left_out(self, targets: Array, pulls: Array, ridge: float) -> Array:
        means = self._judged @ (pulls / (self._strengths + ridge)[:, None])
        residuals = targets - means
        for block, (influence, _) in zip(self._blocks, self._influences(ridge), strict=True):
            means[block] -= influence @ residuals[block]
        return means

    def _new_influences(self, ridge: float) -> list[tuple[Array, Array]]:
        """For each group, C W (I - C W)⁻¹ and C, with C its rows' covariance over the ridge."""
        found, scaled = [], self._judged / np.sqrt(self._strengths + ridge)
        for block in self._blocks:
            covariance = scaled[block] @ scaled[block].mT
            hat = covariance * self._weights[self._judges][block][:, None]
            found.append((np.linalg.solve(np.eye(block.shape[1]) - hat, hat), covariance))
        return found
