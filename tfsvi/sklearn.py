"""scikit-learn estimators that take raw tables and need no tuning. Needs the `sklearn` extra."""

import functools
import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from tfsvi import _arguments
from tfsvi._arguments import Array
from tfsvi._model import BayesianModel
from tfsvi._network.saving import FORMAT_VERSION, require_known_format
from tfsvi._tables import recipe, workers
from tfsvi._tables.posterior import Posterior
from tfsvi.likelihoods._moments import mean_and_spread

__all__ = ["BayesianClassifier", "BayesianRegressor"]

_CHECKED_ROWS = 20_000


class _NoModelError(ValueError, AttributeError):
    """As an `AttributeError` too, it lets `dir`, `hasattr` and a notebook pass over `model_`."""


class _Estimator(BaseEstimator):
    def __init__(
        self,
        hidden: int | Sequence[int] = (50,),
        random_state: Any = None,
        *,
        steps: int | None = None,
        verbose: bool | int = False,
    ) -> None:
        """
        Args:
            hidden: The width of each hidden layer.
            random_state: Fixes the result, as everywhere in scikit-learn.
            steps: The number of training steps. `None` chooses it from the number of rows.
            verbose: Shows a progress bar.
        """
        self.hidden = hidden
        self.random_state = random_state
        self.steps = steps
        self.verbose = verbose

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
            model._inspector.columns = {"0": list(names)}
        return model

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_posterior")

    def __getstate__(self) -> dict[str, Any]:
        state = {**super().__getstate__(), "format_version": FORMAT_VERSION}
        state.pop("model_", None)
        if "_posterior" in state:
            state["_posterior"] = vars(self._posterior)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_known_format(state.pop("format_version"))
        if "_posterior" in state:
            state["_posterior"] = Posterior(**state["_posterior"])
        super().__setstate__(state)

    def _train(
        self,
        x: Array,
        y: Array,
        outputs: int,
        *target_units: Array,
        df: float = recipe.DEGREES_OF_FREEDOM,
    ) -> None:
        widths = np.asarray(self.hidden, object).reshape(-1)
        hidden = [_arguments.integer("hidden", each, minimum=1) for each in widths]
        mean, spread = _mean_and_spread("X", x)
        scale = np.where(spread > 0, spread, 1.0)
        weights = workers.train(
            recipe.Architecture((x.shape[1], *hidden, outputs), not target_units, df),
            (x - mean) / scale,
            y,
            steps=_arguments.optional_integer("steps", self.steps, minimum=1),
            seed=check_random_state(self.random_state).randint(2**31 - 1),
            verbose=int(bool(self.verbose)),
        )
        self._posterior = Posterior(weights, mean, scale, *target_units, df=df)
        self.__dict__.pop("model_", None)

    def _rows(self, X: Any) -> Array:
        check_is_fitted(self)
        return validate_data(self, X, dtype=np.float64, reset=False)


class BayesianRegressor(MultiOutputMixin, RegressorMixin, _Estimator):
    """A Bayesian network for one target or several, with noise that varies by row.

    The noise has heavy tails, unless the targets are so skewed that those would bias the mean.
    """

    def fit(self, X: Any, y: Any) -> Self:
        x, y = validate_data(self, X, y, dtype=np.float64, multi_output=True, ensure_min_samples=2)
        y = check_array(y, dtype=np.float64, ensure_2d=False, input_name="y")
        targets = y.reshape(len(y), -1)
        mean, spread = _mean_and_spread("y", targets)
        # A constant target gets about the smallest scale that float32 can hold beside it.
        scale = np.where(spread > 0, spread, np.maximum(1e-5 * np.abs(mean), 1e-14))
        self._train(x, standard := (targets - mean) / scale, 2 * len(mean), mean, scale)
        rows = np.random.default_rng(0).permutation(len(x))[:_CHECKED_ROWS]
        fitted, stddev = self._posterior.mean_and_stddev(x[rows])
        columns = standard[rows].T, ((fitted - mean) / scale).T, (stddev / scale).T
        if any(map(recipe.misses_the_mean, *columns)):
            self._train(x, standard, 2 * len(mean), mean, scale, df=math.inf)
        self._target_shape = y.shape[1:]
        return self

    def predict(self, X: Any, return_std: bool = False) -> Array | tuple[Array, Array]:
        """The mean and, on request, the standard deviation of a new target, noise included."""
        x = self._rows(X)
        mean, stddev = (
            each.reshape(len(x), *self._target_shape) for each in self._posterior.mean_and_stddev(x)
        )
        return (mean, stddev) if return_std else mean


class BayesianClassifier(ClassifierMixin, _Estimator):
    """A Bayesian network for labels of any type. `model_` numbers them as in `classes_`."""

    def fit(self, X: Any, y: Any) -> Self:
        x, y = validate_data(self, X, y, dtype=np.float64)
        check_classification_targets(y)
        classes, labels = np.unique(y, return_inverse=True)
        if len(classes) < 2:
            raise ValueError(f"`y` has only one class, {classes[0]}. Pass rows of at least two.")
        self._train(x, labels, len(classes))
        self.classes_ = classes
        return self

    def predict_proba(self, X: Any) -> Array:
        x = self._rows(X)
        return self._posterior.probabilities(x)

    def predict(self, X: Any) -> Array:
        likeliest = self.predict_proba(X).argmax(axis=1)
        return self.classes_[likeliest]


def _mean_and_spread(name: str, columns: Array) -> tuple[Array, Array]:
    remedy = "Drop those rows, or change the units."
    _arguments.refuse_rows(name, columns, np.abs(columns) > 1e150, "is too large to square", remedy)
    return mean_and_spread([(columns, np.ones(len(columns)))])
