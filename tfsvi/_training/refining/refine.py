"""The steps of `refine`."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfsvi._compat import private_keras
from tfsvi._prediction.ensemble import Ensemble
from tfsvi._prediction.mean_pass import MeanPass
from tfsvi._refinement.opinion import Opinion
from tfsvi._refinement.refinement import Refinement
from tfsvi._training.refining.familiarity import fitted_novelty
from tfsvi._training.refining.observations import Observations, Observer
from tfsvi._training.refining.opinion import fitted_opinion
from tfsvi._training.refining.report import Report, report_on
from tfsvi._training.refining.rows import Reader, Rows
from tfsvi._training.refining.sample import sample_of
from tfsvi._training.refining.terms import Setting, TermSolver, require_finite
from tfsvi._training.refining.weights import included_weights
from tfsvi._utils import arguments
from tfsvi._utils.arguments import Array

_RANK, _POINTS = 1024, 384
_MOST_TERMS = 8
_MOST_SAMPLED = 1 / 3  # of the noise
_SAMPLES, _PROBED_ROWS = 16, 64


def default_rank(terms: int) -> int:
    """With which any number of terms have the same size in all."""
    return int(_RANK / math.sqrt(terms))


def checked_rank(rank: Any) -> int | None:
    return rank if rank is None else arguments.integer("rank", rank, minimum=8, maximum=4096)


def refine(
    reader: Reader, asked_rank: int | None, held_out: Any = (), *, holds_rows: bool = False
) -> tuple[Refinement, Report]:
    """`held_out` has the identities of any rows that training left out.

    With `holds_rows` the inducing points are rows, which exact targets need.
    """
    mean_pass, head = reader.mean_pass, reader.mean_pass.head
    stages = reader.stages()[: 1 if head.classifies else None]
    rows, views, is_everything = sample_of(reader, stages, held_out)
    observe = Observer(mean_pass, stages, rows.readings.latent.shape[1])
    observations = observe(rows.readings.latent, rows.targets)
    latent = rows.readings.latent[:, observe.columns]
    groups = [np.arange(latent.shape[1])]
    if not head.classifies:
        groups = _groups(latent, observations, rows.shares)
    rank = asked_rank or default_rank(len(groups))
    point_budget = rank * 3 // 8

    likelihood: Any = head.likelihood
    is_free = likelihood.has_location_and_scale and likelihood.noise_is_free
    solvers = []
    for group in groups:
        columns, budget = observe.columns[group], rank if head.classifies else rank // 2
        included = included_weights(mean_pass, stages, rows.readings, columns, budget)
        # An eighth is left for `update`.
        points = min(rank * 7 // 8 - len(included.prior_means), max(_POINTS, point_budget))
        points = 0 if head.classifies else points
        solvers.append(
            TermSolver(
                included,
                columns,
                group,
                (rows, observations),
                points,
                is_free=is_free,
                has_log_link=observe.has_log_link,
                holds_rows=holds_rows,
            )
        )
    for chunk in [rows] if is_everything else (each.rows for each in reader.chunks(stages)):
        observed = observations if is_everything else observe(chunk.readings.latent, chunk.targets)
        for solver in solvers:
            solver.add(chunk, observed)

    held = sorted(set.intersection(*(set(each.included.layers) for each in solvers)))
    is_whole, stack = _is_all_learned(mean_pass, held), sorted(each.layer for each in stages)
    sees_inputs = np.array_equal(rows.readings.location, rows.readings.inputs[-1])
    is_kernel_apart = is_whole or (sees_inputs and _is_all_learned(mean_pass, stack))
    setting = Setting(
        df=likelihood.df if likelihood.has_location_and_scale else math.inf,
        is_whole=is_whole,
        kernel_may_stand_alone=likelihood.has_location_and_scale and is_kernel_apart,
        noise_may_vary=is_free and likelihood.has_additive_noise,
        held_out=held_out,
    )
    solved = [each.solve(setting) for each in solvers]
    terms, choices = [term for term, _ in solved], [x for _, x in solved if x]
    if not holds_rows:
        terms = [term.masked(np.unique(rows.identities)) for term in terms]
    if choices and not any(each.uses_network for each in choices):
        held = stack  # their draws would vary a mean that is not used

    noise = None
    if is_free:
        order = np.argsort(np.concatenate(groups))
        factors = np.concatenate([each.noises for each in choices])[order]
        noise = factors.reshape(-1, head.target_shape()[-1]).mean(axis=0)
    depth = 1 + max(len(term.linearization.units) for term in terms)
    novelty = fitted_novelty(views, rank)
    refinement = Refinement(
        stages[:depth], held, terms, novelty, noise, rank, holds_rows=holds_rows
    )
    _require_sound(refinement, observe, rows)
    # Where the errors' size is only a guess, the other layers' variance stays as a margin.
    if is_free and len(held_out) and len(held) < len(mean_pass.structure.layers):
        refinement = _with_noise_shared(refinement, reader)
    if head.classifies and (opinion := fitted_opinion(rows, observe, held_out, point_budget)):
        refinement = _with_opinion(refinement, opinion)
    shows = is_whole or bool(rows.are_among(held_out).any())
    report = report_on(refinement, mean_pass, reader.count, choices, shows_overfitting=shows)
    return refinement, report


def _is_all_learned(mean_pass: MeanPass, numbers: Sequence[int]) -> bool:
    """Whether the layers with these numbers hold all that the network has learned."""
    layers = mean_pass.snapshot.inspector.network, *(mean_pass.structure.layers[i] for i in numbers)
    everything, *covered = (set(map(id, private_keras.learned_variables(x))) for x in layers)
    return not everything.difference(*covered)


def _groups(latent: Array, observations: Observations, shares: Array) -> list[Array]:
    """A term for each target. If they are many, those that are about as noisy share one.

    A term weighs its targets alike, so they cannot share one if some are missing.
    """
    if latent.shape[1] <= _MOST_TERMS or not np.allclose(shares, 1):
        return list(np.arange(latent.shape[1])[:, None])
    spread = np.var(latent + observations.residuals, axis=0)
    clarity = np.log2(1 + spread / np.median(observations.variances, axis=0))
    bands = (clarity - clarity.min()) // max(1.001 * np.ptp(clarity) / _MOST_TERMS, 1)
    return [np.flatnonzero(bands == each) for each in np.unique(bands)]


def _with_noise_shared(refinement: Refinement, reader: Reader) -> Refinement:
    """Takes the sampled layers' variance out of the noise, which explains the errors without it.

    If they would take too much of it, their draws are narrowed.
    """
    snapshot, signature = reader.mean_pass.snapshot, reader.signature
    others = Ensemble([snapshot.without_spread(refinement.held)], _SAMPLES)
    inputs = [tf.constant(each[:: -(-len(each) // _PROBED_ROWS)]) for each in reader.first.inputs]
    outputs = others.summarize(signature, *inputs)
    shares = np.asarray(outputs["epistemic_variance"] / outputs["aleatoric_variance"], float)
    noise: Any = refinement.noise
    shares = np.median(shares.reshape(-1, len(noise)), axis=0)
    kept = min(1.0, np.min(_MOST_SAMPLED * noise / (shares + 1e-30)))
    return dataclasses.replace(refinement, noise=noise - kept * shares, spread=math.sqrt(kept))


def _with_opinion(refinement: Refinement, opinion: Opinion) -> Refinement:
    """The logits keep the network's share of their variance, as they would in a mixture."""
    share = opinion.network_share
    terms = [dataclasses.replace(x, precision=x.precision / share) for x in refinement.terms]
    return dataclasses.replace(refinement, terms=terms, spread=math.sqrt(share), opinion=opinion)


def _require_sound(refinement: Refinement, observe: Observer, rows: Rows) -> None:
    """One Gauss-Newton step is exact for a linear mean. For any other it can overshoot."""
    require_finite(refinement.terms)
    if observe.is_linear:
        return
    before, after = rows.readings.latent, rows.readings.latent.copy()
    for term in refinement.terms:
        after[:, term.columns] += term.design(rows.readings) @ term.mean * term.scales
    old, new = (
        np.mean(rows.shares * observe.log_likelihood(each, rows.targets).numpy())
        for each in (before, after)
    )
    if not new > old - 1:
        raise np.linalg.LinAlgError("its mean fits the rows much worse than the network does")
