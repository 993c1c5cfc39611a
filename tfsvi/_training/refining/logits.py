"""The precision of a classifier's term, whose mean stays as it is."""

import numpy as np

from tfsvi._utils.arguments import Array

_STEEPNESS = np.geomspace(1, 1e4, 41)  # of the loss, beside that at the mean
_SLIGHT = 0.1  # a variance of a logit that hardly moves a probability


def matched_precision(
    gram: Array, prior_precisions: Array, design: Array, trained_variance: float
) -> Array:
    """With which the typical row of `design` is no less sure than training left it.

    Where a classifier is sure, its loss is flat at the mean, and far steeper on average over the
    posterior. So the curvature, in `gram`, gives the covariance's shape, but too large a size.
    """
    roots = np.sqrt(prior_precisions)
    strengths, axes = np.linalg.eigh(gram / np.outer(roots, roots))
    shares = np.mean((design / roots @ axes) ** 2, axis=0)
    variances = shares @ (1 / (1 + np.outer(np.maximum(strengths, 0), _STEEPNESS)))
    # Half, since fresh rows get more of it than these.
    is_wide = variances[:-1] > max(trained_variance / 2, _SLIGHT)
    return _STEEPNESS[is_wide.sum()] * gram + np.diag(prior_precisions)
