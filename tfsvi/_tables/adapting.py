"""Learns a table's encoding from its rows."""

import contextlib
import dataclasses
import warnings
from typing import Any

import numpy as np
import scipy

from tfsvi._tables import raw
from tfsvi._tables.effects import level_effects, unexplained
from tfsvi._tables.encoding import Encoding, Scaling, TrainingRows
from tfsvi._tables.kinds import MISSING_LEVEL, SURPRISE, Category, Number, numbers_of
from tfsvi._tables.outlining import MOST_INDICATORS, outline
from tfsvi._tables.rows import canonical_order, merged
from tfsvi._utils import arguments
from tfsvi._utils.anonymity import FEWEST_ROWS, rounded_range, with_lone_values_rounded
from tfsvi._utils.arguments import Array
from tfsvi.likelihoods._standardization import Tally

_COMMON = 16  # levels that get an indicator beside their effects
_LEAST_SURPRISE = 0.2
_MANY_RARE = 0.02  # of the rows
_MOST_CLASSES = 10  # whole numbers that may be labels
_NO_LIMIT = 1e30


def adapted(
    x: Any, targets: Array | None, weights: Array, *, for_log_link: bool = False
) -> tuple[Encoding, Array]:
    """The encoding of a table or a matrix, and the features with which its rows train.

    Args:
        targets: The columns that levels' effects are about, as `effect_targets` gives them.
        for_log_link: Limits every number, since the mean would grow exponentially along a tail.
    """
    columns = outline(x)
    refuse_huge("X", numbers := numbers_of(columns, x))
    for at, column in enumerate(columns):
        if isinstance(column, Number):
            numbers[:, at] = with_lone_values_rounded(numbers[:, at])
    # So that a row with many copies does not pass for many.
    distinct, _ = merged(numbers, np.zeros(len(numbers)) if targets is None else targets, weights)

    with_effects = []
    for at, column in enumerate(columns):
        if isinstance(column, Number):
            columns[at] = column.adapted(numbers[:, at], numbers[distinct, at])
            continue
        if has_effects := targets is not None and len(column.levels) > MOST_INDICATORS:
            with_effects.append(at)
        most = _COMMON if has_effects else MOST_INDICATORS
        codes = numbers[:, at].astype(int)
        columns[at], numbers[:, at] = _with_shared_levels(column, codes, weights, most)

    encoding = Encoding(columns)
    if targets is not None and with_effects:
        order = np.random.default_rng(0).permutation(
            canonical_order(numbers, np.c_[targets, weights])
        )
        encoding, shuffled = _with_effects(encoding, with_effects, numbers[order], targets[order])
        features = shuffled[np.argsort(order)]
    else:
        features = encoding.features(numbers)
    if not encoding.is_plain:
        features[:, -1] = 0  # the surprise, whose weights are to keep their prior

    scaling = _scaling(encoding, features, weights, for_log_link)
    encoding = Encoding(encoding.columns, scaling)
    features = (features - scaling.center) * scaling.factor
    if not encoding.is_plain:
        as_new = encoding.features(encoding.numbers("X", x))
        if len((rows := TrainingRows.of(as_new, features)).keys):
            encoding = dataclasses.replace(encoding, training_rows=rows)
    return encoding, features


def effect_targets(y: Any) -> Array:
    """`[rows, n]`: an indicator of each class, or the normal scores of each column of numbers."""
    if isinstance(y := raw.in_pandas(y), dict) or raw.is_frame(y):
        return np.hstack([effect_targets(each) for _, each in y.items()])
    y = np.ma.filled(y.astype(float), np.nan) if np.ma.isMA(y) else np.asarray(y)
    if (y := y.reshape(len(y), -1)).dtype.kind == "f":
        return normal_scores(y)
    classes, places = np.unique(raw.text(y[:, 0]), return_inverse=True)
    if y.shape[1] > 1 or len(classes) > _MOST_CLASSES:
        with contextlib.suppress(ValueError):  # of labels that are no numbers
            return normal_scores(raw.numbers("y", y, np.float64))
    return np.eye(len(classes))[places]


def normal_scores(y: Array) -> Array:
    """So that a few large targets do not decide what levels mean. A missing one gets 0."""
    ranks = scipy.stats.rankdata(y, axis=0, nan_policy="omit")
    return np.nan_to_num(scipy.special.ndtri((ranks - 0.5) / np.sum(~np.isnan(y), axis=0)))


