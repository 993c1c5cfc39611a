"""The size of a 32-sample TFLite file of a 64-256-256-1 network, beside its plain weights."""

import tempfile
from pathlib import Path

import keras
import numpy as np

import tfsvi


def network(dense):
    return keras.Sequential([keras.Input((64,)), dense(256, "relu"), dense(256, "relu"), dense(1)])


if __name__ == "__main__":
    plain = 4 * network(keras.layers.Dense).count_params()
    model = tfsvi.BayesianModel(network(tfsvi.layers.DenseFlipout), tfsvi.likelihoods.Gaussian())
    # Trained, so that no two tensors are equal and the converter has nothing to merge.
    x = np.random.default_rng(0).normal(size=(1024, 64))
    model.compile("adam", jit_compile=False)
    model.fit(x, x[:, 0], verbose=0)
    rows = [f"| Plain float32 weights | {plain / 1000:,.0f} | 1.00x |"]
    for method in ("local", "moments", "weights"):
        with tempfile.TemporaryDirectory() as folder:
            predictor = tfsvi.Predictor(model, samples=32, method=method)
            size = tfsvi.export.tflite(predictor, Path(folder, "model.tflite")).size
        rows.append(f'| `method="{method}"` | {size / 1000:,.0f} | {size / plain:.2f}x |')
    print("| File | kB | Ratio |", "|---|---|---|", *rows, sep="\n")
