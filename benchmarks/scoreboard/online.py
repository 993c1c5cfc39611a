"""Learning from outcomes, beside the frozen model and three simpler ways to follow a change.

From the repository's root: `python -m benchmarks.scoreboard.online`.
"""

import argparse
import json
import sys
from pathlib import Path

import keras
import numpy as np
import pandas as pd

import tfsvi
from benchmarks.common.harness import print_table, write_json
from benchmarks.scoreboard import contenders, scores, sets
from benchmarks.scoreboard.__main__ import path_of

OUTCOMES_OF_A_USER, REFITS, CONFORMAL_STEP = 10, 3, 0.05
FAMILIES = {
    "later": "later rows",
    "windows": "windows",
    "groups": "new users",
    "random": "nothing moves",
    "classes": "nothing moves",
}
HALVES = {
    half: [name for name, source in (sets.HALVES[half] | own).items() if source.family in FAMILIES]
    for half, own in {"tuning": sets.ONLINE_TUNING, "reporting": sets.ONLINE_REPORTING}.items()
}


def sequences(task):
    """The test rows of each state in order, and whether each row's outcome is told, or scored."""
    rows = np.arange(len(task.y_test))
    if task.groups is None:
        return [rows], rows >= 0, rows >= 0
    own = pd.Series(rows).groupby(task.groups_test)
    is_told = own.cumcount().to_numpy() < OUTCOMES_OF_A_USER
    return list(own.indices.values()), is_told, ~is_told


def predictor_of(task):
    quantiles = () if task.classes else scores.LEVELS
    return tfsvi.Predictor(contenders.fitted_network(task), quantiles=quantiles)


def in_rows_order(parts, runs):
    places = np.argsort(np.concatenate(runs))
    names = parts[0].keys() - {"next_state"}
    return {name: np.concatenate([part[name] for part in parts])[places] for name in names}


def learning(task, predictor, **options):
    """It is given the training rows, which hide the drift that fresh ones would show."""
    online = tfsvi.OnlinePredictor(predictor, task.x, task.y, groups=task.groups, **options)
    runs, is_told, _ = sequences(task)
    y = np.where(is_told, task.y_test.ravel(), np.nan)
    return in_rows_order([online.replay(task.x_test[rows], y[rows]) for rows in runs], runs)


def adaptive_conformal(task, frozen):
    """Stretches the quantiles after a miss of their 90% interval, and shrinks them after a hit."""
    (runs, is_told, _), quantiles = sequences(task), frozen["quantiles"].copy()
    for rows in runs:
        logarithm = 0.0
        for row in rows:
            own, y = quantiles[row, 0], task.y_test[row, 0]
            own[:] = own[2] + np.exp(logarithm) * (own - own[2])
            logarithm += CONFORMAL_STEP * is_told[row] * ((not own[0] <= y <= own[-1]) - 0.1)
    return {"quantiles": quantiles}


def refitting(task, frozen):
    """From scratch, on all that has been told: for users once, with a column for each of them."""
    if task.groups is not None:
        is_told, users = sequences(task)[1], np.r_[task.groups, task.groups_test]
        x = np.c_[np.r_[task.x, task.x_test], pd.get_dummies(users)].astype("float32")
        known = np.r_[np.ones(len(task.y), bool), is_told]
        order = np.random.default_rng(0).permutation(np.flatnonzero(known))
        own = task._replace(x=x[order], y=np.r_[task.y, task.y_test][order], groups=None)
        return predictor_of(own).predict(x[len(task.y) :])
    runs = np.array_split(np.arange(len(task.y_test)), REFITS + 1)
    parts = [{name: each[runs[0]] for name, each in frozen.items()}]
    for rows in runs[1:]:
        x, y = np.r_[task.x, task.x_test[: rows[0]]], np.r_[task.y, task.y_test[: rows[0]]]
        parts.append(predictor_of(task._replace(x=x, y=y)).predict(task.x_test[rows]))
    return in_rows_order(parts, runs)


def scores_of(task, outputs):
    is_scored = sequences(task)[2]
    outputs = {name: each[is_scored] for name, each in outputs.items()}
    y = task.y_test[is_scored]
    if task.classes:
        found = scores.of_probabilities(task._replace(y_test=y), outputs["probabilities"])
    else:
        found = scores.of_quantiles(task._replace(y_test=y), outputs["quantiles"][:, 0])
    if "lower" in outputs:
        found["coverage"] = np.mean((outputs["lower"] <= y) & (y <= outputs["upper"]))
    if "prediction_set" in outputs:
        found["coverage"] = outputs["prediction_set"][np.arange(len(y)), y].mean()
    return found | {"alarms": np.mean(outputs.get("drift", 0) > 0.5), "rows": len(y)}


def run(task):
    predictor = predictor_of(task)
    outputs = {"frozen": (frozen := predictor.predict(task.x_test))}
    outputs["Online"] = learning(task, predictor)
    outputs["An offset alone"] = learning(task, predictor, slopes=0)
    if not task.classes:
        outputs["Conformal alone"] = adaptive_conformal(task, frozen)
    if FAMILIES[task.family] != "nothing moves":
        outputs["Refitting"] = refitting(task, frozen)
    return {name: scores_of(task, each) for name, each in outputs.items()}


def row_of(label, results):
    def span(contender, key):
        values = [each[contender][key] for each in results if key in each[contender]]
        return " to ".join(
            dict.fromkeys(f"{x:.1%}" for x in sorted(values)[:: len(values) - 1 or 1])
        )

    row = {"Family": label, "Sets": len(results)}
    for contender in ("Online", "An offset alone", "Conformal alone", "Refitting"):
        ratios = [x[contender]["loss"] / x["frozen"]["loss"] for x in results if contender in x]
        row[contender] = f"{np.exp(np.mean(np.log(ratios))):.2f}" if ratios else ""
    worst = max(each["Online"]["loss"] / each["frozen"]["loss"] for each in results)
    return row | {
        "Worst set": f"{worst:.2f}",
        "Frozen covers": span("frozen", "coverage"),
        "Online covers": span("Online", "coverage"),
        "Rows with an alarm": span("Online", "alarms"),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--half", choices=list(HALVES), default="reporting")
    parser.add_argument("--by-set", action="store_true", help="print a row for each set")
    parser.add_argument(
        "--results", type=Path, default="output", help="delete its online/ to rerun"
    )
    arguments, families = parser.parse_args(), {}
    for name in HALVES[arguments.half]:
        task = sets.load(name)
        if not (path := path_of(arguments.results, "online", name)).exists():
            keras.backend.clear_session()
            write_json(path, run(task))
            print(name, file=sys.stderr, flush=True)
        family = FAMILIES[task.family] + (", classes" if task.classes else "")
        label = name if arguments.by_set else family
        families.setdefault(label, []).append(json.loads(path.read_text()))
    print_table(row_of(label, results) for label, results in sorted(families.items()))


if __name__ == "__main__":
    main()
