"""The programs that `benchmarks.fast` times in processes of their own.

Imports are local, because importing is timed too, and because NumPyro and Bayesian-Torch run in an
environment that has no TensorFlow.
"""

import contextlib
import functools
import itertools
import json
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

ROWS, EPOCHS, SAMPLES = 1000, 100, 32  # of a whole script
RATE = 1e-3  # Adam's default in Keras


class Program(NamedTuple):
    label: str
    function: Callable
    options: dict


class Work(NamedTuple):
    widths: tuple[int, ...]
    batch: int
    steps: int  # of an epoch


def stock_model(widths, rows, layer="DenseFlipout", **compiling):
    """TFP's layers in tf_keras, with the KL divided by the rows, compiled with Adam."""
    import tensorflow_probability as tfp
    import tf_keras

    def scaled_kl(posterior, prior, _):
        return tfp.distributions.kl_divergence(posterior, prior) / rows

    dense = functools.partial(getattr(tfp.layers, layer), kernel_divergence_fn=scaled_kl)
    hidden = [dense(units, "relu") for units in widths[1:-1]]
    model = tf_keras.Sequential([tf_keras.Input(widths[:1]), *hidden, dense(widths[-1])])
    cross_entropy = tf_keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile("adam", "mse" if widths[-1] == 1 else cross_entropy, **compiling)
    return model


# A whole script trains 8-50-1, predicts and exports. It calls `lap` at the end of each stage.


def tfsvi_script(lap, x, y, path, jit_compile="auto", **options):
    import keras

    import tfsvi

    lap("Import")
    stack = [tfsvi.layers.DenseFlipout(50, "relu"), tfsvi.layers.DenseFlipout(1)]
    network = keras.Sequential([keras.Input((8,)), *stack])
    model = tfsvi.BayesianModel(network, tfsvi.likelihoods.Gaussian(), **options)
    model.compile("adam", jit_compile=jit_compile)
    _train(lap, model, x, y)
    predictor = tfsvi.Predictor(model, samples=SAMPLES)
    predictor.predict(x[:100])
    lap("Prediction")
    tfsvi.export.tflite(predictor, path, sample_inputs=x)


def stock_script(lap, x, y, path, **compiling):
    import tensorflow as tf
    import tensorflow_probability  # noqa: F401 (so that it counts as importing)
    import tf_keras  # noqa: F401

    lap("Import")
    model = stock_model((8, 50, 1), ROWS, **compiling)
    _train(lap, model, x, y)
    tf.nn.moments(tf.stack([model(x[:100]) for _ in range(SAMPLES)]), axes=0)
    lap("Prediction")
    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    converter.target_spec.supported_ops = [
        tf.lite.OpsSet.TFLITE_BUILTINS,
        tf.lite.OpsSet.SELECT_TF_OPS,
    ]
    path.write_bytes(converter.convert())  # of one random draw, so there is nothing to check


def keras_script(lap, x, y, path, **compiling):
    import keras
    from ai_edge_litert.interpreter import Interpreter

    lap("Import")
    model = keras.Sequential(
        [keras.Input((8,), name="x"), keras.layers.Dense(50, "relu"), keras.layers.Dense(1)]
    )
    model.compile("adam", "mse", **compiling)
    _train(lap, model, x, y)
    expected = model.predict(x[:100], verbose=0)
    lap("Prediction")
    model.export(str(path), format="litert", verbose=False)
    run = Interpreter(str(path)).get_signature_runner()
    (found,) = run(**dict.fromkeys(run.get_input_details(), x[:100])).values()
    np.testing.assert_allclose(found, expected, atol=1e-4)


def _train(lap, model, x, y):
    lap("Build")
    model.fit(x, y, verbose=0)
    lap("First epoch")
    model.fit(x, y, epochs=EPOCHS - 1, verbose=0)
    lap("Other epochs")


_BLOCKS, _XLA = {"steps_per_execution": 32}, {"jit_compile": True}
_PLAIN_ELBO = {"alpha": 1.0, "refine": False}
SCRIPTS = {
    "stock": Program("Stock TFP", stock_script, {}),
    "stock32": Program("Stock TFP, 32 steps a call", stock_script, _BLOCKS),
    "default": Program("tfsvi, every default", tfsvi_script, {}),
    "elbo": Program("tfsvi, `alpha=1.0, refine=False`", tfsvi_script, _PLAIN_ELBO),
    "xla": Program("The same, `jit_compile=True`", tfsvi_script, _PLAIN_ELBO | _XLA),
    "keras": Program("Plain Keras", keras_script, {}),
    "keras32": Program("Plain Keras, 32 steps a call", keras_script, _BLOCKS),
}


def run_script(name):
    """Prints the CPU seconds of each stage as JSON."""
    seconds, script = {}, SCRIPTS[name]

    def lap(stage):
        seconds[stage] = time.process_time() - sum(seconds.values())

    x = np.random.default_rng(0).standard_normal((ROWS, 8), "float32")
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        script.function(lap, x, np.sin(x[:, :1]), Path(folder, "model.tflite"), **script.options)
    lap("Export")
    print(json.dumps(seconds))


# A trainer takes the widths, the batch size and the rows, and gives a function that runs an epoch.


