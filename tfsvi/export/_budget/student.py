"""A small plain network that stands in for a predictor, and gives the same outputs.

    u        = the features, scaled so that a box around the data is [0, 6]
    hidden   = two dense layers on u, clamped to that box
    distance = Σ weight (u - clamped u)², which is 0 inside the box

Each head reads a location and a log variance from `hidden`, and adds `distance` to that variance.
So does the logit of `novelty`. Both then grow far from the data, whatever the layers have learned.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow_probability import distributions as tfd

from tfsvi._heads import CategoricalHead, Head, RegressionHead
from tfsvi._heads.base import Summary
from tfsvi._network.signature import Signature
from tfsvi._prediction import guard
from tfsvi._prediction.ensemble import Ensemble
from tfsvi._prediction.mixture import VALUES_PER_CHUNK, Member, MixtureDraws
from tfsvi._prediction.noise import added_noise
from tfsvi._refinement.mean_pass import MeanPass, Trace, channel_means
from tfsvi._utils.arguments import Array
from tfsvi._utils.columns import column_scales

_BOX = 6.0  # which one ReLU6 clamps to
_MARGIN = 0.5  # of the box past each end of the data, as a share of its range
_MOST_HIDDEN = 64  # units of a trunk's last layer that the student reads
_DRAWS = 16
_MOST_RISE, _LARGEST_LOG = 16.0, 80.0  # of a log variance: over a typical row's, and in all
_MOST_LINK_VARIANCES = 4.0, 1.0  # learned and far. Through a log link, they raise the mean too
_LEAST_GROWTH = 0.01  # of the distance, for a squared spread past the box

Weights = dict[str, Any]  # arrays, or tensors while they are taught


def is_table(trace: Trace) -> bool:
    """Whether a student can take the place of all learned layers. If not, it keeps the trunk."""
    are_vectors = trace.has_few_inputs or all(len(x.shape) <= 1 for x in trace.entrance.values())
    is_whole = bool(trace.entrance) and trace.is_entrance_whole
    return is_whole and are_vectors and trace.last_map is None


def features_of(mean_pass: MeanPass, trace: Trace) -> tf.Tensor:
    """A table's own. Of other inputs, the last hidden layer and the outputs, at the means."""
    if is_table(trace):
        parts = [each.as_vector() for each in trace.entrance.values()]
    else:
        hidden = channel_means(mean_pass.hidden(trace))
        parts = [hidden[:, :: math.ceil(hidden.shape[1] / _MOST_HIDDEN)], *trace.outputs]
    return tf.concat(list(map(mean_pass.as_rows, parts)), axis=-1)


class Moments(NamedTuple):
    """Stands in for a `Member` whose likelihood has a location and a scale. It needs no draws."""

    head: Head
    mean: tf.Tensor
    epistemic: tf.Tensor
    aleatoric: tf.Tensor

    def statistics(self) -> tuple[Any, ...]:
        return self.mean, 0.0, self.epistemic, self.aleatoric

    def distribution(self) -> tfd.Distribution:
        stddev = tf.sqrt(self.epistemic + self.aleatoric)[None]
        if (df := getattr(self.head.likelihood, "df", math.inf)) == math.inf:
            return tfd.Normal(self.mean[None], stddev)
        return tfd.StudentT(df, self.mean[None], stddev * math.sqrt(1 - 2 / df))


class Readout(NamedTuple):
    """A linear layer on the hidden units, in these units of its own."""

    offset: Array
    scale: Array


