"""Whole processes, from `python` to a prediction and a checked TFLite file.

Each script trains 8-50-1 for 100 epochs on 1,000 rows. Its times are CPU seconds, the best of a
few runs.
"""

import collections
import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROWS, EPOCHS, SAMPLES, ROUNDS = 1000, 100, 32, 3
PARTS = ["Import", "Build", "First epoch", "Other epochs", "Prediction", "Export"]
PLAIN_ELBO = {"alpha": 1.0, "refine": False}


def ours(lap, x, y, path, jit_compile="auto", **options):
    import keras

    import tfsvi

    lap("Import")
    stack = [tfsvi.layers.DenseFlipout(50, "relu"), tfsvi.layers.DenseFlipout(1)]
    network = keras.Sequential([keras.Input((8,)), *stack])
    model = tfsvi.BayesianModel(network, tfsvi.likelihoods.Gaussian(), **options)
    model.compile("adam", jit_compile=jit_compile)
    train(lap, model, x, y)
    predictor = tfsvi.Predictor(model, samples=SAMPLES)
    predictor.predict(x[:100])
    lap("Prediction")
    tfsvi.export.tflite(predictor, path, sample_inputs=x)


def stock(lap, x, y, path, **options):
    import tensorflow as tf
    import tensorflow_probability as tfp
    import tf_keras

    lap("Import")

    def dense(*args):
        return tfp.layers.DenseFlipout(
            *args, kernel_divergence_fn=lambda q, p, _: tfp.distributions.kl_divergence(q, p) / ROWS
        )

    model = tf_keras.Sequential([tf_keras.Input((8,)), dense(50, "relu"), dense(1)])
    model.compile("adam", "mse", **options)
    train(lap, model, x, y)
    tf.nn.moments(tf.stack([model(x[:100]) for _ in range(SAMPLES)]), axes=0)
    lap("Prediction")
    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    converter.target_spec.supported_ops = [
        tf.lite.OpsSet.TFLITE_BUILTINS,
        tf.lite.OpsSet.SELECT_TF_OPS,
    ]
    path.write_bytes(converter.convert())  # of one random draw, so there is nothing to check


def plain(lap, x, y, path, **options):
    import keras
    import numpy as np
    from ai_edge_litert.interpreter import Interpreter

    lap("Import")
    model = keras.Sequential(
        [keras.Input((8,), name="x"), keras.layers.Dense(50, "relu"), keras.layers.Dense(1)]
    )
    model.compile("adam", "mse", **options)
    train(lap, model, x, y)
    expected = model.predict(x[:100], verbose=0)
    lap("Prediction")
    model.export(str(path), format="litert", verbose=False)
    run = Interpreter(str(path)).get_signature_runner()
    (found,) = run(**dict.fromkeys(run.get_input_details(), x[:100])).values()
    np.testing.assert_allclose(found, expected, atol=1e-4)


def train(lap, model, x, y):
    lap("Build")
    model.fit(x, y, verbose=0)
    lap("First epoch")
    model.fit(x, y, epochs=EPOCHS - 1, verbose=0)
    lap("Other epochs")


SCRIPTS = {
    "tfsvi, every default": (ours, {}),
    "tfsvi, `alpha=1.0, refine=False`": (ours, PLAIN_ELBO),
    "The same, `jit_compile=True`": (ours, {**PLAIN_ELBO, "jit_compile": True}),
    "Stock TFP": (stock, {}),
    "Stock TFP, 32 steps a call": (stock, {"steps_per_execution": 32}),
    "Plain Keras": (plain, {}),
    "Plain Keras, 32 steps a call": (plain, {"steps_per_execution": 32}),
}


def run_script(name):
    import numpy as np

    seconds = {}

    def lap(part):
        seconds[part] = time.process_time() - sum(seconds.values())

    x = np.random.default_rng(0).standard_normal((ROWS, 8), "float32")
    script, options = SCRIPTS[name]
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        script(lap, x, np.sin(x[:, :1]), Path(folder, "model.tflite"), **options)
    lap("Export")
    print(json.dumps(seconds))


def main():
    runs = collections.defaultdict(list)
    for _ in range(ROUNDS):
        for name in SCRIPTS:
            command = [sys.executable, __file__, name]
            printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
            runs[name].append(json.loads(printed.splitlines()[-1]))
    print(f"| Seconds | {' | '.join(PARTS[:-1])} | In all | Export |\n{'|---' * 8}|")
    for name, found in runs.items():
        *parts, export = (min(each[part] for each in found) for part in PARTS)
        print(f"| {name} |", *(f"{each:.2f} |" for each in (*parts, sum(parts), export)))


if __name__ == "__main__":
    run_script(sys.argv[1]) if sys.argv[1:] else main()
