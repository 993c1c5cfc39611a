"""Two predictors' scores, paired by row."""

from typing import Any

import numpy as np
import scipy.stats

from tfsvi._data.groups import read_groups, require_one_each
from tfsvi._diagnostics.assessment import Assessment, CensoredAssessment
from tfsvi._diagnostics.pseudovalues import mean_and_error
from tfsvi._diagnostics.scores import Comparison
from tfsvi._heads import RegressionHead
from tfsvi._utils.arguments import Array


def comparison_of(a: Assessment, b: Assessment, groups: Any) -> Comparison:
    if type(a) is not type(b) or not np.array_equal(a.is_known, b.is_known):
        raise ValueError(
            f"`a` and `b` must predict the same targets, but they read `y` differently, with the "
            f"likelihoods {type(a.head.likelihood).__name__} and "
            f"{type(b.head.likelihood).__name__}. Pass two regressions, or two classifiers."
        )
    everything = np.arange(a.batch.size)
    groups = everything if groups is None else read_groups(groups)
    require_one_each(groups, a.batch.size)
    unlike = () if a.level == b.level else ("coverage", "width", "set_size")
    is_alike = isinstance(a, CensoredAssessment) or (_has_mass(a) == _has_mass(b)).all()
    judge, sign = ("log_likelihood", 1) if is_alike else ("crps", -1)

    paired, leads = [], np.zeros(a.batch.size)
    for output, is_known in enumerate(a.is_known.T):
        ours, theirs = (each.scores(each.rows(output)) for each in (a, b))
        gaps = {x: ours[x] - theirs[x] for x in ours if x in theirs and x not in unlike}
        paired.append({name: mean_and_error(x, groups[is_known]) for name, x in gaps.items()})
        leads[is_known] += sign * gaps[judge]

    counts = a.is_known.any(axis=1)
    lead, error = mean_and_error(leads[counts], groups[counts])
    t = np.inf if np.isinf(lead) else abs(lead) / (error or 1e-300)
    p_value = 2 * scipy.stats.t.sf(t, len(np.unique(groups[counts])) - 1)
    outputs = [a.estimates(everything), b.estimates(everything), paired]
    comparison = Comparison(outputs, judge, lead, p_value)
    if not is_alike:
        comparison.verdict += " Ignore log_likelihood: it sets probabilities against densities."
    return comparison


def _has_mass(assessment: Assessment) -> Array:
    """For each target, whether its likelihood is a probability, and not a density."""
    head, (y,) = assessment.head, assessment.batch.targets
    if not isinstance(head, RegressionHead) or head.support.is_discrete:
        return assessment.is_known
    return assessment.is_known & np.isin(y, head.support.point_masses)
