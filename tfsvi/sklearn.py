"""scikit-learn estimators that take raw tables and need no tuning. Needs the `sklearn` extra."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, Literal, Self

import numpy as np
import scipy.special
import scipy.stats
from sklearn.base import ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets, is_multilabel
from sklearn.utils.validation import check_array, column_or_1d

from tfsvi import likelihoods
from tfsvi._heads import attach
from tfsvi._heads.quantiles import checked_levels
from tfsvi._tables import choosing, raw, recipe, table
from tfsvi._tables.blueprint import Blueprint
from tfsvi._tables.estimator import Estimator, all_or_nothing, facts_of, mean_and_spread
from tfsvi._tables.fitted import Fitted
from tfsvi._tables.levels import trimmed
from tfsvi._tables.rows import Rows
from tfsvi._tables.table import Table
from tfsvi._utils import arguments
from tfsvi._utils.arguments import Array
from tfsvi.likelihoods import Likelihood
from tfsvi.likelihoods._standardized import Standardized, floor_under

__all__ = ["BayesianClassifier", "BayesianRegressor"]

_CHECKED_ROWS = 20_000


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
            for counts, amounts, any numbers and several modes, by short fits with rows held out.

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
    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None) -> Self:
        """Trains on a table. If that fails, the estimator stays as it was.

        Args:
            X: Numbers, `[rows, columns]`, or a DataFrame of pandas or Polars that also has
                strings, categories, booleans and dates. Values may be missing.
            y: `[rows]` or `[rows, targets]`.
            sample_weight: How many rows each counts as, or one number for all.
            groups: A label for each row, such as its patient or its month, if new rows will come
                from new groups. Whole groups are then held out, to judge the fit.
        """
        self._require_likelihood()
        is_censored = isinstance(self.likelihood, likelihoods.Censored)
        options: Any = {"ensure_2d": False, "allow_nd": is_censored, "input_name": "y"}
        X, given = raw.in_pandas(X), _given(y)
        y = check_array(given, dtype=np.float64, ensure_all_finite=not is_censored, **options)
        shape = y.shape[1 : -1 if is_censored else None]
        targets, values = self._targets(y, math.prod(shape))
        outline, rows = self._read(X, targets, sample_weight, groups)
        facts = facts_of(outline, rows, X, given)
        outline, rows = table.fitted(outline, rows, lambda y: _ranks(values(y)))
        likelihood = self.likelihood
        sizes, trial = self._sizes(rows), functools.partial(self._fit_with, outline, is_trial=True)
        if likelihood == "auto":
            options = choosing.likelihoods_for(rows.y)
            likelihood = choosing.chosen(options, rows, lambda some, x: trial(some, sizes[0], x))
        size = choosing.chosen(sizes, rows, functools.partial(trial, likelihood=likelihood))
        fitted = self._fit_with(outline, rows, size, likelihood)
        if likelihood is None or isinstance(likelihood, Standardized):
            fitted = dataclasses.replace(fitted, floor=floor_under(rows.y))
        self._finish(fitted, rows, facts)
        self._target_shape = shape
        return self

    @all_or_nothing
    def update(self, X: Any, y: Any) -> Self:
        """Takes in new rows with no training, as [`update`][tfsvi.BayesianModel.update] does."""
        fitted: Any = self._refined("update")
        y = arguments.numeric("y", self._in_order(y)).astype(np.float64)
        if not fitted.blueprint:
            shape = None, len(fitted.y_mean)
            y = arguments.with_shape("y", y, shape, "Pass the targets of `fit`.")
        self._update(X, y)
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
        x = self._rows(X)
        fitted: Any = self._posterior
        outputs, shape = fitted.outputs(x), (len(x), *self._target_shape)
        mean = (fitted.y_mean + fitted.y_scale * outputs["mean"]).reshape(shape)
        variance = outputs["variance" if include_noise else "epistemic_variance"]
        stddev = (fitted.y_scale * np.sqrt(variance)).reshape(shape)
        return (mean, stddev) if return_std else mean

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
        x, levels = self._rows(X), checked_levels("quantiles", quantiles)
        if not levels:
            raise ValueError("`quantiles` is empty. Pass, for example, (0.05, 0.5, 0.95).")
        return self._posterior.quantiles(x, levels).reshape(len(x), *self._target_shape, -1)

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

    def _targets(self, y: Array, count: int) -> tuple[Array, Any]:
        """`y` as the likelihood takes it, and a function that gives one value for each target."""
        if not isinstance(self.likelihood, Likelihood):
            return y.reshape(len(y), -1), np.asarray
        likelihood = Blueprint.of(self.likelihood).build()
        head = attach("", likelihood, (None, count * likelihood.outputs_per_target), "")
        targets = head.checked_targets("y", head.shaped("y", y))
        return targets, lambda each: np.nan_to_num(head.as_expectation(each))

    def _fit_with(
        self,
        outline: Table,
        rows: Rows,
        size: recipe.Size,
        likelihood: Any,
        *,
        is_trial: bool = False,
    ) -> Fitted:
        count = rows.y.shape[1]
        train: Any = functools.partial(self._train, outline, rows, size, is_trial=is_trial)
        if likelihood:
            units = {"y_mean": np.zeros(count), "y_scale": np.ones(count)}
            outputs = count * likelihood.outputs_per_target
            return train(outputs, blueprint=Blueprint.of(likelihood), **units)
        mean, spread = mean_and_spread("y", rows.y, rows.weights)
        # A constant target gets about the smallest scale that float32 can hold beside it.
        scale = np.where(spread > 0, spread, np.maximum(1e-5 * np.abs(mean), 1e-14))
        noise = None if self.noise is None else _standard_noise(self.noise, scale)
        fitted = train(2 * count, y_mean=mean, y_scale=scale)
        some = fitted.standardized(rows).sample(_CHECKED_ROWS)
        found = fitted.outputs(some.x)
        if any(map(recipe.misses_the_mean, some.y.T, found["mean"].T, found["variance"].T)):
            fitted = train(2 * count, y_mean=mean, y_scale=scale, df=math.inf)
        return fitted if noise is None else fitted.with_fixed_noise(noise)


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

    _is_multilabel = False

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    @all_or_nothing
    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None) -> Self:
        """Trains on the labels `y`, `[rows]`. The rest is as for `BayesianRegressor.fit`."""
        X, given = raw.in_pandas(X), _given(y)
        _refuse_blank_labels(given)
        y = check_array(given, dtype=None, ensure_2d=False, input_name="y")
        fields: Any = {}
        if has_several := is_multilabel(y):
            classes, labels = np.arange(y.shape[1]), arguments.rows("y", y, np.int32)
            fields["blueprint"] = Blueprint.of(likelihoods.Bernoulli())
        else:
            check_classification_targets(y := column_or_1d(y, warn=True))
            classes, labels = np.unique(y, return_inverse=True)
        outline, rows = self._read(X, labels, sample_weight, groups)
        if not has_several:
            present, labels = np.unique(rows.y, return_inverse=True)
            classes, rows = classes[present], rows._replace(y=labels)
        if len(classes) < 2:
            raise ValueError(f"`y` has only one class, {classes[0]}. Pass rows of at least two.")
        facts = facts_of(outline, rows, X, given)
        outline, rows = table.fitted(
            outline, rows, lambda y: y if has_several else y[:, None] == np.arange(len(classes))
        )
        train: Any = functools.partial(
            self._train, outline, outputs=len(classes), learns_prior=True, **fields
        )
        size = choosing.chosen(self._sizes(rows), rows, functools.partial(train, is_trial=True))
        self._finish(train(rows, size), rows, facts)
        self.classes_, self._is_multilabel = classes, has_several
        return self

    @all_or_nothing
    def update(self, X: Any, y: Any) -> Self:
        """Takes in new rows with no training, as [`update`][tfsvi.BayesianModel.update] does."""
        self._refined("update")
        y = self._in_order(y)
        labels = np.asarray(y) if self._is_multilabel else self._numbered(column_or_1d(y))
        self._update(X, labels)
        return self

    def predict_proba(self, X: Any) -> Array:
        """Gives each class's probability, `[rows, classes]`, in the order of `classes_`."""
        x = self._rows(X)
        probabilities = self._posterior.outputs(x)["probabilities"]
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

    def _numbered(self, y: Array) -> Array:
        is_class = y[:, None].astype(object) == self.classes_.astype(object)
        if not is_class.any(axis=1).all():
            raise ValueError(
                f"`y` has the label {y[~is_class.any(axis=1)].tolist()[0]!r}, which `fit` never "
                "saw. Call `fit` on all the rows to add a class."
            )
        return is_class.argmax(axis=1)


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


def _ranks(y: Array) -> Array:
    """Normal scores, so that a few large targets do not decide what a category's levels mean."""
    return scipy.special.ndtri((scipy.stats.rankdata(y, axis=0) - 0.5) / len(y))


def _standard_noise(noise: Any, scale: Array) -> Array:
    stddev = arguments.parameter("noise", noise)
    if stddev.shape not in ((), scale.shape) or (stddev < 0).any():
        raise ValueError(
            f"`noise` must be a standard deviation, or one for each of the {len(scale)} target(s). "
            f"Received: {noise}. Pass 0 for exact values, or `None` to learn it."
        )
    return stddev / scale
