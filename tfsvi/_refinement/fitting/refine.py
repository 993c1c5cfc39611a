"""The steps of `refine`."""

import dataclasses
import math
import operator
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np

from tfsvi._data.batch import Batch
from tfsvi._data.identities import identities, without_copies
from tfsvi._data.sample import Sample
from tfsvi._data.streams import joined
from tfsvi._heads import Head
from tfsvi._network.output_range import output_range
from tfsvi._refinement.correction import Correction
from tfsvi._refinement.fitting.classification import fitted_classifier
from tfsvi._refinement.fitting.exact import fit_exact
from tfsvi._refinement.fitting.familiarity import fitted_novelty
from tfsvi._refinement.fitting.judging import Roles
from tfsvi._refinement.fitting.observations import Observer
from tfsvi._refinement.fitting.problem import Problem
from tfsvi._refinement.fitting.regression import fitted_regression
from tfsvi._refinement.fitting.report import Report, report_on
from tfsvi._refinement.fitting.rows import Reader, Rows, explaining_failure
from tfsvi._refinement.fitting.update import CELL_RADIUS, PATCH_LENGTH
from tfsvi._refinement.novelty import Novelty, View
from tfsvi._refinement.refinement import Refinement
from tfsvi._utils import arguments
from tfsvi._utils.arguments import Array
from tfsvi._utils.columns import are_constant
from tfsvi.likelihoods._for_tables import Exact

DEFAULT_RANK = 320
_MOST_ROWS, _FEWEST_ROWS, _MOST_VALUES = 8192, 512, 2**23  # the last is in the widest tensor
_LINEAR_OPS = "MatMul", "BatchMatMulV2", "AddV2", "BiasAdd"  # that do not bound an output


def checked_rank(rank: Any) -> int | None:
    return rank if rank is None else arguments.integer("rank", rank, minimum=8, maximum=4096)


def refine(
    reader: Reader,
    sample: Sample,
    rank: int | None,
    *,
    interpolates: bool = False,
    verbose: Any = 0,
) -> tuple[Refinement, Report]:
    """With `interpolates`, the targets are exact, and the mean passes through each."""
    rank, batches, roles = rank or DEFAULT_RANK, *_affordable(reader, sample)
    found = np.concatenate([identities(each.inputs) for each in batches])
    if len(found) < 2:
        raise ValueError(
            "`refine` needs at least 2 rows of weight above 0. Pass more, and leave out any long "
            "run of rows whose `sample_weight` is 0."
        )
    views, heads = _read(reader, batches, len(found), verbose)
    corrections: list[Correction] = []
    coverages = []
    with explaining_failure():
        for index, rows in enumerate(heads):
            head, own = reader.heads[index], _checked(reader.heads[index], roles.take(rows.numbers))
            observer = Observer(reader.snapshot, head, rows.mean.shape[1])
            bounds = _bounds(reader, index, rows.mean.shape[1], observer.columns, batches[0])
            if isinstance(head.likelihood, Exact):
                rows = rows.take(~own.is_validation)
                corrections.append(fit_exact(head.name, observer, rows, rank, bounds))
                continue
            kept = own.within_limits()
            problem = Problem(head, observer, rows.take(kept), own.take(kept), rank, bounds)
            if problem.head.classifies:
                corrections.append(fitted_classifier(problem))
            else:
                correction, coverage = fitted_regression(problem, interpolates=interpolates)
                corrections.append(correction)
                coverages.append(coverage)
        known = np.flatnonzero(~roles.is_validation)
        known = np.random.default_rng(0).permutation(known[without_copies(found[known])])
        views = [view._replace(values=view.values[known]) for view in views]
        novelty = fitted_novelty(views, roles.take(known), rank)
    if interpolates:  # so nothing fades. Not by 0, which TFLite's converter folds wrongly
        novelty = dataclasses.replace(novelty, reaches=1e-12 * novelty.reaches)
    reach = max((3 * CELL_RADIUS * PATCH_LENGTH) ** 2, 2 * novelty.typical.min())
    patches, unseen = [None] * len(heads), _unseen(novelty, views[0])
    refinement = Refinement(corrections, patches, novelty, unseen, PATCH_LENGTH, reach, rank)
    layers = reader.mean_pass.structure.layers
    return refinement, report_on(refinement, layers, sample.count, coverages, roles.is_fresh.sum())


