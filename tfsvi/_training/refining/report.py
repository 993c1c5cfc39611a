"""What `refine` chose, and what that costs."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from tfsvi._prediction.mean_pass import MeanPass
from tfsvi._refinement.refinement import Refinement
from tfsvi._training.refining.leave_one_out import Choice


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """What `BayesianModel.refine` returns. It prints as a table.

    Attributes:
        rows: How many it read.
        rank: The most features that an output's refinement may have.
        weights: The features that are changes of the network's weights.
        inducing_points: Those of the kernel term, or of a classifier's second opinion.
        network_share: Of the network's own outputs in the mean, averaged over the targets. It is 0
            where the kernel term alone predicts better, as it can on a small table, and between 0
            and 1 for a classifier that takes a second opinion.
        refined_layers: The layers whose mean-field noise the refinement replaces.
        sampled_layers: The other variational layers, which a predictor samples as before.
        noise_scale: For each target, the factor on the standard deviation of the trained noise.
        noise_range: The least and the most factor that a row adds to that. Both are 1 unless the
            rows clearly show that a constant noise varies.
        coverage: Of 90% intervals, on rows that were left out in turn. None for a classifier.
        may_hide_overfitting: Whether layers that the refinement leaves as trained may have seen
            all those rows. If they have overfitted, new rows are covered less often.
        size: About the bytes that it adds to a float32 export.
        multiplications: About how many it adds for each row.
    """

    rows: int
    rank: int
    weights: int
    inducing_points: int
    network_share: float
    refined_layers: tuple[str, ...]
    sampled_layers: tuple[str, ...]
    noise_scale: tuple[float, ...]
    noise_range: tuple[float, float]
    coverage: float | None
    may_hide_overfitting: bool
    size: int
    multiplications: int

    def __repr__(self) -> str:
        lines = {
            "rank": f"{self.weights} weights and {self.inducing_points} inducing points, of at "
            f"most {self.rank} in all",
            "network": self.network_share < 1
            and f"gives {self.network_share:.0%} of the mean, and a Gaussian process the rest",
            "refined layers": ", ".join(self.refined_layers) or "none",
            "sampled layers": ", ".join(self.sampled_layers),
            "noise": ", ".join(f"{each:.2g}" for each in self.noise_scale[:8])
            + " times the trained one" * bool(self.noise_scale),
            "noise by row": self.noise_range != (1, 1)
            and "from {:.2g} to {:.2g} times that".format(*self.noise_range),
            "90% intervals": self.coverage
            and f"cover {self.coverage:.0%} of rows left out in turn",
            "caution": self.may_hide_overfitting
            and "other layers may have seen those rows, so check the coverage on new ones",
            "adds": f"{self.size / 1e3:,.0f} kB and {self.multiplications:,} multiplications a row",
        }
        table = [f"  {name:<16}{text}" for name, text in lines.items() if text]
        return "\n".join([f"Refined on {self.rows:,} rows", *table])


def report_on(
    refinement: Refinement,
    mean_pass: MeanPass,
    rows: int,
    choices: Sequence[Choice],
    *,
    shows_overfitting: bool,
) -> Report:
    """`shows_overfitting` says that the choices' scores would reveal any."""
    largest = max(refinement.terms, key=lambda term: len(term.mean))
    points = len(largest.kernel.points) if largest.kernel else 0
    opinion, uses_network = refinement.opinion, [each.uses_network for each in choices] or [True]
    patterns = [each.noise_pattern for each in refinement.terms if each.noise_pattern]
    logs = np.concatenate([[0.0], *(x.least for x in patterns), *(x.most for x in patterns)])
    names = [layer.name for layer in mean_pass.structure.layers]
    return Report(
        rows,
        refinement.rank,
        weights=len(largest.mean) - points,
        inducing_points=len(opinion.kernel.points) if opinion else points,
        network_share=opinion.network_share if opinion else float(np.mean(uses_network)),
        refined_layers=tuple(name for at, name in enumerate(names) if at in refinement.held),
        sampled_layers=tuple(name for at, name in enumerate(names) if at not in refinement.held),
        noise_scale=() if refinement.noise is None else tuple(np.sqrt(refinement.noise).tolist()),
        noise_range=(math.exp(logs.min() / 2), math.exp(logs.max() / 2)),
        coverage=float(np.mean([each.coverage for each in choices])) if choices else None,
        may_hide_overfitting=not shows_overfitting and any(each.uses_network for each in choices),
        size=4 * refinement.values,
        multiplications=refinement.values,
    )
