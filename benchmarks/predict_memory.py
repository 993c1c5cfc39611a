"""The memory that `predict` adds on an 8-50-1 network, as the rows and the samples grow. Linux."""

import multiprocessing
import re
import time
from pathlib import Path

import keras
import numpy as np

import tfsvi

UNITS = 50


def megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


def reset_peak():
    """The megabytes in use now."""
    Path("/proc/self/clear_refs").write_text("5")
    return megabytes("VmRSS")


def measure(rows, samples):
    layers = [tfsvi.layers.DenseFlipout(UNITS, "tanh"), tfsvi.layers.DenseFlipout(1)]
    likelihood = tfsvi.likelihoods.Gaussian(1.0, standardize=False)
    model = tfsvi.BayesianModel(keras.Sequential([keras.Input((8,)), *layers]), likelihood)
    predictor = tfsvi.Predictor(model, samples=samples)
    x = np.random.default_rng(0).standard_normal((rows, 8), "float32")
    predictor.predict(x[:1])
    before, start = reset_peak(), time.perf_counter()
    outputs = predictor.predict(x)
    seconds, added = time.perf_counter() - start, megabytes("VmHWM") - before
    returned = sum(each.nbytes for each in outputs.values()) / 1e6
    all_at_once = 4 * rows * samples * UNITS / 1e6
    return (
        f"| {rows:,} | {samples} | {added:,.0f} | {returned:,.0f} | {all_at_once:,.0f} "
        f"| {seconds:.1f} |"
    )


if __name__ == "__main__":
    cases = [(100_000, 32), (1_000_000, 32), (1_000_000, 320)]
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        lines = pool.starmap(measure, cases, chunksize=1)
    print(
        "| Rows | Samples | Peak added, MB | Of which outputs | One hidden tensor, unchunked | s |",
        "|---|---|---|---|---|---|",
        *lines,
        sep="\n",
    )