@dataclasses.dataclass(frozen=True)
class Design:
    """All of a student but its learned weights.

    Attributes:
        low, high: The box's corners.
        center, spread: Of each feature. All four are rounded to hide any row.
        readouts: By name: "novelty", and "location", "variance" or "noise" with a head's place.
        noise: By the place of each head that needs draws, their standard normal noise.
    """

    mean_pass: MeanPass
    heads: dict[int, Head]
    low: Array
    high: Array
    center: Array
    spread: Array
    readouts: dict[str, Readout]
    noise: dict[int, Array]

    @classmethod
    def of(cls, mean_pass: MeanPass, heads: dict[int, Head], real: Summary) -> "Design":
        """From the teacher's answers on real rows, with their "features" and "outputs"."""
        features, readouts, noise = real["features"].astype(float), {}, {}
        spread = 2 ** np.round(np.log2(column_scales(features)))
        low, high = np.floor(features.min(0) / spread), np.ceil(features.max(0) / spread)
        margin = np.maximum(_MARGIN * (high - low), 1)
        for index, head in heads.items():
            own = head.summary_in(real)
            if head.likelihood.has_location_and_scale:
                scale = np.sqrt(own["mean"].var(0) + np.median(own["variance"], 0))
                readouts[f"location {index}"] = Readout(own["mean"].mean(0), scale)
                for name, output in {"variance": "epistemic", "noise": "aleatoric"}.items():
                    logs = np.log(own[f"{output}_variance"] + 1e-3 * own["variance"])
                    readouts[f"{name} {index}"] = Readout(logs.mean(0), np.ones(1))
            else:
                outputs = real[f"outputs {index}"]
                width = outputs.shape[1]
                readouts[f"location {index}"] = Readout(outputs.mean(0), outputs.std(0) + 0.1)
                variances = 1 if isinstance(head, CategoricalHead) else width
                readouts[f"variance {index}"] = Readout(np.full(variances, -3.0), np.ones(1))
                with mean_pass.snapshot.frozen():
                    noise[index] = added_noise(head, _DRAWS, width, [0], balanced=True, stddev=3)
        if "novelty" in real:
            readouts["novelty"] = Readout(np.zeros(1), np.full(1, 2.0))
        center = np.round(2 * features.mean(0) / spread) / 2
        low, high = (low - margin) * spread, (high + margin) * spread
        return cls(mean_pass, heads, low, high, center * spread, spread, readouts, noise)

    def shapes(self, units: int) -> dict[str, tuple[int, int]]:
        """Of the kernels."""
        last = {name: (units, len(each.offset)) for name, each in self.readouts.items()}
        return {"first": (len(self.low), units), "second": (units, units), **last}

    def bytes(self, units: int, bytes_per_weight: int) -> int:
        """About what the layers take in a file. Quantised, a kernel also has scales and ops."""
        total = 0
        for inputs, outputs in self.shapes(units).values():
            quantized = bytes_per_weight * inputs * outputs + 16 * (inputs + outputs) + 500
            total += min(quantized, 4 * inputs * outputs) + 4 * outputs
        return total

    def initial(self, units: int, random: np.random.Generator) -> Weights:
        weights: Weights = {"distance": np.full((len(self.low), 1), -1.0)}
        for name, (inputs, outputs) in self.shapes(units).items():
            gain = 0.1 if name in self.readouts else 1.0
            weights[name] = random.normal(0, gain / math.sqrt(inputs), (inputs, outputs))
            weights[f"{name} bias"] = random.normal(0, 0.3 * gain, outputs)
        weights |= {f"growth {index}": np.full(1, -2.0) for index in self.heads}
        return {name: np.float32(each) for name, each in weights.items()}

    def hidden(self, weights: Weights, features: tf.Tensor) -> tuple[tf.Tensor, ...]:
        """The scaled features, the same clamped, and the last hidden layer."""
        step = (self.high - self.low) / _BOX
        scaled = (features - np.float32(self.low)) * np.float32(1 / step)
        clamped = tf.nn.relu6(scaled)
        # The first layer's weights are for standardised features.
        shift = np.float32((self.low - self.center) / self.spread).reshape(-1, 1)
        kernel = weights["first"] * np.float32(step / self.spread).reshape(-1, 1)
        bias = weights["first bias"] + tf.reduce_sum(shift * weights["first"], axis=0)
        first = tf.nn.relu(clamped @ kernel + bias)
        last = tf.nn.relu(first @ weights["second"] + weights["second bias"])
        return scaled, clamped, last

    def answers(self, weights: Weights, features: tf.Tensor) -> tuple[dict[int, Any], Any]:
        """Each head's draws or moments by its place, and any novelty."""
        scaled, clamped, hidden = self.hidden(weights, features)
        spreads = np.float32((self.high - self.low) / _BOX / self.spread).reshape(-1, 1) ** 2
        growth = spreads * (_LEAST_GROWTH + tf.exp(weights["distance"]))
        distance = tf.math.squared_difference(scaled, clamped) @ growth

        def read(name: str) -> tf.Tensor:
            offset, scale = map(np.float32, self.readouts[name])
            return hidden @ (weights[name] * scale) + (weights[f"{name} bias"] * scale + offset)

        def exp_of(name: str) -> tf.Tensor:
            most = min(self.readouts[name].offset.max() + _MOST_RISE, _LARGEST_LOG)
            return tf.exp(tf.minimum(read(name), np.float32(most)))

        outputs: dict[int, Any] = {}
        for index, head in self.heads.items():
            location, unit = read(f"location {index}"), self.readouts[f"location {index}"].scale
            unit = unit.mean() if isinstance(head, CategoricalHead) else unit
            factor = np.float32(unit**2) * (_LEAST_GROWTH + tf.exp(weights[f"growth {index}"]))
            variance, far = exp_of(f"variance {index}"), distance * factor
            if isinstance(head, RegressionHead) and not head.support.is_real:
                variance, far = map(tf.minimum, (variance, far), _MOST_LINK_VARIANCES)
            variance += far
            if index in self.noise:
                outputs[index] = location + tf.sqrt(variance) * self.noise[index]
            else:
                outputs[index] = location, variance, exp_of(f"noise {index}")
        if "novelty" not in self.readouts:
            return outputs, None
        return outputs, tf.reshape(tf.sigmoid(read("novelty") + distance), [-1])

    def member(self, index: int, outputs: Any) -> Member | Moments:
        """From what `answers` gave for that head."""
        if index in self.noise:
            return Member(self.mean_pass.snapshot, self.mean_pass.heads[index], outputs)
        return Moments(self.heads[index], *outputs)


