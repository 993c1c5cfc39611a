"""scikit-learn estimators that take raw tables and need no tuning. Needs the `sklearn` extra."""

import math
from collections.abc import Sequence
from typing import Any, Literal, Self

import numpy as np
from sklearn.base import ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets, is_multilabel
from sklearn.utils.validation import check_array, column_or_1d

from tfsvi import likelihoods
from tfsvi._data.error_bars import checked_noise_stddev
from tfsvi._heads import attach
from tfsvi._heads.quantiles import checked_levels
from tfsvi._network.column_names import in_order, names_of
from tfsvi._tables import noise_choice, raw
from tfsvi._tables.adapting import normal_scores
from tfsvi._tables.blueprint import Blueprint
from tfsvi._tables.estimator import Estimator, all_or_nothing, checked_weights
from tfsvi._tables.fitting import Candidate, target_units
from tfsvi._tables.levels import trimmed
from tfsvi._tables.precise import PrecisePredictor
from tfsvi._tables.rows import Rows
from tfsvi._tables.surprise import raise_surprises
from tfsvi._tables.target_shift import TargetShift
from tfsvi._utils import arguments
from tfsvi._utils.arguments import Array
from tfsvi.likelihoods import Likelihood
from tfsvi.likelihoods._standardization import require_float32
from tfsvi.likelihoods._standardized import Standardized, floor_under

__all__ = ["BayesianClassifier", "BayesianRegressor"]


