"""The other methods that tfsvi's answers are compared with. None of them uses tfsvi."""

import functools
import math

import keras
import numpy as np
import scipy.linalg
import scipy.optimize
import scipy.special
import scipy.stats
import tensorflow as tf
import tensorflow_probability as tfp
import tf_keras
from scipy.spatial.distance import cdist
from sklearn.covariance import EmpiricalCovariance
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import StandardScaler, normalize

TUNING_ROWS = 1000
CHAINS, CHAIN_STEPS, LEAPFROGS = 8, 2000, 200
NEIGHBOURS = 10

# On the UCI sets, in the order of `data.UCI`. VI and DVI are from table 2 of Wu et al. (2019), and
# dropout is from the repository yaringal/DropoutUncertaintyExps.
PUBLISHED = {
    "log_likelihood": {
        "Sampled VI": [-2.46, -3.07, -1.03, 1.14, 5.94, -2.80, -2.87, -0.92, -0.68],
        "DVI": [-2.41, -3.06, -1.01, 1.13, 6.29, -2.80, -2.84, -0.90, -0.47],
        "MC dropout": [-2.40, -2.93, -1.21, 1.14, 4.45, -2.80, -2.87, -0.93, -1.25],
    },
    "rmse": {"MC dropout": [2.90, 4.82, 0.54, 0.08, 0.00, 4.01, 4.27, 0.62, 0.67]},
    "coverage": {},
}


class GaussianProcess:
    """Matérn 5/2 with a length for each input, tuned by marginal likelihood on up to 1,000 rows.

    It is scikit-learn's model, whose gradient takes ten times as long.
    """

    def __init__(self, x, y, noise=None, restarts=0):
        self.x_units = x.mean(0), np.where(x.std(0) > 1e-9, x.std(0), 1)
        self.y_units = y.mean(), y.std()
        self.x, y = (x - self.x_units[0]) / self.x_units[1], (y - y.mean()) / y.std()
        random = np.random.default_rng(0)
        rows = random.permutation(len(x))[:TUNING_ROWS]
        noises = (1e-6, 1) if noise is None else [(noise / self.y_units[1]) ** 2] * 2
        bounds = np.log([(1e-2, 1e3)] * x.shape[1] + [(1e-3, 1e3), noises])
        start = np.log([np.sqrt(x.shape[1])] * x.shape[1] + [1, 0.1])
        starts = [start, *(start + random.normal(size=(restarts, len(start))))]
        options = {"jac": True, "bounds": bounds, "options": {"maxiter": 50}}
        fits = [
            scipy.optimize.minimize(_process_loss, s, (self.x[rows], y[rows]), **options)
            for s in starts
        ]
        *self.lengths, self.signal, self.noise = np.exp(min(fits, key=lambda fit: fit.fun).x)
        covariance = self._kernel(self.x)
        covariance[np.diag_indices(len(x))] += self.noise + 1e-10 * self.signal
        self.factor = scipy.linalg.cholesky(covariance, lower=True, overwrite_a=True)
        self.weights = scipy.linalg.cho_solve((self.factor, True), y)

    def predict(self, x):
        """The mean, and the standard deviations of the function and of a new target."""
        cross = self._kernel((x - self.x_units[0]) / self.x_units[1])
        explained = scipy.linalg.solve_triangular(self.factor, cross.T, lower=True)
        variance = np.maximum(self.signal - np.sum(explained**2, axis=0), 1e-12)
        mean, scale = self.y_units
        stddevs = scale * np.sqrt([variance, variance + self.noise])
        return mean + scale * (cross @ self.weights), *stddevs

    def _kernel(self, x):
        r = np.sqrt(5) * cdist(x / self.lengths, self.x / self.lengths)
        return self.signal * (1 + r + r**2 / 3) * np.exp(-r)


def _process_loss(logs, x, y):
    """The negative log marginal likelihood, and its gradient."""
    *lengths, signal, noise = np.exp(logs)
    z = np.sqrt(5) * x / lengths
    r = cdist(z, z)
    decay = signal * np.exp(-r)
    kernel = (1 + r + r**2 / 3) * decay
    factor = scipy.linalg.cho_factor(kernel + (noise + 1e-10 * signal) * np.eye(len(y)))
    inverse = scipy.linalg.cho_solve(factor, np.eye(len(y)))
    weights = inverse @ y
    slope = (inverse - np.outer(weights, weights)) / 2
    pull = slope * (1 + r) * decay / 3
    by_length = 2 * (pull.sum(axis=0) @ z**2 - np.sum(z * (pull @ z), axis=0))
    value = y @ weights / 2 + np.log(np.diag(factor[0])).sum()
    return value, np.array([*by_length, np.sum(slope * kernel), noise * np.trace(slope)])


