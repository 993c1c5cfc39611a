"""How a predictor did on each held-out row: what `metrics` sums up and `plots` draws.

Every array is `[rows, outputs]`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.special
import scipy.stats
import scoringrules

from tfsvi import _arguments
from tfsvi._arguments import Array
from tfsvi._prediction.chunks import in_chunks
from tfsvi._prediction.predictor import Predictor
from tfsvi.likelihoods._regression import Regression

Columns = dict[str, Array]

_POINTS = 4096  # stand in for a row's predictive distribution, where it has no closed form
_VALUES_PER_CHUNK = 2**21


class Assessment:
    def __init__(self, predictor: Any, level: float | None = None) -> None:
        self.predictor = predictor if isinstance(predictor, Predictor) else Predictor(predictor)
        self.is_regression = isinstance(self.predictor._likelihood, Regression)
        calibrated = self.predictor.level
        self.level = _arguments.fraction("level", (calibrated or 0.9) if level is None else level)
        if calibrated not in (None, self.level):
            raise ValueError(
                f"`level` is {level}, but the predictor was calibrated for {calibrated}. Leave it "
                "out, or calibrate again."
            )

    def intervals(self, x: Any) -> Columns:
        """A regression's outputs, with `lower` and `upper` whether or not it is calibrated."""
        return self._by_chunk(self._regression, x)

    def rows(self, x: Any, y: Any) -> Columns:
        """Each row's scores, with its `loss` and the `doubt` that should foretell it."""
        score = self._regression if self.is_regression else self._classification
        return self._by_chunk(score, *self.predictor._labelled_rows(x, y))

    def _by_chunk(self, score: Callable[..., Columns], x: Any, *targets: Array) -> Columns:
        shape = self.predictor._output_shape(x)
        if len(shape) != 2:
            raise ValueError(
                f"Metrics and plots need outputs of shape (rows, width), but the network gives "
                f"{shape}. For sequences, use `predictor.distribution(x).log_prob(y)`."
            )
        signature = self.predictor._inspector.signature_for("x", x)
        per_row = max(self.predictor.samples, _POINTS * self.is_regression) * (shape[-1] or 1)
        inputs = signature.arrays("x", x)
        chunks = [
            score(signature.pack(chunk), *chunk[len(inputs) :])
            for chunk in in_chunks([*inputs, *targets], max(1, _VALUES_PER_CHUNK // per_row))
        ]
        return {name: np.concatenate([each[name] for each in chunks]) for name in chunks[0]}

    def _draws(self, x: Any) -> Columns:
        draws = self.predictor._pooled(self.predictor._outputs(x, self.predictor.method))
        return {name: value.numpy().astype(np.float64) for name, value in draws.items()}

    def _regression(self, x: Any, y: Array | None = None) -> Columns:
        outputs, draws = self.predictor.predict(x), self._draws(x)
        loc, scale = draws["deviation"] + draws["offset"], draws["scale"]
        noise = scipy.stats.t(self.predictor._likelihood.df)
        # Evenly spaced quantiles of the noise, dealt out to the draws in turn.
        count = len(loc) * -(-_POINTS // len(loc))
        quantiles = noise.ppf((np.arange(count) + 0.5) / count).reshape(-1, len(loc))
        loc_last, scale_last = (np.moveaxis(each, 0, -1)[:, :, None] for each in (loc, scale))
        points = np.sort((loc_last + scale_last * quantiles).reshape(*loc.shape[1:], count))
        tail = int(count * (1 - self.level) / 2)
        columns = {"lower": points[..., tail], "upper": points[..., -1 - tail], **outputs}
        if y is None:
            return columns
        log_densities = noise.logpdf((y - loc) / scale) - np.log(scale)
        return columns | {
            "log_likelihood": scipy.special.logsumexp(log_densities, axis=0) - np.log(len(loc)),
            "crps": scoringrules.crps_ensemble(y, points, sorted_ensemble=True),
            "quantile": noise.cdf((y - loc) / scale).mean(axis=0),
            "covered": (columns["lower"] <= y) & (y <= columns["upper"]),
            "loss": (y - outputs["mean"]) ** 2,
            "doubt": outputs["variance"],
        }

    def _classification(self, x: Any, y: Array) -> Columns:
        logits = self._draws(x)["logits"]
        labels = y.reshape(len(y), -1, 1)
        each = scipy.special.log_softmax(logits, -1).reshape(len(logits), *labels.shape[:2], -1)
        log_probabilities = scipy.special.logsumexp(each, axis=0) - np.log(len(logits))
        probabilities = np.exp(log_probabilities)
        is_label = labels == np.arange(each.shape[-1])
        columns = {
            "log_likelihood": np.take_along_axis(log_probabilities, labels, -1)[..., 0],
            "brier_score": np.sum((probabilities - is_label) ** 2, axis=-1),
            "loss": (probabilities.argmax(axis=-1) != labels[..., 0]).astype(float),
            "doubt": 1 - probabilities.max(axis=-1),
        }
        if self.predictor.level:
            sets = self.predictor.predict(x)["prediction_set"].reshape(is_label.shape)
            columns |= {"covered": (sets & is_label).any(axis=-1), "set_size": sets.sum(axis=-1)}
        return columns


def risk_curve(loss: Array, doubt: Array) -> Array:
    """The mean loss of the 1, 2, ... surest rows. Rows of equal doubt share their loss."""
    _, group, sizes = np.unique(doubt, return_inverse=True, return_counts=True)
    ordered = np.repeat(np.bincount(group, loss) / sizes, sizes)
    return np.cumsum(ordered) / np.arange(1, len(loss) + 1)


def reliability(loss: Array, doubt: Array, bins: int) -> tuple[Array, Array, Array]:
    """For each filled bin of confidence: its mean confidence, its accuracy and its rows."""
    means = scipy.stats.binned_statistic(
        np.clip(1 - doubt, 0, 1), [1 - doubt, 1 - loss], bins=bins, range=(0, 1)
    )
    rows = np.bincount(means.binnumber - 1, minlength=bins)
    confidence, accuracy = means.statistic[:, rows > 0]
    return confidence, accuracy, rows[rows > 0]
