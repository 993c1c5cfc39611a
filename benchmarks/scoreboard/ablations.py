"""What the scoreboard loses without each rule of refining. One training serves all of them.

From the repository's root: `python -m benchmarks.scoreboard.ablations`.
"""

import argparse
import functools
import math
import sys
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pandas as pd
import tensorflow as tf

from benchmarks.common.harness import print_table, write_json
from benchmarks.scoreboard import contenders, sets
from benchmarks.scoreboard.__main__ import path_of, read
from tfsvi._refinement.correction import RegressionCorrection
from tfsvi._refinement.fitting import classification, cross_validation, optimism, regression
from tfsvi._refinement.fitting.features import fit_metric
from tfsvi._refinement.fitting.stacking import Prior
from tfsvi._refinement.novelty import Novelty

patch = mock.patch.object


def fixed(value):
    return Prior(value, 1, value, value)


def without(**priors):
    return patch(regression, "PRIORS", regression.PRIORS._replace(**priors))


def prior_means(_, priors, columns):
    return np.repeat([[each.mean] for each in priors], columns, axis=1).astype(float)


def with_random_gradients(location, gradients, *rest):
    random = np.random.default_rng(0).normal(size=gradients.shape)
    return fit_metric(location, random / (location.std(axis=0) + 1e-9), *rest)


RULES = {
    "The held-out rows, so each choice stays at its prior": [
        patch(each, "most_probable", prior_means) for each in (regression, classification)
    ],
    "The process of the residuals": [without(residual_share=fixed(0))],
    "The process of the targets or labels": [
        without(target_share=fixed(0)),
        patch(classification, "PRIORS", [classification.PRIORS[0], fixed(0)]),
    ],
    "The metric from the network's slopes": [
        patch(cross_validation, "fit_metric", with_random_gradients)
    ],
    "Noise that varies": [without(steepness=fixed(0))],
    "More variance beyond a familiar row's": [without(log_far=fixed(-14))],
    "The amplitude that a plane leaves": [
        patch(regression, "variance_off_a_plane", lambda _, y: y.var(axis=0))
    ],
    "Less trust where the process is unsure": [
        patch(RegressionCorrection, "trust", staticmethod(tf.ones_like))
    ],
    "Fading past the edge of the data": [
        patch(Novelty, "closeness", lambda _, measures: tf.ones_like(measures[0].distance))
    ],
    "The cavity of trained rows": [patch(optimism, "_MOST_LEVERAGE", 0)],
    "Its share in the process": [patch(optimism.Cavity, "applied_to", lambda _, fit: fit)],
    "The ratio estimator": [patch(optimism, "error_ratio", return_value=1)],
    "Heavy tails for few groups": [patch(optimism, "effective_groups", return_value=math.inf)],
}


def scores_by_rule(refine, score):
    found = {}
    for rule, patches in {"": [], **RULES}.items():
        for each in patches:
            each.start()
        refine()
        found[rule] = score()
        mock.patch.stopall()
    return found


def of_network(task):
    model = contenders.fitted_network(task, refine=False)
    refine = functools.partial(model.refine, task.x, task.y, **contenders.groups_of(task))
    return scores_by_rule(refine, lambda: contenders.network_scores(task, model))


def of_estimator(task):
    estimator = contenders.fitted_estimator(task)
    refine = functools.partial(
        estimator.model_.refine, task.frame, task.y, **contenders.groups_of(task)
    )
    return scores_by_rule(refine, lambda: contenders.estimator_scores(task, estimator))


def table(results):
    """`results[label][set][rule]` is a dict of scores."""
    rows = [
        (label, rule, name, own["loss"] / rules[""]["loss"], own["log_likelihood"] - base)
        for label, by_set in results.items()
        for name, rules in by_set.items()
        for base in [rules[""]["log_likelihood"]]
        for rule, own in rules.items()
    ]
    frame = pd.DataFrame(rows, columns=["label", "rule", "set", "ratio", "nats"])
    for rule in RULES:
        own, cells = frame[frame.rule == rule], {"Without": rule}
        for label, part in own.groupby("label", sort=False):
            cells[f"{label}: loss"] = f"{np.expm1(np.log(part.ratio).mean()):+.1%}"
            cells[f"{label}: nats"] = f"{part.nats.mean():+.3f}"
        worst = own.loc[own.ratio.idxmax()]
        yield cells | {"Worst set": f"{worst.set.split('/')[1]}, {worst.ratio - 1:+.0%}"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--half", nargs="+", choices=list(sets.HALVES), default=list(sets.HALVES))
    parser.add_argument(
        "--results", type=Path, default="output/ablations", help="delete it to start anew"
    )
    arguments = parser.parse_args()
    runs = {"Network": of_network, "Regressor": of_estimator}
    names = [name for half in arguments.half for name in sets.HALVES[half]]
    for name in names:
        task = sets.load(name)
        for label in list(runs)[: 1 + (task.frame is not None and not task.classes)]:
            if not (path := path_of(arguments.results, label, name)).exists():
                keras.backend.clear_session()
                write_json(path, runs[label](task))
                print(name, label, file=sys.stderr, flush=True)
    results = {label: read([arguments.results], label) for label in runs}
    print_table(table({x: {n: own[n] for n in names if n in own} for x, own in results.items()}))


if __name__ == "__main__":
    main()
