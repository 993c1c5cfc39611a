"""One contender in a process of its own: `contenders.py NAME WORK`.

It trains for an epoch whenever it reads a line, and answers with the seconds and its peak memory.
Each function takes the widths, the batch size and the rows, and returns what runs one epoch.
Imports are local because the peers live in another environment.
"""

import functools
import itertools
import resource
import sys
import time

import numpy as np

# The widths, the batch size, and the steps of an epoch.
WORK = {"small": ((8, 50, 1), 32, 1000), "large": ((784, 400, 400, 10), 128, 32)}
RATE = 1e-3


def stack(keras, dense, widths):
    hidden = [dense(units, activation="relu") for units in widths[1:-1]]
    return keras.Sequential([keras.Input(widths[:1]), *hidden, dense(widths[-1])])


def ours(layer, widths, batch, x, y, *, streamed=False):
    import keras
    import tensorflow as tf

    import tfsvi

    likelihood = tfsvi.likelihoods.Gaussian if widths[-1] == 1 else tfsvi.likelihoods.Categorical
    network = stack(keras, getattr(tfsvi.layers, layer), widths)
    model = tfsvi.BayesianModel(network, likelihood(), alpha=1.0, refine=False)
    model.compile(keras.optimizers.Adam(RATE), jit_compile=True)
    if streamed:
        batches = tf.data.Dataset.from_tensor_slices((x, y)).batch(batch).cache()
        return lambda: model.fit(batches, verbose=0, num_examples=len(x))
    return lambda: model.fit(x, y, batch, verbose=0)


def plain(widths, batch, x, y):
    """No posterior, in tfsvi's loop: the floor."""
    import keras
    import tensorflow as tf

    from tfsvi._data.blocks import BlockSizer, blocks_by_index
    from tfsvi._training.compiled_loop import CompiledLoop

    network, optimizer = stack(keras, keras.layers.Dense, widths), keras.optimizers.Adam(RATE)
    optimizer.build(network.trainable_weights)
    loss_of = keras_loss(keras, widths)

    def step(rows, _):
        with tf.GradientTape() as tape:
            loss = loss_of(rows[1], network(rows[0]))
        optimizer.apply(tape.gradient(loss, network.trainable_weights))
        return {"loss": loss}

    specs = [tf.TensorSpec((None, *each.shape[1:]), each.dtype) for each in (x, y)]
    guarded = [*network.variables, *optimizer.variables]
    run, sizer = (
        CompiledLoop(step, dict, specs, guarded=guarded, eager=False, xla=True),
        BlockSizer(),
    )
    sizer.count = 256
    random = np.random.default_rng(0)
    return lambda: [
        run(b, 0) for b in blocks_by_index([x, y], random.permutation(len(x)), batch, sizer)
    ]


def keras_loss(keras, widths):
    if widths[-1] == 1:
        return keras.losses.MeanSquaredError()
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def stock(layer, widths, batch, x, y, **options):
    import tensorflow_probability as tfp
    import tf_keras

    def scaled_kl(posterior, prior, _):
        return tfp.distributions.kl_divergence(posterior, prior) / len(x)

    dense = functools.partial(getattr(tfp.layers, layer), kernel_divergence_fn=scaled_kl)
    model = stack(tf_keras, dense, widths)
    model.compile(tf_keras.optimizers.Adam(RATE), keras_loss(tf_keras, widths), **options)
    return lambda: model.fit(x, y, batch, verbose=0)


def numpyro_svi(widths, batch, x, y):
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


def torch_loop(layer, widths, batch, x, y):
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


TUNED = {"jit_compile": True, "steps_per_execution": 32}
HERE = {
    "Stock TFP Flipout": functools.partial(stock, "DenseFlipout"),
    "Stock TFP Flipout, 32 steps a call": functools.partial(
        stock, "DenseFlipout", steps_per_execution=32
    ),
    "Stock TFP Flipout, 32 steps a call, XLA": functools.partial(stock, "DenseFlipout", **TUNED),
    "tfsvi Flipout": functools.partial(ours, "DenseFlipout"),
    "tfsvi Flipout, from tf.data": functools.partial(ours, "DenseFlipout", streamed=True),
    "tfsvi reparameterization": functools.partial(ours, "DenseReparameterization"),
    "tfsvi local reparameterization": functools.partial(ours, "DenseLocalReparameterization"),
    "Plain network in tfsvi's loop": plain,
}
ELSEWHERE = {
    "NumPyro SVI under lax.scan": numpyro_svi,
    "Bayesian-Torch Flipout": functools.partial(torch_loop, "LinearFlipout"),
    "Bayesian-Torch reparameterization": functools.partial(torch_loop, "LinearReparameterization"),
}

if __name__ == "__main__":
    widths, batch, steps = WORK[sys.argv[2]]
    x = np.random.default_rng(0).standard_normal((batch * steps, widths[0]), "float32")
    y = np.sin(x[:, :1]) if widths[-1] == 1 else x[:, : widths[-1]].argmax(axis=1).astype("int32")
    epoch = (HERE | ELSEWHERE)[sys.argv[1]](widths, batch, x, y)
    while sys.stdin.readline():
        start = time.perf_counter()
        epoch()
        seconds = time.perf_counter() - start
        print(seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000, flush=True)
