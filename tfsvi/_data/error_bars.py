"""A known noise for each target. It travels with the targets, as a last axis of (value, stddev)."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tfsvi._data.batch import Batch, by_head
from tfsvi._heads import Head
from tfsvi._network.column_names import in_order, names_of
from tfsvi._network.signature import Signature
from tfsvi._utils import arguments
from tfsvi._utils.arguments import Array
from tfsvi._utils.numerics import spread_over
from tfsvi.likelihoods._for_tables import Exact
from tfsvi.likelihoods._regression import LocationScale
from tfsvi.likelihoods._standardization import SPREAD_RANGE


def with_error_bars(
    signature: Signature, heads: Sequence[Head], batch: Batch, name: str, given: Any
) -> Batch:
    """`given` is a user's `noise_stddev`, which messages call `name`."""
    if given is None:
        return batch
    if sorted(names_of(given)) == sorted(columns := signature.columns.get("y", [])):
        given = in_order(name, given, columns)
    # One value cannot serve several heads, whose units differ.
    parts = by_head(name, heads, given, may_share=hasattr(given, "keys") and np.ndim(given) != 1)
    targets = list(batch.targets)
    for at, (head, part) in enumerate(zip(heads, parts, strict=True)):
        if part is not None:
            _require_additive(head, own_name := f"{name}[{head.name!r}]" if head.name else name)
            stddev = checked_noise_stddev(own_name, part, targets[at].shape, batch.weights[at])
            targets[at] = np.stack([targets[at], stddev], axis=-1)
    return batch._replace(targets=targets)


def checked_noise_stddev(name: str, given: Any, shape: tuple[int, ...], weights: Array) -> Array:
    """In the targets' `shape`. Where a target has no weight, anything counts as 0."""
    given = np.ma.filled(given.astype(float), np.nan) if np.ma.isMA(given) else given
    stddev = arguments.numeric(name, given).astype(np.float64)
    if stddev.shape not in (shape, (*shape, 1), *(shape[:n] for n in range(3)), (shape[0], 1)):
        raise ValueError(
            f"`{name}` has shape {stddev.shape}, but the targets have {shape}. Pass one number for "
            "each row, one for each target, or one for all."
        )
    stddev = spread_over(stddev.reshape(stddev.shape[: len(shape)]), len(shape))
    stddev = np.where(spread_over(weights > 0, len(shape)), np.broadcast_to(stddev, shape), 0)
    problem = f"is not a standard deviation from 0 to {SPREAD_RANGE[1]:g}"
    remedy = "Pass 0 for a target with no error bar, or a `sample_weight` of 0 to leave it out."
    is_wrong = ~((stddev >= 0) & (stddev <= SPREAD_RANGE[1]))
    arguments.refuse_rows(name, stddev, is_wrong, problem, remedy)
    return stddev


def reliabilities(y: Array, stddev: Array, weights: Array) -> Array:
    """Factors on the weights by which the targets' units are measured. All have the shape of `y`.

    A target counts by the share of its variance that is no error, judged on the precise quarter.
    Otherwise a few wild measurements would make all the others look alike.
    """
    variances = []
    for values, errors, counts in zip(
        *(x.reshape(-1, y.shape[-1]).T for x in (y, stddev, weights > 0)), strict=True
    ):
        is_precise = counts & (
            errors <= np.quantile(errors[counts], 0.25) if counts.any() else False
        )
        variances.append(values[is_precise].var() if is_precise.sum() > 1 else np.inf)
    return 1 / (1 + stddev**2 / (np.array(variances) + 1e-30))


def _require_additive(head: Head, name: str) -> None:
    likelihood = head.likelihood
    takes_it = type(likelihood).data_loss is LocationScale.data_loss
    if not (takes_it and likelihood.has_location_and_scale) or isinstance(likelihood, Exact):
        raise ValueError(
            f"`{name}` adds to the noise of Gaussian, StudentT or their heteroscedastic forms, but "
            f"the likelihood is {type(likelihood).__name__}. Choose one of those, or let "
            "`sample_weight` say how much each row counts."
        )
