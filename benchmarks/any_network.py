"""`alpha="auto"` and `refine` on networks of many sizes, beside early stopping and dropout.

DATA_DIR is as for `uci.py`. Each run's scores are kept as they come, so a run that is stopped goes
on where it was.
"""

import argparse
import json
import re
import warnings
from pathlib import Path

import early_stopping
import keras
import numpy as np
from network_grid import CELLS, LONGER

import tfsvi
from tfsvi._utils.files import replacing

BAD_FIT = "collapse|underfit|memorised"


def bayesian(cell, x, y, x_test, y_test, *, alpha, refines=False):
    """The long fit goes on from the short one, which at a constant learning rate is the same."""
    likelihood = tfsvi.likelihoods.Gaussian() if y.ndim == 2 else tfsvi.likelihoods.Categorical()
    model = tfsvi.BayesianModel(cell.network(x, y, "bayesian"), likelihood, alpha=alpha)
    model.compile("adam")
    for epochs in (1, LONGER - 1):
        with warnings.catch_warnings(record=True) as raised:
            warnings.simplefilter("always", UserWarning)
            history = model.fit(x, y, cell.batch_size, epochs, 0, steps_per_epoch=cell.steps)
        if refines and epochs == 1:  # a later fit refines by itself
            model.refine(x, y, verbose=0)
        scores = tfsvi.metrics.evaluate(model, x_test, y_test)
        yield {
            "error": scores["rmse"] if y.ndim == 2 else 1 - scores["accuracy"],
            "log_likelihood": scores["log_likelihood"],
            "coverage": scores.get("coverage", np.nan),
            "alpha": history.history["alpha"][-1],
            "warned": float(any(re.search(BAD_FIT, str(x.message)) for x in raised)),
        }


def stopped_early(kind):
    def method(cell, x, y, *test):
        budgets, network = (cell.steps, LONGER * cell.steps), cell.network(x, y, kind)
        return early_stopping.scores_after(budgets, network, cell.batch_size, x, y, *test)

    return method


def constant(cell, x, y, x_test, y_test):
    error = (
        np.sqrt(np.mean(y_test**2)) if y.ndim == 2 else np.mean(y_test != np.bincount(y).argmax())
    )
    return [{"error": error}] * 2


METHODS = {
    "auto": lambda *data: bayesian(*data, alpha="auto", refines=True),
    "defaults": lambda *data: bayesian(*data, alpha=1.0),
    "plain": stopped_early("plain"),
    "dropout": stopped_early("dropout"),
    "constant": constant,
}


def measured(method, cell, options):
    """Each score after the short fit and the long one, as `[seeds, 2]`."""
    runs = []
    for seed in range(1 if method == "defaults" else cell.seeds):
        if not (file := options.results / f"{method} {cell} {seed}.json").exists():
            keras.utils.set_random_seed(seed)
            found = list(METHODS[method](cell, *cell.split(seed, options.data)))
            with replacing(file) as staged:
                staged.write_text(json.dumps(found, default=float))
            keras.backend.clear_session()
        runs.append(json.loads(file.read_text()))
    return {name: np.array([[x[name] for x in run] for run in runs]) for name in runs[0][0]}


def compared(cell, options):
    """Each is a pair, for the short fit and the long one."""
    auto, defaults, plain, dropout, constant = (measured(x, cell, options) for x in METHODS)
    skill, plain_skill = (1 - x["error"][0] / constant["error"][0] for x in (defaults, plain))
    defaults_error = defaults["error"][0] / plain["error"][0]
    return {
        "error": auto["error"].mean(0) / plain["error"].mean(0),
        "ours": auto["log_likelihood"].mean(0),
        "plain": plain["log_likelihood"].mean(0),
        "dropout": dropout["log_likelihood"].mean(0),
        "coverage": 100 * auto["coverage"].mean(0),
        "alpha": auto["alpha"].mean(0),
        "defaults' error": defaults_error,
        "defaults": defaults["log_likelihood"][0],
        "is_lost": (plain_skill > 0) & (skill < plain_skill / 2),
        "is_sound": skill >= plain_skill - 0.1 * np.abs(plain_skill),
        "warned": defaults["warned"][0] > 0,
        "auto warned": auto["warned"].any(0),
    }


COLUMNS = {
    "Error beside plain": ("error", ".2f"),
    "Log-likelihood": ("ours", ".2f"),
    "Plain": ("plain", ".2f"),
    "Dropout": ("dropout", ".2f"),
    "Coverage": ("coverage", ".0f"),
    "Alpha": ("alpha", ".1g"),
    "Defaults: error": ("defaults' error", ".2f"),
    "Log-likelihood ": ("defaults", ".2f"),
}


def print_row(cell, found):
    texts = [" / ".join(format(x, form) for x in found[name]) for name, form in COLUMNS.values()]
    warned = " / ".join("yes" if each else "no" for each in found["warned"])
    print(f"| {cell} | {' | '.join(texts).replace('nan / nan', '')} | {warned} |", flush=True)


def print_summary(rows):
    found = {name: np.array([each[name] for each in rows]) for name in rows[0]}
    coverage = found["coverage"][np.isfinite(found["coverage"])]
    counts = {
        "Error within 10% of the plain network's": found["error"] <= 1.1,
        "Within 25%": found["error"] <= 1.25,
        "Below it, to two decimals": found["error"].round(2) < 1,
        "Log-likelihood above plain and dropout": found["ours"]
        > np.maximum(found["plain"], found["dropout"]),
        "Coverage of 84% to 96%": np.abs(coverage - 90) <= 6,
        "Of 87% to 93%, in whole percent": np.abs(coverage.round() - 90) <= 3,
        "The long fit's log-likelihood at most 0.1 lower": np.diff(found["ours"]) >= -0.1,
        "No warning under auto": ~found["auto warned"],
        "Defaults that lost half the skill and warned": found["warned"][found["is_lost"]],
        "Defaults within 10% of the skill and silent": ~found["warned"][found["is_sound"]],
    }
    print("\n| Measure | Holds in |\n|---|---|")
    for name, holds in counts.items():
        print(f"| {name} | {holds.sum()} of {holds.size} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", metavar="DATA_DIR", type=Path)
    parser.add_argument("--results", type=Path, default="output/grid", help="delete to start anew")
    parser.add_argument("--only", default="", help="the cells whose names hold this text")
    options, rows = parser.parse_args(), []
    print(f"| Cell | {' | '.join(COLUMNS)}| Warned |\n{'|---' * (len(COLUMNS) + 2)}|")
    for cell in (each for each in CELLS if options.only in str(each)):
        rows.append(compared(cell, options))
        print_row(cell, rows[-1])
    print_summary(rows)


if __name__ == "__main__":
    main()
