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

from benchmarks.scoreboard import contenders, sets
from benchmarks.scoreboard.__main__ import path_of, read, write
from tfsvi._refinement.correction import RegressionCorrection
from tfsvi._refinement.fitting import classification, problem, process, regression, stacking
from tfsvi._refinement.novelty import Novelty
from tfsvi._tables.estimator import Estimator

Problem, NONE = problem.Problem, stacking.fixed(0)


def without(**priors):
    return mock.patch.object(regression, "PRIORS", regression.PRIORS._replace(**priors))


def prior_means(_, parameters, columns):
    return np.repeat([[each.prior_mean] for each in parameters], columns, axis=1).astype(float)


def with_random_slopes(location, slopes, *rest):
    random = np.random.default_rng(0).normal(size=slopes.shape)
    return process.fitted_features(location, random / (location.std(axis=0) + 1e-9), *rest)


def always_close(self, views, measure=Novelty.measure):
    found = measure(self, views)
    return found._replace(closeness=tf.ones_like(found.closeness))


RULES = {
    "The judges, so each choice stays at its prior": [
        mock.patch.object(each, "most_probable", prior_means)
        for each in (regression, classification)
    ],
    "The process of the residuals": [without(residual_share=NONE)],
    "The process of the targets or labels": [
        without(target_share=NONE),
        mock.patch.object(classification, "PRIORS", [classification.PRIORS[0], NONE]),
    ],
    "The metric from the network's slopes": [
        mock.patch.object(problem, "fitted_features", with_random_slopes)
    ],
    "Noise that varies": [without(steepness=NONE)],
    "More variance beyond a familiar row's": [without(log_far=stacking.fixed(-14))],
    "The amplitude that a plane leaves": [
        mock.patch.object(Problem, "variance_off_a_plane", lambda _, y: y.var(axis=0))
    ],
    "Less trust where the process is unsure": [
        mock.patch.object(RegressionCorrection, "trust", staticmethod(tf.ones_like))
    ],
    "Fading past the edge of the data": [mock.patch.object(Novelty, "measure", always_close)],
    "The cavity of trained rows": [mock.patch.object(problem, "_MOST_LEVERAGE", 0)],
    "Its share in the process": [mock.patch.object(Problem, "without_optimism", lambda _, x: x)],
    "The ratio estimator": [mock.patch.object(Problem, "luck", return_value=1)],
    "Heavy tails for few groups": [
        mock.patch.object(Problem, "voting_groups", return_value=math.inf)
    ],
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
    last_step = vars(Estimator)["_finish"]
    with mock.patch.object(Estimator, "_finish", autospec=True, side_effect=last_step) as spy:
        estimator = contenders.fitted_estimator(task)
    refine = functools.partial(last_step, *spy.call_args.args)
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
    header = [f"{label}: {each}" for label in results for each in ("loss", "nats")]
    lines = [["Without", *header, "Worst set"], ["---"] * (len(header) + 2)]
    for rule in RULES:
        own, cells = frame[frame.rule == rule], []
        for part in (own[own.label == label] for label in results):
            cells += [f"{np.expm1(np.log(part.ratio).mean()):+.1%}", f"{part.nats.mean():+.3f}"]
        worst = own.loc[own.ratio.idxmax()]
        lines.append([rule, *cells, f"{worst.set.split('/')[1]}, {worst.ratio - 1:+.0%}"])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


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
                write(path, runs[label](task))
                print(name, label, file=sys.stderr, flush=True)
    results = {label: read([arguments.results], label) for label in runs}
    print(table({x: {n: own[n] for n in names if n in own} for x, own in results.items()}))


if __name__ == "__main__":
    main()
