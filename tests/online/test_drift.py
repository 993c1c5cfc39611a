import itertools

import numpy as np
import pytest
import scipy.signal

import tfsvi
from tests.online.streams import NOISE, classifier, online, regressor, rows
from tfsvi._online import drift

pytestmark = pytest.mark.slow


def delay(x, y, own=None):
    """The rows before the first alarm."""
    return np.append((own or online()).replay(x, y)["drift"] > 0.5, True).argmax()


@pytest.mark.parametrize("predictor", [regressor, classifier])
def test_it_is_quiet_while_nothing_moves(predictor):
    x, y = rows(2000, 2, predictor())
    twice = np.stack([np.nan * y, y], axis=1).reshape(-1)  # as late labels come
    found = online(predictor).replay(x.repeat(2, axis=0), twice)["drift"]
    assert found.max() < 0.5
    assert np.median(found) < 0.01


@pytest.mark.parametrize("change", ["target", "noise", "input", "spread of the inputs"])
def test_a_shift_of_one_deviation_is_found_within_50_rows(change):
    delays = []
    for seed in range(1, 10):
        x, y = rows(100, seed)
        errors = y - regressor().predict(x)["mean"]
        changed = {
            "target": (x, y + NOISE),
            "noise": (x, y + errors),
            "input": (np.add(x, [0, 1, 0]), None),
        }
        delays.append(delay(*changed.get(change, (2 * x, None))))
    assert np.median(delays) < 50


def test_a_clock_among_the_inputs_is_no_drift():
    x, y = rows(1000, 2)
    x[:, 0] = np.arange(1000) / 1000
    own = tfsvi.OnlinePredictor(regressor(), x[:300], y[:300], slopes=0)
    assert delay(x[300:], None, own) == 700
    assert delay(np.add(x[300:], [0, 2, 0]), None, own) < 50


def test_a_classifier_notices_wrong_labels():
    x, y = rows(100, 1, classifier())
    assert delay(x, (y + 1) % 3, online(classifier)) < 50


def test_the_alarm_ends_when_the_world_is_back():
    x, y = rows(600, 1)
    found = online().replay(x, y + 5 * (np.arange(600)[:, None] < 400))["drift"]
    assert found[20:400].min() > 0.99
    assert found[480:].max() < 0.5


@pytest.mark.parametrize(
    ("kind", "reference"),
    [*itertools.product(["normal", "skewed", "rare", "heavy"], [100, 1000]), ("runs", 1000)],
)
def test_a_chart_keeps_its_rate_of_false_alarms(kind, reference):
    random, alarms = np.random.default_rng(0), []
    for _ in range(30):
        shape = reference + 10_000, 4
        signals = {
            "normal": random.normal,
            "skewed": random.lognormal,
            "rare": lambda size: random.random(size) < [0.01, 0.03, 0.1, 0.2],
            "heavy": lambda size: random.standard_t(3, size),
            "runs": lambda size: scipy.signal.lfilter([1], [1, -0.8], random.normal(size=size), 0),
        }[kind](size=shape).astype("float32")
        known, starts = signals[:reference], np.arange(reference) == 0
        chart = drift.input_chart(known, starts)
        scaled = chart.scaler(signals[reference:])
        averages = scipy.signal.lfilter([chart.rate], [1, chart.rate - 1], scaled, 0)
        alarms.append(chart.excursions(np.float32(averages[:, None])).numpy() > 1)
    # The inputs have half of the stated rate. Runs are allowed for only roughly.
    assert np.mean(alarms) <= (1e-4 if kind == "runs" else 1e-4 / 2)