class BayesianRegressor(MultiOutputMixin, RegressorMixin, Estimator):
    """A Bayesian network for one target or several, with noise that varies by row.

    The noise has heavy tails, unless the targets are so skewed that those would bias the mean.

    Args:
        hidden: The width of each hidden layer. `"auto"` also tries a larger network on a table of
            2,000 rows or more, by short fits with rows held out.
        random_state: Fixes the result, as everywhere in scikit-learn.
        steps: The number of training steps. `None` chooses it from the number of rows.
        verbose: Shows a progress bar.
        refine: Ends `fit` with [`refine`][tfsvi.BayesianModel.refine], which makes it unsure away
            from its data, and which `novelty` and `update` need.
        rank: As for that.
        noise: Fixes the noise as normal with this standard deviation, in the target's units: one
            number, or one for each target. 0 is for exact values, and makes the estimator keep
            its rows. `None` learns it.
        likelihood: Another kind of noise, from `tfsvi.likelihoods`. `"auto"` chooses among those
            for counts, fractions, amounts with or without zeros, any numbers and several modes, by
            short fits with rows held out.

    Example:
        ```python
        regressor = tfsvi.sklearn.BayesianRegressor().fit(x, y[:, 0])
        mean, stddev = regressor.predict(x_test, return_std=True)
        ```
    """

    def __init__(
        self,
        hidden: int | Sequence[int] | Literal["auto"] = (50,),
        random_state: Any = None,
        *,
        steps: int | None = None,
        verbose: bool | int = False,
        refine: bool = True,
        rank: int | None = None,
        noise: Any = None,
        likelihood: Likelihood | Literal["auto"] | None = None,
    ) -> None:
        super().__init__(
            hidden, random_state, steps=steps, verbose=verbose, refine=refine, rank=rank
        )
        self.noise = noise
        self.likelihood = likelihood

    @all_or_nothing
    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        groups: Any = None,
        noise_stddev: Any = None,
    ) -> Self:
        """Trains on a table. If that fails, the estimator stays as it was.

        Args:
            X: Numbers, `[rows, columns]`, or a DataFrame of pandas or Polars that also has
                strings, categories, booleans and dates. Values may be missing.
            y: `[rows]` or `[rows, targets]`.
            sample_weight: How many rows each counts as, or one number for all.
            groups: A label for each row, such as its patient or its month, if new rows will come
                from new groups. Whole groups are then held out, to judge the fit.
            noise_stddev: The known standard deviation of each row's error, or of each target's.
                Predictions are of a target without that error.
        """
        self._require_likelihood()
        is_censored = isinstance(self.likelihood, likelihoods.Censored)
        y = check_array(
            given := _given(y),
            dtype=np.float64,
            ensure_all_finite=not is_censored,
            ensure_2d=False,
            allow_nd=is_censored,
            input_name="y",
        )
        self._target_shape = y.shape[1 : -1 if is_censored else None]
        width = math.prod(self._target_shape)
        y, counts = self._checked_targets(y, width), checked_weights(sample_weight, len(y))
        known = _known_noise(noise_stddev, given, (len(y), width), counts)
        x, y, weights, groups = self._read(X, y, counts, groups)
        is_given = isinstance(self.likelihood, Likelihood)
        self._shift = TargetShift() if is_given else TargetShift.of(*target_units(y, weights))
        y, known = self._shift(y), None if known is None else known / self._shift.scale
        values = np.nanmean(np.where(np.isfinite(y), y, np.nan), axis=2) if is_censored else y
        fit = self._table_fit(x, y, weights, groups, normal_scores(values), width, known)

        noise = (
            None if self.noise is None else _checked_noise(self.noise, width) / self._shift.scale
        )
        predictor = noise_choice.trained(fit, self._sizes(fit), self.likelihood, noise)
        if isinstance(likelihood := predictor.model.likelihood, Standardized):
            likelihood.floor = floor_under(y, self._shift.floor(0.0))
            if (
                self.likelihood == "auto"
                and likelihood.floor == 0
                and noise_choice.are_fractions(y)
            ):
                likelihood.ceiling = 1.0
        self._finish(predictor, rows := fit.rows(likelihood), given)
        raise_surprises(predictor.model, rows)
        return self

    def update(self, X: Any, y: Any, *, noise_stddev: Any = None) -> Self:
        """Takes in new rows with no training, as [`update`][tfsvi.BayesianModel.update] does."""
        self._require_refined("update")
        y = arguments.numeric("y", given := self._in_order(y)).astype(np.float64)
        if not isinstance(self.likelihood_, likelihoods.Censored):
            shape = None, math.prod(self._target_shape)
            y = arguments.with_shape("y", y, shape, "Pass the targets of `fit`.")
        known = _known_noise(noise_stddev, given, y.shape, np.ones(len(y)))
        self._update(X, self._shift(y), None if known is None else known / self._shift.scale)
        return self

    def predict(
        self, X: Any, return_std: bool = False, *, include_noise: bool = True
    ) -> Array | tuple[Array, Array]:
        """Estimates the mean of each row's target.

        Args:
            X: Rows, `[rows, columns]`, with the columns of `fit`.
            return_std: Also returns the standard deviation of a new target, noise included.
            include_noise: Without it, that is the epistemic deviation: of the mean alone.

        Returns:
            One array or two, each `[rows]`, or `[rows, targets]` if `y` was.
        """
        outputs = self._outputs(X)
        (offset, scale), shape = self._shift, (-1, *self._target_shape)
        mean = (offset + scale * outputs["mean"]).reshape(shape)
        variance = outputs["variance" if include_noise else "epistemic_variance"]
        return (mean, (scale * np.sqrt(variance)).reshape(shape)) if return_std else mean

    def predict_quantiles(self, X: Any, quantiles: Sequence[float]) -> Array:
        """Gives quantiles of each row's target, `[rows, levels]` or `[rows, targets, levels]`.

        Args:
            X: Rows, with the columns of `fit`.
            quantiles: Levels from 0.001 to 0.999.

        Example:
            ```python
            regressor = tfsvi.sklearn.BayesianRegressor().fit(x, y[:, 0])
            medians = regressor.predict_quantiles(x_test, [0.5])[:, 0]
            ```
        """
        if not (levels := checked_levels("quantiles", quantiles)):
            raise ValueError("`quantiles` is empty. Pass, for example, (0.05, 0.5, 0.95).")
        found, (offset, scale) = self._outputs(X, levels)["quantiles"], self._shift
        found = offset[:, None] + scale[:, None] * found
        return found.reshape(len(found), *self._target_shape, -1)

    def predict_interval(self, X: Any, level: float = 0.9) -> Array:
        """Gives the ends of each row's central interval, `[rows, 2]` or `[rows, targets, 2]`.

        Both ends belong to it, so for counts it holds more than `level`, which is at most 0.998.
        """
        level = arguments.fraction("level", level)
        return self.predict_quantiles(X, [(1 - level) / 2, (1 + level) / 2])

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Gives R², as in scikit-learn. A table of targets is matched by its columns' names."""
        return super().score(X, self._in_order(y), sample_weight)

    def _require_likelihood(self) -> None:
        given = self.likelihood
        if not (given is None or isinstance(given, Likelihood) or given == "auto"):
            raise ValueError(
                '`likelihood` must be None, "auto" or an object from `tfsvi.likelihoods`. '
                f"Received: {given!r}."
            )
        if isinstance(given, likelihoods.Categorical | likelihoods.Bernoulli):
            raise ValueError(f"`likelihood` is a {type(given).__name__}. Use BayesianClassifier.")
        if given is not None and self.noise is not None:
            raise ValueError(
                "`noise` fixes the likelihood as normal. Leave it or `likelihood` out."
            )

    def _checked_targets(self, y: Array, width: int) -> Array:
        """As the likelihood takes them."""
        if not isinstance(self.likelihood, Likelihood):
            return y.reshape(len(y), -1)
        likelihood = Blueprint.of(self.likelihood).build()
        head = attach("", likelihood, (None, width * likelihood.outputs_per_target), "")
        return head.checked_targets("y", head.shaped("y", y))

    def _require_float32(self) -> None:
        super()._require_float32()
        require_float32("y", *self._shift)


