"""`calibrate(by=)`, on groups whose noise differs in a way that the model does not know."""

import functools
import pickle

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

from tests.export.files import answers, on_columns
from tests.helpers import assert_same, eager, mlp, needs_micro, untrained
from tfsvi import Predictor, export
from tfsvi.export import _litert
from tfsvi.layers import DenseFlipout
from tfsvi.likelihoods import Bernoulli, Categorical, Poisson

pytestmark = pytest.mark.slow

NOISES = {"north": 1.0, "south": 4.0, None: 20.0}


def table(rows, seed):
    random = np.random.default_rng(seed)
    group = random.choice(3, rows, p=[0.6, 0.25, 0.15])
    region, zone = np.array(list(NOISES))[group], np.array([0.1, 7, np.nan])[group]
    frame = pd.DataFrame({"size": random.normal(size=rows), "region": region, "zone": zone})
    return frame, random.normal(0, np.array(list(NOISES.values()))[group]), group


def matrix(rows, seed):
    frame, y, group = table(rows, seed)
    return np.float32(np.column_stack([frame["size"], group, frame["size"] ** 2])), y, group


def coverages(outputs, y, group):
    lower, upper = (np.ravel(outputs[name]) for name in ("lower", "upper"))
    return pd.Series((lower <= y) & (y <= upper)).groupby(group).mean().to_numpy()


@functools.cache
def on_table():
    return on_columns(table(300, 0)[0])


@functools.cache
def by_region():
    return on_table().calibrate(*table(8000, 1)[:2], by="region")


def test_each_group_is_covered_in_python_and_in_both_files(tmp_path):
    frame, y, group = table(20_000, 2)
    assert coverages(on_table().calibrate(frame, y).predict(frame), y, group).min() < 0.5
    predictor = pickle.loads(pickle.dumps(by_region()))
    expected = predictor.predict(frame)
    assert_same(coverages(expected, y, group), np.full(3, 0.9), atol=0.03)  # 3 standard errors

    rows = {name: np.float32(frame[name][:50]) for name in ("size", "zone")}
    regions = {"model.tflite": np.int32(group[:50]), "1": frame["region"][:50].fillna("").tolist()}
    for write, name in ((export.tflite, "model.tflite"), (export.saved_model, "1")):
        report = write(predictor, tmp_path / name)
        assert (report.description["by"], report.description["groups"]) == ("region", [*NOISES])
        found = answers(report.path, region=regions[name], **rows)
        assert_same(found["upper"], expected["upper"][:50], 1e-4)


def test_a_column_of_numbers_with_holes_makes_the_same_groups():
    by_zone, frame = on_table().calibrate(*table(8000, 1)[:2], by="zone"), table(50, 2)[0]
    assert_same(by_zone.predict(frame), by_region().predict(frame))
    with pytest.raises(ValueError, match=r"x\['zone'\]` has 8 in row 0.*\[None, 0.1, 7\]"):
        by_zone.predict(frame.assign(zone=8))


def test_a_new_group_is_refused_in_python_and_gets_the_widest_threshold_in_a_graph():
    frame, predictor = table(4, 2)[0], by_region()
    frame["region"] = [" North", "south", None, "west"]
    for predict in (
        predictor,
        predictor.predict,
        functools.partial(predictor.predict, batch_size=1),
    ):
        with pytest.raises(ValueError, match=r"has 'west' in row 3, which is none of the groups"):
            predict(frame)
    tensors = {name: tf.constant(frame[name].fillna("").tolist()) for name in ["region"]}
    tensors |= {name: tf.constant(frame[name], tf.float32) for name in ("size", "zone")}
    outputs = tf.function(predictor)(tensors)
    widths = np.ravel((outputs["upper"] - outputs["mean"]) / outputs["variance"] ** 0.5)
    assert widths[0] < widths[1] < widths[2] == pytest.approx(widths[3], 1e-5)


@pytest.mark.parametrize(
    ("by", "change", "message"),
    [
        ("Region", {}, r"columns, \['region', 'size', 'zone'\]\. Received: 'Region'"),
        (3, {}, "`by` must be at most 2"),
        (["north"] * 200, {}, "the name or the position .* Received a list"),
        ("size", {}, "at least 9 rows of each group at `level=0.9`, but 200 of 200 have fewer"),
        ("region", {"region": ["south"] * 8 + ["north"] * 192}, r"1 of 2 .*: \{'south': 8\}"),
        ("region", {"region": "west"}, "has 'west' in row 0, .* the model does not know it"),
    ],
)
def test_groups_that_cannot_be_calibrated_are_refused(by, change, message):
    frame, y, _ = table(200, 1)
    with pytest.raises((ValueError, TypeError), match=message):
        on_table().calibrate(frame.assign(**change), y, by=by)


def test_no_file_can_hold_a_value_of_fewer_than_five_rows():
    x, y, _ = matrix(100, 0)
    x[:4, 1] = 12345
    with pytest.raises(ValueError, match=r"at least 5 rows of each group at `level=0\.5`"):
        Predictor(untrained(mlp())).calibrate(x, y, 0.5, by=1)


def test_a_named_input_groups_skewed_intervals_from_batches():
    inputs = {
        "size": keras.Input((1,), name="size"),
        "shop": keras.Input((), None, "int64", name="shop"),
    }
    hidden = keras.layers.Embedding(3, 1)(inputs["shop"] % 3) + inputs["size"]
    predictor = Predictor(eager(keras.Model(inputs, DenseFlipout(1)(hidden)), Poisson()), samples=4)
    x, y, group = matrix(600, 0)
    rows, counts = {"size": x[:, 0], "shop": 2**40 + group}, np.abs(y).round()
    batches = tf.data.Dataset.from_tensor_slices((rows, counts)).batch(300)
    found = predictor.calibrate(batches, by="shop").predict(rows)
    own = {name: values[group == 2] for name, values in rows.items()}
    alone = predictor.calibrate(own, counts[group == 2]).predict(own)
    assert_same(found["upper"][group == 2], alone["upper"])


@pytest.mark.parametrize(("likelihood", "width"), [(Categorical, 2), (Bernoulli, 1)])
def test_sets_cover_each_class_in_each_group(likelihood, width):
    x, y, group = matrix(1500, 0)
    predictor, labels = Predictor(eager(mlp(width), likelihood()), samples=4), np.int32(y > 0.5)
    sets = predictor.calibrate(x, labels, by=1, by_class=True).predict(x)["prediction_set"]
    covered = pd.Series(sets[range(len(x)), labels]).groupby([group, labels]).mean()
    assert ((covered >= 0.9) & (covered < 0.93)).all()


@needs_micro
def test_a_file_finds_each_groups_threshold_again(tmp_path):
    x, y, group = matrix(300, 0)
    predictor = Predictor(untrained(mlp()), samples=8).calibrate(x, 9 * y, by=1)
    report = export.tflite(predictor, tmp_path / "model", batch_size=2, calibration_data=(x, y))
    assert report.obstacles["tflite_micro"] == []
    assert report.description["by_place"] == ["features", 1]
    found = coverages(_litert.run(report.path.read_bytes(), {"features": x}, 2), y, group)
    assert_same(found, np.ceil(0.9 * (np.bincount(group) + 1)) / np.bincount(group))
