"""Pictures of a predictor's uncertainty. Needs the `plots` extra. Each returns its axes."""

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import scipy.stats
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from tfsvi._diagnostics.assessment import Assessment, RegressionAssessment, assess, novelty_of
from tfsvi._diagnostics.curves import reliability, risk_curve
from tfsvi._utils import arguments
from tfsvi._utils.arguments import Array

__all__ = ["bands", "calibration", "history", "novelty", "risk_coverage"]

_REFERENCE: dict[str, Any] = {"color": "grey", "linestyle": "--", "linewidth": 1}


def bands(
    predictor: Any,
    x: Any,
    y: Any = None,
    *,
    along: Any = None,
    level: float | None = None,
    output: int = 0,
    ax: Axes | None = None,
) -> Axes:
    """Draws a regression's mean, its interval, and the part of that from the weights alone.

    Args:
        predictor: A `Predictor`, or a model to make one from.
        x: The rows to draw.
        y: Their targets, to show as points.
        along: Each row's place on the horizontal axis, `[rows]`, such as its date. By default `x`
            itself if it has one column, and else the row's rank by predicted mean.
        level: That of the intervals, 0.9 by default.
        output: Which of several targets to draw.
        ax: Where to draw. By default on a new figure.

    Example:
        ```python
        tfsvi.plots.bands(predictor, x_test, y_test)
        ```
    """
    assessment = assess(predictor, x, y, level, needs_y=False)
    if not isinstance(assessment, RegressionAssessment):
        raise ValueError("`predictor` is a classifier, which has no bands. Use `calibration`.")
    rows = assessment.rows(output, known_only=False)
    places, label = _places(assessment, along, rows["mean"])
    order = np.argsort(places)
    _, deviations = scipy.stats.norm.interval(assessment.level)
    half_width = deviations * np.sqrt(rows["epistemic_variance"])
    lowest = np.broadcast_to(assessment.head.lowest, assessment.is_known.shape[1:])[output]
    inner_low = np.maximum(rows["mean"] - half_width, lowest)
    inner_high = np.minimum(rows["mean"] + half_width, assessment.head.highest)
    percent = f"{100 * assessment.level:g}%"
    ax = ax or _new_axes(8, 4.5)
    for low, high, opacity, name in [
        (rows["lower"], rows["upper"], 0.2, f"{percent} interval, with noise (aleatoric)"),
        (inner_low, inner_high, 0.45, "weights alone (epistemic)"),
    ]:
        ax.fill_between(
            places[order], low[order], high[order], color="C0", alpha=opacity, lw=0, label=name
        )
    ax.plot(places[order], rows["mean"][order], color="C0", label="predicted mean")
    if assessment.batch.targets:
        known = assessment.is_known[:, output]
        _scatter(ax, places[known], assessment.batch.targets[0][known, output])
    ax.set(xlabel=label, ylabel="y")
    ax.legend()
    return ax


def calibration(predictor: Any, x: Any, y: Any, *, output: int = 0, ax: Axes | None = None) -> Axes:
    """Draws what happened against what was promised. Below the diagonal is overconfident.

    It judges the predictive distribution, which `Predictor.calibrate` does not change.

    Args:
        predictor: A `Predictor`, or a model to make one from.
        x: Rows that training has not seen.
        y: Their targets, `[rows]` or `[rows, outputs]`.
        output: Which of several targets to draw.
        ax: Where to draw. By default on a new figure.

    Example:
        ```python
        tfsvi.plots.calibration(predictor, x_test, y_test)
        ```
    """
    assessment = assess(predictor, x, y)
    rows = assessment.rows(output)
    ax = ax or _new_axes(5, 5)
    ax.plot([0, 1], [0, 1], **_REFERENCE, label="calibrated")
    chance = "within chance (95%)"
    if isinstance(assessment, RegressionAssessment):
        promised, count = np.linspace(0, 1, 101), len(rows["quantile"])
        observed = scipy.stats.ecdf(np.abs(2 * rows["quantile"] - 1)).cdf.evaluate(promised)
        low, high = np.divide(scipy.stats.binom.interval(0.95, count, promised), count)
        ax.fill_between(promised, low, high, color="grey", alpha=0.2, lw=0, label=chance)
        ax.plot(promised, observed, label="observed")
        ax.set(xlabel="Level of the central interval", ylabel="Targets inside it")
    else:
        promised, observed, counts = reliability(rows["loss"], rows["uncertainty"], bins=10)
        low, high = np.divide(scipy.stats.binom.interval(0.95, counts, promised), counts)
        ax.vlines(promised, low, high, color="grey", alpha=0.25, lw=10, label=chance)
        ax.plot(promised, observed, "o-", label="observed")
        ax.set(xlabel="Probability of the likeliest class", ylabel="Accuracy")
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.legend(loc="upper left")
    return ax


