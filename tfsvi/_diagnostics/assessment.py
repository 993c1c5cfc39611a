"""How a predictor did on each held-out row: what `metrics` sums up and `plots` draws.

Every array is `[rows, outputs]`.
"""

from typing import Any

import keras
import numpy as np
import scipy.special
import scipy.stats
import scoringrules

from tfsvi._data.batch import read_batch
from tfsvi._data.streams import in_chunks
from tfsvi._heads.censored import CensoredHead
from tfsvi._prediction.points import POINTS, SEED, VALUES_PER_CHUNK, points_of, values_between
from tfsvi._utils import arguments
from tfsvi._utils.arguments import Array
from tfsvi._utils.numerics import spread_over
from tfsvi.predictor import Predictor

Columns = dict[str, Array]


class Assessment:
    """A predictor on some rows, with their targets if there are any."""

    def __init__(
        self, predictor: Any, x: Any, y: Any, level: float | None = None, *, needs_y: bool = True
    ) -> None:
        self.predictor = predictor if isinstance(predictor, Predictor) else Predictor(predictor)
        calibrated, ensemble = self.predictor.level, self.predictor.ensemble
        self.level = arguments.fraction("level", (calibrated or 0.9) if level is None else level)
        if calibrated not in (None, self.level):
            raise ValueError(
                f"`level` is {level}, but the predictor was calibrated for {calibrated}. Leave it "
                "out, or calibrate again."
            )
        self._signature = ensemble.inspector.signature_for("x", x)
        head: Any = ensemble.head(self._signature)
        self._head = head
        self.is_regression = not self._head.classifies
        if len(shape := self._head.output_shape) != 2:
            raise ValueError(
                f"Metrics and plots need outputs of shape (rows, width), but the network gives "
                f"{shape}. For sequences, use `predictor.distribution(x).log_prob(y)`."
            )
        self.inputs = self._signature.arrays("x", x)
        self.is_censored = isinstance(self._head, CensoredHead)
        self.targets, self._random = list[Array](), np.random.default_rng(SEED)
        if needs_y or y is not None:
            _, (targets,), (weights,) = read_batch(self._signature, [self._head], x, y)
            self.targets = [targets if self.is_regression else head.labels("y", targets)]
            self.weights = weights

    @property
    def lowest(self) -> Array:
        """Of the values that each of a regression's targets can take, or that all can."""
        return self._head.lowest

    def rows(self) -> Columns:
        """Each row's outputs and scores, with its `loss` and the `uncertainty` to rank by."""
        score: Any = self._regression if self.is_regression else self._classification
        points = max(self.predictor.samples, POINTS * self.is_regression)
        rows = max(1, VALUES_PER_CHUNK // (points * self._head.output_shape[-1]))
        chunks = [
            score(self._signature.pack(chunk), *chunk[len(self.inputs) :])
            for chunk in in_chunks([*self.inputs, *self.targets], rows)
        ]
        columns = {name: np.concatenate([each[name] for each in chunks]) for name in chunks[0]}
        if self.targets:
            columns["is_known"] = np.broadcast_to(
                spread_over(self.weights > 0, 2), columns["loss"].shape
            )
        return columns

    def _regression(self, x: Any, y: Array | None = None) -> Columns:
        outputs = {k: v for k, v in self.predictor.predict(x).items() if v.ndim == 2}
        joint = self.predictor.ensemble.distributions(x, precise=True)
        points = points_of(members := list(map(self._head.marginals, joint)))
        tail = int(points.shape[-1] * (1 - self.level) / 2)
        lower, upper = (np.maximum(points[..., at], self.lowest) for at in (tail, -1 - tail))
        columns = {"lower": lower, "upper": upper, **outputs}
        if y is None:
            return columns
        densities = [self._head.log_probabilities(each, y[:, None]) for each in members]
        if self.is_censored:
            y = values_between(y, points, self._random)
        below, up_to = (
            np.mean(x, axis=-1) for x in (points < y[..., None], points <= y[..., None])
        )
        return columns | {
            "log_likelihood": _log_mean([_log_mean(each, axis=1) for each in densities], axis=0),
            "crps": scoringrules.crps_ensemble(y, points, sorted_ensemble=True),
            "quantile": below + (up_to - below) * self._random.random(y.shape),  # counts have ties
            "covered": (columns["lower"] <= y) & (y <= columns["upper"]),
            "loss": (y - outputs["mean"]) ** 2,
            "uncertainty": outputs["variance"],
        }

    def _classification(self, x: Any, y: Array) -> Columns:
        members = self.predictor.ensemble.distributions(x, precise=True)
        labels, shape = y.reshape(len(y), -1, 1), (len(y), -1, self._head.classes)
        log_probabilities = self._head.log_probabilities(members).numpy().reshape(shape)
        probabilities = np.exp(log_probabilities)
        is_label = labels == np.arange(probabilities.shape[-1])
        columns = {
            "log_likelihood": np.take_along_axis(log_probabilities, labels, -1)[..., 0],
            "brier_score": np.sum((probabilities - is_label) ** 2, axis=-1),
            "loss": (probabilities.argmax(axis=-1) != labels[..., 0]).astype(float),
            "uncertainty": 1 - probabilities.max(axis=-1),
        }
        if self.predictor.level:
            sets = self.predictor.predict(x)["prediction_set"].reshape(is_label.shape)
            columns |= {"covered": (sets & is_label).any(axis=-1), "set_size": sets.sum(axis=-1)}
        return columns


def known_rows(columns: Columns, output: int) -> Columns:
    """Those of one output that have its target."""
    arguments.choice("output", output, range(next(iter(columns.values())).shape[1]))
    own = {name: values[:, output] for name, values in columns.items()}
    if not (is_known := own.get("is_known", np.ones((), bool))).any():
        raise ValueError(f"`y` has no target for output {output}. Pass rows that have one.")
    return own if is_known.all() else {name: values[is_known] for name, values in own.items()}


def novelty_of(predictor: Any, **groups: Any) -> list[Array]:
    """The novelty of each group of rows, or their scores if `predictor` is a plain function."""
    if isinstance(predictor, keras.Model) or not callable(predictor):
        predictor = Predictor(predictor)
    if isinstance(predictor, Predictor) and not predictor.ensemble.is_refined:
        raise ValueError(
            "`predictor` has no `novelty`, since its model was not refined. Call "
            "`model.refine(x, y)`, and then make the predictor."
        )
    found = []
    for name, x in groups.items():
        scores = (
            predictor.predict(x)["novelty"] if isinstance(predictor, Predictor) else predictor(x)
        )
        scores = np.asarray(scores, float)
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


def risk_curve(loss: Array, uncertainty: Array) -> Array:
    """The mean loss of the 1, 2, ... surest rows. Rows of equal uncertainty share their loss."""
    _, group, sizes = np.unique(uncertainty, return_inverse=True, return_counts=True)
    ordered = np.repeat(np.bincount(group, loss) / sizes, sizes)
    return np.cumsum(ordered) / np.arange(1, len(loss) + 1)


def reliability(loss: Array, uncertainty: Array, bins: int) -> tuple[Array, Array, Array]:
    """For each filled bin of confidence: its mean confidence, its accuracy and its rows."""
    means = scipy.stats.binned_statistic(
        np.clip(1 - uncertainty, 0, 1), [1 - uncertainty, 1 - loss], bins=bins, range=(0, 1)
    )
    rows = np.bincount(means.binnumber - 1, minlength=bins)
    confidence, accuracy = means.statistic[:, rows > 0]
    return confidence, accuracy, rows[rows > 0]
