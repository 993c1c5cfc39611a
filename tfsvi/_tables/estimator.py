"""What both estimators do: check a table as scikit-learn asks, and keep a model of it."""

import functools
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar, cast

import keras
import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import check_consistent_length, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from tfsvi._data.groups import read_groups, require_one_each
from tfsvi._network.behind_columns import packed_features
from tfsvi._network.column_names import in_order
from tfsvi._refinement.fitting.refine import checked_rank
from tfsvi._saving.migrations import FORMAT_VERSION
from tfsvi._saving.migrations.estimators import migrated_estimator
from tfsvi._tables import raw, recipe
from tfsvi._tables.blueprint import Blueprint
from tfsvi._tables.fitting import TableFit
from tfsvi._tables.precise import PrecisePredictor
from tfsvi._tables.rows import Rows
from tfsvi._utils import arguments
from tfsvi._utils.arguments import Array
from tfsvi.layers._base import variational_layers
from tfsvi.likelihoods import Likelihood
from tfsvi.model import BayesianModel

Method = TypeVar("Method", bound=Callable[..., Any])


class _NoModelError(ValueError, AttributeError):
    """As an `AttributeError` too, it lets `dir`, `hasattr` and a notebook pass over `model_`."""


class Estimator(BaseEstimator):
    _predictor: PrecisePredictor  # which has the model

    def __init__(
        self,
        hidden: int | Sequence[int] | Literal["auto"] = (50,),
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
        self._require_refined("novelty")
        return self._outputs(X)["novelty"]

    @property
    def model_(self) -> BayesianModel:
        """The `BayesianModel` that gives the estimator's answers, from raw rows.

        It is for `Predictor`, metrics and export. To change it and not the estimator, copy it.
        """
        check_is_fitted(self)
        try:
            self._require_float32()
        except ValueError as error:
            raise _NoModelError(str(error)) from None
        return self._predictor.model

    @property
    def likelihood_(self) -> Likelihood:
        """The fitted likelihood, whose class shows what `likelihood="auto"` chose."""
        check_is_fitted(self)
        return self._predictor.model.likelihood

    @property
    def hidden_(self) -> tuple[int, ...]:
        """The fitted network's hidden widths, which show what `hidden="auto"` chose."""
        check_is_fitted(self)
        return tuple(x.units for x in variational_layers(self._predictor.model.network)[:-1])

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_predictor")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        """With the model as a `.keras` file, and no name of a module but the estimator's own."""
        state = {**super().__getstate__(), "format_version": FORMAT_VERSION}
        if predictor := state.pop("_predictor", None):
            with tempfile.TemporaryDirectory() as folder:
                predictor.model.save(path := Path(folder, "model.keras"))
                state["_model"] = path.read_bytes(), Blueprint.of(self.likelihood_).custom_objects
        if isinstance(state.get("likelihood"), Likelihood):
            state["_blueprint"] = tuple(Blueprint.of(state.pop("likelihood")))
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = migrated_estimator(state, type(self))
        if "_model" in state:
            content, custom_objects = state.pop("_model")
            with tempfile.TemporaryDirectory() as folder:
                (path := Path(folder, "model.keras")).write_bytes(content)
                model = keras.saving.load_model(path, custom_objects)
            state["_predictor"] = PrecisePredictor(model)
        if "_blueprint" in state:
            state["likelihood"] = Blueprint(*state.pop("_blueprint")).build()
        super().__setstate__(state)

    def _read(
        self, X: Any, y: Array, sample_weight: Any, groups: Any
    ) -> tuple[Any, Array, Array, Array | None]:
        """The rows of weight above 0, their targets, their weights and their groups."""
        checked_rank(self.rank)
        arguments.choice("refine", self.refine, [True, False])
        check_consistent_length(x := self._checked(X, reset=True), y)
        weights = checked_weights(sample_weight, len(y))
        if groups is not None:
            require_one_each(groups := read_groups(groups), len(y))
        kept = weights > 0
        x = x.loc[kept] if raw.is_frame(x) else x[kept]
        return x, y[kept], weights[kept], None if groups is None else groups[kept]

    def _table_fit(
        self,
        x: Any,
        y: Array,
        weights: Array,
        groups: Array | None,
        effects: Array,
        width: int,
        noise_stddev: Array | None = None,
    ) -> TableFit:
        steps = arguments.optional_integer("steps", self.steps, minimum=1)
        seed = check_random_state(self.random_state).randint(2**31 - 1)
        verbose = int(bool(self.verbose))
        return TableFit(x, y, weights, groups, effects, width, steps, seed, verbose, noise_stddev)

    def _sizes(self, fit: TableFit) -> list[recipe.Size]:
        """The networks to choose among."""
        if isinstance(self.hidden, str):
            if self.hidden != "auto":
                raise ValueError(
                    '`hidden` must be an integer of at least 1, several of those or "auto". '
                    f"Received: {self.hidden!r}."
                )
            return recipe.automatic_sizes(fit.distinct_rows)
        given = np.array(self.hidden, object).flat
        return [recipe.Size(tuple(arguments.integer("hidden", x, minimum=1) for x in given))]

    def _finish(
        self, predictor: PrecisePredictor, rows: Rows, y: Any, classes: Iterable[Any] = ()
    ) -> None:
        """Refines the model, and tells it the names of the columns, of `y` and of the classes."""
        model, features = predictor.model, packed_features(predictor.columns, rows.features)
        if self.refine:
            model.refine(
                features,
                rows.y,
                self.rank,
                sample_weight=rows.weights,
                groups=rows.groups,
                noise_stddev=rows.noise_stddev,
                verbose=self.verbose,
            )
        names = [*getattr(y, "columns", [getattr(y, "name", None)])]
        targets = [] if names[0] is None else list(map(str, names))
        inputs = [] if _takes_columns(model) else list(getattr(self, "feature_names_in_", ()))
        model.state.memory.set_names(inputs, targets)
        model.state.memory.classes = list(map(str, classes))
        self._predictor = predictor

    def _outputs(self, X: Any, quantiles: tuple[float, ...] = ()) -> dict[str, Array]:
        check_is_fitted(self)
        encoding = self._predictor.columns.encoding
        features = encoding.features(encoding.numbers("X", self._checked(X, reset=False)))
        return self._predictor.predict(features, quantiles)

    def _update(self, X: Any, y: Array, noise_stddev: Array | None = None) -> None:
        check_consistent_length(x := self._checked(X, reset=False), y)
        self._predictor.model.update(x, y, noise_stddev=noise_stddev)

    def _require_refined(self, method: str) -> None:
        check_is_fitted(self)
        if not self._predictor.model.state.expects_refinement:
            raise ValueError(
                f"`{method}` needs a refined estimator, but this one was fitted with "
                "`refine=False`. Set `refine=True`, and fit again."
            )

    def _require_float32(self) -> None:
        self._predictor.columns.encoding.require_float32("X")

    def _in_order(self, y: Any) -> Any:
        """A table of targets, with its columns as in `fit`."""
        check_is_fitted(self)
        names = list(self._predictor.model.state.memory.target_names)
        return in_order("y", raw.in_pandas(y), names)

    def _checked(self, X: Any, *, reset: bool) -> Any:
        """A DataFrame as it is, and anything else as a matrix of numbers."""
        X = np.ma.filled(X.astype(float), np.nan) if isinstance(X, np.ma.MaskedArray) else X
        labels = list(X.columns) if raw.is_frame(X := raw.in_pandas(X)) else []
        if reset:
            self._labels = labels
        # scikit-learn itself minds only names that are strings.
        elif labels and labels != self._labels and set(labels) == set(self._labels):
            raise ValueError(
                "The feature names should match those that were passed during fit.\nFeature names "
                f"must be in the same order as they were in fit.\nPass `X[{self._labels}]`."
            )
        fewest = 2 if reset else 1
        is_raw = raw.is_frame(X) and X.shape[0] >= fewest and X.shape[1] > 0
        if not (is_raw or reset) and _takes_columns(self._predictor.model):
            raise ValueError(
                f"`X` must be a DataFrame with rows, as in `fit`. Received a {type(X).__name__} "
                "that is not. Pass one with the same columns."
            )
        options = {"dtype": np.float64, "ensure_all_finite": "allow-nan"}
        return validate_data(
            self, X, reset=reset, skip_check_array=is_raw, ensure_min_samples=fewest, **options
        )


def all_or_nothing(fit: Method) -> Method:
    """Makes a method leave its estimator as it was if it fails."""

    @functools.wraps(fit)
    def guarded(self: Estimator, *args: Any, **kwargs: Any) -> Any:
        before = dict(vars(self))
        try:
            return fit(self, *args, **kwargs)
        except BaseException:
            for name in vars(self).keys() - before.keys():
                delattr(self, name)
            for name, value in before.items():
                setattr(self, name, value)
            raise

    return cast(Method, guarded)


def _takes_columns(model: BayesianModel) -> bool:
    return model.network.inputs[0].ndim == 1


def checked_weights(given: Any, rows: int) -> Array:
    if given is None:
        return np.ones(rows)
    weights = arguments.weights("sample_weight", given, rows, np.float64)
    if weights.shape != (rows,) or (weights < 0).any() or not weights.any():
        raise ValueError(
            f"`sample_weight` must have a number for each of the {rows} rows, none below 0 and "
            f"not all zero. Received shape {weights.shape}, from {weights.min():g} to "
            f"{weights.max():g}. A weight counts as that many rows."
        )
    return weights