def mean_and_spread(name: str, columns: Array, weights: Array) -> tuple[Array, Array]:
    """Of each column, to the same last digit however the rows are ordered or repeated."""
    refuse_huge(name, columns)
    distinct, totals = merged(columns, np.zeros(len(columns)), weights)
    return Tally().add([(columns[distinct], totals)]).mean_and_spread()


def refuse_huge(name: str, columns: Array) -> None:
    remedy = "Drop those rows, or change the units."
    arguments.refuse_rows(name, columns, np.abs(columns) > 1e150, "is too large to square", remedy)


def _with_shared_levels(
    column: Category, codes: Array, weights: Array, most_common: int
) -> tuple[Category, Array]:
    """With the levels that enough rows share, and the rows' new codes. Other levels' follow those.

    Where many rows have those, training learns what such a level means, so it is no surprise.
    """
    missing = "" if column.is_text else MISSING_LEVEL
    levels = list(dict.fromkeys([*column.levels, missing]))
    counts, totals = (np.bincount(codes, each, len(levels)) for each in (None, weights))
    is_stored = counts >= FEWEST_ROWS
    is_stored[levels.index(missing)] |= not is_stored.any()  # since a category needs a level
    order = np.lexsort([-totals, ~is_stored])
    stored = tuple(levels[at] for at in order[: is_stored.sum()])
    is_no_name = (totals >= FEWEST_ROWS) | (len(column.levels) <= MOST_INDICATORS)
    if totals[is_no_name & ~is_stored].sum() > totals.sum() / 2:
        warnings.warn(
            f"`X[{column.name!r}]` tells little, since most of its levels are in under "
            f"{FEWEST_ROWS} rows, whatever their weights, and so are not stored. Merge levels, or "
            "pass a row for each case.",
            stacklevel=4,
        )
    common = len(stored) if len(stored) <= MOST_INDICATORS else most_common
    is_learned = counts[~is_stored].sum() >= max(FEWEST_ROWS, _MANY_RARE * len(codes))
    surprise = 0.0 if is_learned else SURPRISE
    return Category(column.name, stored, common, surprise=surprise), np.argsort(order)[codes]


def _with_effects(
    encoding: Encoding, places: list[int], numbers: Array, targets: Array
) -> tuple[Encoding, Array]:
    """Adds effects to the categories at these places. Each row gets those of the other folds."""
    columns, out_of_fold = list(encoding.columns), {}
    residuals = unexplained(encoding.features(numbers), targets)
    for at in places:
        column, codes = columns[at], numbers[:, at].astype(int)
        assert isinstance(column, Category)
        effects, by_row, spread = level_effects(codes, residuals)
        if column.surprise:
            column = dataclasses.replace(column, surprise=max(spread, _LEAST_SURPRISE))
        if (count := len(column.levels)) > column.common:
            column = dataclasses.replace(column, effects=effects[: 1 + count].tolist())
            out_of_fold[at] = np.where(codes[:, None] < count, by_row, effects[0])
        columns[at] = column
    encoding = Encoding(columns)
    features = encoding.features(numbers)
    for at, values in out_of_fold.items():
        end = encoding.spans[at].stop
        features[:, end - values.shape[1] : end] = values
    return encoding, features


def _scaling(encoding: Encoding, features: Array, weights: Array, for_log_link: bool) -> Scaling:
    """Standardises all but the indicators, and limits a skewed column as it came."""
    is_indicator, is_tail = np.ones(encoding.width, bool), np.zeros(encoding.width, bool)
    for column, span in zip(encoding.columns, encoding.spans, strict=True):
        is_indicator[span] = column.indicators
        is_tail[span.start] |= isinstance(column, Number) and column.knee is not None
    center, spread = mean_and_spread("X", features, weights)
    factor = 1 / np.where((spread == 0) | is_indicator, 1.0, spread)
    if for_log_link:
        factor[is_tail] = 0  # which leaves its inverse sinh
    if not (is_limited := ~is_indicator if for_log_link else is_tail).any():
        return Scaling(center, factor)
    limits = np.outer([-_NO_LIMIT, _NO_LIMIT], np.ones(len(center)))
    for at in np.flatnonzero(is_limited):
        low, _, high = rounded_range(np.unique(features[:, at]))
        limits[:, at] = (np.array([low, high]) - center[at]) * factor[at]
    return Scaling(center, factor, limits)
