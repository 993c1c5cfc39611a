"""tfsvi's contenders, and the list of all. Each yields `(name, scores)` for a task."""

import functools
import math
import tempfile
from pathlib import Path

import keras

import tfsvi
from benchmarks.common.harness import timed
from benchmarks.scoreboard import networks, peers, scores
from benchmarks.scoreboard.sets import rows_of
from tfsvi.sklearn import BayesianClassifier, BayesianRegressor

EXPORT_CHECK_ROWS = 4


def fitted_network(task, **model_options):
    """A user's own network, with every default but those in `model_options`."""
    keras.utils.set_random_seed(0)
    likelihood = tfsvi.likelihoods.Categorical() if task.classes else tfsvi.likelihoods.Gaussian()
    model = tfsvi.BayesianModel(networks.bayesian(task), likelihood, **model_options)
    model.compile("adam")
    epochs = math.ceil(networks.STEPS / math.ceil(len(task.y) / networks.BATCH_SIZE))
    model.fit(task.x, task.y, epochs=epochs, verbose=0, **groups_of(task))
    return model


def fitted_estimator(task, **options):
    estimator = BayesianClassifier if task.classes else BayesianRegressor
    return estimator(random_state=0, **options).fit(task.frame, task.y.ravel(), **groups_of(task))


def groups_of(task):
    return {} if task.groups is None else {"groups": task.groups}


def network_scores(task, model, exports=False):
    predictor = tfsvi.Predictor(model, quantiles=() if task.classes else scores.LEVELS)
    outputs = predictor.predict(task.x_test)
    if task.classes:
        found = scores.of_probabilities(task, outputs["probabilities"])
    else:
        log_likelihoods = predictor.distribution(task.x_test).log_prob(task.y_test)
        found = scores.of_quantiles(task, outputs["quantiles"][:, 0], log_likelihoods)
    return found | _file_size(model, task.x_test) if exports else found


def estimator_scores(task, estimator, exports=False):
    if task.classes:
        found = scores.of_probabilities(task, estimator.predict_proba(task.frame_test))
    else:
        quantiles = estimator.predict_quantiles(task.frame_test, scores.LEVELS)
        distribution = tfsvi.Predictor(estimator.model_).distribution(task.frame_test)
        found = scores.of_quantiles(task, quantiles, distribution.log_prob(task.y_test))
    return found | _file_size(estimator.model_, task.frame_test) if exports else found


def applies(contender, task):
    if contender == "gaussian_process" and task.classes:
        return False
    return task.frame is not None or contender in ("network", "ensemble")


def _file_size(model, x):
    rows = rows_of(x, slice(EXPORT_CHECK_ROWS))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.tflite")
        tfsvi.export.tflite(tfsvi.Predictor(model), path, batch_size=1, sample_inputs=rows)
        return {"bytes": path.stat().st_size}


def _network(task, exports):
    """One training serves both."""
    model, fitting = timed(fitted_network, task, refine=False)
    yield "unrefined", network_scores(task, model, exports) | {"seconds": fitting}
    _, refining = timed(model.refine, task.x, task.y, verbose=0, **groups_of(task))
    yield "network", network_scores(task, model, exports) | {"seconds": fitting + refining}


def _estimator(task, exports):
    estimator, seconds = timed(fitted_estimator, task)
    yield "estimator", estimator_scores(task, estimator, exports) | {"seconds": seconds}


def _peer(fit, task, exports):
    score, seconds = timed(fit, task)
    yield fit.__name__, score() | {"seconds": seconds}


RUNS = {
    "network": _network,
    "estimator": _estimator,
    "catboost": functools.partial(_peer, peers.catboost),
    "gaussian_process": functools.partial(_peer, peers.gaussian_process),
    "ensemble": functools.partial(_peer, peers.ensemble),
}
