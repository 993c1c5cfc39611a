"""EWMA control charts (Roberts, 1959) of a row's inputs and of the predictor's errors."""

import dataclasses

import numpy as np
import scipy.integrate
import scipy.stats
import tensorflow as tf

from tfsvi._online.features import Scaler, principal_axes
from tfsvi._utils.arguments import Array
from tfsvi._utils.numerics import constant

FALSE_ALARMS = 1e-4  # the share of rows with a `drift` over `ALARM`, while nothing has changed
ALARM = 0.5
_RATE = 0.05  # of the moving averages
_INPUT_LIMIT, _ERROR_LIMIT = 2.5, 4.0  # deviations, at which a signal is cut off
_WIDEST = 0.2  # spread of an average, so that its limit stays within the signal's reach
_MOST_COLUMNS, _AXES = 64, 32  # wider inputs are charted by their principal components
_LAGS = 100
_CLOCKLIKE = 0.95  # correlation with time
_CAUTION = 0.25  # since tails so far out are known only roughly


@dataclasses.dataclass(frozen=True, eq=False)
class Chart:
    """Keeps a moving average of each signal, with limits that it seldom passes by chance."""

    scaler: Scaler
    reciprocal_limits: Array  # `[2, signals]`: the lower, which is negative, and the upper
    rate: float = _RATE

    @classmethod
    def of(
        cls, rows: Array, scaler: Scaler, starts: Array, false_alarms: float, least_spread: float
    ) -> "Chart":
        """The limits allow for runs, for the signals' tails, and for what few rows leave unknown.

        `starts` marks the first row of each sequence. A scaled signal is taken to have at least
        the `least_spread`, since the rows may lack its rare values.
        """
        inflation, lags = _inflation(scaler(rows).numpy(), starts)
        variance = inflation * _RATE / (2 - _RATE)  # of the average, beside the signal's
        shrinking = np.minimum(_WIDEST / np.sqrt(variance), 1)
        scaler = dataclasses.replace(scaler, factors=scaler.factors * shrinking)
        signals = scaler(rows).numpy().astype(float)

        freedom = np.maximum(len(rows) / (1 + 4 * lags), 10)  # of the variance's estimate
        z = scipy.stats.t.isf(_CAUTION * false_alarms / (2 * rows.shape[1]), freedom)
        z *= np.sqrt(1 + (2 - _RATE) / _RATE / len(rows))  # for the error of the signals' mean
        sides, least = np.array([[-1], [1]]), z * np.sqrt(variance) * shrinking * least_spread
        limits = [_tail_bound(side * signals, variance, z) for side in sides]
        return cls(scaler, sides / np.minimum(np.maximum(limits, least), 0.75 * scaler.limit))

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
    def of(cls, inputs: Array, starts: Array) -> "InputSignals":
        """A column that only grows or falls, such as a date, would always drift, and is muted."""
        scaler = Scaler.of(inputs, limit=100.0)
        factors = np.where(np.abs(_trends(inputs, starts)) > _CLOCKLIKE, 1e-12, 1) * scaler.factors
        scaler = dataclasses.replace(scaler, factors=factors)
        if inputs.shape[1] <= _MOST_COLUMNS:
            return cls(scaler, None)
        scaler = dataclasses.replace(scaler, limit=8.0)
        return cls(scaler, principal_axes(scaler(inputs).numpy(), _AXES)[0])

    def __call__(self, inputs: tf.Tensor) -> tf.Tensor:
        columns = self.scaler(inputs)
        size = tf.math.log(tf.reduce_mean(tf.square(columns), axis=-1, keepdims=True) + 1)
        if self.axes is not None:
            columns = tf.matmul(columns, constant(self.axes, tf.float32), name="drift")
        return tf.concat([columns, size], axis=-1)


def input_chart(signals: Array, starts: Array) -> Chart:
    """A late label brings its row again, so calls with and without a target each have a copy."""
    return Chart.of(signals, Scaler.of(signals, _INPUT_LIMIT), starts, FALSE_ALARMS / 4, 0.6)


def error_signals(errors: tf.Tensor) -> tf.Tensor:
    return tf.concat([errors, tf.square(errors)], axis=-1)


def error_chart(errors: Array, starts: Array) -> Chart:
    """Errors that are no larger than the predictor expects are no drift, whatever the rows had."""
    signals = error_signals(errors).numpy()
    is_square = np.arange(signals.shape[1]) >= errors.shape[1]
    scaler = Scaler.of(signals, _ERROR_LIMIT, least_spread=np.where(is_square, np.sqrt(2), 1))
    center = np.where(is_square, np.maximum(scaler.center, 1), scaler.center)
    scaler = dataclasses.replace(scaler, center=center)
    chart = Chart.of(signals, scaler, starts, FALSE_ALARMS / 2, least_spread=1.0)
    chart.reciprocal_limits[0, is_square] = -1e-6  # and no 0, which TFLite folds wrongly
    return chart


def _trends(columns: Array, starts: Array) -> Array:
    """Each one's correlation with a row's place in its sequence."""
    places = np.arange(len(starts))
    times = places - np.maximum.accumulate(places * starts)
    times, columns = times - times.mean(), columns - columns.mean(axis=0, dtype=float)
    return times @ columns / (np.linalg.norm(times) * np.linalg.norm(columns, axis=0) + 1e-30)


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


def _tail_bound(signals: Array, variance: Array, z: Array) -> Array:
    """What each moving average passes as seldom as a normal passes z, by Chernoff's exponent.

    With K a signal's cumulant function, an average with weights w has the sum of K(t w). For
    exponential weights of rate r, that is about the integral of K(u) / (r u) up to u = t r.
    """
    rate, mean, tilts = 2 * variance, signals.mean(axis=0), np.geomspace(0.01, 10, 70)
    cumulants = [np.log(np.mean(np.exp(each * (signals - mean)), axis=0)) for each in tilts]
    integrals = scipy.integrate.cumulative_trapezoid(cumulants, np.log(tilts), axis=0, initial=0)
    return mean + np.min((integrals + rate * z**2 / 2) / tilts[:, None], axis=0)