class BayesianClassifier(ClassifierMixin, Estimator):
    """A Bayesian network for labels of any type. `model_` takes them, in the order of `classes_`.

    For several labels in a row, `y` is a matrix of 0 and 1, with a column for each label.

    Args:
        hidden: The width of each hidden layer. `"auto"` also tries a larger network on a table of
            2,000 rows or more, by short fits with rows held out.
        random_state: Fixes the result, as everywhere in scikit-learn.
        steps: The number of training steps. `None` chooses it from the number of rows.
        verbose: Shows a progress bar.
        refine: As for `BayesianRegressor`, as is `rank`.

    Example:
        ```python
        classifier = tfsvi.sklearn.BayesianClassifier().fit(x, y[:, 0] > 0)
        probabilities = classifier.predict_proba(x_test)
        ```
    """

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    @all_or_nothing
    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None) -> Self:
        """Trains on the labels `y`, `[rows]`. The rest is as for `BayesianRegressor.fit`."""
        _refuse_blank_labels(given := _given(y))
        y = check_array(given, dtype=None, ensure_2d=False, input_name="y")
        self._is_multilabel = is_multilabel(y)
        likelihood: Likelihood
        if self._is_multilabel:
            labels = arguments.rows("y", y, np.int32)
            x, labels, weights, groups = self._read(X, labels, sample_weight, groups)
            self.classes_, indicators = np.arange(y.shape[1]), labels
            likelihood = likelihoods.Bernoulli()
        else:
            check_classification_targets(y := column_or_1d(y, warn=True))
            classes, labels = np.unique(y, return_inverse=True)
            x, labels, weights, groups = self._read(X, labels, sample_weight, groups)
            present, labels = np.unique(labels, return_inverse=True)
            self.classes_, indicators = classes[present], np.eye(len(present))[labels]
            likelihood = likelihoods.Categorical()
        if (width := len(self.classes_)) < 2:
            raise ValueError(f"`y` has only one class, {self.classes_[0]}. Pass at least two.")

        fit = self._table_fit(x, labels, weights, groups, indicators, width)
        candidates = [Candidate(size, likelihood) for size in self._sizes(fit)]
        predictor = fit.trained(fit.chosen(candidates, _log_losses))
        names = () if self._is_multilabel else self.classes_
        self._finish(predictor, fit.rows(likelihood), given, names)
        return self

    def update(self, X: Any, y: Any) -> Self:
        """Takes in new rows with no training, as [`update`][tfsvi.BayesianModel.update] does."""
        self._require_refined("update")
        y = self._in_order(y)
        self._update(X, np.asarray(y) if self._is_multilabel else self._known(column_or_1d(y)))
        return self

    def predict_proba(self, X: Any) -> Array:
        """Gives each class's probability, `[rows, classes]`, in the order of `classes_`."""
        probabilities = self._outputs(X)["probabilities"]
        return probabilities[..., 1] if self._is_multilabel else probabilities

    def predict(self, X: Any) -> Array:
        """Gives each row's likeliest label, `[rows]`, or 0 and 1 for each of several."""
        probabilities = self.predict_proba(X)
        if self._is_multilabel:
            return (probabilities > 0.5).astype(int)
        return self.classes_[probabilities.argmax(axis=1)]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Gives the accuracy. A table of several labels is matched by its columns' names."""
        return super().score(X, self._in_order(y), sample_weight)

    def _known(self, y: Array) -> Array:
        is_class = y[:, None].astype(object) == self.classes_.astype(object)
        if not is_class.any(axis=1).all():
            raise ValueError(
                f"`y` has the label {y[~is_class.any(axis=1)].tolist()[0]!r}, which `fit` never "
                "saw. Call `fit` on all the rows to add a class."
            )
        return self.classes_[is_class.argmax(axis=1)]


