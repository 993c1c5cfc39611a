"""Chooses a learner's constants, by how well each choice would have predicted the rows in order."""

import dataclasses
import functools
import hashlib
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfsvi._heads import CategoricalHead, Head
from tfsvi._heads.base import Summary
from tfsvi._online import drift
from tfsvi._online.features import Features
from tfsvi._online.filters import Rates
from tfsvi._online.learner import Learner
from tfsvi._online.outcomes import outcomes_of
from tfsvi._online.replay import replay
from tfsvi._utils.arguments import Array

_MOST_STATE = 499  # floats, so under 2 kB
_WEIGHT_MEMORY = 100.0
_FAULTY = 50  # times the median, at which a squared error is cut off
# The rows may show no drift, above all if the network was trained on them. So whichever filter
# they choose, this one stands by, and gets its say once it predicts better.
_STANDBY = Rates(3, 3000, passing_variance=0.3, passing_memory=3, noise_memory=20)
_VARIANCES, _MEMORIES, _NOISE_MEMORIES = (0.03, 0.3, 3, 30), (300, 3000), (15, 50)
_PASSING = (0, 3), (0.3, 3), (0.3, 20), (3, 3), (3, 20)  # variances and memories


class Options(NamedTuple):
    level: float
    memory: float | None
    slopes: int | None
    learns_noise: bool


class Rows(NamedTuple):
    """In order of time, and a group at a time."""

    readings: Summary
    targets: Array  # with NaN where one is missing
    starts: Array  # whether each is the first of its sequence


def fitted_learner(head: Head, rows: Rows, options: Options) -> Learner:
    learner = _outline(head, rows, options)
    if options.slopes is None:
        features = Features.of(rows.readings["hidden"], _slopes_that_fit(learner))
        learner = dataclasses.replace(learner, features=features)
    learner = _with_best_rates(head, rows, learner, options)

    # Split conformal thresholds: of the predictor as it is, and of the experts' mixture.
    unlearned = _lessons(head, learner, rows)["scores"]
    learned = _replaying(head, learner)(rows, _states(learner, 1))["scores"]
    is_known, has_learned = ~np.isnan(rows.targets), ~rows.starts[:, None] | rows.starts.all()
    thresholds = [
        _threshold(unlearned, is_known, options.level),
        _threshold(learned, is_known & has_learned, options.level),
    ]
    learner = dataclasses.replace(learner, thresholds=np.array(thresholds))
    own = np.concatenate([*thresholds, learner.features.axes], axis=None)
    digest = hashlib.blake2b(own.tobytes()).digest()
    # Six digits, which any text format keeps.
    return dataclasses.replace(learner, mark=100_000 + int.from_bytes(digest) % 900_000)


def _outline(head: Head, rows: Rows, options: Options) -> Learner:
    """With its charts, and with stand-ins for what is still to be chosen."""
    kind, readings = outcomes_of(head), rows.readings
    targets, columns = kind.sizes(head)
    signals = drift.InputSignals.of(readings["inputs"], rows.starts)
    learner = Learner(
        options.level,
        Features.of(readings["hidden"], options.slopes or 0),
        kind.units(head, readings),
        rates=[_STANDBY] * 2,
        noise_factors=np.ones((2, columns)),
        thresholds=np.zeros((2, targets)),
        input_signals=signals,
        input_chart=drift.input_chart(signals(readings["inputs"]).numpy(), rows.starts),
        error_chart=drift.error_chart(np.zeros((len(rows.starts), columns), "f"), rows.starts),
        weight_memory=math.inf if options.memory == math.inf else _WEIGHT_MEMORY,
    )
    is_known = np.broadcast_to(~np.isnan(rows.targets), (len(rows.starts), columns))
    errors = _lessons(head, learner, rows)["errors"]
    counts = is_known.any(axis=1)
    starts = np.diff(np.cumsum(rows.starts)[counts], prepend=-1) > 0
    chart = drift.error_chart(np.where(is_known, errors, 0)[counts], starts)
    return dataclasses.replace(learner, error_chart=chart)


