"""Makes TFLite files of tfsvi's predictors and of plain networks, and times them in LiteRT."""

import functools
import tempfile
import timeit
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

import tfsvi
from benchmarks.common import data, harness, models
from benchmarks.common.models import SAMPLES

DENSE_NETWORKS = ("8-50-1", "64-256-256-1", "784-400-400-10")
ROUNDS, SECONDS_A_TURN = 100, 0.003


def exported(model, rows, quantize=None, **options):
    """The bytes of a model's file, for one row at a time. `options` are the predictor's."""
    predictor = tfsvi.Predictor(model, samples=SAMPLES, **options)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.tflite")
        tfsvi.export.tflite(predictor, path, quantize=quantize, batch_size=1, sample_inputs=rows)
        return path.read_bytes()


def converted(network, predict=None, specs=None):
    """What TensorFlow's converter makes of `predict`, a function that uses `network`'s weights."""
    state = [(each, tf.constant(each.numpy())) for each in network.variables]
    specs = specs or [tf.TensorSpec((1, *network.input_shape[1:]))]

    @tf.function(input_signature=specs, autograph=False)
    def frozen(*inputs):
        with keras.StatelessScope(state):
            return (predict or network)(*inputs)

    function = frozen.get_concrete_function()
    return tf.lite.TFLiteConverter.from_concrete_functions([function], frozen).convert()


def at_the_means(model):
    """The file of a dense model as a plain network, with its posterior's means as the kernels."""
    layers = [
        (layer.kernel_posterior.mean().numpy(), layer.bias.numpy(), layer.activation)
        for layer in model.network.layers
        if hasattr(layer, "kernel_posterior")
    ]

    def predict(x):
        for kernel, bias, activation in layers:
            x = activation(tf.matmul(x, kernel) + bias)
        return x

    return converted(model.network, predict)


def by_method(network):
    """The files of one of `DENSE_NETWORKS` by name, a row to run them on, and how well it fits."""
    (x, y), test = data.split(*_table_for(network))
    hidden = [int(units) for units in network.split("-")[1:-1]]
    # With alpha = 1, so few rows would leave the wide networks at their prior.
    model, narrow = (
        models.on_table(x, y, hidden, steps=3000, alpha=alpha, normalize=False)
        for alpha in (0.3, 0.1)
    )
    files = {
        "Plain network": at_the_means(model),
        "`weights`": exported(model, x, method="weights"),
    }
    for method in ("local", "moments"):
        for quantize in (None, "float16", "int8"):
            name = f"`{method}`, {quantize or 'float32'}"
            files[name] = exported(model, x, quantize, method=method)
        files[f"`{method}`, int8, alpha 0.1"] = exported(narrow, x, "int8", method=method)
    return files, test[0][:1], models.goodness_of_fit(model, *test)


def _table_for(network):
    if network == "8-50-1":
        x, y = data.table("diabetes")
        return x[:, :8] / x[:, :8].std(axis=0), y
    pixels, digits = data.table("digits")
    x = pixels / 16
    if network == "64-256-256-1":
        return x - x.mean(axis=0), np.float64(digits)
    x = tf.image.resize(x.reshape(-1, 8, 8, 1), (28, 28)).numpy().reshape(-1, 784)
    return x - x.mean(axis=0), digits


def microseconds(files, row=None, **named):
    """Each file's time for `row` or zeros, and `named` inputs, as the best of many short turns."""

    def turn(timer):
        calls = max(1, int(SECONDS_A_TURN / timer.timeit(1)))  # which also warms the cache
        return 1e6 * timer.timeit(calls) / calls

    turns = {}
    for name, content in files.items():
        interpreter = Interpreter(model_content=content, num_threads=1)
        interpreter.allocate_tensors()
        for each in interpreter.get_input_details():
            own = each["name"].removeprefix("serving_default_").removesuffix(":0")
            usual = np.zeros(each["shape"], each["dtype"]) if row is None else row
            interpreter.set_tensor(each["index"], named.get(own, usual))
        turns[name] = functools.partial(turn, timeit.Timer(interpreter.invoke))
    return harness.in_turns(turns, ROUNDS, min)


def answers(content, x):
    """A file's outputs by name, from one call for each row."""
    run = Interpreter(model_content=content, num_threads=1).get_signature_runner()
    (name,) = run.get_input_details()
    rows = [run(**{name: row[None]}) for row in x]
    return {key: np.concatenate([each[key] for each in rows]) for key in rows[0]}
