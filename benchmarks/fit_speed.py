"""Time a step of `fit`, in µs, on an 8-50-1 Flipout network at batch 32, beside stock TFP's `fit`.

Then time the training of a `BayesianRegressor` on 1,000 rows, beside 2,000 of those stock steps.
"""

import statistics
import time
import timeit

import keras
import numpy as np
import tensorflow_probability as tfp
import tf_keras

import tfsvi

BATCH_SIZE, ROUNDS = 32, 5


def stock_model(rows, steps_per_execution=1):
    def scaled_kl(posterior, prior, _):
        return tfp.distributions.kl_divergence(posterior, prior) / rows

    model = tf_keras.Sequential(
        [
            tf_keras.Input((8,)),
            tfp.layers.DenseFlipout(50, activation="relu", kernel_divergence_fn=scaled_kl),
            tfp.layers.DenseFlipout(1, kernel_divergence_fn=scaled_kl),
        ]
    )
    model.compile("adam", "mse", steps_per_execution=steps_per_execution)
    return model


def tfsvi_model(jit_compile):
    layers = [tfsvi.layers.DenseFlipout(50, activation="relu"), tfsvi.layers.DenseFlipout(1)]
    network = keras.Sequential([keras.Input((8,)), *layers])
    model = tfsvi.BayesianModel(network, tfsvi.likelihoods.Gaussian(), alpha=1.0, refine=False)
    model.compile("adam", jit_compile=jit_compile)
    return model


def seconds(model, x, y, epochs):
    start = time.perf_counter()
    model.fit(x, y, batch_size=BATCH_SIZE, epochs=epochs, verbose=0)
    return time.perf_counter() - start


def table(rows):
    random = np.random.default_rng(0)
    x = random.normal(size=(rows, 8)).astype("float32")
    return x, np.sin(x[:, :1]) + random.normal(scale=0.1, size=(rows, 1)).astype("float32")


def compare(rows, epochs):
    x, y = table(rows)
    models = stock_model(rows), stock_model(rows, 32), tfsvi_model("auto"), tfsvi_model(True)
    for model in models:  # the default compiles each shape once it has run for long enough
        seconds(model, x, y, -(-48_000 * BATCH_SIZE // rows) if model is models[2] else 1)
    rounds = [[seconds(model, x, y, epochs) for model in models] for _ in range(ROUNDS)]
    steps = epochs * -(-rows // BATCH_SIZE)
    times = [1e6 * statistics.median(each) / steps for each in zip(*rounds, strict=True)]
    print(f"| {rows:,} |", *(f"{x:,.0f} |" for x in times), f"{min(times[:2]) / times[2]:.1f}x |")


def compare_estimator():
    x, y = table(2_000 * BATCH_SIZE)  # one long epoch, which is stock TFP's quickest
    stock = stock_model(len(x), 32)

    def fit():
        tfsvi.sklearn.BayesianRegressor(refine=False).fit(x[:1000], y[:1000])

    rounds = [(seconds(stock, x, y, 1), timeit.timeit(fit, number=1)) for _ in range(1 + ROUNDS)]
    theirs, ours = map(statistics.median, zip(*rounds[1:], strict=True))
    print("\n| 2,000 stock steps, s | Default fit, s | Ratio | First default fit, s |")
    print("|---|---|---|---|")
    print(f"| {theirs:.2f} | {ours:.2f} | {ours / theirs:.2f} | {rounds[0][1]:.1f} |")


if __name__ == "__main__":
    print("| Rows | Stock TFP | With 32 steps a call | tfsvi | With `jit_compile=True` | Ratio |")
    print("|---|---|---|---|---|---|")
    compare(rows=1_000, epochs=60)
    compare(rows=32_000, epochs=2)
    compare_estimator()
