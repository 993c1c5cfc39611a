"""The steps of `update`: new rows reach any embeddings item by item, and then each head."""

import dataclasses
import functools
import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from tfsvi._data.batch import Batch
from tfsvi._network.signature import Signature
from tfsvi._prediction.snapshot import Snapshot
from tfsvi._refinement.exact import ExactCorrection
from tfsvi._refinement.fitting.embeddings import with_items_familiar, with_items_learned
from tfsvi._refinement.fitting.exact import with_rows
from tfsvi._refinement.fitting.extraction import FeatureExtractor
from tfsvi._refinement.fitting.new_rows import read_new_rows
from tfsvi._refinement.fitting.patch import conditioned, grown, in_cells, missed_shares
from tfsvi._refinement.interface import AnyRefinement


class Updated(NamedTuple):
    snapshot: Snapshot  # with the embeddings' new posteriors
    refinement: AnyRefinement


@functools.singledispatch
def update(
    refinement: Any, snapshot: Snapshot, signature: Signature, batches: Iterable[Batch]
) -> Updated:
    """Conditions `refinement` on more rows. Another kind of refinement registers its own."""
    extractor, is_full = FeatureExtractor(snapshot, signature), False
    for batch in extractor.chunks(batches):
        refinement = with_items_familiar(extractor, refinement, batch)
        if not refinement.holds_rows:  # which would be left behind where their items were
            extractor = with_items_learned(extractor, refinement, batch)
        corrections, patches = list(refinement.corrections), list(refinement.patches)
        for index, rows in enumerate(map(in_cells, read_new_rows(extractor, refinement, batch))):
            if not len(rows.numbers):
                continue
            patch = grown(patches[index], rows, refinement.rank)
            if isinstance(rows.correction, ExactCorrection):
                corrections[index], patches[index] = with_rows(rows.correction, rows), patch
            else:
                patches[index] = conditioned(patch, rows)
            is_full |= bool(np.any((missed_shares(patch, rows) > 0.5) & rows.is_unfamiliar))
        refinement = dataclasses.replace(refinement, corrections=corrections, patches=patches)
    if is_full and not refinement.holds_rows:
        warnings.warn(
            f"The refinement has no room left in its `rank` of {refinement.rank}, so some of these "
            "rows still count as unfamiliar. Call `refine` or `fit` on all the rows.",
            stacklevel=4,
        )
    return Updated(extractor.snapshot, refinement)
