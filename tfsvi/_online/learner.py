"""One step: from a row's readings, a state and a target, to the outputs and the next state."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfsvi._heads import Head
from tfsvi._heads.base import Summary
from tfsvi._online import drift
from tfsvi._online.drift import Chart, InputSignals
from tfsvi._online.features import Features, Scaler
from tfsvi._online.filters import Filters, Forecast, Observation, Posterior, Rates
from tfsvi._online.outcomes import Experts, Lesson, outcomes_of
from tfsvi._saving import records
from tfsvi._utils.arguments import Array
from tfsvi._utils.numerics import blend, constant, limited

_NOISE_FACTORS = 1e-6, 1e10
_LARGEST = 1e30  # sum of a sound state


class State(NamedTuple):
    """Each part has a first axis for the batch. A caller sees them as one vector, in this order."""

    mark: Any  # `[1]`, which tells this learner's states from others
    means: Any  # these two are the filters' `Posterior`
    covariances: Any
    noise_factors: Any  # `[rates, columns]`
    log_weights: Any  # `[experts, targets]`
    surprise: Any  # `[targets]`, as are the next three: how far the last was an outlier, 0 to 1
    has_learned: Any  # 0 or 1
    has_limits: Any  # 1 until a target lies past the head's `lowest` or `highest`
    thresholds: Any
    input_averages: Any  # `[2, signals]`: of calls without a target, and of those with one
    error_averages: Any  # `[1, signals]`


class Step(NamedTuple):
    outputs: Summary
    experts: Experts
    lesson: Lesson


@dataclasses.dataclass(frozen=True, eq=False)
class Learner:
    """The names of its fields, and of its parts' fields, are a saved format.

    They hold the constants that could be tuned, so that retuning changes no saved learner.
    """

    level: float
    features: Features
    units: Array  # of each column's shift
    rates: Sequence[Rates]
    noise_factors: Array  # at the start, `[rates, columns]`
    thresholds: Array  # `[2, targets]`: before the first outcome, and at the start after it
    input_signals: InputSignals
    input_chart: Chart
    error_chart: Chart
    weight_memory: float  # of the experts' log-likelihoods
    hopeless: float = 60.0  # nats behind the best, at which an expert has no say
    outlier: float = 4.0  # standard deviations
    threshold_step: float = 0.05
    drift_steepness: float = 20.0
    mark: int = 1

    @functools.cached_property
    def filters(self) -> Filters:
        return Filters(self.rates, len(self.units), self.features.count)

    @functools.cached_property
    def start(self) -> State:
        """What a state of zeros stands for, without the batch."""
        prior, targets = self.filters.prior, self.thresholds.shape[1]
        return State(
            mark=np.array([self.mark]),
            means=np.zeros(prior.shape[:-1]),
            covariances=prior,
            noise_factors=self.noise_factors,
            log_weights=np.zeros((1 + len(self.rates), targets)),
            surprise=np.zeros(targets),
            has_learned=np.zeros(targets),
            has_limits=np.ones(targets),
            thresholds=self.thresholds[1],
            input_averages=np.zeros((2, len(self.input_chart.scaler.center))),
            error_averages=np.zeros((1, len(self.error_chart.scaler.center))),
        )

    @property
    def state_size(self) -> int:
        return sum(each.size for each in self.start)

    def step(self, head: Head, readings: Summary, vector: tf.Tensor, target: tf.Tensor) -> Step:
        """A row without a finite answer leaves the state as it was."""
        vector = self.own(vector)
        state, summary = self.unpacked(vector), dict(readings)
        hidden, inputs = summary.pop("hidden"), summary.pop("inputs")

        posterior = Posterior(state.means, state.covariances)
        forecast = self.filters.forecast(posterior, self.features(hidden))
        experts = self._experts(state, forecast.mean, forecast.variance)
        outcomes = outcomes_of(head)(head, self.units, summary, experts)
        threshold = self.thresholds_in(state)
        outputs = summary | outcomes.outputs(threshold, state.has_limits)

        lesson = outcomes.lesson(target, self.outlier)
        following = self._weighed(self._filtered(state, forecast, lesson), experts, lesson)
        following = self._calibrated(head, self._without_ruins(following), lesson, threshold)
        following = self._charted(following, self.input_signals(inputs), lesson)
        parts = zip(following, self.start, strict=True)
        after = tf.concat([tf.reshape(x, [-1, like.size]) for x, like in parts], axis=-1)
        # Limits can hide a NaN, so the predictor's own answer is checked too.
        answer = summary["variance" if "variance" in summary else "probabilities"]
        answer = tf.reshape(answer, [-1, math.prod(answer.shape[1:])])
        outputs["next_state"] = tf.where(_is_sound(after) & _is_sound(answer), after, vector)
        outputs["drift"] = self._drift(state)
        return Step(outputs, experts, lesson)

    def own(self, vector: tf.Tensor) -> tf.Tensor:
        """Zeros, and whatever else is no sound state of this learner, start afresh."""
        is_own = _is_sound(vector) & (tf.abs(vector[:, :1] - self.mark) < 0.5)
        return tf.where(is_own, vector, constant([np.concatenate(self.start, None)], tf.float32))

    def thresholds_in(self, state: State) -> tf.Tensor:
        first = constant(self.thresholds[0], tf.float32)
        return blend(first, state.thresholds, state.has_learned)

    def unpacked(self, vector: tf.Tensor) -> State:
        parts = tf.split(vector, [each.size for each in self.start], axis=-1)
        pairs = zip(parts, self.start, strict=True)
        return State(*(tf.reshape(part, [-1, *like.shape]) for part, like in pairs))

    def _experts(self, state: State, means: tf.Tensor, variances: tf.Tensor) -> Experts:
        """Until a target's first outcome, the predictor as it is has all of the weight."""
        first, shape = [(0, 0), (1, 0), (0, 0)], [-1, *self.noise_factors.shape]
        is_filter = np.arange(1 + len(self.rates))[:, None] > 0
        handicaps = constant(self.hopeless * is_filter, tf.float32)
        weights = tf.exp(state.log_weights - tf.expand_dims(1 - state.has_learned, 1) * handicaps)
        return Experts(
            tf.pad(tf.reshape(means, shape), first),
            tf.pad(tf.reshape(variances, shape), first),
            tf.pad(state.noise_factors, first) + constant(~is_filter, tf.float32),
            weights / tf.reduce_sum(weights, axis=1, keepdims=True),
        )

    def _by_filter(self, values: tf.Tensor) -> tf.Tensor:
        """`[batch, filters]`, from what broadcasts to `[batch, rates, columns]`."""
        if values.shape[1:] != self.noise_factors.shape:
            values *= np.ones(self.noise_factors.shape, np.float32)
        return tf.reshape(values, [-1, self.noise_factors.size])

    def _filtered(self, state: State, forecast: Forecast, lesson: Lesson) -> State:
        """A target that is not known changes nothing of its own: not even by forgetting."""
        before, seen = Posterior(state.means, state.covariances), lesson.observation
        gradient, curvature, trust = (
            self._by_filter(x if x.shape[1] == 1 else x[:, 1:]) for x in seen[:3]
        )
        reach = None if seen.reach is None else np.resize(seen.reach, self.noise_factors.size)
        after = self.filters.updated(
            before, forecast, Observation(gradient, curvature, trust, reach)
        )
        known = self._by_filter(tf.expand_dims(lesson.is_known, 1))
        return state._replace(**before.towards(self.filters.aged(after), known)._asdict())

    def _weighed(self, state: State, experts: Experts, lesson: Lesson) -> State:
        """Dynamic model averaging (Raftery et al., 2010), and each filter's factor on the noise.

        One outlier may be a fault, and counts for little. The next in a row counts in full.
        """
        known = lesson.is_known
        surprise = 1 - tf.reduce_sum(experts.weights * lesson.observation.trust, axis=1)
        counts = tf.expand_dims(known * (1 - surprise * (1 - state.surprise)), 1)
        noise_factors, noise_rates = state.noise_factors, [[1 / x.noise_memory] for x in self.rates]
        if np.any(noise_rates):
            noise_factors *= 1 + counts * noise_rates * lesson.noise_excess[:, 1:]
            noise_factors = limited(noise_factors, *_NOISE_FACTORS)
        forgotten = state.log_weights * math.expm1(-1 / self.weight_memory)
        return state._replace(
            noise_factors=noise_factors,
            log_weights=state.log_weights + counts * (forgotten + lesson.log_likelihoods),
            surprise=blend(state.surprise, surprise, known),
        )

    def _without_ruins(self, state: State) -> State:
        """A filter that is hopelessly behind the predictor as it is starts again, if it forgets."""
        logs = state.log_weights
        if self.weight_memory < math.inf:
            own, filters = tf.split(logs, [1, len(self.rates)], axis=1)
            is_ruined = tf.minimum(tf.nn.relu(own - filters - self.hopeless) * 1e3, 1)
            prior = Posterior(*(constant(x, tf.float32) for x in self.start[1:3]))
            posterior = Posterior(state.means, state.covariances)
            kept = state.noise_factors * (1 - is_ruined)  # since a huge one would round the other
            state = state._replace(
                **posterior.towards(prior, self._by_filter(is_ruined))._asdict(),
                noise_factors=kept + is_ruined * self.noise_factors,
            )
            logs = tf.concat([own, blend(filters, own - self.hopeless / 4, is_ruined)], axis=1)
        logs -= tf.reduce_max(logs, axis=1, keepdims=True)
        return state._replace(log_weights=tf.maximum(logs, -self.hopeless))

    def _calibrated(self, head: Head, state: State, lesson: Lesson, threshold: tf.Tensor) -> State:
        """Adaptive conformal inference (Gibbs and Candès, 2021).

        A miss is a short ramp, and no jump, so that runtimes which round differently stay together.
        """
        missed = tf.minimum(tf.nn.relu((lesson.scores - threshold) / self.threshold_step + 0.5), 1)
        change = self.threshold_step * lesson.is_known * (missed - (1 - self.level))
        low, high = outcomes_of(head).threshold_range(self.level)
        return state._replace(
            thresholds=limited(state.thresholds + change, low, high),
            has_learned=tf.maximum(state.has_learned, lesson.is_known),
            has_limits=tf.minimum(state.has_limits, lesson.has_limits),
        )

    def _drift(self, state: State) -> tf.Tensor:
        """It is `drift.ALARM` when an average reaches its limit."""
        of_inputs = self.input_chart.excursions(state.input_averages)
        of_errors = self.error_chart.excursions(state.error_averages)
        return tf.sigmoid(self.drift_steepness * (tf.maximum(of_inputs, of_errors) - 1))

    def _charted(self, state: State, signals: tf.Tensor, lesson: Lesson) -> State:
        known = lesson.is_known
        has_target = known if known.shape[1] == 1 else tf.reduce_max(known, axis=-1, keepdims=True)
        which = tf.expand_dims(tf.concat([1 - has_target, has_target], axis=-1), -1)
        errors = drift.error_signals(lesson.errors)
        counts = known if known.shape[1] == 1 else tf.concat([known, known], axis=-1)
        return state._replace(
            input_averages=self.input_chart.updated(state.input_averages, signals, which),
            error_averages=self.error_chart.updated(
                state.error_averages, errors, tf.expand_dims(counts, 1)
            ),
        )

    def to_bytes(self) -> bytes:
        return records.to_bytes(self)

    @staticmethod
    def from_bytes(content: bytes) -> "Learner":
        return records.from_bytes(content, (Learner, Features, Scaler, Rates, InputSignals, Chart))


def _is_sound(rows: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.abs(rows), axis=-1, keepdims=True) < _LARGEST
