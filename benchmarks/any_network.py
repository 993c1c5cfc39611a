"""`alpha="auto"` and `refine` on networks of many sizes, beside early stopping and dropout."""

import json
import warnings

import early_stopping
import keras
import numpy as np
from network_grid import LONGER

import tfsvi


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
            "warned": float(any("collapse" in str(each.message) for each in raised)),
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


def measured(method, cell, seed, options):
    """The scores after the short fit and the long one. Several processes can share a cache."""
    path = options.cache / f"{method} {cell} {seed}.json"
    if not path.exists():
        keras.utils.set_random_seed(seed)
        found = list(METHODS[method](cell, *cell.split(seed, options.data)))
        path.write_text(json.dumps(found, default=float))
        keras.backend.clear_session()
    return json.loads(path.read_text())
