"""The kernel term's amplitude and the noise, from how well each row is predicted by the others."""

import itertools
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
import scipy.special

from tfsvi._refinement.term import widened
from tfsvi._utils.arguments import Array

_LEVEL, _MOST_COVERAGE = 0.9, 0.92
_MOST_PRICE = 0.1  # of leaning wide, in nats for each row
_SIGNAL_SHARE = 0.1  # of a faint signal's variance, that it may add to the squared error
_NATS = 2.0  # over all rows, a difference that is too small to go by
_GUESS_ROWS = 20  # what the guess at the optimism is worth
_OUTLIER = 10  # times the ninth decile of the squared errors
_LEAST_NOISE = 0.05  # beside the upper quartile of the function's variance
_FAMILIAR = 0.75  # the share of familiar rows whose variance is not widened
_NARROWINGS = np.geomspace(1, 0.25, 15)
_NORMAL_DF = 1e6
_NOISES = np.geomspace(1e-7, 100, 91)


class Problem(NamedTuple):
    """A linear model whose coefficients have prior mean 0. The kernel's features come last."""

    gram: Array  # of all the rows' features, weighted by their precisions
    moments: Array  # likewise of the features with the targets, `[features, columns]`
    prior_precisions: Array  # of the features before the kernel's
    rows: int
    signal: float  # the variance of the network's means, beside that of the noise
    # The rest are of the rows that are judged.
    design: Array
    targets: Array  # `[rows, columns]`
    missed: Array  # the share of the kernel's variance that the inducing points miss
    precisions: Array
    variances: Array  # of their noise, as the likelihood has it
    weights: Array
    is_fresh: Array  # whether training left the row out


class Choice(NamedTuple):
    amplitude: float
    noises: Array  # of each column, for predictions, as shares of the likelihood's variance
    scatter: float  # one for all, with what the inducing points miss, which the solve sees as noise
    log_likelihood: float
    coverage: float
    variances: Array  # of the function, at each row that was left out
    familiar_variance: float  # past which a prediction widens those
    spreads: Array  # those as a prediction gives them
    squares: Array  # of the errors that new rows would have there, `[rows, columns]`
    narrowing: (
        float  # a factor on the posterior's variances, which leaves the mean; `noises` have it
    )
    uses_network: bool = True


def is_clearly_better(choice: Choice, other: Choice, rows: int) -> bool:
    """Whether by more than chance, and by more than any choice may pay to lean wide."""
    return choice.log_likelihood - other.log_likelihood > max(_MOST_PRICE, _NATS / rows)


def price(rows: int) -> float:
    """The most log-likelihood a row that a choice gives up to lean wide, or gains by chance."""
    return max(min(_MOST_PRICE, 2 / np.sqrt(rows)), _NATS / rows)


