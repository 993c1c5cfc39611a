"""Online predictors on a world that drifts, and the comparison of a runtime's closed loop."""

import functools

import keras
import numpy as np

import tfsvi
from tests.helpers import assert_same, eager, mlp
from tfsvi.likelihoods import Categorical, Gaussian

KINDS = "regression", "classifier"
STEPS = 1000


def stream(kind, seed, rows=STEPS):
    """A tenth of the outcomes are unknown, and the inputs move after 700 rows."""
    random, time = np.random.default_rng(seed), np.arange(rows)[:, None]
    x = random.normal(size=(rows, 3)) + 1.5 * (time > 700)
    signal = x * (1 + np.sin(time / 60 + [0, 2, 4])) + np.sin(time / 90 + [1, 3, 5])
    signal += random.normal(scale=0.3, size=signal.shape)
    y = signal[:, :1] + 10 if kind == "regression" else signal.argmax(axis=1, keepdims=True)
    return np.float32(x), np.float32(np.where(random.random((rows, 1)) < 0.1, np.nan, y))


@functools.cache
def online(kind, refine=False):
    """The classifier also has an int32 output, `action`."""
    keras.utils.set_random_seed(0)
    x, y = stream(kind, 0, 600)
    x, y = (each[np.isfinite(y[:, 0])] for each in (x, y))
    parts = (mlp(), Gaussian()) if kind == "regression" else (mlp(3), Categorical())
    model = eager(*parts, rate=0.1, refine=refine)
    model.fit(x[:200], y[:200, 0], batch_size=200, epochs=10, verbose=0)
    costs = None if kind == "regression" else [*(1 - np.eye(3)), [0.3] * 3]
    return tfsvi.OnlinePredictor(
        tfsvi.Predictor(model, samples=8, costs=costs), x[200:], y[200:, 0]
    )


def batch_of_streams(kind, size):
    """`[steps, size, ...]`. The second of several has NaN and absurd values."""
    x, y = (
        np.stack(each, 1) for each in zip(*(stream(kind, 1 + i) for i in range(size)), strict=True)
    )
    if size > 1:
        x[5::50, 1, 0], x[7::50, 1, 1], y[9::50, 1] = np.nan, 1e30, 1e20
    return x, y


def steps_of(x, y):
    return [{"features": a.tolist(), "target": b.tolist()} for a, b in zip(x, y, strict=True)]


def assert_answers(actual, expected):
    """Sets and actions must be the same, and each number within 0.0001 or 0.01%."""
    expected = {name: np.float64(x) for name, x in expected.items() if name != "next_state"}
    actual = {name: np.float64(x).reshape(expected[name].shape) for name, x in actual.items()}
    assert_same(actual, expected, rtol=1e-4, atol=1e-4)


def assert_closed_loop(predictor, x, y, answers, states):
    """Each row of the batch gave what Python gives for its stream alone."""
    assert len(answers) == STEPS
    for row in range(x.shape[1]):
        is_sound = (np.abs(x[:, row]) < 1e9).all(axis=1)  # and Python refuses the others
        targets = y[is_sound, row]
        if "probabilities" in answers[0]:
            targets = np.where(targets < 3, targets, np.nan)
        expected = predictor.replay(x[is_sound, row], targets)
        found = {name: np.float64([each[name][row] for each in answers]) for name in answers[0]}
        assert_answers({name: each[is_sound] for name, each in found.items()}, expected)
        assert_same(np.float64(states)[row], expected["next_state"][0], rtol=1e-3, atol=1e-3)
        key = "mean" if "mean" in found else "probabilities"
        assert np.isnan(found[key][~is_sound]).all()
        frozen = predictor.predict(x[is_sound, row])[key]
        assert np.abs(expected[key] - frozen).mean() > 0.05  # so that there was something to match
        assert expected["drift"].min() < 0.5 < expected["drift"].max()


def arguments_of(report):
    """For closed_loop.py."""
    names = (
        ",".join(x["name"] for x in report.description[side]) for side in ("inputs", "outputs")
    )
    return [str(report.path), str(report.arena_bytes), *names]
