"""`Predictor` beside 32 passes of stock TFP in one `tf.function`, on a 64-256-256-1 network.

Then `model.predict` beside a kept predictor, and the first answer of a variational GRU.
"""

import statistics
import timeit

import keras
import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp
import tf_keras

import tfsvi

SAMPLES, ROUNDS = 32, 9
NOISE = {"stddev": 1.0, "standardize": False}


def seconds(function, x):
    calls, total = timeit.Timer(lambda: function(x)).autorange()  # at least 0.2 s of calls
    return total / calls


def milliseconds(functions, x):
    for function in functions:
        function(x)
    rounds = [[seconds(function, x) for function in functions] for _ in range(ROUNDS)]
    return [1000 * statistics.median(each) for each in zip(*rounds, strict=True)]


def stock_network(dense):
    hidden = [dense(256, activation="relu") for _ in range(2)]
    return tf_keras.Sequential([tf_keras.Input((64,)), *hidden, dense(1)])


def passes(network, **options):
    def moments(x):
        return tf.nn.moments(tf.stack([network(x) for _ in range(SAMPLES)]), axes=0)

    return tf.function(moments, **options)


def model_of(network):
    return tfsvi.BayesianModel(network, tfsvi.likelihoods.Gaussian(**NOISE))


def beside_stock(network):
    model = model_of(tfsvi.from_tfp(network))
    functions = {
        "Stock `DenseFlipout`": passes(stock_network(tfp.layers.DenseFlipout)),
        "Stock `DenseReparameterization`": passes(network),
        "The same under XLA": passes(network, jit_compile=True),
        "`Predictor`": tfsvi.Predictor(model, samples=SAMPLES),
        "By moments": tfsvi.Predictor(model, method="moments"),
    }
    rows = (np.random.default_rng(0).standard_normal((n, 64), "float32") for n in (1, 256))
    columns = [milliseconds(functions.values(), tf.constant(x)) for x in rows]
    print("| | 1 row, ms | Speed | 256 rows, ms | Speed |\n|---|---|---|---|---|")
    for index, name in enumerate(functions):
        print(f"| {name} |", *(f"{x[index]:.2f} | {min(x[:3]) / x[index]:.1f}x |" for x in columns))


def repeated(network):
    def second_and_later(make):
        seconds, x = [], np.ones((1, 64), "float32")
        for _ in range(5):
            predict = make(model_of(tfsvi.from_tfp(network)))
            seconds.append(timeit.repeat(lambda: predict(x, verbose=0), number=1, repeat=100))  # noqa: B023
        return 1000 * np.median(np.array(seconds)[:, 1]), 1000 * np.median(seconds)

    print("\n| One row, ms | The second call | Later ones |\n|---|---|---|")
    print("| `model.predict` | {:.2f} | {:.2f} |".format(*second_and_later(lambda x: x.predict)))
    kept = second_and_later(lambda x: tfsvi.Predictor(x).predict)
    print("| A kept predictor's `predict` | {:.2f} | {:.2f} |".format(*kept))


def first_answers():
    stack = [tfsvi.layers.Variational(keras.layers.GRU(3)), tfsvi.layers.DenseFlipout(1)]
    model = model_of(keras.Sequential([keras.Input((8, 2)), *stack]))
    print("\n| Samples | A variational GRU's first answer, s |\n|---|---|")
    for samples in (64, 128, 2048):
        predictor = tfsvi.Predictor(model, samples=samples)
        took = timeit.timeit(lambda: predictor(np.ones((1, 8, 2))), number=1)  # noqa: B023
        print(f"| {samples:,} | {took:.1f} |")


if __name__ == "__main__":
    stock = stock_network(tfp.layers.DenseReparameterization)
    beside_stock(stock)
    repeated(stock)
    first_answers()
