"""Samples of a dense stack, guided by what can be integrated one unit at a time.

Given a layer's inputs, its units are functions of independent normals. That leaves chance so little
to decide that the samples can share a fifth as many paths through the early layers, where the time
goes. Every correction vanishes as the paths grow in number. Tensors are `[batch, paths, units]`.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfsvi._prediction.activations import Activated, by_quadrature, even_nodes, rectified
from tfsvi._prediction.guided.dense_stack import Stage
from tfsvi._prediction.noise import baked_noise, rescaled, stratified_noise
from tfsvi._utils.numerics import constant, safe_sqrt
from tfsvi.posteriors import MeanField

NODES_PER_PATH = 20
SLOPE_RANK = 32


@dataclasses.dataclass(frozen=True)
class _Hidden:
    """What the paths drew at one layer, beside what they should have."""

    residual: tf.Tensor  # the activations, less their means given the layer's inputs
    exact: Activated


class Paths:
    def __init__(
        self,
        stages: Sequence[Stage],
        posteriors: Sequence[MeanField],
        paths: int,
        samples: int,
        seed: Sequence[int],
    ) -> None:
        self._stages, self._posteriors, self._samples = stages, posteriors, samples
        dtype = posteriors[0].mean.dtype
        self._path_noise = [
            constant(stratified_noise(paths, stage.layer.units, [*seed, 0, index]), dtype)
            for index, stage in enumerate(stages[:-2], start=1)
        ]
        # Each path has other nodes, so that the quadrature's error averages out.
        self._nodes = constant(even_nodes(NODES_PER_PATH * paths).reshape(-1, 1, paths, 1), dtype)
        units = [posterior.importance().sum(axis=0) for posterior in posteriors[-2:]]
        hidden_noise, output_noise = baked_noise(samples, units, seed)
        shape = math.ceil(samples / paths), paths, len(units[0])
        self._hidden_noise = constant(np.resize(hidden_noise, shape), dtype)
        self._output_noise = constant(output_noise, dtype)

    def outputs(self, inputs: tf.Tensor, *, moments_suffice: bool) -> tf.Tensor:
        """`[samples, batch, outputs]`, from the first layer's `[batch, features]`.

        If `moments_suffice`, they have the samples' mean and variance but not their shape.
        """
        seen = [tf.cast(inputs, self._output_noise.dtype)[:, None]]  # by each layer so far
        squares = [tf.square(seen[0])]
        mean, variance = self._layer(0, seen[0], squares[0])
        hidden = []
        for index, noise in enumerate(self._path_noise, start=1):
            values = self._drawn(index - 1, seen, mean, variance, noise)
            exact = self._integrated(index - 1, seen, mean, variance)
            hidden.append(_Hidden(values - exact.mean, exact))
            expected = self._expected_square(index - 1, exact, seen, squares)
            squares.append(_with_average(tf.square(values), _average(expected)))
            seen.append(values - _average(hidden[-1].residual))
            mean, variance = self._layer(index, seen[-1], squares[-1])
        last = self._integrated(-2, seen, mean, variance)
        expected = self._expected_square(-2, last, seen, squares)
        centre, wanted = self._output_moments(hidden, last, expected)
        if moments_suffice:
            deviations = safe_sqrt(wanted) * self._output_noise
        else:
            deviations = self._deviations(seen, mean, variance, wanted)
        return tf.transpose(centre + deviations, [1, 0, 2])

    def _deviations(
        self, seen: list[tf.Tensor], mean: tf.Tensor, variance: tf.Tensor, wanted: tf.Tensor
    ) -> tf.Tensor:
        """Draws the last hidden layer and the outputs, and gives those the `wanted` variance."""
        seen = [each[:, None] for each in seen]
        values = self._drawn(-2, seen, mean[:, None], variance[:, None], self._hidden_noise)
        rounds, paths, units = self._hidden_noise.shape
        values = tf.reshape(values, [-1, rounds * paths, units])[:, : self._samples]
        mean, variance = self._layer(-1, values, tf.square(values))
        # If no unit fired in any sample, there must still be something to scale.
        draws = mean + safe_sqrt(variance + 1e-4 * wanted) * self._output_noise
        return rescaled(draws, wanted, axis=1)

    def _layer(self, index: int, values: tf.Tensor, squares: tf.Tensor) -> list[tf.Tensor]:
        """The mean and variance of a layer's outputs, before its activation."""
        layer, posterior = self._stages[index].layer, self._posteriors[index]
        with _named_after(layer):
            return [
                _on_paths(posterior.output_mean, values, "mean", layer.bias),
                _on_paths(posterior.output_variance, squares, "variance"),
            ]

    def _drawn(
        self,
        index: int,
        seen: list[tf.Tensor],
        mean: tf.Tensor,
        variance: tf.Tensor,
        noise: tf.Tensor,
    ) -> tf.Tensor:
        stage = self._stages[index]
        with _named_after(stage.layer):
            deviations = tf.multiply(safe_sqrt(variance), noise, name="noise")
            return stage.activate(seen, mean + deviations)

    def _integrated(
        self, index: int, seen: list[tf.Tensor], mean: tf.Tensor, variance: tf.Tensor
    ) -> Activated:
        if (stage := self._stages[index]).is_relu:
            return rectified(mean, variance)
        activate = functools.partial(stage.activate, seen)
        with _named_after(stage.layer):
            return by_quadrature(activate, mean, variance, self._nodes)

    def _expected_square(
        self, index: int, units: Activated, seen: list[tf.Tensor], squares: list[tf.Tensor]
    ) -> tf.Tensor:
        expected = tf.square(units.mean) + units.variance
        if (source := self._stages[index].final_skip) is None:
            return expected
        # A skip connection brings its corrected squares along.
        return tf.nn.relu(expected + squares[source] - tf.square(seen[source]))

    def _output_moments(
        self, hidden: list[_Hidden], last: Activated, squares: tf.Tensor
    ) -> list[tf.Tensor]:
        """`[batch, 1, outputs]`. The last hidden layer's noise and the last layer's are exact."""
        mean, variance = self._layer(-1, last.mean, squares)
        with _named_after(self._stages[-1].layer):
            squared_mean = tf.square(self._posteriors[-1].mean_matrix)
            variance += _product(last.variance, squared_mean, "squared_mean")
        if not hidden:
            return [mean, variance]
        centre = _average(mean)
        between = _average(tf.square(mean - centre))
        found, exact = self._linear_variances(hidden, last)
        # A control variate, damped where it could otherwise leave less than nothing.
        floor = 1e-3 * exact + 1e-30  # if nothing moved on any path, `exact` is all that is known
        damping = (between + floor) / (tf.maximum(between, found) + floor)
        return [centre, _average(variance) + tf.nn.relu(between - found) + damping * exact]

    def _linear_variances(self, hidden: list[_Hidden], last: Activated) -> list[tf.Tensor]:
        """Of the outputs' linear fit to the paths' residuals: over the paths, and in truth."""
        slopes, units = tf.transpose(self._posteriors[-1].mean_matrix), last
        fits, variances, skipped = [], [], collections.defaultdict(list)
        for index, factors in zip(range(len(hidden), 0, -1), self._backward_factors, strict=True):
            stage, each = self._stages[index], hidden[index - 1]
            after, slopes = slopes, _average(units.slope) * slopes
            for source in stage.skips:
                skipped[source].append(after if source == stage.final_skip else slopes)
            with _named_after(stage.layer):
                for factor in factors:
                    slopes = _product(slopes, factor, "slopes")
            slopes, units = functools.reduce(tf.add, skipped[index], slopes), each.exact
            fits.append(_dots(each.residual, slopes))
            variances.append(_dots(_average(each.exact.variance), tf.square(slopes)))
        fit = functools.reduce(tf.add, fits)
        return [_average(tf.square(fit - _average(fit))), functools.reduce(tf.add, variances)]

    @functools.cached_property
    def _backward_factors(self) -> list[list[tf.Tensor]]:
        """The inner kernels' transposes, last first, cut to where the slopes mostly point.

        Rough slopes only weaken the control variate, and whole ones would enlarge a file by half.
        """
        random, factors = np.random.default_rng(0), []
        *inner, last = (each.mean.numpy().T for each in self._posteriors[1:])
        slopes = np.resize(last, (8 * SLOPE_RANK, last.shape[1]))
        for transposed in reversed(inner):
            slopes = (slopes * random.integers(2, size=slopes.shape)) @ transposed
            basis = np.linalg.svd(slopes, full_matrices=False).Vh[:SLOPE_RANK].astype(last.dtype)
            factors.append([constant(transposed @ basis.T), constant(basis)])
        return factors


