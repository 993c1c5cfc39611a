"""The baseline of `uci.py`: stock `DenseFlipout` layers with their default priors, and KL / N.

It has ReLUs and learns one normal noise. It gets standardised data, and tfsvi's batch size, number
of steps and cosine decay.
"""

import functools
import math

import numpy as np
import scipy.special
import scipy.stats
import tensorflow as tf
import tensorflow_probability as tfp
import tf_keras
from sklearn.preprocessing import StandardScaler

from tfsvi._tables.recipe import batch_size_and_steps


@functools.lru_cache(maxsize=1)
def trainer(rows, features, units):
    """One compiled loop for all the splits of a set. Each starts from the same weights."""
    batch, steps = batch_size_and_steps(rows)
    tf_keras.utils.set_random_seed(0)
    layers = [tfp.layers.DenseFlipout(units, activation="relu"), tfp.layers.DenseFlipout(1)]
    network = tf_keras.Sequential([tf_keras.Input((features,)), *layers])
    log_noise = tf.Variable(math.log(0.5))
    variables = [*network.trainable_variables, log_noise]
    optimizer = tf_keras.optimizers.Adam(tf_keras.optimizers.schedules.CosineDecay(0.01, steps))
    optimizer.build(variables)
    start = [(each, each.numpy()) for each in (*variables, *optimizer.variables)]

    @tf.function(jit_compile=True)
    def loop(x, y, batches):
        for chosen in batches:
            with tf.GradientTape() as tape:
                noise = tfp.distributions.Normal(network(tf.gather(x, chosen)), tf.exp(log_noise))
                loss = sum(network.losses) / rows
                loss -= tf.reduce_mean(noise.log_prob(tf.gather(y, chosen)))
            optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))

    def train(x, y, random):
        for variable, value in start:
            variable.assign(value)
        order = np.concatenate([random.permutation(rows) for _ in range(steps * batch // rows + 1)])
        loop(x, y, order[: steps * batch].reshape(steps, batch))
        return network, math.exp(log_noise.numpy())

    return train


def scores(units, seed, train, test, samples):
    (x, y), (x_test, y_test) = train, test
    scaler, random = StandardScaler().fit(x), np.random.default_rng(seed)
    x, x_test = (scaler.transform(each).astype("float32") for each in (x, x_test))
    targets = ((y - y.mean()) / y.std()).astype("float32")[:, None]
    network, noise = trainer(*x.shape, units)(x, targets, random)
    draw = tf.function(network)
    means = y.mean() + y.std() * np.array([draw(x_test)[:, 0] for _ in range(samples)], float)
    each = scipy.stats.norm(means, y.std() * noise)
    return {
        "log_likelihood": scipy.special.logsumexp(each.logpdf(y_test), 0, b=1 / samples).mean(),
        "rmse": np.sqrt(np.mean((means.mean(axis=0) - y_test) ** 2)),
        "coverage": np.mean(np.abs(each.cdf(y_test).mean(axis=0) - 0.5) <= 0.45),
    }
