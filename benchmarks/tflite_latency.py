"""Time one row on one thread in LiteRT, beside the plain network and the usual ways to sample."""

import tempfile
import timeit
from pathlib import Path

import numpy as np
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from posteriors import score, split, trained
from sklearn import datasets

import tfsvi

SAMPLES, ROUNDS, SECONDS_A_TURN = 32, 100, 0.003


def tables():
    """The hidden widths, the rows and the targets of each network."""
    patients, progress = datasets.load_diabetes(return_X_y=True)
    pixels, digit = datasets.load_digits(return_X_y=True)
    pixels = pixels / 16
    enlarged = tf.image.resize(pixels.reshape(-1, 8, 8, 1), (28, 28)).numpy().reshape(-1, 784)
    return {
        "8-50-1": ((50,), patients[:, :8] / patients[:, :8].std(axis=0), progress),
        "64-256-256-1": ((256, 256), pixels - pixels.mean(axis=0), digit.astype(float)),
        "784-400-400-10": ((400, 400), enlarged - enlarged.mean(axis=0), digit),
    }


def baseline(model, *, draws):
    """The posterior's means as a plain network, or `draws` kernels from random ops."""
    _, *layers = model.network.layers
    posteriors = [layer.kernel_posterior for layer in layers]
    constants = [
        (q.mean().numpy(), q.stddev().numpy(), layer.bias.numpy(), layer.activation)
        for q, layer in zip(posteriors, layers, strict=True)
    ]

    @tf.function(input_signature=[tf.TensorSpec((1, *model.network.input_shape[1:]))])
    def network(x):
        for mean, stddev, bias, activation in constants:
            kernel = mean + stddev * tf.random.normal((draws, *mean.shape)) if draws else mean
            x = activation(tf.matmul(x, kernel) + bias)
        return tf.nn.moments(x, axes=[0]) if draws else x

    function = network.get_concrete_function()
    return tf.lite.TFLiteConverter.from_concrete_functions([function], network).convert()


def exported(model, x, method, quantize=None):
    predictor = tfsvi.Predictor(model, samples=SAMPLES, method=method)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.tflite")
        tfsvi.export.tflite(predictor, path, quantize=quantize, batch_size=1, sample_inputs=x)
        return path.read_bytes()


def microseconds(files, row):
    """The best of many short turns, taken in rotation so that all files meet the same machine."""
    timers = {}
    for name, content in files.items():
        interpreter = Interpreter(model_content=content, num_threads=1)
        interpreter.allocate_tensors()
        interpreter.set_tensor(interpreter.get_input_details()[0]["index"], row)
        timers[name] = timeit.Timer(interpreter.invoke)
    best = dict.fromkeys(files, np.inf)
    for _ in range(ROUNDS):
        for name, timer in timers.items():
            calls = max(1, int(SECONDS_A_TURN / timer.timeit(1)))  # which also warms the cache
            best[name] = min(best[name], 1e6 * timer.timeit(calls) / calls)
    return best


def compare(name, hidden, x, y):
    (x, y), (x_test, y_test) = split(x, y)
    # With alpha = 1, so few rows would leave the wide networks at their prior.
    model, narrow = (
        trained(x, y, hidden, steps=3000, alpha=a, normalize=False) for a in (0.3, 0.1)
    )
    files = {
        "Plain network": baseline(model, draws=0),
        "Random ops": baseline(model, draws=SAMPLES),
        "Baked copies (`weights`)": exported(model, x, "weights"),
    }
    for method in ("local", "moments"):
        files[f"`{method}`, float32"] = exported(model, x, method)
        files[f"`{method}`, float16"] = exported(model, x, method, "float16")
        files[f"`{method}`, int8"] = exported(model, x, method, "int8")
        files[f"`{method}`, int8, alpha 0.1"] = exported(narrow, x, method, "int8")
    times = microseconds(files, x_test[:1])
    plain, random_ops, copies, *_ = times.values()
    lines = [
        f"\n{name}, {score(model.predict(x_test, verbose=0), y_test)}\n",
        "| File | kB | µs | Plain passes | Speed against copies | Against random ops |",
        "|---|---|---|---|---|---|",
    ]
    return lines + [
        f"| {file} | {len(files[file]) / 1000:,.0f} | {value:,.1f} | {value / plain:,.1f} "
        f"| {copies / value:,.2f}x | {random_ops / value:,.0f}x |"
        for file, value in times.items()
    ]


if __name__ == "__main__":
    for name, table in tables().items():
        print(*compare(name, *table), sep="\n", flush=True)
