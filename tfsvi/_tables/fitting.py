"""One fit of an estimator: its table, and the models that are trained on it."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from tfsvi._data.error_bars import reliabilities
from tfsvi._data.held_out import held_out_rows
from tfsvi._tables import raw, recipe, workers
from tfsvi._tables.adapting import adapted, mean_and_spread
from tfsvi._tables.blueprint import Blueprint
from tfsvi._tables.encoding import Encoding
from tfsvi._tables.kinds import Number
from tfsvi._tables.layer import Columns, input_for
from tfsvi._tables.precise import PrecisePredictor
from tfsvi._tables.ramps import ramps_between_quantiles
from tfsvi._tables.rows import Rows, evened
from tfsvi._utils.anonymity import rounded_range
from tfsvi._utils.arguments import Array
from tfsvi.likelihoods import Likelihood
from tfsvi.likelihoods._log_link import log_link_of
from tfsvi.likelihoods._regression import LocationScale
from tfsvi.likelihoods._standardized import Standardized
from tfsvi.model import BayesianModel

_MOST_TRIAL_ROWS, _FEWEST_HELD_OUT, _MOST_HELD_OUT = 20_000, 10, 2_000
_TRIAL_SHARE = 4  # a trial takes this many times fewer steps


class Candidate(NamedTuple):
    size: recipe.Size
    likelihood: Likelihood  # which is only copied


@dataclasses.dataclass
class TableFit:
    """The rows all have weights above 0."""

    x: Any  # a DataFrame or a matrix
    y: Array
    weights: Array
    groups: Array | None
    effect_targets: Array
    width: int  # the number of targets, or of classes
    steps: int | None
    seed: int
    verbose: int
    noise_stddev: Array | None = None

    def __post_init__(self) -> None:
        self._adapted = functools.cache(
            functools.partial(adapted, self.x, self.effect_targets, self.weights)
        )
        _, features = self._adapted(for_log_link=False)
        features = np.column_stack(
            [x for x in (features, self.groups, self.noise_stddev) if x is not None]
        )
        self._order, self._weights = evened(features, self.y, self.weights)
        self.distinct_rows = len(np.unique(self._order))

    def rows(self, likelihood: Likelihood) -> Rows:
        """Evened, and with the features that this likelihood gets."""
        features = self._encoded(likelihood)[1]
        rows = Rows(features, self.y, self.weights, self.groups, self.noise_stddev)
        return rows.take(self._order)._replace(weights=self._weights)

    def units(self) -> tuple[Array, Array]:
        """The targets' means and spreads."""
        if self.noise_stddev is None:
            return target_units(self.y, self.weights)
        factors = reliabilities(self.y, self.noise_stddev, np.ones_like(self.y))
        return target_units(self.y, self.weights * factors.min(axis=1))

    def trained(self, candidate: Candidate, only: Array | None = None) -> PrecisePredictor:
        """A new model, after all of training, or after a short trial on `only` those `rows`."""
        blueprint, rows = Blueprint.of(candidate.likelihood), self.rows(candidate.likelihood)
        likelihood, (encoding, _) = blueprint.build(), self._encoded(candidate.likelihood)
        rows = rows if only is None else rows.take(only)
        ramps = _ramps(encoding, rows.features) if candidate.size.has_ramps else None
        architecture = recipe.Architecture(
            features=encoding.width,
            ramps=len(ramps[1]) if ramps else 0,
            hidden=candidate.size.hidden,
            outputs=self.width * likelihood.outputs_per_target,
            likelihood=blueprint,
            has_groups=self.groups is not None,
        )
        layers = architecture.layers(likelihood, self.seed)
        network = table_network(encoding, layers, by_name=self._is_by_name(encoding))
        model = BayesianModel(
            network, likelihood, alpha="auto" if architecture.is_steered else 1.0, refine=False
        )
        if ramps:
            layers[0].set_weights(ramps)

        steps = self.steps or recipe.batch_size_and_steps(len(rows.y))[1]
        steps = steps if only is None else math.ceil(steps / _TRIAL_SHARE)
        with self._standardized(likelihood, rows) as own:
            workers.train(model, architecture, own, steps, self.verbose)
        if link := log_link_of(likelihood):
            link.grow_linearly_above(_largest(rows.y))
        return PrecisePredictor(model)

    def chosen(
        self, candidates: Sequence[Candidate], losses: Callable[[PrecisePredictor, Rows], Array]
    ) -> Candidate:
        """The first whose loss on a fifth of the rows is within a standard error of the best."""
        if len(candidates) == 1:
            return candidates[0]
        rows = self.rows(candidates[0].likelihood).take(slice(_MOST_TRIAL_ROWS))
        is_held = held_out_rows(
            [rows.features],
            rows.y,
            labels=rows.y if rows.y.ndim == 1 else None,
            groups=rows.groups,
            count=min(len(rows.y) // 5, _MOST_HELD_OUT),
        )
        if len(held_out := np.flatnonzero(is_held)) < _FEWEST_HELD_OUT:
            return candidates[0]
        found = []
        for each in candidates:
            trial = self.trained(each, only=np.flatnonzero(~is_held))
            found.append(losses(trial, self.rows(each.likelihood).take(held_out)))
        weighted = rows.weights[held_out] * np.array(found)
        excess = weighted - weighted[weighted.mean(axis=1).argmin()]
        is_as_good = excess.mean(axis=1) <= excess.std(axis=1) / np.sqrt(len(held_out))
        return candidates[int(np.argmax(is_as_good))]

    @contextlib.contextmanager
    def _standardized(self, likelihood: Likelihood, rows: Rows) -> Iterator[Rows]:
        """Targets are standardised in float64, so that their units cannot change the rounding."""
        has_units = isinstance(likelihood, LocationScale) and not likelihood.noise_is_free
        if has_units or not (isinstance(likelihood, Standardized) and likelihood.standardize):
            yield rows
            return
        mean, spread = self.units()
        likelihood.set_units(np.zeros_like(mean), np.ones_like(mean))
        known = None if rows.noise_stddev is None else rows.noise_stddev / spread
        yield rows._replace(y=(rows.y - mean) / spread, noise_stddev=known)
        likelihood.set_units(mean, spread)

    def _encoded(self, likelihood: Likelihood) -> tuple[Encoding, Array]:
        return self._adapted(for_log_link=log_link_of(likelihood) is not None)

    def _is_by_name(self, encoding: Encoding) -> bool:
        """Whether the table has text, dates or holes. If not, the network takes one matrix."""
        if not raw.is_frame(self.x):
            return False
        is_raw = any(x.is_text or (isinstance(x, Number) and x.has_holes) for x in encoding.columns)
        if by_name := is_raw or bool(self.x.isna().any(axis=None)):
            raw.require_distinct_names("X", self.x)
        return by_name


def table_network(encoding: Encoding, layers: list[keras.Layer], *, by_name: bool) -> keras.Model:
    """`Columns`, and then these layers."""
    if by_name:
        inputs = list(map(input_for, encoding.columns))
    else:
        inputs = keras.Input((len(encoding.columns),), dtype="float32", name="features")
    outputs = Columns(encoding=encoding)(inputs)
    for layer in layers:
        outputs = layer(outputs)
    return keras.Model(inputs, outputs)


def target_units(y: Array, weights: Array) -> tuple[Array, Array]:
    """Means and spreads. A constant gets about the least scale that float32 can hold beside it."""
    mean, spread = mean_and_spread("y", y, weights)
    return mean, np.where(spread > 0, spread, np.maximum(1e-5 * np.abs(mean), 1e-14))


def _ramps(encoding: Encoding, features: Array) -> list[Array] | None:
    """Over each number or date, or over its inverse sinh."""
    pairs = zip(encoding.columns, encoding.spans, strict=True)
    places = [span.start + (1 if x.knee else 0) for x, span in pairs if isinstance(x, Number)]
    return ramps_between_quantiles(features, places)


def _largest(y: Array) -> Array:
    """Of each target, or of its finite bounds, rounded up. Counts that are all 0 get 1."""
    finite = (np.where(np.isfinite(each), each, 0) for each in np.moveaxis(y, 1, 0))
    largest = np.array([rounded_range(np.unique(each)).max for each in finite])
    return np.where(largest > 0, largest, 1.0)