def _slopes_that_fit(learner: Learner) -> int:
    """Each filter keeps a mean and a covariance, of the slopes and of two offsets."""
    filters, features = learner.noise_factors.size, learner.features.count
    room = (_MOST_STATE - learner.state_size) / filters + features * (features + 1)
    return max(int(math.sqrt(max(room, 0) + 0.25) - 0.5) - 2, 0)


def _with_best_rates(head: Head, rows: Rows, learner: Learner, options: Options) -> Learner:
    """Runs every candidate at once: first to find the noise that each leaves, then to score it."""
    learns_noise = options.learns_noise and not isinstance(head, CategoricalHead)
    candidates = _candidates(options.memory, learns_noise)
    factors = np.ones((len(candidates), len(learner.units)))
    trial = dataclasses.replace(learner, rates=candidates, noise_factors=factors)
    run, is_known = _replaying(head, trial), ~np.isnan(rows.targets)[:, None]
    found = run(rows, _states(trial, 1))
    if learns_noise:
        by_row = np.where(is_known, found["noise_factors"][:, 1:], np.nan)
        factors = np.nanmean(np.minimum(by_row, _FAULTY * np.nanmedian(by_row, axis=0)), axis=0)
        trial = dataclasses.replace(trial, noise_factors=factors)
        found = run(rows, _states(trial, 1))
    totals = np.sum(found["log_likelihoods"][:, 1:], axis=(0, 2), where=is_known, dtype=float)
    chosen = [0, 1 + int(np.argmax(totals[1:]))]
    rates = [candidates[at] for at in chosen]
    return dataclasses.replace(learner, rates=rates, noise_factors=factors[chosen])


def _candidates(memory: float | None, learns_noise: bool) -> list[Rates]:
    """The standby, and then those to choose from."""
    grid = itertools.product(_VARIANCES, _MEMORIES, _PASSING, _NOISE_MEMORIES)
    found = [_STANDBY, *(Rates(size, time, *passing, noise) for size, time, passing, noise in grid)]
    fixed = {} if learns_noise else {"noise_memory": math.inf}
    if memory is not None:
        fixed["memory"] = memory
    if memory == math.inf:
        fixed |= {"passing_variance": 0.0, "passing_memory": math.inf}
    return list(dict.fromkeys(each._replace(**fixed) for each in found))


def _states(learner: Learner, rows: int) -> Array:
    return np.tile(np.concatenate(learner.start, None).astype(np.float32), (rows, 1))


def _measures(head: Head, learner: Learner, *inputs: tf.Tensor) -> Summary:
    outputs, experts, lesson = learner.step(head, *inputs)
    return {
        "next_state": outputs["next_state"],
        "noise_factors": experts.noise_factors * (1 + lesson.noise_excess),  # as the row has it
        "log_likelihoods": lesson.log_likelihoods,
        "errors": lesson.errors,
        "scores": lesson.scores,
    }


def _lessons(head: Head, learner: Learner, rows: Rows) -> dict[str, Array]:
    """Of each row on its own, before any learning."""
    inputs = rows.readings, _states(learner, len(rows.starts)), rows.targets
    found = _measures(head, learner, *tf.nest.map_structure(tf.constant, inputs))
    return {name: each.numpy() for name, each in found.items()}


def _replaying(head: Head, learner: Learner) -> Callable[[Rows, Array], dict[str, Array]]:
    """Traces once, for any state to start from."""
    step = functools.partial(_measures, head, learner)
    traced = tf.function(functools.partial(replay, step), autograph=False)

    def run(rows: Rows, state: Array) -> dict[str, Array]:
        found = traced(rows.readings, state, rows.targets, rows.starts)
        return {name: each.numpy() for name, each in found.items()}

    return run


def _threshold(scores: Array, counts: Array, level: float) -> Array:
    """For each target. With too few rows for the level, it is their largest score."""
    found = []
    for own, is_counted in zip(scores.T, counts.T, strict=True):
        ordered = np.sort(own[is_counted] if is_counted.any() else own)
        found.append(ordered[min(math.ceil((len(ordered) + 1) * level), len(ordered)) - 1])
    return np.array(found) + 1e-4  # which keeps tied scores inside
