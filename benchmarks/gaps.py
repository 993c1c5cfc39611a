"""Intervals where the data has a hole, or ends, on eight UCI regression sets.

For each input in turn, a gap split holds out the middle third of the rows along it (Foong et al.,
2019), and an extrapolation split the top fifth. DATA_DIR is as for `uci.py`. Each split's scores
are kept as they come, so a run that is stopped goes on where it was.
"""

import argparse
import itertools
import json
from pathlib import Path

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp
from gaussian_process import GaussianProcess
from uci import FOLDERS, SAMPLES, table

import tfsvi
from tfsvi._utils.files import replacing
from tfsvi.sklearn import BayesianRegressor

SETS = [name for name in FOLDERS if name != "protein"]
HELD_OUT = {"gap": (1 / 3, 2 / 3), "extrapolation": (4 / 5, 1)}
METHODS = {
    "refined": "tfsvi",
    "unrefined": "Unrefined",
    "ensemble": "Five unrefined",
    "process": "Gaussian process",
}


def unrefined_models(seed, train):
    """Fits that share the first one's kind of noise, as a mixture needs."""
    kinds = []
    for each in itertools.count(seed, 100):
        model = BayesianRegressor(random_state=each, refine=False).fit(*train).model_
        kinds.append(type(model.likelihood))
        if kinds[-1] is kinds[0]:
            yield model


def scores(method, seed, train, test):
    x, y = test
    if method == "process":
        mean, _, stddev = GaussianProcess(*train).predict(x)
        distribution = tfp.distributions.Normal(mean[:, None], stddev[:, None])
    else:
        if method == "refined":
            models = [BayesianRegressor(random_state=seed).fit(*train).model_]
        else:
            count = 5 if method == "ensemble" else 1
            models = list(itertools.islice(unrefined_models(seed, train), count))
        distribution = tfsvi.Predictor(models, samples=SAMPLES).distribution(x)
    return scores_of(distribution, y)


def scores_of(distribution, y):
    y = tf.constant(y[:, None], distribution.dtype)
    return {
        "log_likelihood": float(np.mean(distribution.log_prob(y))),
        "coverage": float(np.mean(np.abs(2 * distribution.cdf(y) - 1) < 0.9)),
    }


def held_out(kind, along):
    """The training rows and the test rows."""
    start, stop = (int(share * len(along)) for share in HELD_OUT[kind])
    test = np.argsort(along, kind="stable")[start:stop]
    return np.delete(np.arange(len(along)), test), test


def all_splits(kind, method, name, options):
    x, y = table(options.data, name)
    for column in np.flatnonzero(np.ptp(x, axis=0)):
        if not (file := options.results / kind / method / f"{name}-{column}.json").exists():
            train, test = held_out(kind, x[:, column])
            found = scores(method, int(column), (x[train], y[train]), (x[test], y[test]))
            with replacing(file) as staged:
                staged.write_text(json.dumps(found))
        yield json.loads(file.read_text())


def cell(splits):
    density, coverage = np.mean([[s["log_likelihood"], s["coverage"]] for s in splits], axis=0)
    return f"{density:{'.2f' if density > -1000 else '.0e'}} / {100 * coverage:.0f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", metavar="DATA_DIR", type=Path)
    parser.add_argument("--results", type=Path, default="output/gaps", help="delete to start anew")
    parser.add_argument("--kinds", nargs="+", choices=HELD_OUT, default=list(HELD_OUT))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--sets", nargs="+", choices=SETS, default=SETS)
    options = parser.parse_args()
    for kind in options.kinds:
        header = [kind, *(METHODS[each] for each in options.methods)]
        print(f"\n| {' | '.join(header)} |\n{'|---' * len(header)}|")
        for name in options.sets:
            cells = [cell(all_splits(kind, method, name, options)) for method in options.methods]
            print(f"| {' | '.join([name, *cells])} |", flush=True)


if __name__ == "__main__":
    main()
