"""A plain Keras network, or MC dropout, stopped early on a fifth of the rows.

The loop is compiled here, since Keras' `fit` would spend most of its time between short epochs.
"""

import keras
import numpy as np
import scipy.special
import scipy.stats
import tensorflow as tf

PATIENCE, LEAST_PATIENCE = 30, 750  # epochs; steps, since on few rows an epoch is short
SAMPLES = 32  # passes of dropout


def scores_after(budgets, network, batch_size, x, y, x_test, y_test):
    """For each number of steps, the test scores of the best weights up to then."""
    cut = len(x) * 4 // 5
    steps, random = max(cut // batch_size, 4), np.random.default_rng(0)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    loss = keras.losses.MeanSquaredError() if y.ndim == 2 else loss
    optimizer = keras.optimizers.Adam()
    optimizer.build(network.trainable_weights)

    @tf.function(jit_compile=x.ndim == 2)
    def epoch(batches, targets, x_validation, y_validation):
        for index in tf.range(steps):
            with tf.GradientTape() as tape:
                value = loss(targets[index], network(batches[index], training=True))
            optimizer.apply(tape.gradient(value, network.trainable_weights))
        return loss(y_validation, network(x_validation))

    best, weights, waited, done = np.inf, None, 0, 0
    for budget in budgets:
        while done < budget and waited < max(PATIENCE, LEAST_PATIENCE / steps):
            rows = np.resize(random.permutation(cut), (steps, batch_size))
            value = float(epoch(x[rows], y[rows], x[cut:], y[cut:]))
            done, waited = done + steps, waited + 1
            if value < best:
                best, weights, waited = value, network.get_weights(), 0
        latest = network.get_weights()
        network.set_weights(weights)
        yield _scores(network, x[cut:], y[cut:], x_test, y_test)
        network.set_weights(latest)


def _scores(network, x_validation, y_validation, x, y):
    """A regression's noise is the one that suits the validation rows best."""
    has_dropout = any(isinstance(layer, keras.layers.Dropout) for layer in network.layers)
    forward = tf.function(lambda x: network(x, training=True))

    def draws(x):
        return np.float64([forward(x) for _ in range(SAMPLES if has_dropout else 1)])

    if y.ndim == 1:
        probabilities = scipy.special.softmax(draws(x), axis=-1).mean(axis=0)
        return {
            "error": np.mean(probabilities.argmax(axis=1) != y),
            "log_likelihood": np.log(probabilities[np.arange(len(y)), y]).mean(),
        }

    def log_likelihood(draws, y, noise):
        return scipy.stats.norm.logpdf(y, draws.mean(0), np.hypot(draws.std(0), noise)).mean()

    known, found = draws(x_validation), draws(x)
    noise = max(np.geomspace(1e-3, 3, 200), key=lambda s: log_likelihood(known, y_validation, s))
    return {
        "error": np.sqrt(np.mean((found.mean(axis=0) - y) ** 2)),
        "log_likelihood": log_likelihood(found, y, noise),
    }