def _affordable(reader: Reader, sample: Sample) -> tuple[list[Batch], Roles]:
    """The fresh rows, and as many of the others as the network's size allows."""
    structure, signature = reader.mean_pass.structure, reader.signature
    most = min(structure.rows_within(_MOST_VALUES, x.inputs, signature) for x in sample.batches)
    groups = _groups_of_copies(sample) if sample.groups is None else sample.groups
    roles = Roles(sample.is_fresh, sample.is_validation, groups)
    is_kept = np.zeros(len(groups), bool)
    for side in (roles.is_fresh & ~roles.is_validation, roles.is_validation, ~roles.is_fresh):
        order = np.random.default_rng(0).permutation(np.flatnonzero(side))
        is_kept[order[: max(most, _FEWEST_ROWS)]] = True
    parts = np.split(is_kept, np.cumsum([each.size for each in sample.batches[:-1]], dtype=int))
    pairs = zip(sample.batches, parts, strict=True)
    batches = [x.map(operator.itemgetter(own)) for x, own in pairs if own.any()]
    return batches, roles.take(is_kept)


def _groups_of_copies(sample: Sample) -> Array:
    """Rows with equal inputs are copies if all their targets are equal too, and else repeats.

    A new row may be a repeat as well, so those are left out one by one.
    """
    inputs = np.concatenate([identities(each.inputs) for each in sample.batches])
    whole = np.concatenate([identities([*x.inputs, *x.targets]) for x in sample.batches])
    _, firsts, groups = np.unique(inputs, return_index=True, return_inverse=True)
    differs = np.bincount(groups, whole != whole[firsts[groups]]) > 0
    takes_few_values = len(without_copies(inputs)) > len(firsts)
    return np.where(differs[groups] | takes_few_values, np.arange(len(groups)), firsts[groups])


def _read(
    reader: Reader, batches: Iterable[Batch], count: int, verbose: Any
) -> tuple[list[View], list[Rows]]:
    """Of a sequence's positions, it keeps a random share."""
    random, start = np.random.default_rng(0), 0
    bar = keras.utils.Progbar(count, unit_name="row") if verbose and verbose != "auto" else None
    chunks, heads = [], []
    for batch in reader.chunks(batches):
        views, own = reader.read(batch, random)
        most = batch.size * math.ceil(_MOST_ROWS / count)
        kept = (np.sort(random.permutation(np.flatnonzero(x.weights.any(1)))[:most]) for x in own)
        own = [
            x._replace(numbers=x.numbers + start).take(i) for x, i in zip(own, kept, strict=True)
        ]
        chunks.append([view.values for view in views])
        heads.append(own)
        start += batch.size
        if bar:
            bar.update(start)
    values = map(_joined_with_padding, zip(*chunks, strict=True))
    return [x._replace(values=each) for x, each in zip(views, values, strict=True)], joined(heads)


def _joined_with_padding(parts: tuple[Array, ...]) -> Array:
    """Only sequences of tokens can differ in length."""
    rows = [each.reshape(len(each), -1) for each in parts]
    width = max(each.shape[1] for each in rows)
    return np.concatenate([np.pad(each, [(0, 0), (0, width - each.shape[1])]) for each in rows])


def _checked(head: Head, roles: Roles) -> Roles:
    if np.sum(~roles.is_validation) < 2:
        raise ValueError(
            f"`refine` needs {head.label('targets')} in at least 2 rows, but found fewer. Pass "
            "more rows that have them."
        )
    if not np.ptp(roles.groups):
        roles = roles._replace(groups=np.arange(len(roles.groups)))
    return roles


def _bounds(reader: Reader, index: int, width: int, columns: Array, example: Batch) -> Array | None:
    bounds = None
    if reader.mean_pass.structure.outputs[index][1] not in _LINEAR_OPS:
        network = reader.snapshot.inspector.network
        ends = np.array(output_range(network, reader.signature, example.inputs, index))
        ends = np.tile(ends, width // ends.shape[1])[:, columns]
        bounds = ends if np.isfinite(ends).any() else None
    return bounds


def _unseen(novelty: Novelty, view: View) -> Array:
    """Under which a move of a thirtieth, in an input that never varied, is about ten lengths."""
    columns = view.values[:, :: novelty.distances[0].scaling.stride]
    return 32 * PATCH_LENGTH * are_constant(columns) * (view.kind == "inputs")
