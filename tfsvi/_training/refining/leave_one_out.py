"""The kernel term's amplitude and the noise, from how well each row is predicted by the others."""

from typing import NamedTuple

import numpy as np
import scipy.linalg
import scipy.special

from tfsvi._utils.arguments import Array

_LEVEL, _MOST_COVERAGE = 0.9, 0.92
_MOST_PRICE = 0.1  # of leaning wide, in nats for each row
_SIGNAL_SHARE = 0.1  # of a faint signal's variance, that it may add to the squared error
_NATS = 2.0  # over all rows, a difference that is too small to go by
_GUESS_ROWS = 20  # what the guess at the optimism is worth
_OUTLIER = 10  # times the ninth decile of the squared errors
_LEAST_NOISE = 0.05  # beside the upper quartile of the function's variance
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
    uses_network: bool = True


def is_clearly_better(choice: Choice, other: Choice, rows: int) -> bool:
    """Whether by more than chance, and by more than either may have paid to lean wide."""
    return choice.log_likelihood - other.log_likelihood > max(_MOST_PRICE, _NATS / rows)


def choose(
    problem: Problem, amplitudes: Array, noise: float, *, df: float, is_free: bool, optimism: float
) -> Choice:
    """The largest amplitude that predicts about as well as the best, if solved with this `noise`.

    Rows inside the data say little about it, and it sets the width outside, so this leans wide.

    Args:
        df: Of the likelihood's Student's t.
        is_free: Whether the noise is to be chosen too.
        optimism: A guess at the factor by which squared errors fall short of those of new rows.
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

    def judged(amplitude: float, *, by_column: bool = False) -> Choice:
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
        share, score, coverage = _best_noise(squares, variances, noises, problem, df)
        shares = np.full(squares.shape[1], share)
        if by_column:
            for at in range(len(shares)):
                shares[at] = _best_noise(squares[:, [at]], variances, noises, problem, df)[0]
        scatter = share + amplitude * np.mean(missed / problem.variances)
        return Choice(amplitude, shares, scatter, score, coverage, variances)

    choices = list(map(judged, amplitudes))
    best = max(choices, key=lambda each: each.log_likelihood)
    price = min(_MOST_PRICE, 2 / np.sqrt(problem.rows), _SIGNAL_SHARE * problem.signal / 2)
    enough = best.log_likelihood - max(price, _NATS / problem.rows)
    most = _MOST_COVERAGE + 1 / problem.rows
    good = [x for x in choices if x.log_likelihood >= enough and x.coverage <= most]
    widest = max([best, *good], key=lambda each: each.amplitude)
    has_own_noises = is_free and len(widest.noises) > 1
    return judged(widest.amplitude, by_column=True) if has_own_noises else widest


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
) -> tuple[float, float, float]:
    """The noise with the highest log-likelihood; that, up to a constant; and the coverage."""
    df = min(df, 1e6)

    def log_likelihood(noise: float) -> float:
        total = (variances + noise * problem.variances)[:, None]
        by_row = np.log(total) + (df + 1) * np.log1p(squares / total / (df - 2))
        return -np.average(by_row.mean(axis=1), weights=problem.weights) / 2

    coarse = int(np.argmax(list(map(log_likelihood, noises[::5])))) * 5
    noise = max(noises[max(coarse - 4, 0) : coarse + 5], key=log_likelihood)
    bound = scipy.special.stdtrit(df, (1 + _LEVEL) / 2) ** 2 * (df - 2) / df
    covered = squares <= bound * (variances + noise * problem.variances)[:, None]
    return noise, log_likelihood(noise), np.average(covered.mean(axis=1), weights=problem.weights)
