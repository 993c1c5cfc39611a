"""What both estimators do: read a table, train a network on it, and keep the result."""

import dataclasses
import functools
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeVar, cast

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import check_consistent_length, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from tfsvi._data.groups import read_groups, require_one_each
from tfsvi._network.column_names import in_order, range_of
from tfsvi._network.memory import memory_of
from tfsvi._refinement.fitting.refine import checked_rank
from tfsvi._refinement.refinement import Refinement
from tfsvi._saving.migrations import FORMAT_VERSION, require_known_format
from tfsvi._tables import raw, recipe, table, workers
from tfsvi._tables.blueprint import Blueprint
from tfsvi._tables.fitted import Fitted
from tfsvi._tables.kinds import Number, numbers_of, with_text_read
from tfsvi._tables.new_levels import with_new_levels
from tfsvi._tables.ramps import ramps_between_quantiles
from tfsvi._tables.rows import Rows
from tfsvi._tables.surprise import with_enough_surprise
from tfsvi._tables.table import Table
from tfsvi._utils import arguments
from tfsvi._utils.anonymity import rounded_range, with_lone_values_rounded
from tfsvi._utils.arguments import Array
from tfsvi.likelihoods import Likelihood
from tfsvi.likelihoods._log_link import log_link_of
from tfsvi.likelihoods._standardization import Tally
from tfsvi.model import BayesianModel

_BUILT_ON_USE = "model_", "likelihood_"
_NO_LIMIT = 1e30
_TRIAL_SHARE = 4  # a trial takes this many times fewer steps

Method = TypeVar("Method", bound=Callable[..., Any])


class _NoModelError(ValueError, AttributeError):
    """As an `AttributeError` too, it lets `dir`, `hasattr` and a notebook pass over `model_`."""