def _given(y: Any) -> Any:
    if y is None:
        raise ValueError("`fit` requires y to be passed, but the target y is None.")
    if isinstance(y, np.ma.MaskedArray):
        return arguments.numeric("y", y)  # which refuses a mask
    return raw.in_pandas(y)


def _refuse_blank_labels(y: Any) -> None:
    """An empty cell is no class, and neither is another's name with a stray space."""
    if (labels := np.asarray(y)).dtype.kind not in "OSU" or not labels.ndim:
        return
    texts = raw.text(labels.ravel()).reshape(labels.shape)
    bare = np.vectorize(trimmed, otypes=[object])(texts)
    quoted = np.vectorize(repr, otypes=[object])(labels.astype(object))
    arguments.refuse_rows("y", quoted, bare == "", "is no label", "Drop those rows.")
    is_twin = (bare != texts) & np.isin(bare, list(set(texts.flat)))
    problem = "differs from another label only by spaces"
    arguments.refuse_rows("y", quoted, is_twin, problem, "Remove them with `str.strip`.")


def _log_losses(predictor: PrecisePredictor, rows: Rows) -> Array:
    probabilities = predictor.predict(rows.features)["probabilities"]
    own = np.take_along_axis(probabilities, rows.y[..., None], axis=-1)
    return -np.log(own + 1e-30).reshape(len(own), -1).mean(axis=1)


def _known_noise(given: Any, y: Any, shape: tuple[int, ...], weights: Array) -> Array | None:
    """A `noise_stddev`, for the rows of weight above 0. A table's columns follow those of `y`."""
    if given is None:
        return None
    if sorted(names_of(given := raw.in_pandas(given))) == sorted(names_of(y)):
        given = in_order("noise_stddev", given, names_of(y))
    return checked_noise_stddev("noise_stddev", given, shape, weights)[weights > 0]


def _checked_noise(noise: Any, targets: int) -> Array:
    stddev = arguments.parameter("noise", noise)
    if stddev.shape not in ((), (targets,)) or (stddev < 0).any():
        raise ValueError(
            f"`noise` must be a standard deviation, or one for each of the {targets} target(s). "
            f"Received: {noise}. Pass 0 for exact values, or `None` to learn it. "
            "For one in each row, give `fit` a `noise_stddev`."
        )
    return np.broadcast_to(stddev, targets)