def risk_coverage(
    predictor: Any, x: Any, y: Any, *, output: int = 0, ax: Axes | None = None
) -> Axes:
    """Draws the error that is left when the predictor answers only its surest rows.

    Args:
        predictor: A `Predictor`, or a model to make one from.
        x: Rows that training has not seen.
        y: Their targets, `[rows]` or `[rows, outputs]`.
        output: Which of several targets to draw.
        ax: Where to draw. By default on a new figure.

    Example:
        ```python
        tfsvi.plots.risk_coverage(predictor, x_test, y_test)
        ```
    """
    assessment = assess(predictor, x, y)
    rows = assessment.rows(output)
    loss, share = rows["loss"], np.arange(1, len(rows["loss"]) + 1) / len(rows["loss"])
    ours, best = (assessment.risk(risk_curve(loss, by)) for by in (rows["uncertainty"], loss))
    ax = ax or _new_axes(6, 4.5)
    ax.axhline(ours[-1], **_REFERENCE, label="chosen at random")
    ax.plot(share, ours, label="surest first")
    ax.plot(share, best, ":", color="grey", label="best possible")
    ax.set(xlabel="Rows answered", ylabel=assessment.risk_name)
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    if not isinstance(assessment, RegressionAssessment):
        ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.legend()
    return ax


def novelty(predictor: Any, x: Any, *, ax: Axes | None = None, **others: Any) -> Axes:
    """Draws the share of rows whose `novelty` is above each threshold.

    Rows like the training rows follow the diagonal. A curve above it shows a drift.

    Args:
        predictor: A `Predictor` of a refined model, or such a model.
        x: Rows that training has not seen.
        ax: Where to draw. By default on a new figure.
        **others: More groups of rows, each of which gets a curve under its name.

    Example:
        ```python
        tfsvi.plots.novelty(model, x_test, shifted=x_test + 2)
        ```
    """
    groups, thresholds = {"x": x, **others}, np.linspace(0, 0.995, 200)
    curves = [scipy.stats.ecdf(each).sf for each in novelty_of(predictor, **groups)]
    ax = ax or _new_axes(6, 4.5)
    ax.plot([0, 1], [1, 0], **_REFERENCE, label="expected of familiar rows")
    for name, curve in zip(groups, curves, strict=True):
        label = f"{name}: {curve.evaluate(0.95):.0%} above 0.95"
        ax.plot(thresholds, curve.evaluate(thresholds), label=label)
    ax.set(xlabel="Threshold of novelty", ylabel="Rows above it")
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.legend(loc="lower left")
    return ax


def history(history: Any, *, ax: Sequence[Axes] | None = None) -> Sequence[Axes]:
    """Draws the data loss, the KL and alpha by epoch.

    Args:
        history: What `fit` returned.
        ax: Three axes to draw on. By default those of a new figure.

    Example:
        ```python
        tfsvi.plots.history(model.fit(x, y, epochs=5, verbose=0))
        ```
    """
    logs = getattr(history, "history", history)
    if not isinstance(logs, Mapping) or not {"data_loss", "kl", "alpha"} <= set(logs):
        raise ValueError(
            "`history` must be what `BayesianModel.fit` returned, with `data_loss`, `kl` and "
            f"`alpha`. Received: {list(logs) if isinstance(logs, Mapping) else type(logs)}."
        )
    epochs = np.add(getattr(history, "epoch", range(len(logs["kl"]))), 1)
    if ax is None:
        ax = plt.subplots(1, 3, figsize=(11, 3.5), layout="constrained")[1]
    panels = {"data_loss": "Data loss", "kl": "KL, in nats", "alpha": "Alpha"}
    for panel, (name, title) in zip(ax, panels.items(), strict=True):
        panel.plot(epochs, logs[name], marker="o" if len(epochs) == 1 else "", label="training")
        panel.set(xlabel="Epoch", title=title)
        panel.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
    if validation := logs.get("val_loss"):
        # A history does not say which epochs were validated, so they are taken as evenly spaced.
        every = len(epochs) // len(validation)
        ax[0].plot(epochs[every - 1 :: every][: len(validation)], validation, label="validation")
        ax[0].legend()
    return ax


def _new_axes(width: float, height: float) -> Axes:
    return plt.subplots(figsize=(width, height), layout="constrained")[1]


def _scatter(ax: Axes, places: Array, targets: Array) -> None:
    """A censored target gets a triangle at each finite bound, which points to its value."""
    low, high = (targets, targets) if targets.ndim == 1 else targets.T
    ax.scatter(places[low == high], low[low == high], s=10, color="black", label="observed")
    for bound, marker, label in ((low, "^", "at least"), (high, "v", "at most")):
        if (shown := (low < high) & np.isfinite(bound)).any():
            ax.scatter(places[shown], bound[shown], s=14, color="C1", marker=marker, label=label)


def _places(assessment: Assessment, along: Any, mean: Array) -> tuple[Array, str]:
    """Where each row goes on the horizontal axis, and that axis' label."""
    if along is not None:
        remedy = "Pass one value for each row of `x`."
        return arguments.with_shape("along", np.asarray(along), mean.shape, remedy), ""
    first, *others = assessment.batch.inputs
    if not others and first.size == len(first):
        return first.reshape(-1), "x"
    return scipy.stats.rankdata(mean, "ordinal"), "Rows, by predicted mean"
