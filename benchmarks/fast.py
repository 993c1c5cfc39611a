"""Measures docs/how-fast.md. Each part prints the tables of one section."""

import contextlib
import functools
import json
import os
import subprocess
import sys
import time
import timeit

import keras
import numpy as np
import tensorflow as tf

import tfsvi
from benchmarks.common import data, files, harness, models, programs
from benchmarks.common.harness import in_turns, print_table
from benchmarks.common.models import PLAIN_ELBO, SAMPLES

SMALL, BATCH = (8, 50, 1), 32
ONE_THREAD = dict.fromkeys(
    ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "TF_NUM_INTEROP_THREADS", "TF_NUM_INTRAOP_THREADS"],
    "1",
)


def script(scripts=tuple(programs.SCRIPTS), rounds=3):
    """Whole processes, from `python` to a prediction and a TFLite file, beside stock TFP's."""

    def run(name):
        command = [sys.executable, "-m", programs.__name__, "script", name]
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | ONE_THREAD)
        if done.returncode:
            raise SystemExit(done.stderr)
        return json.loads(done.stdout.splitlines()[-1])

    def best_of_each_stage(runs):
        return {stage: min(each[stage] for each in runs) for stage in runs[0]}

    runs = {name: functools.partial(run, name) for name in ("stock", *scripts)}
    stages = in_turns(runs, rounds, best_of_each_stage)
    exports = {name: seconds.pop("Export") for name, seconds in stages.items()}
    totals = {name: sum(seconds.values()) for name, seconds in stages.items()}
    print_table(
        {
            "Seconds": programs.SCRIPTS[name].label,
            **{stage: f"{value:.2f}" for stage, value in seconds.items()},
            "In all": f"{totals[name]:.2f}",
            "Over stock TFP": f"{totals[name] / totals['stock']:.2f}x",
            "Export": f"{exports[name]:.2f}",
        }
        for name, seconds in stages.items()
    )


def step(
    peers_python=None, networks=tuple(programs.WORK), trainers=tuple(programs.TRAINERS), rounds=15
):
    """A training step, beside stock TFP, NumPyro and Bayesian-Torch. Linux only.

    The last two run only with `--peers-python`, which `make benchmark-peers` installs and passes.
    """
    pythons = {}
    for name in ("stock", *trainers):
        if name not in programs.NEED_THE_PEERS_PYTHON:
            pythons[name] = sys.executable
        elif peers_python:
            pythons[name] = peers_python
    for network in networks:
        print_table(_step_rows(network, pythons, rounds))


def _step_rows(network, pythons, rounds):
    def epoch(process):
        """The seconds, and the process's peak megabytes."""
        print(file=process.stdin, flush=True)
        if not (answer := process.stdout.readline()):
            command = subprocess.list2cmdline(process.args)
            raise SystemExit(f"A trainer failed. To see why, run `echo | {command}`.")
        return [float(each) for each in answer.split()]

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    epochs, first = {}, {}
    with contextlib.ExitStack() as stack:
        for name, python in pythons.items():
            command = [python, "-m", programs.__name__, "trainer", name, network]
            process = stack.enter_context(subprocess.Popen(command, text=True, **pipes))
            epochs[name] = functools.partial(epoch, process)
            first[name], _ = epochs[name]()
        found = in_turns(epochs, rounds, np.transpose)
    work = programs.WORK[network]
    seconds = {name: np.median(times) for name, (times, _) in found.items()}
    for name, (_, megabytes) in found.items():
        yield {
            f"{'-'.join(map(str, work.widths))}, batch {work.batch}": programs.TRAINERS[name].label,
            "µs a step": f"{1e6 * seconds[name] / work.steps:,.0f}",
            "Speed": f"{seconds['stock'] / seconds[name]:.2f}x",
            "Compile, s": f"{max(first[name] - seconds[name], 0):.1f}",
            "MB": f"{max(megabytes):,.0f}",
        }


def epochs(rows=(1_000, 32_000), rounds=5):
    """A step of `fit` in µs, where epochs are short and where they are long, beside stock TFP."""
    print_table(_epochs_row(each, rounds) for each in rows)


