"""What `refine` chose, and what that costs."""

import dataclasses
import math

import numpy as np

from tfsvi._refinement.correction import RegressionCorrection, StackedCorrection
from tfsvi._refinement.refinement import Refinement


@dataclasses.dataclass(frozen=True, repr=False)
class RefinementReport:
    """What `BayesianModel.refine` returns. It prints as a table.

    Attributes:
        rows: How many it was given.
        rank: The most features that a head's Gaussian process has.
        judges: How many rows that training never saw have weighed the network against the process.
        network_share: Of the network's own outputs in the mean, averaged over the targets.
        sampled_layers: The variational layers, which a predictor samples as before.
        noise_scale: For each target, the factor on the standard deviation of the trained noise.
        noise_range: The least and the most factor that a row adds to that.
        coverage: Of 90% intervals, on the rows that were left out. None without a regression.
        may_hide_overfitting: Whether the network had seen all of those. If it has overfitted, new
            rows are covered less often.
        size: About the bytes that it adds to a float32 export.
        multiplications: About how many it adds for each row.
    """

    rows: int
    rank: int
    judges: int
    network_share: float
    sampled_layers: tuple[str, ...]
    noise_scale: tuple[float, ...]
    noise_range: tuple[float, float]
    coverage: float | None
    may_hide_overfitting: bool
    size: int
    multiplications: int

    def __repr__(self) -> str:
        lines = {
            "judged by": f"{self.judges:,} rows that training never saw"
            if self.judges
            else "rows that the network has seen, so check the coverage on new ones",
            "network": f"has a share of {self.network_share:.0%}, beside a Gaussian process of "
            f"rank {self.rank}",
            "noise": self.noise_scale
            and ", ".join(f"{x:.2g}" for x in self.noise_scale[:8]) + " times the trained one",
            "noise by row": self.noise_range != (1, 1)
            and "from {:.2g} to {:.2g} times that".format(*self.noise_range),
            "90% intervals": self.coverage and f"cover {self.coverage:.0%} of those rows",
            "adds": f"{self.size / 1e3:,.0f} kB and {self.multiplications:,} multiplications a row",
        }
        table = [f"  {name:<16}{text}" for name, text in lines.items() if text]
        return "\n".join([f"Refined on {self.rows:,} rows", *table])


def report_on(
    refinement: Refinement, layers: list[str], rows: int, coverages: list[float], judges: int
) -> RefinementReport:
    regressions = [x for x in refinement.corrections if isinstance(x, RegressionCorrection)]
    patterns = [each.noise_pattern.bounds.ravel() for each in regressions if each.noise_pattern]
    logs = np.concatenate([[0.0], *patterns])
    noises = [x for own in refinement.noise_factors.values() for x in own.tolist()]
    shares = [
        x.network_share.mean() if isinstance(x, StackedCorrection) else 0
        for x in refinement.corrections
    ]
    return RefinementReport(
        rows,
        refinement.rank,
        int(judges),
        network_share=float(np.mean(shares)),
        sampled_layers=tuple(layers),
        noise_scale=tuple(x**0.5 for x in noises),
        noise_range=(math.exp(logs.min() / 2), math.exp(logs.max() / 2)),
        coverage=float(np.mean(coverages)) if coverages else None,
        may_hide_overfitting=not judges,
        size=4 * refinement.values,
        multiplications=refinement.values,
    )
