"""A user's own network on a raw table."""

import pickle

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import tfsvi
from tests.helpers import assert_same, client, eager
from tests.tables.test_raw_tables import messy, served
from tfsvi._tables.encoding import Encoding
from tfsvi._tables.kinds import Category, Date, Number
from tfsvi.layers import Columns, DenseFlipout

pytestmark = pytest.mark.slow

(FRAME, PRICES, _), (NEW, NEW_PRICES, TRUTH) = messy(3000, 0), messy(1000, 1)
Y, NEW_Y = np.log(PRICES), np.log(NEW_PRICES)


def adapted(frame, y=None):
    (columns := Columns()).adapt(frame, y)
    return columns


def linear(columns, outputs=1):
    return keras.Model(columns.inputs, DenseFlipout(outputs)(columns(columns.inputs)))


@pytest.fixture(scope="module")
def model():
    keras.utils.set_random_seed(0)
    columns = adapted(FRAME, Y)
    hidden = DenseFlipout(32, "relu")(columns(columns.inputs))
    network = keras.Model(columns.inputs, DenseFlipout(1)(hidden))
    model = tfsvi.BayesianModel(network, tfsvi.likelihoods.Gaussian())
    model.compile(keras.optimizers.Adam(0.003))
    model.fit(FRAME, Y, epochs=40, verbose=0)
    return model


def test_every_kind_of_column_is_learned_from_and_no_effect_leaks_its_target(model):
    outputs = model.predict(NEW, verbose=0)
    mean, stddev = outputs["mean"][:, 0], np.sqrt(outputs["variance"][:, 0])
    assert np.std(mean - TRUTH) < 0.15  # the least of the columns adds 0.19
    assert 0.86 < np.mean(np.abs(mean - NEW_Y) < 1.645 * stddev) < 0.94
    assert np.std(model(NEW)[:, 0] - TRUTH) < 0.3


def test_its_files_take_raw_rows(model, tmp_path):
    rows = NEW[:20].assign(shop=["new", *NEW["shop"][1:20]])
    expected = model.predict(rows, verbose=0)["mean"]
    model.save(tmp_path / "m.keras")
    predictor = tfsvi.Predictor(keras.saving.load_model(tmp_path / "m.keras"))
    assert_same(pickle.loads(pickle.dumps(predictor)).predict(rows)["mean"], expected)

    text = {name: rows[name].fillna("").tolist() for name in ("shop", "colour (größe/ß)")}
    text["sold"] = rows["sold"].dt.strftime("%Y-%m-%d %H:%M:%S").tolist()
    cells = text | {x: rows[x].astype("float32").to_numpy() for x in rows if x not in text}
    tfsvi.export.saved_model(predictor, tmp_path / "1")
    assert_same(served(tmp_path / "1", cells)["mean"], expected, atol=0.003)
    report = tfsvi.export.tflite(predictor, tmp_path / "m.tflite")
    found = client("litert_client").Model(report.path).predict(cells)
    assert_same(found["mean"], expected, atol=0.003)
    values = {each["name"]: each["values"][0] for each in report.description["inputs"]}
    assert sorted(values["floor"]["levels"]) == [10, 20, 70]
    assert values["size"]["min"] < FRAME["size"].min()


def test_python_and_the_graph_give_the_same_features():
    columns = adapted(FRAME, Y)
    encoding = columns.encoding
    inputs = [tf.constant(x.read(x.name, NEW[x.name])) for x in encoding.columns]
    features = encoding.features(encoding.numbers("x", NEW))
    assert_same(columns(inputs), features, atol=2e-3)
    is_scaled = ~np.concatenate([*(each.indicators for each in encoding.columns), [True]])
    trained = encoding.training_features(encoding.numbers("x", FRAME))[:, is_scaled]
    assert_same(trained.mean(axis=0), np.zeros(is_scaled.sum()))
    assert set(trained.std(axis=0).round(6)) == {0, 1}  # one column is constant


@pytest.mark.parametrize("rows", [slice(None), slice(None, None, -2)])
def test_a_training_rows_effect_knows_nothing_of_its_own_target(rows):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"a": random.normal(size=3000), "shop": FRAME["shop"]})
    noise = random.normal(size=3000)
    encoding = adapted(frame, noise + np.unique(frame["shop"], return_inverse=True)[1] % 2).encoding
    numbers, effect = encoding.numbers("x", frame[rows]), encoding.spans[1].stop - 2
    as_new, trained = encoding.features(numbers), encoding.training_features(numbers)
    assert np.corrcoef(as_new[:, effect], noise[rows])[0, 1] ** 2 > 0.15**2
    assert np.corrcoef(trained[:, effect], noise[rows])[0, 1] ** 2 < 0.06**2


@pytest.mark.parametrize("labels", [np.array(["low", "high"]), np.array([0, 1])])
def test_a_lone_column_of_many_levels_tells_classes_apart(labels):
    shops = np.random.default_rng(0).integers(100, size=1000)
    frame = pd.DataFrame({"shop": [f"shop {each}" for each in shops]})
    model = eager(
        linear(adapted(frame, labels[shops % 2])), tfsvi.likelihoods.Bernoulli(), rate=0.3
    )
    model.fit(frame, shops % 2, 1000, epochs=10, verbose=0)
    assert tfsvi.metrics.evaluate(model, frame, shops % 2)["accuracy"] > 0.98