class Estimator(BaseEstimator):
    # For a pickle from before format 3, and a subclass that does not know these arguments.
    refine: bool = False
    rank: int | None = None
    noise: Any = None
    likelihood: Any = None
    _labels: Sequence[Any] = ()
    _facts: Mapping[str, list[Any]] = types.MappingProxyType({})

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
        is_by_name = self._posterior.table and self._posterior.table.is_by_name
        inputs = () if is_by_name else getattr(self, "feature_names_in_", ())
        names = {"0": list(inputs), "y": self._facts.get("targets", [])}
        memory = memory_of(model.network)
        memory.columns = {key: each for key, each in names.items() if len(each) > 1}
        memory.facts = dict(self._facts)
        if hasattr(self, "classes_") and not self._posterior.blueprint:
            memory.facts["classes"] = list(map(str, self.classes_))
        return model

    @functools.cached_property
    def likelihood_(self) -> Likelihood:
        """The fitted likelihood, whose class shows what `likelihood="auto"` chose."""
        check_is_fitted(self)
        return self._posterior.likelihood()

    @property
    def hidden_(self) -> tuple[int, ...]:
        """The fitted network's hidden widths, which show what `hidden="auto"` chose."""
        check_is_fitted(self)
        return self._posterior.architecture.widths[1:-1]

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_posterior")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        state = {**super().__getstate__(), "format_version": FORMAT_VERSION}
        for name in _BUILT_ON_USE:
            state.pop(name, None)
        if "_posterior" in state:
            state["_posterior"] = self._posterior.to_state()
        if isinstance(state.get("likelihood"), Likelihood):  # whose module is no part of the format
            state["_blueprint"] = tuple(Blueprint.of(state.pop("likelihood")))
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_known_format(state.pop("format_version"))
        if "_posterior" in state:
            state["_posterior"] = Fitted.from_state(state["_posterior"])
        if "_blueprint" in state:
            state["likelihood"] = Blueprint(*state.pop("_blueprint")).build()
        super().__setstate__(state)

    def _read(self, X: Any, y: Array, sample_weight: Any, groups: Any) -> tuple[Table, Rows]:
        """The table's outline, and its rows of weight above 0, with a number for each value."""
        checked_rank(self.rank)
        arguments.choice("refine", self.refine, [True, False])
        x = self._checked(X, reset=True)
        check_consistent_length(x, y)
        weights = _checked_weights(sample_weight, len(y))
        labels = None
        if groups is not None:
            require_one_each(hashes := read_groups(groups), len(y))
            labels = np.unique(hashes, return_inverse=True)[1][weights > 0]
        if not (counts := weights > 0).all():
            x, y, weights = x[counts], y[counts], weights[counts]
        outline = table.outline(x)
        _refuse_huge("X", numbers := numbers_of(outline.columns, x))
        for at, column in enumerate(outline.columns):
            if isinstance(column, Number):
                numbers[:, at] = with_lone_values_rounded(numbers[:, at])
        return outline, Rows(numbers, y, weights, labels)

    def _sizes(self, rows: Rows) -> list[recipe.Size]:
        """The networks to choose among."""
        if isinstance(self.hidden, str):
            if self.hidden != "auto":
                raise ValueError(
                    '`hidden` must be an integer of at least 1, several of those or "auto". '
                    f"Received: {self.hidden!r}."
                )
            return recipe.automatic_sizes(rows.groups().max() + 1)
        given = np.array(self.hidden, object).flat
        return [recipe.Size(tuple(arguments.integer("hidden", x, minimum=1) for x in given))]

    def _train(
        self,
        outline: Table,
        rows: Rows,
        size: recipe.Size,
        outputs: int,
        *,
        is_trial: bool = False,
        **fields: Any,
    ) -> Fitted:
        """`rows` have features, and `fields` are those of the result that are known already."""
        steps = arguments.optional_integer("steps", self.steps, minimum=1)
        steps = steps or recipe.batch_size_and_steps(len(rows.x))[1]
        has_log_link = bool(
            (blueprint := fields.get("blueprint")) and log_link_of(blueprint.build())
        )
        mean, scale, limits = _scaling(outline, rows, has_log_link=has_log_link)
        kept = None if outline.is_plain else outline
        fitted = Fitted([], mean, scale, table=kept, x_limits=limits, redraws=True, **fields)
        rows = fitted.standardized(rows)._replace(x=(rows.x - mean) / scale)
        if size.has_ramps:
            ramps = ramps_between_quantiles(rows.x, outline.measures)
            fitted = dataclasses.replace(fitted, ramps=ramps)
        architecture = fitted.architecture._replace(
            widths=(len(mean), *size.hidden, outputs),
            is_steered=rows.labels is not None or recipe.is_steered(size.hidden, rows.x),
        )
        trained = workers.train(
            architecture,
            fitted.ramps,
            rows,
            steps=-(-steps // _TRIAL_SHARE) if is_trial else steps,
            seed=check_random_state(self.random_state).randint(2**31 - 1),
            verbose=int(bool(self.verbose)),
        )
        return dataclasses.replace(
            fitted,
            weights=trained.weights,
            held_out=trained.held_out if architecture.is_steered else None,
            likelihood_weights=trained.likelihood_weights if fitted.blueprint else None,
        )

    def _finish(self, fitted: Fitted, rows: Rows, facts: dict[str, list[Any]]) -> None:
        fitted = fitted.refined(rows, self.rank, self.verbose) if self.refine else fitted
        self._keep(fitted if fitted.architecture.classifies else with_enough_surprise(fitted, rows))
        self._facts = facts

    def _update(self, X: Any, y: Array) -> None:
        fitted, is_usable = self._refined("update"), np.ones(len(y), bool)
        check_consistent_length(x := self._rows(X), y)
        if fitted.table and isinstance(fitted.refinement, Refinement):
            known, is_usable = with_new_levels(fitted.table, given := self._checked(X, reset=False))
            fitted, x = (
                fitted.changed(table=known),
                known.features(numbers_of(known.columns, given)),
            )
        if len(x := x[is_usable]):
            self._keep(fitted.updated(x, y[is_usable], self.rank))

    def _keep(self, fitted: Fitted) -> None:
        self._posterior = fitted
        for name in _BUILT_ON_USE:
            self.__dict__.pop(name, None)

    def _refined(self, method: str) -> Fitted:
        check_is_fitted(self)
        if not self._posterior.refinement:
            raise ValueError(
                f"`{method}` needs a refined estimator, but this one was fitted with "
                "`refine=False`. Set `refine=True`, and fit again."
            )
        return self._posterior

    def _in_order(self, y: Any) -> Any:
        """A table of targets, with its columns as in `fit`."""
        return in_order("y", raw.in_pandas(y), self._facts.get("targets"))

    def _rows(self, X: Any) -> Array:
        """Their features."""
        check_is_fitted(self)
        x = self._checked(X, reset=False)
        if known := self._posterior.table:
            return known.features(numbers_of(known.columns, x))
        x = raw.numbers("X", with_text_read(x, self._facts), np.float64)
        remedy = "No training row had a hole: fill these, or fit on rows that have some."
        arguments.refuse_rows("X", x, np.isnan(x), "is missing", remedy)
        return x

    def _checked(self, X: Any, *, reset: bool) -> Any:
        """A DataFrame as it is, and anything else as a matrix of numbers."""
        X = np.ma.filled(X.astype(float), np.nan) if isinstance(X, np.ma.MaskedArray) else X
        labels = list(X.columns) if raw.is_frame(X := raw.in_pandas(X)) else []
        if reset:
            self._labels = labels
        elif (
            labels and labels != self._labels and set(labels) == set(self._labels)
        ):  # scikit-learn minds only strings
            raise ValueError(
                "The feature names should match those that were passed during fit.\nFeature names "
                f"must be in the same order as they were in fit.\nPass `X[{self._labels}]`."
            )
        is_raw = raw.is_frame(X) and X.shape[0] > reset and X.shape[1] > 0
        if not (is_raw or reset) and (known := self._posterior.table) and known.is_by_name:
            raise ValueError(
                f"`X` must be a DataFrame with rows, as in `fit`. Received a {type(X).__name__} "
                "that is not. Pass one with the same columns."
            )
        options = {"dtype": np.float64, "ensure_all_finite": "allow-nan"}
        return validate_data(
            self, X, reset=reset, skip_check_array=is_raw, ensure_min_samples=1 + reset, **options
        )


def all_or_nothing(fit: Method) -> Method:
    """Makes a method leave its estimator as it was if it fails."""

    @functools.wraps(fit)
    def guarded(self: Estimator, *args: Any, **kwargs: Any) -> Any:
        before = dict(vars(self))
        try:
            return fit(self, *args, **kwargs)
        except BaseException:
            self.__dict__ = before
            raise

    return cast(Method, guarded)


def _scaling(
    outline: Table, rows: Rows, *, has_log_link: bool
) -> tuple[Array, Array, Array | None]:
    """Each feature's mean, scale and soft limits."""
    mean, spread = mean_and_spread("X", rows.x, rows.weights)
    nothing = np.zeros(len(mean), bool)
    indicators, tails = (
        (nothing,) * 2 if outline.is_plain else (outline.indicators, outline.long_tails)
    )
    scale = np.where((spread == 0) | indicators, 1.0, spread)
    if has_log_link:  # the mean would grow exponentially along a tail
        scale[tails] = np.inf
    if not (is_limited := ~indicators if has_log_link else tails).any():
        return mean, scale, None
    limits = np.outer([-_NO_LIMIT, _NO_LIMIT], np.ones(len(mean)))
    for at in np.flatnonzero(is_limited):
        low, _, high = rounded_range(np.unique(rows.x[:, at]))
        limits[:, at] = (np.array([low, high]) - mean[at]) / scale[at]
    return mean, scale, limits


def facts_of(outline: Table, rows: Rows, X: Any, y: Any) -> dict[str, list[Any]]:
    """What an export says of the table, from `_read`'s results and the data as it came."""
    facts = {"ranges": [{"label": column.name} for column in outline.columns]}
    for at, column in enumerate(outline.columns):
        if isinstance(column, Number):
            facts["ranges"][at] |= range_of(rows.x[:, at])
            facts["ranges"][at] |= {"decimal": column.decimal} if column.decimal else {}
    for at, values in enumerate(raw.columns_of(X) if raw.is_frame(X) else ()):
        facts["ranges"][at] |= {"unit": "days"} if values.dtype.kind == "m" else {}
    names: Any = getattr(y, "columns", [getattr(y, "name", None)])
    return facts if names[0] is None else facts | {"targets": list(map(str, names))}


def mean_and_spread(name: str, columns: Array, weights: Array) -> tuple[Array, Array]:
    _refuse_huge(name, columns)
    return Tally().add([(columns, weights)]).mean_and_spread()


def _refuse_huge(name: str, columns: Array) -> None:
    remedy = "Drop those rows, or change the units."
    arguments.refuse_rows(name, columns, np.abs(columns) > 1e150, "is too large to square", remedy)


def _checked_weights(given: Any, rows: int) -> Array:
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
