"""A plain network, MC dropout and Bayesian conversions on Fashion-MNIST, on one core.

`--validation` scores the validation rows, on which choices are made, instead of the test rows.
"""

import sys
import tempfile
from pathlib import Path

import keras
import numpy as np
import scipy.stats
import tensorflow as tf
import tensorflow_probability as tfp
from fashion_data import splits
from keras import layers
from sklearn.metrics import roc_auc_score
from tflite_latency import microseconds

import tfsvi

SAMPLES, BATCH, EPOCHS, MORE_EPOCHS, DROPOUT = 32, 128, 15, 5, 0.2
# What `bayesianize` is given, and the learning rate.
CONVERSIONS = {
    "Last layer (the defaults)": ({}, 0.001),
    "All layers": ({"layers": "all"}, 0.001),
    "All layers, at 10x the rate": ({"layers": "all"}, 0.01),
}


def fit(model, x, y, rate, epochs, **options):
    schedule = keras.optimizers.schedules.CosineDecay(rate, epochs * -(-len(x) // BATCH))
    model.compile(keras.optimizers.Adam(schedule), steps_per_execution=32, **options)
    model.fit(x, y, BATCH, epochs, verbose=0)
    return model


def plain_network():
    return keras.Sequential(
        [
            keras.Input((28, 28, 1)),
            layers.Conv2D(16, 5, 2, activation="relu"),
            layers.Conv2D(32, 3, 2, activation="relu"),
            layers.Flatten(),
            layers.Dense(64, "relu"),
            layers.Dropout(DROPOUT),
            layers.Dense(8, "softmax"),
        ]
    )


def baseline(network, images, *, dropout):
    """Outputs and TFLite file. MC dropout gets the predictor's advantages: its masks are
    constants, and the layers before them run once."""
    *trunk, _, head = network.layers
    masks = np.float32(np.random.default_rng(0).random((SAMPLES, 1, 64)) > DROPOUT) / (1 - DROPOUT)

    def predict(x):
        for layer in trunk:
            x = layer(x)
        if not dropout:
            return {"probabilities": head(x)}
        each = head(x * masks)
        mean = tf.reduce_mean(each, axis=0)
        divergence = each * (tf.math.log(each + 1e-30) - tf.math.log(mean + 1e-30))
        return {
            "probabilities": mean,
            "mutual_information": tf.reduce_sum(divergence, (0, 2)) / SAMPLES,
        }

    return {k: v.numpy() for k, v in predict(images).items()}, plain_file(
        network, predict, (28, 28, 1)
    )


def plain_file(network, predict, shape):
    state = [(each, tf.constant(each.numpy())) for each in network.variables]

    @tf.function(input_signature=[tf.TensorSpec((1, *shape))], autograph=False)
    def frozen(x):
        with keras.StatelessScope(state):
            return predict(x)

    function = frozen.get_concrete_function()
    return tf.lite.TFLiteConverter.from_concrete_functions([function], frozen).convert()


def exported(predictor, images, **options):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.tflite")
        tfsvi.export.tflite(predictor, path, batch_size=1, sample_inputs=images, **options)
        return path.read_bytes()


def scores(outputs, labels):
    """The rows beyond the labels are of the held-out classes."""
    p = outputs["probabilities"].astype(float)
    known, is_unknown = np.log(p[: len(labels)] + 1e-30), np.arange(len(p)) >= len(labels)
    gap = tfp.stats.expected_calibration_error(15, np.float32(known), np.int32(labels))
    cells = [
        f"{100 * np.mean(known.argmax(axis=1) == labels):.2f}%",
        f"{known[np.arange(len(labels)), labels].mean():.4f}",
        f"{100 * gap:.2f}%",
    ]
    doubts = scipy.stats.entropy(p, axis=1), outputs.get("mutual_information")
    return cells + ["" if d is None else f"{roc_auc_score(is_unknown, d):.3f}" for d in doubts]


def errors_against_weight_draws(model, images, seeds=4):
    """Of 32 samples against 2,048 independent draws, with only the convolutions uncertain."""
    for layer in model.network.layers:
        if isinstance(layer, tfsvi.layers.DenseLocalReparameterization):
            layer.set_kernel_posterior(layer.kernel_posterior.mean(), 1e-9)

    def summary(draws):
        mean = draws.mean(axis=0)
        return mean, scipy.stats.entropy(draws + 1e-30, mean + 1e-30, axis=-1).mean(axis=0)

    draws = np.concatenate([model.draws(images, 64, seed) for seed in range(32)]).astype(float)
    mean, information = summary(draws)
    found = {"Independent draws": [summary(each) for each in np.split(draws, 64)[:seeds]]}
    for method in ("weights", "local"):
        predictors = [
            tfsvi.Predictor(model, samples=SAMPLES, seed=s, method=method) for s in range(seeds)
        ]
        outputs = [each.predict(images) for each in predictors]
        found[f"`{method}`"] = [(o["probabilities"], o["mutual_information"]) for o in outputs]
    print("\n| Samples | Error of the probabilities | Error of the mutual information | Its sum |")
    print("|---|---|---|---|")
    for name, results in found.items():
        means, informations = map(np.stack, zip(*results, strict=True))
        distance = np.abs(means - mean).sum(axis=-1).mean() / 2
        error = np.abs(informations - information).mean() / information.mean()
        ratio = informations.mean() / information.mean()
        print(f"| {name} | {distance:.4f} | {error:.1%} | {ratio:.2f}x |", flush=True)


def main():
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    keras.utils.set_random_seed(0)
    (x, y, _), validation, test = splits()
    known, labels, unknown = validation if "--validation" in sys.argv else test
    images, files, cells = np.concatenate([known, unknown]), {}, {}

    def report(name, outputs, content):
        files[name], cells[name] = content, scores(outputs, labels)

    loss = "sparse_categorical_crossentropy"
    plain = fit(plain_network(), x, y, 0.003, EPOCHS, loss=loss)
    report("Plain", *baseline(plain, images, dropout=False))
    report("MC dropout", *baseline(plain, images, dropout=True))
    longer = plain_network()
    longer.set_weights(plain.get_weights())
    fit(longer, x, y, 0.001, MORE_EPOCHS, loss=loss)
    report("Plain, trained as long", *baseline(longer, images, dropout=False))

    models = {}
    for name, (options, rate) in CONVERSIONS.items():
        network = tfsvi.bayesianize(plain, **options, verbose=False)
        likelihood = tfsvi.likelihoods.Categorical()
        models[name] = tfsvi.BayesianModel(network, likelihood, alpha=1.0, refine=False)
        predictor = tfsvi.Predictor(fit(models[name], x, y, rate, MORE_EPOCHS), samples=SAMPLES)
        report(name, predictor.predict(images), exported(predictor, x[:16]))

    copies = tfsvi.Predictor(models["All layers"], samples=SAMPLES, method="weights")
    report("All layers, `weights`", copies.predict(images), exported(copies, x[:16]))
    header = "Model | Accuracy | Log-likelihood | ECE | AUROC, entropy | AUROC, information"
    print(f"| {header} | kB | µs |\n{'|---' * 8}|")
    for name, time in microseconds(files, images[:1]).items():
        row = [name, *cells[name], f"{len(files[name]) / 1e3:,.0f}", f"{time:,.0f}"]
        print(f"| {' | '.join(row)} |", flush=True)
    errors_against_weight_draws(models["All layers"], images[::100])


if __name__ == "__main__":
    main()