def _named_after(layer: Any) -> tf.name_scope:
    """A scope for a layer's ops, by whose names an export's report knows the constants."""
    return tf.name_scope(f"{layer.name}/")


def _with_average(squares: tf.Tensor, wanted: tf.Tensor) -> tf.Tensor:
    """Scales squares down or shifts them up to an average, so a unit that never fired counts."""
    found = _average(squares)
    larger = tf.maximum(found, wanted)
    return squares * (wanted / (larger + 1e-30)) + (larger - found)


def _average(values: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(values, axis=1, keepdims=True) if values.shape[1] > 1 else values


def _dots(values: tf.Tensor, slopes: tf.Tensor) -> tf.Tensor:
    if slopes.shape[1] == 1:  # quicker on a device
        return tf.reduce_sum(values * slopes, axis=-1, keepdims=True)
    return tf.matmul(values, slopes, transpose_b=True)


def _product(values: tf.Tensor, kernel: tf.Tensor, name: str) -> tf.Tensor:
    return _on_paths(lambda rows: tf.matmul(rows, kernel, name=name), values, name)


def _on_paths(product: Any, values: tf.Tensor, name: str, bias: Any = None) -> tf.Tensor:
    """Applies a product of matrices to `[batch, paths, units]`."""
    rows = product(tf.reshape(values, [-1, values.shape[-1]]))
    rows = rows if bias is None else rows + bias
    return tf.reshape(rows, [-1, values.shape[1], rows.shape[1]], name=name)
