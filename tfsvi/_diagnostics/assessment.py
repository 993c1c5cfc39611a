"""How a predictor did on each held-out row: what `metrics` sums up and `plots` draws."""

import abc
import dataclasses
import functools
from typing import Any, ClassVar

import keras
import numpy as np
import scipy.special
import scoringrules

from tfsvi._data.batch import Batch, in_chunks, joined, read_batch
from tfsvi._diagnostics import pseudovalues
from tfsvi._diagnostics.predictors import predictor_of
from tfsvi._heads import CategoricalHead, CensoredHead, Head, RegressionHead
from tfsvi._heads.base import Summary
from tfsvi._network.signature import Signature
from tfsvi._prediction.mixture import VALUES_PER_CHUNK
from tfsvi._prediction.points import POINTS, SEED, points_of, values_between
from tfsvi._utils import arguments
from tfsvi._utils.arguments import Array
from tfsvi._utils.numerics import spread_over
from tfsvi.predictor import Predictor

Columns = dict[str, Array]


def assess(
    predictor: Any, x: Any, y: Any, level: float | None = None, *, needs_y: bool = True
) -> "Assessment":
    """Checks the arguments of a metric or a plot. `predictor` may be a model to make one from."""
    predictor = predictor_of(predictor)
    level = arguments.fraction("level", (predictor.level or 0.9) if level is None else level)
    if predictor.level not in (None, level):
        raise ValueError(
            f"`level` is {level}, but the predictor was calibrated for {predictor.level}. Leave it "
            "out, or calibrate again."
        )
    signature = predictor.ensemble.inspector.signature_for("x", x)
    head = predictor.ensemble.head(signature)
    if len(head.output_shape) != 2:
        raise ValueError(
            f"Metrics and plots need outputs of shape (rows, width), but the network gives "
            f"{head.output_shape}. For sequences, use `predictor.distribution(x).log_prob(y)`."
        )
    inputs = signature.arrays("x", x)
    rows = Batch(inputs, [], [np.ones(len(inputs[0]))])
    if needs_y or y is not None:
        rows = read_batch(signature, [head], x, y)
    kind = next(kind for heads, kind in _KINDS.items() if isinstance(head, heads))
    return kind(predictor, level, signature, head, rows)


