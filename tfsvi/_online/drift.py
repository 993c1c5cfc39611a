"""EWMA control charts (Roberts, 1959) of a row's inputs and of the predictor's errors."""

import dataclasses

import numpy as np
import scipy.stats
import tensorflow as tf

from tfsvi._online.features import Scaler, principal_axes
from tfsvi._utils.arguments import Array
from tfsvi._utils.numerics import constant

FALSE_ALARMS = 1e-4  # the share of rows with a `drift` over `ALARM`, while nothing has changed
ALARM = 0.5
_RATE = 0.05  # of the moving averages
_LIMIT = 4.0  # deviations, at which a signal is cut off
_WIDEST = 0.2  # spread of an average, so that its limit stays within the signal's reach
_MOST_COLUMNS, _AXES = 64, 32  # wider inputs are charted by their principal components
_LAGS = 100
_CAUTION = 0.25  # since tails so far out are known only roughly


@dataclasses.dataclass(frozen=True, eq=False)
class Chart:
    """Keeps a moving average of each signal, with limits that it seldom passes by chance."""

    scaler: Scaler
    reciprocal_limits: Array  # `[2, signals]`: the lower, which is negative or 0, and the upper
    rate: float = _RATE

    @classmethod
    def of(cls, rows: Array, scaler: Scaler, starts: Array, false_alarms: float) -> "Chart":
        """The limits allow for runs, for skew, and for what so few rows leave unknown.

        `starts` marks the first row of each sequence.
        """
        inflation, lags = _inflation(scaler(rows).numpy(), starts)
        spread = np.sqrt(inflation * _RATE / (2 - _RATE))
        shrinking = np.minimum(_WIDEST / spread, 1)
        scaler = dataclasses.replace(scaler, factors=scaler.factors * shrinking)
        signals = scaler(rows).numpy().astype(float)
        mean, stddev = signals.mean(axis=0), np.maximum(signals.std(axis=0), shrinking)
        spread *= stddev * np.sqrt(1 + (2 - _RATE) / _RATE / len(rows))

        freedom = np.maximum(len(rows) / (1 + 4 * lags), 10)  # of the spread's estimate
        z = scipy.stats.t.isf(_CAUTION * false_alarms / (2 * rows.shape[1]), freedom)
        # The average's skewness and excess kurtosis move that quantile, by Cornish and Fisher.
        standard, share = (signals - mean) / stddev, np.minimum(inflation * _RATE, 1)
        skewness = np.mean(standard**3, axis=0) * np.sqrt(share)
        kurtosis = np.maximum(np.mean(standard**4, axis=0) - 3, 0) * share
        sides = np.array([[-1], [1]])
        for_skew = (z**2 - 1) * np.maximum(sides * skewness, 0) / 6
        for_tails = (z**3 - 3 * z) * np.maximum(kurtosis / 24 - skewness**2 / 18, 0)
        reach = spread * (z + for_skew + for_tails)
        limits = np.minimum(reach + np.maximum(sides * mean, 0), 0.75 * scaler.limit)
        return cls(scaler, sides / limits)

    def updated(self, averages: tf.Tensor, signals: tf.Tensor, counts: tf.Tensor) -> tf.Tensor:
        """`averages` is `[batch, charts, signals]`, and each moves where `counts` is 1."""
        return averages + self.rate * counts * (tf.expand_dims(self.scaler(signals), 1) - averages)

    def excursions(self, averages: tf.Tensor) -> tf.Tensor:
        """The largest share of a limit that any average has reached, `[batch]`."""
        low, high = (constant(each, tf.float32) for each in self.reciprocal_limits)
        return tf.reduce_max(tf.maximum(averages * low, averages * high), axis=[1, 2])


@dataclasses.dataclass(frozen=True, eq=False)
class InputSignals:
    """Each of a row's columns, or their principal components, and then the row's size."""

    scaler: Scaler
    axes: Array | None

    @classmethod
    def of(cls, inputs: Array) -> "InputSignals":
        scaler = Scaler.of(inputs, limit=100.0)
        if inputs.shape[1] <= _MOST_COLUMNS:
            return cls(scaler, None)
        scaler = dataclasses.replace(scaler, limit=2 * _LIMIT)
        return cls(scaler, principal_axes(scaler(inputs).numpy(), _AXES)[0])

    def __call__(self, inputs: tf.Tensor) -> tf.Tensor:
        columns = self.scaler(inputs)
        size = tf.math.log(tf.reduce_mean(tf.square(columns), axis=-1, keepdims=True) + 1)
        if self.axes is not None:
            columns = tf.matmul(columns, constant(self.axes, tf.float32), name="drift")
        return tf.concat([columns, size], axis=-1)


def input_chart(signals: Array, starts: Array) -> Chart:
    """A late label brings its row again, so calls with and without a target each have a copy."""
    return Chart.of(signals, Scaler.of(signals, _LIMIT), starts, FALSE_ALARMS / 4)


def error_signals(errors: tf.Tensor) -> tf.Tensor:
    return tf.concat([errors, tf.square(errors)], axis=-1)


def error_chart(errors: Array, starts: Array) -> Chart:
    """Errors that are no larger than the predictor expects are no drift, whatever the rows had."""
    signals = error_signals(errors).numpy()
    is_square = np.arange(signals.shape[1]) >= errors.shape[1]
    scaler = Scaler.of(signals, _LIMIT, least_spread=np.where(is_square, np.sqrt(2), 1))
    center = np.where(is_square, np.maximum(scaler.center, 1), scaler.center)
    chart = Chart.of(signals, dataclasses.replace(scaler, center=center), starts, FALSE_ALARMS / 2)
    chart.reciprocal_limits[0, is_square] = -1e-6
    return chart


def _inflation(signals: Array, starts: Array) -> tuple[Array, Array]:
    """How many times runs raise the variance of each signal's average, and over what lag.

    If chance cannot explain the first correlation, all count up to the first that is negative. Past
    the length of the sequences, the last one stands for the rest.
    """
    signals, sequences = signals - signals.mean(axis=0), np.cumsum(starts)
    variance = np.maximum(signals.var(axis=0), 1e-12)
    total, (correlation, lags) = np.ones(signals.shape[1]), np.zeros((2, signals.shape[1]))
    counts = np.ones(signals.shape[1], bool)
    for lag in range(1, _LAGS):
        if (pairs := (is_pair := sequences[lag:] == sequences[:-lag]).sum()) >= len(signals) / 2:
            correlation = np.mean((signals[lag:] * signals[:-lag])[is_pair], axis=0) / variance
            counts &= correlation > (2.5 / np.sqrt(pairs) if lag == 1 else 0)
            lags += counts * (1 - _RATE) ** lag
        total += 2 * (1 - _RATE) ** lag * np.minimum(correlation, 1) * counts
    return total, lags
