"""What the defaults cost: in a TFLite file, in a loop of short fits, and as the data grows. Linux.

Seconds are CPU time. The rows are Friedman's first problem, standardised.
"""

import argparse
import multiprocessing
import time

import keras
import numpy as np
from predict_memory import megabytes, reset_peak
from sklearn.datasets import make_friedman1
from tflite_latency import baseline, exported, microseconds

import tfsvi

ROWS, COLUMNS, CLASSES = 1000, 8, 10
EPOCHS, ROUNDS = 100, 3
RANKS = [16, 64, 1280]
PLAIN_ELBO = {"alpha": 1.0, "refine": False}


def table(rows=ROWS, columns=COLUMNS, classes=0, seed=0):
    """Classes are equal shares of the rows, in the order of their targets."""
    x, y = make_friedman1(rows, columns, noise=1.0, random_state=seed)
    y = np.argsort(np.argsort(y)) * classes // rows if classes else y
    return np.float32((x - 0.5) * 12**0.5), y


def new_model(columns=COLUMNS, classes=0, **options):
    keras.utils.set_random_seed(0)
    inputs = keras.Input((columns,))
    outputs = tfsvi.layers.DenseFlipout(classes or 1)(tfsvi.layers.DenseFlipout(50, "relu")(inputs))
    likelihood = tfsvi.likelihoods.Categorical() if classes else tfsvi.likelihoods.Gaussian()
    model = tfsvi.BayesianModel(keras.Model(inputs, outputs), likelihood, **options)
    model.compile("adam")
    return model


def seconds_of(work, *args):
    start = time.process_time()
    work(*args)
    return time.process_time() - start


def files():
    (x, y), test, contents, scores = table(), table(5 * ROWS, seed=1), {}, {}

    def add(name, model):
        contents[name] = exported(model, x, "local")
        scores[name] = tfsvi.metrics.evaluate(model, *test)["log_likelihood"]

    for name, options in {"`refine=False`": {"refine": False}, "Every default": {}}.items():
        model = new_model(**options)
        model.fit(x, y, epochs=EPOCHS, verbose=0)
        add(name, model)
    for rank in RANKS:
        model.refine(x, y, rank)
        add(f"`rank={rank}`", model)
    times = microseconds(contents := {"Plain network": baseline(model, draws=0), **contents}, x[:1])
    print(f"| File | kB | Added by refining | µs | Plain passes | Log-likelihood |\n{'|---' * 6}|")
    for name, content in contents.items():
        added = (len(content) - len(contents["`refine=False`"])) / 1e3
        cells = [f"{len(content) / 1e3:.0f}", f"{added:.0f}" * (added > 0), f"{times[name]:.1f}"]
        cells += [f"{times[name] / times['Plain network']:.1f}"]
        cells += [f"{scores[name]:.2f}" if name in scores else ""]
        print(f"| {name} | {' | '.join(cells)} |")


def loop():
    x, y = table()

    def run(options):
        model = new_model(**options)
        for _ in range(EPOCHS):
            model.fit(x, y, verbose=0)
        model.predict(x[:100], verbose=0)

    rounds = [[seconds_of(run, each) for each in (PLAIN_ELBO, {})] for _ in range(ROUNDS)]
    plain, default = np.min(rounds, axis=0)
    print("\n| `alpha=1.0, refine=False`, s | Every default, s | Ratio |\n|---|---|---|")
    print(f"| {plain:.2f} | {default:.2f} | {default / plain:.2f} |")


def refining(rows=ROWS, columns=COLUMNS, classes=0):
    """The best seconds and the added megabytes."""
    x, y = table(rows, columns, classes)
    model = new_model(columns, classes, refine=False)
    model.fit(x, y, steps_per_epoch=500, verbose=0)
    before = reset_peak()
    seconds = min(seconds_of(model.refine, x, y) for _ in range(ROUNDS))
    return seconds, megabytes("VmHWM") - before


def in_a_new_process(**sizes):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return np.array(pool.apply(refining, (), sizes))


def growth():
    print(f"\n| Ten times the | From | Seconds | Growth | MB | Growth |\n{'|---' * 6}|")
    for name, first, steps in [("rows", ROWS, 2), ("columns", COLUMNS, 2), ("classes", CLASSES, 1)]:
        small = in_a_new_process(**{name: first})
        for size in first * 10 ** np.arange(steps):
            large = in_a_new_process(**{name: 10 * int(size)})
            seconds, memory = large / small
            print(
                f"| {name} | {size:,} | {small[0]:.2f} to {large[0]:.2f} | {seconds:.1f}x "
                f"| {small[1]:,.0f} to {large[1]:,.0f} | {memory:.1f}x |",
                flush=True,
            )
            small = large


if __name__ == "__main__":
    parts = {each.__name__: each for each in (files, loop, growth)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    for name in parser.parse_args().parts:
        parts[name]()
