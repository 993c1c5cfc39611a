"""Which likelihood a regressor ends with: the default, its stand-in for skew, or the best tried."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import scipy.stats

from tfsvi import likelihoods
from tfsvi._tables.fitting import Candidate, TableFit
from tfsvi._tables.precise import PrecisePredictor
from tfsvi._tables.recipe import Size
from tfsvi._tables.rows import Rows
from tfsvi._tables.workers import copy_training
from tfsvi._utils.arguments import Array
from tfsvi.likelihoods import Likelihood
from tfsvi.likelihoods._for_tables import Exact, MeanSeekingGaussian
from tfsvi.model import BayesianModel

_DEGREES_OF_FREEDOM = 7.0
_LEAST_NOISE = 1e-4  # of the targets' spread
_LEVELS = np.array([0.05, 0.25, 0.5, 0.75, 0.95])
_SMALL_COUNT = 100  # whole numbers that are all larger are as good as amounts
_FEWEST_FOR_HURDLE = 10  # zeros, and values above 0 of each target
_FEWEST_FOR_MODES = 1_000
_MANY_ZEROS = 0.1
_CHECKED_ROWS = 20_000
_LEAST_BIAS = {1: 0.1, 4: 0.15}  # of the residuals' spread, by the number of groups of rows
_LEAST_SHARE = 0.02  # of the targets' spread
_CHANCE = 0.02


def trained(
    fit: TableFit,
    sizes: Sequence[Size],
    given: Likelihood | Literal["auto"] | None,
    noise: Array | None,
) -> PrecisePredictor:
    """A regressor's model, for its arguments `likelihood` and `noise`."""
    default = likelihoods.HeteroscedasticStudentT(_DEGREES_OF_FREEDOM)
    likelihood: Likelihood = default if noise is None else likelihoods.Gaussian()
    if isinstance(given, Likelihood):
        likelihood = given
    elif given == "auto" and fit.noise_stddev is None:  # which none of the others takes
        candidates = [Candidate(sizes[0], each) for each in _suitable(fit.y, default)]
        likelihood = fit.chosen(candidates, _pinball_losses).likelihood
    candidate = fit.chosen([Candidate(size, likelihood) for size in sizes], _pinball_losses)
    predictor = fit.trained(candidate)
    if noise is not None:
        return _with_fixed_noise(predictor.model, noise, fit)
    if likelihood is default:
        rows = fit.rows(default).sample(_CHECKED_ROWS)
        found = predictor.predict(rows.features)
        if any(map(_misses_the_mean, rows.y.T, found["mean"].T, _variances(found, rows).T)):
            return fit.trained(candidate._replace(likelihood=MeanSeekingGaussian()))
    return predictor


def are_fractions(y: Array) -> bool:
    return bool(y.min() >= 0 and y.max() <= 1 and not np.isin(y, [0, 1]).all())


def _suitable(y: Array, default: Likelihood) -> list[Likelihood]:
    """Those that keep intervals in the targets' support come first."""
    if not np.ptp(y, axis=0).all():
        return [default]
    options: list[Likelihood] = []
    are_counts = (y == np.round(y)).all() and 0 <= y.min() < _SMALL_COUNT
    if are_counts:
        options.append(likelihoods.NegativeBinomial())
    elif are_fractions(y):
        options.append(likelihoods.Beta())
    elif y.min() > 0:
        options.append(likelihoods.Gamma())
    if y.min() > 0 and not are_fractions(y):
        options.append(likelihoods.LogNormal())
    elif y.min() == 0 and min(np.sum(y == 0), *np.sum(y > 0, axis=0)) >= _FEWEST_FOR_HURDLE:
        if are_fractions(y):
            options.append(likelihoods.Hurdle(likelihoods.Beta()))
        elif not are_counts or np.median(y[y > 0]) >= _SMALL_COUNT:
            # Not LogNormal: if it wins by chance on few amounts, its mean can be 40% off.
            options.append(likelihoods.Hurdle(likelihoods.Gamma()))
    options.append(default)
    # A mixture would spend a mode on the zeros, and cut the amounts' tail short.
    has_hurdle = any(isinstance(each, likelihoods.Hurdle) for each in options)
    if len(y) >= _FEWEST_FOR_MODES and not (has_hurdle and np.mean(y == 0) > _MANY_ZEROS):
        options.append(likelihoods.GaussianMixture())
    return options


def _pinball_losses(predictor: PrecisePredictor, rows: Rows) -> Array:
    """A censored target counts by the distance to its bounds."""
    found = predictor.predict(rows.features, tuple(_LEVELS))
    mean, widening = found["mean"][..., None], np.sqrt(_variances(found, rows) / found["variance"])
    quantiles = found["quantiles"] + (widening[..., None] - 1) * (found["quantiles"] - mean)
    y = rows.y.reshape(*quantiles.shape[:2], -1)
    errors = np.clip(quantiles, y[..., :1], y[..., -1:]) - quantiles
    losses = np.maximum(_LEVELS * errors, (_LEVELS - 1) * errors).mean(axis=-1)
    return np.mean(losses / (y.std(axis=(0, 2), where=np.isfinite(y)) + 1e-30), axis=1)


def _variances(found: dict[str, Array], rows: Rows) -> Array:
    """Of the rows' own targets, which may have a known error too."""
    return found["variance"] + (0 if rows.noise_stddev is None else rows.noise_stddev**2)


def _with_fixed_noise(model: BayesianModel, noise: Array, fit: TableFit) -> PrecisePredictor:
    """Training has learned a noise all the same, since a tiny one would stall it."""
    mean, spread = fit.units()
    kind = likelihoods.Gaussian if noise.all() or fit.noise_stddev is not None else Exact
    likelihood = kind(np.maximum(noise, _LEAST_NOISE * spread))
    fixed = BayesianModel(model.network, likelihood, alpha=model.alpha, refine=False)
    likelihood.set_units(mean, spread)
    copy_training(model, fixed)
    return PrecisePredictor(fixed)


def _misses_the_mean(y: Array, fitted: Array, variance: Array) -> bool:
    """Whether skewed noise has drawn a fit with Student's t away from one target's mean.

    The residuals' average, over all rows or by quarters of the fitted values, must be both large
    and beyond chance. Chance is judged on the part of each residual that the fit discounted.
    """
    residuals = y - fitted
    squares = residuals**2 / variance / (_DEGREES_OF_FREEDOM - 2)
    slope = np.mean((1 - squares) / (1 + squares) ** 2)
    discounted = residuals - residuals / (1 + squares) / slope
    for count, share in _LEAST_BIAS.items():
        groups = np.array_split(np.argsort(fitted), min(count, len(y)))
        bias = np.sqrt(np.mean([residuals[rows].mean() ** 2 for rows in groups]))
        scores = [discounted[x].sum() ** 2 / ((discounted[x] ** 2).sum() or 1) for x in groups]
        is_beyond_chance = scipy.stats.chi2.sf(sum(scores), count) < _CHANCE
        is_large = bias > max(share * residuals.std(), _LEAST_SHARE * y.std())
        if is_beyond_chance and is_large and np.ptp(y):
            return True
    return False
