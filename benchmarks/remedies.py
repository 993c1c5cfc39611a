"""What mends a collapse: a 128-128 Flipout network on 200 rows, under each remedy.

DATA_DIR is as for `uci.py`. The scores are on the other rows of each set.
"""

import argparse
import warnings
from pathlib import Path

import keras
import numpy as np
from uci import table

import tfsvi
from tfsvi.layers import DenseFlipout
from tfsvi.priors import FanIn, Normal
from tfsvi.schedules import RisingAlpha, adam

SETS, ROWS, STEPS = ("boston", "concrete"), 200, 10_000
REMEDIES = {
    "The defaults": {},
    "A learned prior": {"prior": Normal(scale=None)},
    "`FanIn()`": {"prior": FanIn()},
    "A rising alpha": {"alpha": RisingAlpha(STEPS)},
    "`alpha=0.1`": {"alpha": 0.1},
    "Only the last layer Bayesian": {"hidden": keras.layers.Dense},
    "One layer of 50, `adam` and a rising alpha": {
        "widths": [50],
        "alpha": RisingAlpha(STEPS),
        "prior": FanIn(),
        "has_schedule": True,
    },
    '`alpha="auto"`': {"alpha": "auto"},
    "That, with only the last layer Bayesian": {"alpha": "auto", "hidden": keras.layers.Dense},
    "The same, stopped early": {"alpha": "auto", "hidden": keras.layers.Dense, "stops": True},
}


def scores(
    x, y, *, widths=(128, 128), hidden=None, prior=None, alpha=1.0, has_schedule=False, stops=False
):
    """Before and after `refine`."""
    keras.utils.set_random_seed(0)
    order = np.random.default_rng(0).permutation(len(x))
    x, y = ((x - x[order[:ROWS]].mean(axis=0)) / x[order[:ROWS]].std(axis=0))[order], y[order]
    layers = [hidden(n, "relu") if hidden else DenseFlipout(n, "relu", prior=prior) for n in widths]
    network = keras.Sequential([keras.Input(x.shape[1:]), *layers, DenseFlipout(1, prior=prior)])
    model = tfsvi.BayesianModel(network, tfsvi.likelihoods.Gaussian(), alpha=alpha)
    model.compile(adam(STEPS) if has_schedule else "adam")
    options = {"steps_per_epoch": STEPS}
    if stops:
        stopper = keras.callbacks.EarlyStopping(patience=20, restore_best_weights=True)
        options = {"epochs": 2000, "validation_split": 0.2, "callbacks": [stopper]}
    with warnings.catch_warnings(action="ignore"):
        model.fit(x[:ROWS], y[:ROWS], verbose=0, **options)
    yield tfsvi.metrics.evaluate(model, x[ROWS:], y[ROWS:])
    model.refine(x[:ROWS], y[:ROWS], verbose=0)
    yield tfsvi.metrics.evaluate(model, x[ROWS:], y[ROWS:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", metavar="DATA_DIR", type=Path)
    data = parser.parse_args().data
    print(f"| Remedy | {' | '.join(f'{name} | refined' for name in SETS)} |")
    print("|---" * (1 + 2 * len(SETS)) + "|")
    for remedy, options in REMEDIES.items():
        cells = [
            f"{each['rmse']:.1f} / {each['log_likelihood']:.2f} / {100 * each['coverage']:.0f}"
            for name in SETS
            for each in scores(*table(data, name), **options)
        ]
        print(f"| {remedy} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