def _epochs_row(rows, rounds):
    x, y = data.noisy_sine(rows)
    steps, epochs = -(-rows // BATCH), 60 if rows <= 1_000 else 2
    contenders = {
        "Stock TFP": programs.stock_model(SMALL, rows),
        "With 32 steps a call": programs.stock_model(SMALL, rows, steps_per_execution=32),
        "tfsvi": models.dense(SMALL, **PLAIN_ELBO),
        "With `jit_compile=True`": models.dense(SMALL, jit_compile=True, **PLAIN_ELBO),
    }
    for name, model in contenders.items():
        # By default tfsvi compiles a batch shape once it has run for long enough.
        _fit_seconds(model, x, y, 48_000 * BATCH // rows if name == "tfsvi" else 1)
    fits = {k: functools.partial(_fit_seconds, v, x, y, epochs) for k, v in contenders.items()}
    seconds = in_turns(fits, rounds)
    stock = min(seconds["Stock TFP"], seconds["With 32 steps a call"])
    return {
        "Rows": f"{rows:,}",
        **{name: f"{1e6 * value / epochs / steps:,.0f}" for name, value in seconds.items()},
        "Speed": f"{stock / seconds['tfsvi']:.1f}x",
    }


def _fit_seconds(model, x, y, epochs=1):
    return timeit.timeit(lambda: model.fit(x, y, BATCH, epochs, verbose=0), number=1)


def estimator(rounds=5):
    """The training of a `BayesianRegressor` on 1,000 rows, beside 2,000 steps of stock TFP."""
    x, y = data.noisy_sine(2_000 * BATCH)  # one long epoch, which is stock TFP's quickest
    stock = programs.stock_model(SMALL, len(x), steps_per_execution=32)

    def fit():
        tfsvi.sklearn.BayesianRegressor(refine=False).fit(x[:1000], y[:1000])

    fits = {
        "stock": lambda: _fit_seconds(stock, x, y),
        "tfsvi": lambda: timeit.timeit(fit, number=1),
    }
    first, later = in_turns(fits, 1), in_turns(fits, rounds)
    row = {
        "First fit, s": f"{first['tfsvi']:.1f}",
        "A later fit, s": f"{later['tfsvi']:.2f}",
        "2,000 stock steps, s": f"{later['stock']:.2f}",
        "Ratio": f"{later['tfsvi'] / later['stock']:.2f}",
    }
    print_table([row])


def loop(rounds=3):
    """What the defaults add to 100 fits of one epoch and a prediction, in CPU seconds."""
    x, y = data.friedman()

    def run(**options):
        model = models.dense(SMALL, **options)
        for _ in range(100):
            model.fit(x, y, verbose=0)
        model.predict(x[:100], verbose=0)

    runs = {
        "`alpha=1.0, refine=False`, s": lambda: harness.timed(run, **PLAIN_ELBO)[1],
        "Every default, s": lambda: harness.timed(run)[1],
    }
    seconds = in_turns(runs, rounds, min)
    plain, default = seconds.values()
    print_table([{k: f"{v:.2f}" for k, v in seconds.items()} | {"Ratio": f"{default / plain:.2f}"}])


# Each form of stock TFP: its label, its layer, and whether XLA compiles it.
STOCK_PREDICTORS = {
    "flipout": ("Stock `DenseFlipout`", "DenseFlipout", False),
    "weights": ("Stock `DenseReparameterization`", "DenseReparameterization", False),
    "xla": ("The same under XLA", "DenseReparameterization", True),
}


def predict(stock=tuple(STOCK_PREDICTORS), rounds=5):
    """A `Predictor` of 64-256-256-1, beside 32 passes of stock TFP in one `tf.function`.

    It takes CPU time on one thread. Tracing the passes is slow, so `--stock weights` keeps only
    their quickest form.
    """
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)

    def stock_network(layer):
        return programs.stock_model((64, 256, 256, 1), rows=1, layer=layer)

    def passes(network, jit_compile):
        def moments(x):
            return tf.nn.moments(tf.stack([network(x) for _ in range(SAMPLES)]), axes=0)

        return tf.function(moments, jit_compile=jit_compile)

    def new_model():
        network = tfsvi.from_tfp(stock_network("DenseReparameterization"))
        return tfsvi.BayesianModel(network, tfsvi.likelihoods.Gaussian(1.0, standardize=False))

    peers = {
        label: passes(stock_network(layer), jit_compile)
        for label, layer, jit_compile in map(STOCK_PREDICTORS.get, stock)
    }
    functions = peers | {
        "`Predictor`": tfsvi.Predictor(new_model(), samples=SAMPLES),
        '`method="local"`': tfsvi.Predictor(new_model(), samples=SAMPLES, method="local"),
    }
    table = {name: {"32 samples": name} for name in functions}
    for label, rows in {"1 row": 1, "256 rows": 256}.items():
        x = tf.constant(np.random.default_rng(0).standard_normal((rows, 64), "float32"))
        for function in functions.values():
            function(x)
        calls = {name: functools.partial(_milliseconds, f, x) for name, f in functions.items()}
        times = in_turns(calls, rounds)
        quickest = min(times[name] for name in peers)
        for name, value in times.items():
            table[name][f"{label}, ms"] = f"{value:.2f}"
            table[name][f"{label}, speed"] = f"{quickest / value:.1f}x"
    print_table(table.values())
    print_table(
        [
            _repeated_calls("`model.predict`", new_model),
            _repeated_calls("`predictor.predict`", lambda: tfsvi.Predictor(new_model())),
        ]
    )


def _milliseconds(function, x):
    timer = timeit.Timer(lambda: function(x), timer=time.process_time)
    calls, seconds = timer.autorange()  # at least 0.2 s of calls
    return 1000 * seconds / calls


def _repeated_calls(label, make):
    """Over five new objects. A slow second call would mean that something is traced again."""
    x = np.ones((1, 64), "float32")
    calls = [functools.partial(make().predict, x, verbose=0) for _ in range(5)]
    times = 1000 * np.array([[harness.timed(call)[1] for _ in range(100)] for call in calls])
    return {
        "One row, ms": label,
        "The second call": f"{np.median(times[:, 1]):.2f}",
        "Later ones": f"{np.median(times):.2f}",
    }


def tflite(networks=files.DENSE_NETWORKS):
    """One row in LiteRT by each method, beside the plain network."""
    table = {}
    for network in networks:
        contents, row, _ = files.by_method(network)
        times = files.microseconds(contents, row)
        for name, value in times.items():
            cell = f"{value:,.1f} ({value / times['Plain network']:,.1f}x)"
            table.setdefault(name, {"µs": name})[network] = cell
    print_table(table.values())


def explain(columns=20):
    """One row's Shapley values against 100 background rows, beside SHAP's own explainer."""
    import shap

    x = np.random.default_rng(0).normal(size=(1000, columns))
    estimator = tfsvi.sklearn.BayesianRegressor(random_state=0).fit(x, x[:, 0] * x[:, 1] * x[:, 2])
    ours, theirs = (tfsvi.Predictor(estimator.model_) for _ in range(2))
    peer = shap.PermutationExplainer(
        lambda rows: theirs.predict(rows)["mean"][:, 0], x[:100], seed=0
    )
    ways = {
        "`tfsvi.explain`": lambda rows: tfsvi.explain(ours, rows, x[:100], seed=1),
        "`shap.PermutationExplainer`": lambda rows: peer(rows, silent=True),
    }
    rows, lines = x[-5:], []
    exact = tfsvi.explain(estimator, rows, x[:100], orders=4000).values
    for name, way in ways.items():
        seconds, values = [], []
        for row in rows:
            start = time.process_time()
            values.append(way(row[None]).values[0])
            seconds.append(time.process_time() - start)
        error = np.linalg.norm(values - exact) / np.linalg.norm(exact)
        times = {"First call": f"{seconds[0]:.2f} s", "Later": f"{np.median(seconds[1:]):.2f} s"}
        lines.append({"": name, **times, "Error": f"{error:.1%}"})
    print_table(lines)


def mobilenet():
    """MobileNetV2 with a Bayesian head beside the plain network, for one image in LiteRT."""
    keras.utils.set_random_seed(0)
    plain = keras.applications.MobileNetV2(weights=None)
    images = np.float32(np.random.default_rng(0).uniform(-1, 1, (7, 224, 224, 3)))
    for layer in plain.layers:
        layer.momentum = 0.0
    plain(images, training=True)  # with its initial statistics, the signal would fade to nothing
    network = tfsvi.bayesianize(plain, verbose=False)
    model = tfsvi.BayesianModel(network, tfsvi.likelihoods.Categorical())
    contents = {"Plain": files.converted(plain)}
    for method in ("local", "moments"):
        contents[f"`{method}`"] = files.exported(model, images, method=method)
    times = files.microseconds(contents, images[:1])
    print_table(
        {
            "File": name,
            "MB": f"{len(contents[name]) / 1e6:.1f}",
            "ms": f"{value / 1e3:.2f}",
            "Over plain": f"{value / times['Plain']:.3f}x",
        }
        for name, value in times.items()
    )


# Each `_cost` function gives the best seconds of its work, and the peak megabytes that it adds.


def _fit_cost(rows=4096, weights=100_000):
    x = np.random.default_rng(0).standard_normal((rows, 256), "float32")
    added = harness.watch_memory()
    model = models.dense((256, weights // 256, 1), "tanh", **PLAIN_ELBO)
    seconds = timeit.repeat(lambda: model.fit(x, x[:, 0], 128, verbose=0), number=1, repeat=4)
    return min(seconds), added()


def _predict_cost(rows=4096, samples=SAMPLES, weights=100_000):
    x = np.random.default_rng(0).standard_normal((rows, 256), "float32")
    added = harness.watch_memory()
    network = models.dense((256, weights // 256, 1), "tanh").network
    model = tfsvi.BayesianModel(network, tfsvi.likelihoods.Gaussian(1.0, standardize=False))
    predictor = tfsvi.Predictor(model, samples=samples, method="local")
    return min(timeit.repeat(lambda: predictor.predict(x), number=1, repeat=4)), added()


def _refine_cost(rows=1000, columns=8, classes=0):
    x, y = data.friedman(rows, columns, classes)
    model = models.dense((columns, 50, classes or 1), refine=False)
    model.fit(x, y, steps_per_epoch=500, verbose=0)
    added = harness.watch_memory()
    return min(harness.timed(model.refine, x, y, verbose=0)[1] for _ in range(3)), added()


# Each work's cost, and the sizes that are multiplied by ten, with the value that they start from.
GROWTH = {
    "fit": (_fit_cost, [("rows", 4096), ("weights", 100_000)]),
    "predict": (_predict_cost, [("rows", 4096), ("samples", SAMPLES), ("weights", 100_000)]),
    "refine": (
        _refine_cost,
        [("rows", 1000), ("rows", 10_000), ("columns", 8), ("columns", 80), ("classes", 10)],
    ),
}


def growth(works=tuple(GROWTH)):
    """How time and memory grow when one size is multiplied by ten. Linux only."""
    measure = functools.cache(harness.in_a_new_process)

    def row(work, size, start):
        cost, _ = GROWTH[work]
        small, large = (np.array(measure(cost, **{size: each})) for each in (start, 10 * start))
        seconds, megabytes = large / small
        return {
            "Work": f"`{work}`",
            "Ten times the": size,
            "From": f"{start:,}",
            "Seconds": f"{small[0]:.2f} to {large[0]:.2f}",
            "Time grows": f"{seconds:.1f}x",
            "MB": f"{small[1]:,.0f} to {large[1]:,.0f}",
            "Memory grows": f"{megabytes:.1f}x",
        }

    print_table(row(work, *sizes) for work in works for sizes in GROWTH[work][1])


PARTS = [script, step, epochs, estimator, loop, predict, tflite, explain, mobilenet, growth]

if __name__ == "__main__":
    harness.run_part(__doc__, PARTS)