def choose(
    problem: Problem,
    amplitudes: Array,
    noise: float,
    *,
    df: float,
    is_free: bool,
    optimism: float,
    most_widening: float,
) -> Choice:
    """The largest amplitude that predicts about as well as the best, if solved with this `noise`.

    Rows inside the data say little about it, and it sets the width outside, so this leans wide.

    Args:
        df: Of the likelihood's Student's t.
        is_free: Whether the noise is to be chosen too.
        optimism: A guess at the factor by which squared errors fall short of those of new rows.
        most_widening: As a `Term` has it, since a free noise must suit the variance that it gives.
    """
    count = len(problem.prior_precisions)
    gram, moments = problem.gram / noise, problem.moments / noise
    # Take out the weights' term, and turn the kernel's features so that they are independent.
    root = scipy.linalg.cholesky(gram[:count, :count] + np.diag(problem.prior_precisions))
    rest = gram[:count, count:], moments[:count], problem.design[:, :count].T
    shared, fit, spread = (scipy.linalg.solve_triangular(root, x, trans="T") for x in rest)
    strengths, axes = np.linalg.eigh(gram[count:, count:] - shared.T @ shared)
    turned = (problem.design[:, count:] - spread.T @ shared) @ axes
    pulls = axes.T @ (moments[count:] - shared.T @ fit)
    residuals, by_weights = problem.targets - spread.T @ fit, np.sum(spread**2, axis=0)
    squared, missed = turned**2, problem.missed

    def judged(amplitude: float, *, is_last: bool = False) -> Choice:
        gains = amplitude / (1 + amplitude * np.maximum(strengths, 0))
        variances = by_weights + squared @ gains
        kept = 1 - variances * problem.precisions / noise
        kept[kept <= 0] = 1  # a stream that changes between passes has left this row out already
        errors = (residuals - turned @ (gains[:, None] * pulls)) / kept[:, None]
        variances = variances / kept + amplitude * missed
        # Near twins with one target would ask for no noise, and the next twin may differ.
        least = _LEAST_NOISE * np.quantile(variances / problem.variances, 0.75)
        noises = np.unique(np.maximum(_NOISES, least)) if is_free else np.ones(1)
        squares = errors**2 * _optimism(errors, problem, optimism)
        familiar = float(np.quantile(variances, _FAMILIAR))
        # Not for the amplitude's choice, where it would cost width outside the data.
        wide = widened(variances, familiar, most_widening) if is_last else variances
        share = _best_noise(squares, wide, noises, problem, df)
        shares = np.full(squares.shape[1], share)
        if is_last and len(shares) > 1:
            shares = np.array(
                [_best_noise(x[:, None], wide, noises, problem, df) for x in squares.T]
            )
        total = wide[:, None] + shares * problem.variances[:, None]
        narrowing = _narrowing(squares / total, problem, df) if is_last else 1.0
        return Choice(
            amplitude,
            noises=narrowing * shares,
            scatter=share + amplitude * np.mean(missed / problem.variances),
            log_likelihood=_log_likelihood(squares, narrowing * total, problem, df),
            coverage=_coverage(squares, narrowing * total, problem, df),
            variances=variances,
            familiar_variance=familiar,
            spreads=narrowing * wide,
            squares=squares,
            narrowing=narrowing,
        )

    choices = list(map(judged, amplitudes))
    best = max(choices, key=lambda each: each.log_likelihood)
    for_signal = max(_SIGNAL_SHARE * problem.signal / 2, _NATS / problem.rows)
    enough = best.log_likelihood - min(price(problem.rows), for_signal)
    good = [
        x for x in choices if x.log_likelihood >= enough and x.coverage <= _most_coverage(problem)
    ]
    widest = max([best, *good], key=lambda each: each.amplitude)
    return judged(widest.amplitude, is_last=True) if is_free else widest


def _optimism(errors: Array, problem: Problem, guess: float) -> float:
    """Rows that training left out show the factor, and count for more the more they are."""
    if not (fresh := problem.is_fresh.sum()):
        return guess
    squares = np.mean(errors**2, axis=1) / problem.variances
    squares = np.minimum(squares, _OUTLIER * np.quantile(squares, 0.9)) + 1e-30
    measured, trust = (
        squares[problem.is_fresh].mean() / squares.mean(),
        fresh / (fresh + _GUESS_ROWS),
    )
    return max(measured**trust * guess ** (1 - trust), 1.0)


def _best_noise(
    squares: Array, variances: Array, noises: Array, problem: Problem, df: float
) -> float:
    """The one with the highest log-likelihood."""

    def log_likelihood(noise: float) -> float:
        return _log_likelihood(
            squares, (variances + noise * problem.variances)[:, None], problem, df
        )

    coarse = int(np.argmax(list(map(log_likelihood, noises[::5])))) * 5
    return max(noises[max(coarse - 4, 0) : coarse + 5], key=log_likelihood)


def _narrowing(ratios: Array, problem: Problem, df: float) -> float:
    """The factor on the variances that stops over-coverage, unless a larger one predicts better.

    Nearly exact targets need it: their noise is at its floor, and a lower amplitude would smooth.
    """
    best = max(_NARROWINGS, key=lambda each: _log_likelihood(ratios, each, problem, df))
    is_enough = (
        x <= best or _coverage(ratios, x, problem, df) <= _most_coverage(problem)
        for x in _NARROWINGS
    )
    return next(itertools.compress(_NARROWINGS, is_enough))


def _most_coverage(problem: Problem) -> float:
    return _MOST_COVERAGE + 1 / problem.rows


def _log_likelihood(squares: Array, variances: Any, problem: Problem, df: float) -> float:
    """Up to a constant."""
    df = min(df, _NORMAL_DF)
    by_row = np.log(variances) + (df + 1) * np.log1p(squares / variances / (df - 2))
    return -np.average(by_row.mean(axis=1), weights=problem.weights) / 2


def _coverage(squares: Array, variances: Any, problem: Problem, df: float) -> float:
    df = min(df, _NORMAL_DF)
    bound = scipy.special.stdtrit(df, (1 + _LEVEL) / 2) ** 2 * (df - 2) / df
    return np.average(np.mean(squares <= bound * variances, axis=1), weights=problem.weights)
