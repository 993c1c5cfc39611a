"""Nothing that a sensor can do ruins the state."""

import functools
import math

import numpy as np
import pytest
import tensorflow as tf

import tfsvi
from tests.online.streams import NOISE, classifier, coverage, mean_error, online, regressor, rows
from tfsvi._online.replay import replay
from tfsvi._prediction import chunks

pytestmark = pytest.mark.slow

SHIFT = 2 * NOISE


@functools.cache
def learned():
    x, y = rows(300, 1)
    return online().replay(x, y + SHIFT)["next_state"]


def assert_recovers(state, after):
    x, y = rows(after + 500, 2)
    state = online().replay(x[:after], y[:after] + SHIFT, state)["next_state"]
    outputs = online().replay(x[after:], y[after:] + SHIFT, state)
    assert 0.86 <= coverage(outputs, y[after:] + SHIFT) <= 0.94
    assert np.mean((outputs["mean"] - y[after:] - SHIFT) ** 2) < 1.4 * NOISE**2
    assert np.mean(outputs["upper"] - outputs["lower"]) < 1.3 * 3.29 * NOISE


@pytest.mark.parametrize("absurd", [100, -9999, 3e37, np.inf])
def test_one_absurd_target_is_ignored(absurd):
    x, _ = rows(1, 3)
    state = online().predict(x, learned(), [absurd])["next_state"]
    assert mean_error(state, SHIFT) < mean_error(learned(), SHIFT) + 0.1
    before, after = (online().predict(x, each)["variance"] for each in (learned(), state))
    assert after < 1.2 * before


def test_an_absurd_row_is_ignored():
    state = online().predict([[1e8, 0, 0]], learned(), [0.0])["next_state"]
    assert mean_error(state, SHIFT) < mean_error(learned(), SHIFT) + 0.1


@pytest.mark.parametrize("stuck", ["inputs", "target", "both", "absurd"])
def test_it_recovers_from_a_stuck_sensor(stuck):
    x, y = rows(3000, 3)
    x = x if stuck in ("target", "absurd") else 0 * x + x[0]
    y = {"inputs": y, "absurd": 0 * y - 1e30}.get(stuck, 0 * y)
    outputs = online().replay(x, y, learned())
    assert all(np.isfinite(each).all() for each in outputs.values())
    assert_recovers(outputs["next_state"], after=300)


def test_a_classifier_recovers_from_a_stuck_label():
    (x, y), own = rows(3000, 3, classifier()), online(classifier)
    outputs = own.replay(x[:600], y[:600], own.replay(x, 0 * y)["next_state"])
    frozen, late = classifier().predict(x[:600]), (np.arange(100, 600), y[100:600])
    losses = [-np.log(each["probabilities"][late]).mean() for each in (outputs, frozen)]
    assert losses[0] < 1.05 * losses[1]


@pytest.mark.parametrize("memory", [None, math.inf])
def test_a_million_steps_stay_right(memory):
    """Half of them on one row, which leaves all other directions of the covariance untested."""
    own = tfsvi.OnlinePredictor(regressor(), *rows(100, 0), memory=memory, slopes=4)
    random, steps = np.random.default_rng(0), 10**6
    order = random.integers(1000, size=steps) * (abs(np.arange(steps) - steps / 2) > steps / 4)
    readings = {x: y[order] for x, y in chunks.predict(own.ensemble, rows(1000, 1)[0]).items()}
    y = np.float32(random.normal(readings["mean"] + SHIFT, NOISE))

    def step(*inputs):
        outputs = own.ensemble.step(*inputs)
        return {name: outputs[name] for name in ("mean", "lower", "upper", "next_state")}

    run = tf.function(functools.partial(replay, step), jit_compile=True, autograph=False)
    outputs = run(readings, np.zeros((1, own.state_size), "f"), y, np.zeros(steps, bool))
    covariances = own.ensemble.learner.unpacked(outputs.pop("next_state")).covariances
    last = {name: each.numpy()[-10_000:] for name, each in outputs.items()}
    assert np.linalg.eigvalsh(covariances)[..., 1:].min() > 0
    assert np.mean((last["mean"] - y[-10_000:]) ** 2) < 1.05 * NOISE**2
    assert coverage(last, y[-10_000:]) == pytest.approx(0.9, abs=0.005)