def tfsvi_epoch(widths, batch, x, y, layer="DenseFlipout", streamed=False):
    import tensorflow as tf

    from benchmarks.common import models

    model = models.dense(widths, layer=layer, **_XLA, **_PLAIN_ELBO)
    if streamed:
        batches = tf.data.Dataset.from_tensor_slices((x, y)).batch(batch).cache()
        return lambda: model.fit(batches, verbose=0, num_examples=len(x))
    return lambda: model.fit(x, y, batch, verbose=0)


def stock_epoch(widths, batch, x, y, **compiling):
    model = stock_model(widths, len(x), **compiling)
    return lambda: model.fit(x, y, batch, verbose=0)


def numpyro_epoch(widths, batch, x, y):
    import jax
    import numpyro
    from numpyro import distributions as dist
    from numpyro.infer import SVI, TraceMeanField_ELBO, autoguide, init_to_value

    shapes = {f"kernel{index}": shape for index, shape in enumerate(itertools.pairwise(widths))}

    def model(values, targets):
        for index, (name, shape) in enumerate(shapes.items()):
            kernel = numpyro.sample(name, dist.Normal().expand(shape).to_event(2))
            bias = numpyro.param(f"bias{index}", np.zeros(shape[1], "float32"))
            values = (jax.nn.relu(values) if index else values) @ kernel + bias
        with numpyro.handlers.scale(scale=len(x) / batch):
            family = dist.Normal(values) if widths[-1] == 1 else dist.Categorical(logits=values)
            numpyro.sample("y", family, obs=targets)

    random = np.random.default_rng(0)
    start = {name: random.normal(0, shape[0] ** -0.5, shape) for name, shape in shapes.items()}
    guide = autoguide.AutoNormal(model, init_loc_fn=init_to_value(values=start), init_scale=0.02)
    svi = SVI(model, guide, numpyro.optim.Adam(RATE), TraceMeanField_ELBO())
    state = svi.init(jax.random.key(0), x[:batch], y[:batch])
    scan = jax.jit(functools.partial(jax.lax.scan, lambda state, rows: svi.update(state, *rows)))

    def epoch():
        nonlocal state
        order = random.permutation(len(x)).reshape(-1, batch)
        state, _ = jax.block_until_ready(scan(state, (x[order], y[order])))

    return epoch


def torch_epoch(widths, batch, x, y, layer):
    import torch
    from bayesian_torch import layers

    network = torch.nn.ModuleList(getattr(layers, layer)(*s) for s in itertools.pairwise(widths))
    optimizer = torch.optim.Adam(network.parameters(), RATE, fused=True)
    loss_of = torch.nn.MSELoss() if widths[-1] == 1 else torch.nn.CrossEntropyLoss()
    x, y = torch.tensor(x), torch.tensor(y if widths[-1] == 1 else y.astype("int64"))

    def epoch():
        for rows in torch.randperm(len(x)).split(batch):
            values, kl = x[rows], 0
            for index, each in enumerate(network):
                values, term = each(values.relu() if index else values)
                kl += term
            optimizer.zero_grad()
            (loss_of(values, y[rows]) + kl / len(x)).backward()
            optimizer.step()

    return epoch


WORK = {"small": Work((8, 50, 1), 32, 1000), "large": Work((784, 400, 400, 10), 128, 32)}
TRAINERS = {
    "stock": Program("Stock TFP Flipout", stock_epoch, {}),
    "stock32": Program("Stock TFP Flipout, 32 steps a call", stock_epoch, _BLOCKS),
    "stock_xla": Program("Stock TFP Flipout, 32 steps a call, XLA", stock_epoch, _BLOCKS | _XLA),
    "flipout": Program("tfsvi Flipout", tfsvi_epoch, {}),
    "streamed": Program("tfsvi Flipout, from tf.data", tfsvi_epoch, {"streamed": True}),
    "weights": Program(
        "tfsvi reparameterization", tfsvi_epoch, {"layer": "DenseReparameterization"}
    ),
    "local": Program(
        "tfsvi local reparameterization", tfsvi_epoch, {"layer": "DenseLocalReparameterization"}
    ),
    "numpyro": Program("NumPyro SVI under lax.scan", numpyro_epoch, {}),
    "torch_flipout": Program("Bayesian-Torch Flipout", torch_epoch, {"layer": "LinearFlipout"}),
    "torch_weights": Program(
        "Bayesian-Torch reparameterization", torch_epoch, {"layer": "LinearReparameterization"}
    ),
}
NEED_THE_PEERS_PYTHON = {"numpyro", "torch_flipout", "torch_weights"}


def run_trainer(name, work):
    """Trains an epoch for each line that it reads, and prints the seconds and its peak MB."""
    trainer, (widths, batch, steps) = TRAINERS[name], WORK[work]
    x = np.random.default_rng(0).standard_normal((batch * steps, widths[0]), "float32")
    y = np.sin(x[:, :1]) if widths[-1] == 1 else np.int32(x[:, : widths[-1]].argmax(axis=1))
    epoch = trainer.function(widths, batch, x, y, **trainer.options)
    while sys.stdin.readline():
        start = time.perf_counter()
        epoch()
        seconds = time.perf_counter() - start
        print(seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000, flush=True)


if __name__ == "__main__":
    {"script": run_script, "trainer": run_trainer}[sys.argv[1]](*sys.argv[2:])
