"""How time and memory grow with ten times the rows, the samples or the weights. Linux.

Each size has a new process. Memory is the peak that the work adds, compilation included.
"""

import multiprocessing
import timeit

import keras
import numpy as np
from predict_memory import megabytes, reset_peak

import tfsvi

BASE = {"rows": 4096, "samples": 32, "weights": 100_000}
FEATURES, BATCH_SIZE, ROUNDS = 256, 128, 3


def measure(work, rows, samples, weights):
    """The best seconds and the added megabytes."""
    x = np.random.default_rng(0).standard_normal((rows, FEATURES), "float32")
    before = reset_peak()
    layers = [tfsvi.layers.DenseFlipout(weights // FEATURES, "tanh"), tfsvi.layers.DenseFlipout(1)]
    likelihood = tfsvi.likelihoods.Gaussian(1.0, standardize=False)
    network = keras.Sequential([keras.Input((FEATURES,)), *layers])
    model = tfsvi.BayesianModel(network, likelihood, alpha=1.0, refine=False)
    model.compile("adam")
    predictor = tfsvi.Predictor(model, samples=samples) if work == "predict" else None

    def run():
        return predictor.predict(x) if predictor else model.fit(x, x[:, 0], BATCH_SIZE, verbose=0)

    return min(timeit.repeat(run, number=1, repeat=1 + ROUNDS)), megabytes("VmHWM") - before


def in_a_new_process(work, sizes):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return np.array(pool.apply(measure, (work,), sizes))


if __name__ == "__main__":
    print("| Work | Ten times the | Seconds | Growth | MB | Growth |\n|---|---|---|---|---|---|")
    for work, names in [("fit", ["rows", "weights"]), ("predict", BASE)]:
        small = in_a_new_process(work, BASE)
        for name in names:
            large = in_a_new_process(work, BASE | {name: 10 * BASE[name]})
            time, memory = large / small
            print(
                f"| `{work}` | {name} | {small[0]:.2f} to {large[0]:.2f} | {time:.1f}x "
                f"| {small[1]:,.0f} to {large[1]:,.0f} | {memory:.1f}x |",
                flush=True,
            )