@dataclasses.dataclass(frozen=True)
class Student:
    """Takes the place of an ensemble's `Mixture`."""

    design: Design
    weights: Weights

    methods = ()

    def draws(self, *inputs: tf.Tensor, for_summary: bool = False) -> MixtureDraws:
        mean_pass = self.design.mean_pass
        features = features_of(mean_pass, mean_pass.trace(inputs))
        outputs, novelty = self.design.answers(self.weights, features)
        alarm = guard.alarm(() if mean_pass.signature.table else inputs, [features])
        by_place = [outputs.get(index) for index in range(len(mean_pass.heads))]
        return MixtureDraws([by_place], alarm, [] if novelty is None else [novelty])

    def members(self, index: int, draws: Sequence[Any]) -> list[Any]:
        return [self.design.member(index, draws[0])]

    def chunk_rows(self, inputs: Sequence[Any], *, for_summary: bool, at_least: int = 0) -> int:
        mean_pass = self.design.mean_pass
        values = VALUES_PER_CHUNK // max(_DRAWS, at_least // mean_pass.structure.values_per_row)
        return mean_pass.structure.rows_within(values, inputs, mean_pass.signature)

    def trunk_values(self, inputs: list[tf.Tensor]) -> tuple[list[Array], ...]:
        """For `"full_int8"`: all of its layers but the readouts, and any trunk that it keeps."""
        trace = self.design.mean_pass.trace(inputs)
        features = features_of(self.design.mean_pass, trace)
        _, clamped, hidden = self.design.hidden(self.weights, features)
        starts = [clamped] if is_table(trace) else [x.values for x in trace.entrance.values()]
        return [np.ravel(hidden)], list(map(np.ravel, starts))


@dataclasses.dataclass(eq=False, kw_only=True)
class Distilled(Ensemble):
    """An ensemble whose outputs all follow from a student's answers."""

    student: Student

    @classmethod
    def of(cls, full: Ensemble, student: Student) -> "Distilled":
        options = {each.name: getattr(full, each.name) for each in dataclasses.fields(full)}
        return cls(**options, student=student)

    def _mixture(self, signature: Signature, name: str | None = None) -> Any:
        return self.student
