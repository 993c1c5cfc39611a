"""The steps of `refine`: run a sample through the network, correct each head, scale the novelty."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from tfsvi._data.batch import Batch
from tfsvi._data.identities import Copies, identities
from tfsvi._data.sample import Sample
from tfsvi._refinement.correction import Correction
from tfsvi._refinement.fitting.classification import fit_classification
from tfsvi._refinement.fitting.cross_validation import Folds
from tfsvi._refinement.fitting.exact import fit_exact
from tfsvi._refinement.fitting.extraction import FeatureExtractor, HeadData
from tfsvi._refinement.fitting.novelty import fit_novelty
from tfsvi._refinement.fitting.observations import ClassResponse
from tfsvi._refinement.fitting.regression import fit_regression
from tfsvi._refinement.fitting.report import RefinementReport, report_on
from tfsvi._refinement.fitting.update import CELL_RADIUS, LENGTH
from tfsvi._refinement.novelty import Distance
from tfsvi._refinement.refinement import Refinement
from tfsvi._utils import arguments
from tfsvi._utils.arguments import Array
from tfsvi._utils.columns import are_constant
from tfsvi.likelihoods._for_tables import Exact

DEFAULT_RANK = 320
_FEWEST_ROWS, _MOST_VALUES = 512, 2**23  # the second is in the network's widest tensor


def checked_rank(rank: Any) -> int | None:
    return rank if rank is None else arguments.integer("rank", rank, minimum=8, maximum=4096)


def refine(
    extractor: FeatureExtractor, sample: Sample, rank: int | None, *, verbose: Any = 0
) -> tuple[Refinement, RefinementReport]:
    rank, batches, folds = rank or DEFAULT_RANK, *_affordable(extractor, *_sorted(sample))
    if len(folds.groups) < 2:
        raise ValueError(
            "`refine` needs at least 2 rows of weight above 0. Pass more, and leave out any long "
            "run of rows whose `sample_weight` is 0."
        )
    views, tokens, heads = extractor.extract(batches, verbose)

    ids = np.concatenate([identities(each.inputs) for each in batches])
    familiar = np.flatnonzero(~folds.is_validation)
    familiar = np.random.default_rng(0).permutation(familiar[Copies(ids[familiar]).originals()])
    views, tokens = {k: v[familiar] for k, v in views.items()}, [x[familiar] for x in tokens]
    with explaining_failure():
        fits = [_fit_head(extractor, *each, folds, rank, batches[0]) for each in enumerate(heads)]
        novelty = fit_novelty(views, tokens, folds.take(familiar), rank)

    refinement = Refinement(
        corrections=[correction for correction, _ in fits],
        patches=[None] * len(heads),
        novelty=novelty,
        unseen=_constant_inputs(novelty.distances[0], views),
        length=LENGTH,
        reach=max((3 * CELL_RADIUS * LENGTH) ** 2, 2 * novelty.typical.min()),
        rank=rank,
    )
    coverages = [coverage for _, coverage in fits if coverage is not None]
    layers = [each.name for each in extractor.structure.layers]
    return refinement, report_on(refinement, layers, sample.count, coverages, folds.is_fresh.sum())


@contextlib.contextmanager
def explaining_failure() -> Iterator[None]:
    try:
        yield
    except np.linalg.LinAlgError as error:
        raise ValueError(
            f"tfsvi could not solve for the posterior ({error}), so the model is as it was. "
            "Scale the inputs to about unit size, train for longer, or use a lower `rank`."
        ) from error


def _sorted(sample: Sample) -> tuple[list[Batch], Folds]:
    """By shape and hash, with the groups numbered anew, so the rows' order changes no answer."""
    starts = np.cumsum([0, *(each.size for each in sample.batches[:-1])])
    pairs = zip(sample.batches, starts, strict=True)
    batches, places = [], []
    for batch, start in sorted(pairs, key=lambda pair: pair[0].row_shapes):
        order = np.lexsort([identities(batch.targets), identities(batch.inputs)])
        batches.append(batch.take(order))
        places.append(start + order)
    folds = Folds(sample.is_fresh, sample.is_validation, sample.groups).take(np.concatenate(places))
    return batches, folds.renumbered()


def _affordable(
    extractor: FeatureExtractor, batches: list[Batch], folds: Folds
) -> tuple[list[Batch], Folds]:
    """As many of the held-out, the validation and the trained rows as the network's size allows."""
    structure, signature = extractor.structure, extractor.signature
    most = min(structure.rows_within(_MOST_VALUES, each.inputs, signature) for each in batches)
    is_kept = np.zeros(len(folds.groups), bool)
    for side in (folds.is_fresh & ~folds.is_validation, folds.is_validation, ~folds.is_fresh):
        order = np.random.default_rng(0).permutation(np.flatnonzero(side))
        is_kept[order[: max(most, _FEWEST_ROWS)]] = True
    parts = np.split(is_kept, np.cumsum([each.size for each in batches[:-1]], dtype=int))
    pairs = zip(batches, parts, strict=True)
    return [x.take(np.flatnonzero(own)) for x, own in pairs if own.any()], folds.take(is_kept)


def _fit_head(
    extractor: FeatureExtractor, index: int, data: HeadData, folds: Folds, rank: int, example: Batch
) -> tuple[Correction, float | None]:
    """The correction that suits its likelihood, and any coverage of the left-out rows."""
    head, folds, width = extractor.heads[index], folds.take(data.numbers), data.mean.shape[1]
    if np.sum(~folds.is_validation) < 2:
        raise ValueError(
            f"`refine` needs {head.label('targets')} in at least 2 rows, but found fewer. Pass "
            "more rows that have them."
        )
    response = extractor.response(index, width)
    bounds = extractor.output_bounds(index, width, response.columns, example)
    if isinstance(head.likelihood, Exact):
        return fit_exact(response, data.take(~folds.is_validation), rank, bounds), None

    if not np.ptp(folds.groups):  # a lone group cannot be left out
        folds = folds._replace(groups=np.arange(len(folds.groups)))
    kept = folds.thinned()
    if isinstance(response, ClassResponse):
        return fit_classification(response, data.take(kept), folds.take(kept), rank, bounds), None
    return fit_regression(response, data.take(kept), folds.take(kept), rank, bounds)


def _constant_inputs(distance: Distance, views: dict[str, Array]) -> Array:
    """Weights under which a move of a third of its scale, in an input that never varied, is far."""
    is_constant = are_constant(views[distance.view][:, :: distance.scaling.stride])
    return np.where(is_constant & (distance.view == "inputs"), 32 * LENGTH, 0)
