"""A small network on a curve with a gap, beside its exact posterior by Hamiltonian Monte Carlo."""

import keras
import numpy as np
import scipy.stats
import tensorflow as tf
import tensorflow_probability as tfp

import tfsvi

UNITS, NOISE, CHAINS, STEPS, LEAPFROGS = 20, 0.1, 8, 2000, 200
PLACES = {
    "data": np.r_[np.linspace(-1.9, -0.8, 20), np.linspace(0.8, 1.9, 20)],
    "gap": np.linspace(-0.6, 0.6, 40),
    "outside": np.r_[np.linspace(-3, -2.1, 20), np.linspace(2.1, 3, 20)],
}


def curve(x):
    return np.sin(2 * x)


def network(weights, x):
    """`[..., rows]`, from `[..., 3 * UNITS + 1]`."""
    kernel, bias, last, offset = tf.split(weights[..., None, :], [UNITS] * 3 + [1], axis=-1)
    return tf.reduce_sum(tf.tanh(x[:, None] * kernel + bias) * last, axis=-1) + offset[..., 0]


def hamiltonian(x, y, grid):
    """Every weight and bias has a standard normal prior."""

    def log_posterior(weights):
        errors = (network(weights, x) - y) / NOISE
        return -(tf.reduce_sum(weights**2, -1) + tf.reduce_sum(errors**2, -1)) / 2

    kernel = tfp.mcmc.HamiltonianMonteCarlo(log_posterior, 0.002, LEAPFROGS)
    kernel = tfp.mcmc.DualAveragingStepSizeAdaptation(kernel, STEPS // 2)
    start = tf.random.stateless_normal((CHAINS, 3 * UNITS + 1), (0, 0))
    options = {"kernel": kernel, "num_burnin_steps": STEPS, "trace_fn": None, "seed": (0, 1)}
    chains = tf.function(lambda: tfp.mcmc.sample_chain(STEPS, start, **options), jit_compile=True)
    draws = network(chains()[::4], grid)
    print(f"The function's largest R-hat: {np.max(tfp.mcmc.potential_scale_reduction(draws)):.3f}")
    return np.mean(draws, axis=(0, 1)), np.std(draws, axis=(0, 1))


def variational(x, y, grid):
    """The moments after training, and then after refining."""
    dense = tfsvi.layers.DenseFlipout(UNITS, "tanh"), tfsvi.layers.DenseFlipout(1)
    likelihood = tfsvi.likelihoods.Gaussian(NOISE, standardize=False)
    layers = keras.Sequential([keras.Input((1,)), *dense])
    model = tfsvi.BayesianModel(layers, likelihood, alpha=1.0, refine=False)  # HMC's own posterior
    model.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.02, 10_000)))
    for step in (
        lambda: model.fit(x, y, steps_per_epoch=10_000, verbose=0),
        lambda: model.refine(x, y),
    ):
        step()
        outputs = tfsvi.Predictor(model, samples=1024).predict(grid)
        yield outputs["mean"][:, 0], np.sqrt(outputs["epistemic_variance"][:, 0])


def main():
    keras.utils.set_random_seed(0)
    random, grid = np.random.default_rng(0), np.float32(np.concatenate([*PLACES.values()]))
    x = np.float32(random.uniform(0.7, 2, 60) * np.resize([-1, 1], 60))
    y = np.float32(curve(x) + random.normal(scale=NOISE, size=60))
    exact = hamiltonian(x, y, grid)
    found = {
        "HMC": exact,
        **dict(zip(["Trained", "Refined"], variational(x, y, grid), strict=True)),
    }
    print(f"\n| Posterior | {' | '.join(PLACES)} |\n{'|---' * 4}|")
    for name, (mean, stddev) in found.items():
        density = scipy.stats.norm.logpdf(curve(grid), mean, stddev)
        columns = stddev / exact[1], np.abs(mean - exact[0]) / exact[1], density
        by_place = np.reshape(columns, (3, len(PLACES), -1)).mean(axis=-1).T
        print(
            f"| {name} | {' | '.join('{:.2f}x / {:.1f} / {:.2f}'.format(*x) for x in by_place)} |"
        )


if __name__ == "__main__":
    main()