def hamiltonian(x, y, grid, units, noise):
    """Draws of a tanh network of one input on `grid`, `[draws, chains, rows]`, from its exact
    posterior. Every weight and bias has a standard normal prior."""

    def network(weights, x):
        kernel, bias, last, offset = tf.split(weights[..., None, :], [units] * 3 + [1], axis=-1)
        return tf.reduce_sum(tf.tanh(x[:, None] * kernel + bias) * last, axis=-1) + offset[..., 0]

    def log_posterior(weights):
        errors = (network(weights, x) - y) / noise
        return -(tf.reduce_sum(weights**2, -1) + tf.reduce_sum(errors**2, -1)) / 2

    kernel = tfp.mcmc.HamiltonianMonteCarlo(log_posterior, 0.002, LEAPFROGS)
    kernel = tfp.mcmc.DualAveragingStepSizeAdaptation(kernel, CHAIN_STEPS // 2)
    start = tf.random.stateless_normal((CHAINS, 3 * units + 1), (0, 0))

    @tf.function(jit_compile=True)
    def chains():
        options = {"num_burnin_steps": CHAIN_STEPS, "trace_fn": None, "seed": (0, 1)}
        return tfp.mcmc.sample_chain(CHAIN_STEPS, start, kernel=kernel, **options)

    return network(chains()[::4], grid).numpy()


def stock_tfp_scores(train, test, units, seed, samples):
    """Of `DenseFlipout` layers with their default priors, KL / N and one learned normal noise."""
    (x, y), (x_test, y_test) = train, test
    scaler, random = StandardScaler().fit(x), np.random.default_rng(seed)
    x, x_test = (np.float32(scaler.transform(each)) for each in (x, x_test))
    targets = np.float32((y - y.mean()) / y.std())[:, None]
    network, noise = _stock_trainer(*x.shape, units)(x, targets, random)
    draw = tf.function(network)
    means = y.mean() + y.std() * np.array([draw(x_test)[:, 0] for _ in range(samples)], float)
    each = scipy.stats.norm(means, y.std() * noise)
    return {
        "log_likelihood": scipy.special.logsumexp(each.logpdf(y_test), 0, b=1 / samples).mean(),
        "rmse": np.sqrt(np.mean((means.mean(axis=0) - y_test) ** 2)),
        "coverage": np.mean(np.abs(each.cdf(y_test).mean(axis=0) - 0.5) <= 0.45),
    }


@functools.lru_cache(maxsize=1)
def _stock_trainer(rows, features, units):
    """One compiled loop for all the splits of a set. Each starts from the same weights."""
    batch, steps = (64, 12_000) if rows <= 5000 else (128, 30_000)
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


def mc_dropout(network, samples):
    """A predictor for a classifier that ends in dropout and a dense layer.

    It has tfsvi's advantages: its masks are constants, and the layers before them run once.
    """
    *trunk, dropout, head = network.layers
    is_kept = np.random.default_rng(0).random((samples, 1, head.kernel.shape[0])) > dropout.rate
    masks = np.float32(is_kept) / (1 - dropout.rate)

    def predict(x):
        for layer in trunk:
            x = layer(x)
        return _mixture(head(x * masks))

    return predict


def _mixture(draws):
    """The outputs of a classifier, from `[draws, rows, classes]` of probabilities."""
    mean = tf.reduce_mean(draws, axis=0)
    divergences = draws * (tf.math.log(draws + 1e-30) - tf.math.log(mean + 1e-30))
    information = tf.reduce_sum(divergences, axis=(0, 2)) / draws.shape[0]
    return {"probabilities": mean, "mutual_information": information}


def novelty_scores(members, x, y, samples):
    """By name, functions that give images a score which is higher for strange ones.

    `members` are plain classifiers that were trained on `x` and `y`. The two distances are in the
    first one's last hidden layer.
    """

    def in_batches(function):
        return lambda x: np.concatenate([function(x[i : i + 500]) for i in range(0, len(x), 500)])

    def information(predict):
        return lambda x: predict(x)["mutual_information"]

    hidden, dropout = keras.Sequential(members[0].layers[:-2]), mc_dropout(members[0], samples)
    features = in_batches(hidden)(x)
    means = np.stack([features[y == label].mean(axis=0) for label in np.unique(y)])
    covariance = EmpiricalCovariance(assume_centered=True).fit(features - means[y])
    neighbours = NearestNeighbors(n_neighbors=NEIGHBOURS).fit(normalize(features))

    def mahalanobis(x):
        features = hidden(x).numpy()
        return np.min([covariance.mahalanobis(features - mean) for mean in means], axis=0)

    scores = {
        "Maximum softmax": lambda x: -np.max(members[0](x), axis=1),
        "MC dropout": information(dropout),
        "Ensemble of five": information(lambda x: _mixture(tf.stack([m(x) for m in members]))),
        "Mahalanobis": mahalanobis,
        "Nearest neighbours": lambda x: neighbours.kneighbors(normalize(hidden(x)))[0][:, -1],
    }
    return {name: in_batches(score) for name, score in scores.items()}
