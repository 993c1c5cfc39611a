"""`Predictor` beside 32 passes of stock TFP in one `tf.function`, on a 64-256-256-1 network."""

import statistics
import timeit

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp
import tf_keras

import tfsvi

SAMPLES, ROUNDS = 32, 9


def seconds(function, x):
    calls, total = timeit.Timer(lambda: function(x)).autorange()  # at least 0.2 s of calls
    return total / calls


if __name__ == "__main__":
    hidden = [tfp.layers.DenseFlipout(256, activation="relu") for _ in range(2)]
    network = tf_keras.Sequential([tf_keras.Input((64,)), *hidden, tfp.layers.DenseFlipout(1)])

    @tf.function
    def stock(x):
        return tf.nn.moments(tf.stack([network(x) for _ in range(SAMPLES)]), axes=0)

    noise = tfsvi.likelihoods.Gaussian(1.0, standardize=False)
    model = tfsvi.BayesianModel(tfsvi.from_tfp(network), noise)
    local = tfsvi.Predictor(model, samples=SAMPLES)
    functions = stock, local, tfsvi.Predictor(model, method="moments")
    print("| Rows | Stock TFP, ms | Predictor, ms | Speed | By moments, ms | Speed |")
    print("|---|---|---|---|---|---|")
    for rows in (1, 256):
        x = tf.constant(np.random.default_rng(0).standard_normal((rows, 64), "float32"))
        rounds = [[seconds(function, x) for function in functions] for _ in range(ROUNDS)]
        base, *ours = (1000 * statistics.median(each) for each in zip(*rounds, strict=True))
        print(f"| {rows} | {base:.1f} |", *(f"{ms:.2f} | {base / ms:.1f}x |" for ms in ours))
