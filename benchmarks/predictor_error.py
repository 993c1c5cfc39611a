"""The errors of 32 baked samples and of moments, on trained posteriors: `[DATA_DIR]` adds UCI sets.

The reference is 16,384 independent weight draws, made in NumPy.
"""

import sys

import numpy as np
import scipy.special
import tensorflow as tf
from posteriors import BUNDLED, score, split, trained, uci_tables

import tfsvi

SAMPLES, SEEDS, REFERENCE, ROWS = 32, 16, 16_384, 64
NETWORKS = {
    "diabetes": ["50 relu", "50 tanh"],
    "concrete": [
        "50 relu",
        "50 silu",
        "64-64 relu",
        "64-64 tanh",
        "64-64 silu",
        "64-64 gelu",
        "64-64 relu skips",
    ],
    "kin8nm": ["50 relu", "50 tanh", "64-64 relu", "64-64 elu", "256-256 relu"],
    "power-plant": [
        "50 relu",
        "32-32-32 relu",
        "32-32-32 tanh",
        "32-32-32 silu",
        "32-32-32 relu skips",
    ],
    "breast cancer": ["50 relu"],
    "digits": ["128-128 relu"],
}


def independent_draws(model, x, skips):
    """Means or probabilities, `[REFERENCE, rows, outputs]`. Each row has weights of its own."""
    _, normalization, *layers = model.network.layers
    values, random = normalization(x).numpy()[None], np.random.default_rng(0)
    for layer in layers:
        mean, variance = layer.kernel_posterior.mean(), layer.kernel_posterior.variance()
        noise = random.standard_normal((REFERENCE, len(x), layer.units), "float32")
        branch = values @ mean.numpy() + np.sqrt(values**2 @ variance.numpy()) * noise
        branch = np.asarray(layer.activation(branch + layer.bias.numpy()))
        values = values + branch if skips and layer in layers[1:-1] else branch
    targets = model.likelihood.distribution(tf.constant(values))
    return np.asarray(targets.probs_parameter() if values.shape[-1] > 1 else targets.mean(), float)


def summary(draws):
    """The mean, and the epistemic standard deviation or the root of the mutual information."""
    mean = draws.mean(axis=0)
    if draws.shape[-1] == 1:
        return mean, draws.std(axis=0)[:, 0]
    return mean, np.sqrt(scipy.special.rel_entr(draws, mean).sum(axis=-1).mean(axis=0))


def predicted(model, x, **options):
    outputs = tfsvi.Predictor(model, samples=SAMPLES, **options).predict(x)
    if "mean" in outputs:
        return outputs["mean"], np.sqrt(outputs["epistemic_variance"][:, 0])
    return outputs["probabilities"], np.sqrt(outputs["mutual_information"])


def errors(summaries, reference):
    """For each summary and row, those of the mean and of the spread, in typical spreads."""
    means, spreads = map(np.stack, zip(*summaries, strict=True))
    mean, spread = reference
    return np.stack([np.linalg.norm(means - mean, axis=-1), np.abs(spreads - spread)]) / rms(spread)


def rms(values, axis=None):
    return np.sqrt(np.mean(np.square(values), axis=axis))


def compare(name, hidden, x, y):
    (x, y), (x_test, y_test) = split(x, y)
    widths, activation, *skips = hidden.split()
    model = trained(x, y, map(int, widths.split("-")), activation, skips=bool(skips))
    rows = x_test[:ROWS]
    draws = independent_draws(model, rows, bool(skips))
    reference = summary(draws)
    independent = errors(map(summary, np.split(draws, REFERENCE // SAMPLES)), reference)
    baked = errors([predicted(model, rows, seed=seed) for seed in range(SEEDS)], reference)
    moments = errors([predicted(model, rows, method="moments")], reference)
    independent, baked, moments = (rms(each, (1, 2)) for each in (independent, baked, moments))
    cells = [name, hidden, score(model.predict(x_test, verbose=0), y_test)]
    cells += [f"{mean:.1%} / {spread:.1%}" for mean, spread in (independent, baked, moments)]
    cells.append("{:.2f} / {:.2f}".format(*baked / independent))
    print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    tables = {name: load(return_X_y=True) for name, load in BUNDLED.items()}
    tables |= uci_tables(sys.argv[1]) if sys.argv[1:] else {}
    print("| Table | Hidden | Fit | 32 independent | 32 baked | Moments | Baked ÷ independent |")
    print("|---|---|---|---|---|---|---|")
    for name in filter(tables.__contains__, NETWORKS):
        for hidden in NETWORKS[name]:
            compare(name, hidden, *tables[name])
