"""Learns from one batch of rows after another, and keeps none of them."""

import keras
import numpy as np

import tfsvi

STEPS = 1500
random = np.random.default_rng(0)
weights = random.normal(size=(12, 1))


def rows(count, sensors=slice(None)):
    """Only some of the twelve sensors are on."""
    x = np.zeros((count, 12))
    x[:, sensors] = random.normal(size=x[:, sensors].shape)
    return x, x @ weights + random.normal(scale=0.3, size=(count, 1))


batches = [rows(100, slice(first, first + 4)) for first in (0, 4, 8)]
x_test, y_test = rows(1000)
errors = {}
for remembers in (False, True):
    keras.utils.set_random_seed(0)
    network = keras.Sequential([keras.Input((12,)), tfsvi.layers.DenseLocalReparameterization(1)])
    likelihood = tfsvi.likelihoods.Gaussian(0.3, standardize=False)
    # Bayes' rule, with every row trained on. A refinement would know only the last batch.
    model = tfsvi.BayesianModel(network, likelihood, alpha=1.0, refine=False)
    model.compile(keras.optimizers.Adam(0.01), jit_compile=False)
    for x, y in batches:
        model.fit(x, y, batch_size=100, steps_per_epoch=STEPS, verbose=0)
        if remembers:
            model.adopt_posterior_as_prior()
    errors[remembers] = tfsvi.metrics.evaluate(model, x_test, y_test)["rmse"]

print(f"RMSE when each fit starts from the first prior: {errors[False]:.2f}")
print(f"When it starts from the last posterior: {errors[True]:.2f}, where the noise is 0.30")