def test_a_table_of_targets_may_hold_numbers_and_labels():
    frame, y = FRAME[["shop"]], {"price": Y, "kind": np.where(Y > 2, "dear", "cheap")}
    first, second = (adapted(frame, each).encoding.columns[0] for each in (y, pd.DataFrame(y)))
    assert first.effects == second.effects
    assert len(first.effects[0]) == 4


def test_other_inputs_a_column_of_its_own_and_a_data_set():
    frame = pd.DataFrame({"town": ["a", "b"] * 50, "offset": np.arange(100.0) / 50})
    extra = np.random.default_rng(0).normal(size=(100, 1))
    columns, other = adapted(frame), keras.Input((1,), name="extra")
    joined = keras.layers.Concatenate()([columns(columns.inputs), other])
    outputs = DenseFlipout(1, seed=0)(joined) + columns.inputs["offset"][:, None]
    network = keras.Model(columns.inputs | {"extra": other}, outputs)
    model = eager(network, tfsvi.likelihoods.Gaussian(0.1, standardize=False), rate=0.1)
    x = {"town": frame["town"].to_numpy(str), "offset": frame["offset"].to_numpy(), "extra": extra}
    y = (frame["town"] == "a") + frame["offset"] + extra[:, 0]
    model.fit(tf.data.Dataset.from_tensor_slices((x, y)).batch(100), epochs=60, verbose=0)
    assert_same(model.predict(x, verbose=0)["mean"][:, 0], y.to_numpy(), atol=0.2)


def test_bad_uses_name_their_remedy():
    frame = pd.DataFrame({"a": np.arange(9.0), "b": 1})
    for message, call in {
        "Call `columns.adapt": lambda: Columns().inputs,
        "must be a DataFrame": lambda: adapted(frame.to_numpy()),
        "same name": lambda: adapted(frame[["a", "a"]]),
        "a target for each row": lambda: adapted(frame, [1, 2]),
        "float32 cannot carry": lambda: adapted(frame + 1e9),
        "Call it on `columns.inputs`": lambda: adapted(frame)(keras.Input((5,))),
        "must be a Functional": lambda: eager(keras.Sequential([adapted(frame), DenseFlipout(1)])),
        "No training row had a hole": lambda: eager(linear(adapted(frame))).fit(
            frame.assign(b=np.nan), frame["a"]
        ),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
    inner = linear(columns := adapted(frame))
    with pytest.raises(ValueError, match="Make a new `Columns`"):
        columns.adapt(frame)
    with pytest.raises(ValueError, match="not inside another model"):
        eager(keras.Model(columns.inputs, inner(columns.inputs)))


@pytest.mark.parametrize("as_matrix", [True, False])
def test_columns_that_share_their_ops_get_the_features_that_each_would_alone(as_matrix):
    columns = [
        Number("skewed", 2.0, knee=(1.0, 0.5), surprise=3.0),
        Category("level", ("a", "b", "c"), common=2),
        Number("holes", 0.0, has_holes=True),
        Date("day", periods=(7.0,)),
        Number("both", -1.0, has_holes=True, knee=(0.0, 2.0)),
        Number("plain", 5.0),
        Category("pair", ("a", "b"), common=2, surprise=2.0),
        Category("effects", ("a", "b", "c"), common=1, effects=((0.0,), (1.0,), (2.0,), (3.0,))),
    ]
    numbers = np.random.default_rng(0).integers(-1, 3, (40, 8)).astype(float)
    numbers[:, [0, 2, 3, 4, 5]] += np.random.default_rng(1).choice([0.3, np.nan], (40, 5))
    each = [tf.constant(x[:, None]) for x in numbers.T]
    alone = [column.features(x) for column, x in zip(columns, each, strict=True)]
    surprise = np.sqrt(sum(np.square(x) for _, x in alone))
    expected = np.hstack([*(x for blocks, _ in alone for x in blocks), surprise])
    found = Encoding(columns).unscaled(tf.constant(numbers) if as_matrix else each)
    np.testing.assert_allclose(found, expected, rtol=1e-12, equal_nan=False)


@pytest.mark.parametrize("names", ["id size", "id town", "shop", "shop size", "id shop", "week"])
def test_columns_with_factors_of_zero_export_with_an_open_batch(names, tmp_path):
    rows = np.arange(300)
    ids = [f"row {each}" for each in rows]
    columns = {
        "id": ids,  # a new level is no surprise, here and among the shops
        "shop": np.where(rows < 200, [f"shop {each % 40}" for each in rows], ids),
        "week": pd.date_range("2020-01-06", periods=300, freq="7D"),  # no period divides a week
        "size": rows / 300,
        "town": ["a", "b"] * 150,
    }
    frame = pd.DataFrame(columns)[names.split()]
    likelihood = tfsvi.likelihoods.Gaussian(0.1, standardize=False)
    predictor = tfsvi.Predictor(eager(linear(adapted(frame, rows % 2)), likelihood))
    report = tfsvi.export.tflite(predictor, tmp_path / "m.tflite")
    cells = frame.astype({x: str for x in frame if x != "size"}).to_dict("list")
    found, expected = (
        client("litert_client").Model(report.path).predict(cells),
        predictor.predict(frame),
    )
    assert_same([found["mean"], found["variance"]], [expected["mean"], expected["variance"]])
