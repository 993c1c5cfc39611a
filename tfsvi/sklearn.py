"""scikit-learn estimators that take raw tables and need no tuning. Needs the `sklearn` extra."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, column_or_1d, validate_data

from tfsvi._network.inspector import memory_of
from tfsvi._network.saving import FORMAT_VERSION, require_known_format
from tfsvi._refinement.refinement import Refinement
from tfsvi._tables import recipe, workers
from tfsvi._tables.fitted import Fitted
from tfsvi._training.refining.refine import checked_rank
from tfsvi._utils import arguments
from tfsvi._utils.arguments import Array
from tfsvi.likelihoods._standardization import Tally
from tfsvi.model import BayesianModel

__all__ = ["BayesianClassifier", "BayesianRegressor"]

_CHECKED_ROWS = 20_000
_LEAST_NOISE = 1e-4  # of the targets' spread


class _NoModelError(ValueError, AttributeError):
    """As an `AttributeError` too, it lets `dir`, `hasattr` and a notebook pass over `model_`."""


class _Estimator(BaseEstimator):
    # For a pickle from before format 3, and a subclass that does not know these arguments.
    refine: bool = False
    rank: int | None = None
    noise: Any = None

    def __init__(
        self,
        hidden: int | Sequence[int] = (50,),
        random_state: Any = None,
        *,
        steps: int | None = None,
        verbose: bool | int = False,
        refine: bool = True,
        rank: int | None = None,
    ) -> None:
        self.hidden = hidden
        self.random_state = random_state
        self.steps = steps
        self.verbose = verbose
        self.refine = refine
        self.rank = rank

    def novelty(self, X: Any) -> Array:
        """Gives for each row, `[rows]`, the share of familiar rows that are less novel.

        About 5% of fresh rows like the training rows are above 0.95.
        """
        x = self._rows(X)
        return self._refined("novelty").outputs(x)["novelty"]

    @functools.cached_property
    def model_(self) -> BayesianModel:
        """The fitted `BayesianModel`, which takes raw rows: for `Predictor`, metrics and export.

        It is built on first use. Training it further does not change the estimator.
        """
        check_is_fitted(self)
        try:
            model = self._posterior.model()
        except ValueError as error:
            raise _NoModelError(str(error)) from None
        if len(names := getattr(self, "feature_names_in_", ())) > 1:
            memory_of(model.network).columns = {"0": list(names)}
        return model

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_posterior")

    def __getstate__(self) -> dict[str, Any]:
        state = {**super().__getstate__(), "format_version": FORMAT_VERSION}
        state.pop("model_", None)
        if "_posterior" in state:
            fields = (each.name for each in dataclasses.fields(Fitted))
            state["_posterior"] = {name: getattr(self._posterior, name) for name in fields}
            if refinement := self._posterior.refinement:
                state["_posterior"]["refinement"] = refinement.to_bytes()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_known_format(state.pop("format_version"))
        if "_posterior" in state:
            fields = dict(state["_posterior"])
            if content := fields.get("refinement"):
                fields["refinement"] = Refinement.from_bytes(content)
            state["_posterior"] = Fitted(**fields)
        super().__setstate__(state)

    def _train(
        self,
        x: Array,
        y: Array,
        outputs: int,
        df: float = recipe.DEGREES_OF_FREEDOM,
        **units: Any,
    ) -> Fitted:
        checked_rank(self.rank)
        arguments.choice("refine", self.refine, [True, False])
        given = np.asarray(self.hidden, object).reshape(-1)
        hidden = [arguments.integer("hidden", each, minimum=1) for each in given]
        mean, spread = _mean_and_spread("X", x)
        scale = np.where(spread > 0, spread, 1.0)
        x = (x - mean) / scale
        widths, is_steered = (x.shape[1], *hidden, outputs), recipe.is_steered(hidden, x)
        weights, held_out = workers.train(
            recipe.Architecture(widths, not units, df, is_steered=is_steered),
            x,
            y,
            steps=arguments.optional_integer("steps", self.steps, minimum=1),
            seed=check_random_state(self.random_state).randint(2**31 - 1),
            verbose=int(bool(self.verbose)),
        )
        return Fitted(
            weights, mean, scale, df=df, held_out=held_out if is_steered else None, **units
        )

    def _finish(self, fitted: Fitted, x: Array, y: Array) -> None:
        self._keep(fitted.refined(x, y, self.rank, self.verbose) if self.refine else fitted)

    def _keep(self, fitted: Fitted) -> None:
        self._posterior = fitted
        self.__dict__.pop("model_", None)

    def _refined(self, method: str) -> Fitted:
        if not self._posterior.refinement:
            raise ValueError(
                f"`{method}` needs a refined estimator, but this one was fitted with "
                "`refine=False`. Set `refine=True`, and fit again."
            )
        return self._posterior

    def _rows(self, X: Any) -> Array:
        check_is_fitted(self)
        return validate_data(self, X, dtype=np.float64, reset=False)


class BayesianRegressor(MultiOutputMixin, RegressorMixin, _Estimator):
    """A Bayesian network for one target or several, with noise that varies by row.

    The noise has heavy tails, unless the targets are so skewed that those would bias the mean.

    Args:
        hidden: The width of each hidden layer.
        random_state: Fixes the result, as everywhere in scikit-learn.
        steps: The number of training steps. `None` chooses it from the number of rows.
        verbose: Shows a progress bar.
        refine: Ends `fit` with [`refine`][tfsvi.BayesianModel.refine], which makes it unsure away
            from its data, and which `novelty` and `update` need.
        rank: As for that.
        noise: Fixes the noise as normal with this standard deviation, in the target's units: one
            number, or one for each target. 0 is for exact values. `None` learns it.

    Example:
        ```python
        regressor = tfsvi.sklearn.BayesianRegressor().fit(x, y[:, 0])
        mean, stddev = regressor.predict(x_test, return_std=True)
        ```
    """

    def __init__(
        self,
        hidden: int | Sequence[int] = (50,),
        random_state: Any = None,
        *,
        steps: int | None = None,
        verbose: bool | int = False,
        refine: bool = True,
        rank: int | None = None,
        noise: Any = None,
    ) -> None:
        super().__init__(
            hidden, random_state, steps=steps, verbose=verbose, refine=refine, rank=rank
        )
        self.noise = noise

    def fit(self, X: Any, y: Any) -> Self:
        """Trains on `X`, `[rows, columns]`, and `y`, `[rows]` or `[rows, targets]`."""
        x, y = validate_data(self, X, y, dtype=np.float64, multi_output=True, ensure_min_samples=2)
        y = check_array(y, dtype=np.float64, ensure_2d=False, input_name="y")
        targets = y.reshape(len(y), -1)
        mean, spread = _mean_and_spread("y", targets)
        # A constant target gets about the smallest scale that float32 can hold beside it.
        scale = np.where(spread > 0, spread, np.maximum(1e-5 * np.abs(mean), 1e-14))
        standard = (targets - mean) / scale
        noise = None if self.noise is None else _standard_noise(self.noise, scale)
        fitted = self._train(x, standard, 2 * len(mean), y_mean=mean, y_scale=scale)
        rows = np.random.default_rng(0).permutation(len(x))[:_CHECKED_ROWS]
        outputs = fitted.outputs(x[rows])
        by_target = standard[rows].T, outputs["mean"].T, outputs["variance"].T
        if any(map(recipe.misses_the_mean, *by_target)):
            fitted = self._train(x, standard, 2 * len(mean), math.inf, y_mean=mean, y_scale=scale)
        self._finish(fitted if noise is None else fitted.with_fixed_noise(noise), x, standard)
        self._target_shape = y.shape[1:]
        return self

    def update(self, X: Any, y: Any) -> Self:
        """Takes in new rows with no training, as [`update`][tfsvi.BayesianModel.update] does."""
        x = self._rows(X)
        fitted: Any = self._refined("update")
        y = arguments.numeric("y", y).astype(np.float64)
        y = arguments.with_shape("y", y, (None, len(fitted.y_mean)), "Pass the targets of `fit`.")
        self._keep(fitted.updated(x, (y - fitted.y_mean) / fitted.y_scale))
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


class BayesianClassifier(ClassifierMixin, _Estimator):
    """A Bayesian network for labels of any type. `model_` numbers them as in `classes_`.

    Args:
        hidden: The width of each hidden layer.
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

    def fit(self, X: Any, y: Any) -> Self:
        """Trains on `X`, `[rows, columns]`, and the labels `y`, `[rows]`."""
        x, y = validate_data(self, X, y, dtype=np.float64)
        check_classification_targets(y)
        classes, labels = np.unique(y, return_inverse=True)
        if len(classes) < 2:
            raise ValueError(f"`y` has only one class, {classes[0]}. Pass rows of at least two.")
        self._finish(self._train(x, labels, len(classes)), x, labels)
        self.classes_ = classes
        return self

    def update(self, X: Any, y: Any) -> Self:
        """Takes in new rows with no training, as [`update`][tfsvi.BayesianModel.update] does."""
        x, y = self._rows(X), column_or_1d(y)
        is_class = y[:, None].astype(object) == self.classes_.astype(object)
        if not is_class.any(axis=1).all():
            raise ValueError(
                f"`y` has the label {y[~is_class.any(axis=1)].tolist()[0]!r}, which `fit` never "
                "saw. Call `fit` on all the rows to add a class."
            )
        self._keep(self._refined("update").updated(x, is_class.argmax(axis=1)))
        return self

    def predict_proba(self, X: Any) -> Array:
        """Gives each class's probability, `[rows, classes]`, in the order of `classes_`."""
        x = self._rows(X)
        return self._posterior.outputs(x)["probabilities"]

    def predict(self, X: Any) -> Array:
        """Gives each row's likeliest label, `[rows]`."""
        likeliest = self.predict_proba(X).argmax(axis=1)
        return self.classes_[likeliest]


def _standard_noise(noise: Any, scale: Array) -> Array:
    stddev = arguments.parameter("noise", noise)
    if stddev.shape not in ((), scale.shape) or (stddev < 0).any():
        raise ValueError(
            f"`noise` must be a standard deviation, or one for each of the {len(scale)} target(s). "
            f"Received: {noise}. Pass 0 for exact values, or `None` to learn it."
        )
    return np.maximum(stddev / scale, _LEAST_NOISE)


def _mean_and_spread(name: str, columns: Array) -> tuple[Array, Array]:
    remedy = "Drop those rows, or change the units."
    arguments.refuse_rows(name, columns, np.abs(columns) > 1e150, "is too large to square", remedy)
    return Tally().add([(columns, np.ones(len(columns)))]).mean_and_spread()