@dataclasses.dataclass
class Assessment(abc.ABC):
    """A predictor on some rows, with their targets if there are any."""

    predictor: Predictor
    level: float
    signature: Signature
    head: Head
    batch: Batch

    coverage_words: ClassVar[tuple[str, str]]  # for what `coverage` observes, and for the promise
    risk_name: ClassVar[str]
    _fewest_points: ClassVar[int] = 0  # that stand for a row's distribution

    @functools.cached_property
    def columns(self) -> Columns:
        """Each row's outputs and scores, `[rows, outputs]`.

        Given targets, they include its `loss`, and the `uncertainty` that should foretell that.
        """
        points = max(self.predictor.samples, self._fewest_points)
        rows = max(1, VALUES_PER_CHUNK // (points * (self.head.output_shape[-1] or 1)))
        inputs, targets, _ = self.batch
        chunks = in_chunks([*inputs, *targets], rows)
        return joined([self._columns(self.signature.pack(x), *x[len(inputs) :]) for x in chunks])

    @property
    def is_known(self) -> Array:
        """Which rows have a target, `[rows, outputs]`."""
        (weights,), shape = self.batch.weights, self.columns["uncertainty"].shape
        return np.broadcast_to(spread_over(weights > 0, 2), shape)

    def rows(self, output: int, *, known_only: bool = True) -> Columns:
        """The columns of one output, `[rows]`."""
        arguments.choice("output", output, range(self.is_known.shape[1]))
        kept = self.is_known[:, output] if known_only else np.ones(self.batch.size, bool)
        if not kept.any():
            raise ValueError(f"`y` has no target for output {output}. Pass rows that have one.")
        return {name: values[kept, output] for name, values in self.columns.items()}

    def estimates(self, among: Array) -> list[dict[str, tuple[float, float]]]:
        """Each output's scores on the rows of these numbers, with their standard errors."""
        found = []
        for output, is_known in enumerate(self.is_known[among].T):
            if not is_known.any():
                found.append(dict.fromkeys(self.scores(self.rows(output)), (np.nan, np.nan)))
                continue
            rows = {name: each[among[is_known], output] for name, each in self.columns.items()}
            found.append({k: pseudovalues.mean_and_error(v) for k, v in self.scores(rows).items()})
        return found

    @abc.abstractmethod
    def scores(self, rows: Columns) -> Columns:
        """Those of `metrics.evaluate` on some rows of one output, as `pseudovalues`."""

    @abc.abstractmethod
    def coverage(self) -> tuple[float, float]:
        """The share of all targets that the predictions got right, and the share they promised."""

    def coverage_without_ties(self) -> float:
        """The first of those, where a count at an interval's end is inside it only in part."""
        return self.coverage()[0]

    @abc.abstractmethod
    def epistemic(self, outputs: Summary, weights: Array) -> Array:
        """The predictor's doubt about its weights. `weights` make the outputs count alike."""

    def risk(self, mean_loss: Array) -> Array:
        """In the units of `risk_name`."""
        return mean_loss

    @abc.abstractmethod
    def _columns(self, x: Any, y: Array) -> Columns:
        """Of one chunk."""


@dataclasses.dataclass
class RegressionAssessment(Assessment):
    head: RegressionHead
    coverage_words = "coverage", "the intervals promise"
    risk_name = "RMSE"
    _fewest_points = POINTS

    def __post_init__(self) -> None:
        self._random = np.random.default_rng(SEED)

    def scores(self, rows: Columns) -> Columns:
        return {
            "rmse": pseudovalues.root_mean(rows["loss"].astype(float)),
            "log_likelihood": rows["log_likelihood"],
            "crps": rows["crps"],
            "coverage": rows["covered"].astype(float),
            "width": rows["upper"].astype(float) - rows["lower"],
        }

    def coverage(self) -> tuple[float, float]:
        return float(self.columns["covered"][self.is_known].mean()), self.level

    def coverage_without_ties(self) -> float:
        places = self.columns["quantile"][self.is_known]
        return float(np.mean(np.abs(places - 0.5) <= self.level / 2))

    def epistemic(self, outputs: Summary, weights: Array) -> Array:
        return outputs["epistemic_variance"] * weights

    def risk(self, mean_loss: Array) -> Array:
        return np.sqrt(mean_loss)

    def _columns(self, x: Any, y: Array | None = None) -> Columns:
        outputs = {k: v for k, v in self.predictor.predict(x).items() if v.ndim == 2}
        joint = self.predictor.ensemble.distributions(x, precise=True)
        members = [self.head.marginals(each) for each in joint]
        points = points_of(members)
        tail = int(points.shape[-1] * (1 - self.level) / 2)
        ends = points[..., tail], points[..., -1 - tail]
        lower, upper = (np.clip(each, self.head.lowest, self.head.highest) for each in ends)
        columns = {"lower": lower, "upper": upper, "uncertainty": outputs["variance"], **outputs}
        if y is None:
            return columns
        densities = [self.head.log_probabilities(each, y[:, None]) for each in members]
        y = self._values(y, points)
        below, up_to = (points < y[..., None]).mean(-1), (points <= y[..., None]).mean(-1)
        return columns | {
            "log_likelihood": _log_mean([_log_mean(each, axis=1) for each in densities], axis=0),
            "crps": scoringrules.crps_ensemble(y, points, sorted_ensemble=True),
            "quantile": below + (up_to - below) * self._random.random(y.shape),  # counts have ties
            "covered": (columns["lower"] <= y) & (y <= columns["upper"]),
            "loss": (y - outputs["mean"]) ** 2,
        }

    def _values(self, y: Array, points: Array) -> Array:
        return y


class CensoredAssessment(RegressionAssessment):
    """Each target is drawn from the model, between its bounds."""

    def scores(self, rows: Columns) -> Columns:
        """Without the errors, since values that the model made up would flatter it."""
        return {k: v for k, v in super().scores(rows).items() if k not in ("rmse", "crps")}

    def _values(self, y: Array, points: Array) -> Array:
        return values_between(y, points, self._random)


@dataclasses.dataclass
class ClassificationAssessment(Assessment):
    head: CategoricalHead
    coverage_words = "accuracy", "its confidence is"
    risk_name = "Error rate"

    def __post_init__(self) -> None:
        labels = [self.head.labels("y", each) for each in self.batch.targets]
        self.batch = self.batch._replace(targets=labels)

    def scores(self, rows: Columns) -> Columns:
        scores = {"accuracy": 1 - rows["loss"]}
        if self.head.classes == 2:
            scores["auc"] = pseudovalues.auc(rows["log_odds"], rows["label"] == 1)
        scores |= {
            "log_likelihood": rows["log_likelihood"],
            "brier_score": rows["brier_score"],
            "calibration_error": pseudovalues.calibration_error(rows["loss"], rows["uncertainty"]),
            **pseudovalues.risks(rows["loss"], rows["uncertainty"]),
        }
        optional = {"coverage": "covered", "set_size": "set_size", "cost": "cost"}
        return scores | {k: rows[v].astype(float) for k, v in optional.items() if v in rows}

    def coverage(self) -> tuple[float, float]:
        errors, doubt = (self.columns[x][self.is_known].mean() for x in ("loss", "uncertainty"))
        return float(1 - errors), float(1 - doubt)

    def epistemic(self, outputs: Summary, weights: Array) -> Array:
        return outputs["mutual_information"]

    def _columns(self, x: Any, y: Array) -> Columns:
        members = self.predictor.ensemble.distributions(x, precise=True)
        labels, shape = y.reshape(len(y), -1, 1), (len(y), -1, self.head.classes)
        log_probabilities = self.head.log_probabilities(members).numpy().reshape(shape)
        probabilities = np.exp(log_probabilities)
        is_label = labels == np.arange(probabilities.shape[-1])
        columns = {
            "log_likelihood": np.take_along_axis(log_probabilities, labels, -1)[..., 0],
            "brier_score": np.sum((probabilities - is_label) ** 2, axis=-1),
            "loss": (probabilities.argmax(axis=-1) != labels[..., 0]).astype(float),
            "uncertainty": 1 - probabilities.max(axis=-1),
            "label": labels[..., 0],
            "log_odds": log_probabilities[..., 1] - log_probabilities[..., 0],
        }
        costs = self.predictor.costs
        outputs = self.predictor.predict(x) if self.predictor.level or costs is not None else {}
        if costs is not None:
            columns["cost"] = costs[outputs["action"].reshape(len(y), -1), labels[..., 0]]
        if self.predictor.level:
            sets = outputs["prediction_set"].reshape(is_label.shape)
            columns |= {"covered": (sets & is_label).any(axis=-1), "set_size": sets.sum(axis=-1)}
        return columns


_KINDS: dict[type[Head], type[Assessment]] = {  # the first that fits
    CensoredHead: CensoredAssessment,
    RegressionHead: RegressionAssessment,
    CategoricalHead: ClassificationAssessment,
}


def novelty_of(predictor: Any, **groups: Any) -> list[Array]:
    """The novelty of each group of rows, or their scores if `predictor` is a plain function."""
    if isinstance(predictor, keras.Model) or not callable(predictor):
        predictor = predictor_of(predictor)
    if isinstance(predictor, Predictor) and not predictor.ensemble.is_refined:
        raise ValueError(
            "`predictor` has no `novelty`, since its model was not refined. Call "
            "`model.refine(x, y)`, and then make the predictor."
        )
    found = []
    for name, x in groups.items():
        own = predictor.predict(x)["novelty"] if isinstance(predictor, Predictor) else predictor(x)
        scores = np.asarray(own, float)
        if scores.ndim != 1 or not scores.size or np.isnan(scores).any():
            raise ValueError(
                f"`predictor` gave `{name}` scores of shape {scores.shape}, of which "
                f"{np.isnan(scores).sum()} are NaN. Give one number for each row, of at least one."
            )
        found.append(scores)
    return found


def _log_mean(logs: Any, axis: int) -> Array:
    logs = np.asarray(logs, float)
    return scipy.special.logsumexp(logs, axis) - np.log(logs.shape[axis])
