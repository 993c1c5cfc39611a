"""The guided sampler's error with each of its parts left out, on the UCI sets in `DATA_DIR`."""

import contextlib
import sys
from unittest import mock

from posteriors import split, trained, uci_tables
from predictor_error import ROWS, SEEDS, errors, independent_draws, predicted, rms, summary

from tfsvi._prediction.guided import paths
from tfsvi._prediction.guided.method import GuidedSamples

NETWORKS = [
    ("concrete", [64, 64], "relu"),
    ("concrete", [64, 64], "tanh"),
    ("kin8nm", [64, 64], "relu"),
    ("power-plant", [32, 32, 32], "relu"),
]
VARIANTS = {
    "Whole": contextlib.nullcontext(),
    "No control variate": mock.patch.object(
        paths.Paths, "_linear_variances", return_value=[0.0, 0.0]
    ),
    "No corrected squares": mock.patch.object(paths, "_with_average", lambda squares, _: squares),
    "Unguided": mock.patch.object(GuidedSamples, "suits", return_value=False),
}


def compare(x, y, widths, activation):
    (x, y), (x_test, _) = split(x, y)
    model, rows = trained(x, y, widths, activation), x_test[:ROWS]
    reference = summary(independent_draws(model, rows, skips=False))
    for variant in VARIANTS.values():
        with variant:
            summaries = [predicted(model, rows, seed=seed) for seed in range(SEEDS)]
        yield "{:.1%} / {:.1%}".format(*rms(errors(summaries, reference), (1, 2)))


if __name__ == "__main__":
    tables = uci_tables(sys.argv[1])
    print(f"| Table | Hidden | {' | '.join(VARIANTS)} |\n{'|---' * (2 + len(VARIANTS))}|")
    for name, widths, activation in NETWORKS:
        hidden = f"{'-'.join(map(str, widths))} {activation}"
        cells = [name, hidden, *compare(*tables[name], widths, activation)]
        print(f"| {' | '.join(cells)} |", flush=True)
