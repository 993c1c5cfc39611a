"""What is planted in a model's rows must be in none of its files."""

import io
import pickle
import re
import zipfile

import h5py
import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from scipy.spatial.distance import cdist
from tensorflow.core.protobuf import saved_model_pb2

from tests.helpers import (
    FIXTURES,
    assert_same,
    compiled,
    eager,
    mlp,
    needs_keras_3_16,
    refinement_of,
    regression_data,
    untrained,
)
from tfsvi import OnlinePredictor, Predictor, export, likelihoods
from tfsvi._data.identities import identities
from tfsvi._data.sources import Batching, read_data
from tfsvi._refinement.fitting import novelty
from tfsvi._refinement.fitting.update import CELL_RADIUS
from tfsvi._tables.layer import columns_of
from tfsvi.export import _graph, _litert
from tfsvi.export._converter import convert
from tfsvi.export._flatbuffer import Flatbuffer
from tfsvi.layers import DenseFlipout
from tfsvi.sklearn import BayesianClassifier, BayesianRegressor

pytestmark = pytest.mark.slow

SECRET = "@private.example"
WIDE = 8  # columns, among which no direction is met by chance


def constants_of(path):
    file = Flatbuffer(path.read_bytes())
    found = [file.value(at) for graph in file.each_graph() for at in range(len(graph.tensors))]
    return [each for each in found if each is not None]


def stages_of(model, x):
    """The rows at each step of the model's graph, each `[rows, width]`."""
    graph = _graph.TFLiteGraph(Predictor(model, samples=2).ensemble, x)
    return stages_in(convert(graph), graph.rows_of(x), len(x))


def stages_in(content, rows, count):
    indices = range(len(Flatbuffer(content).graph.tensors))
    (found,) = _litert.tensors(content, rows, count, indices)
    return [y for y in map(np.squeeze, found.values()) if y.ndim == 2 and len(y) == count]


def rows_among(arrays, stages):
    """How many rows point, at some stage and once that is whitened, along a row of an array.

    A patch's triangular factors, and the nearly one-hot rows of its precision, point along the
    middles of cells that rows lie near. They have a test of their own.
    """
    matrices = [np.float64(x) for x in map(np.squeeze, arrays) if x.ndim == 2 and x.dtype != object]
    matrices = [x for x in matrices if np.triu(x, 1).any() and np.tril(x, -1).any()]
    found = np.zeros(len(stages[0]), bool)
    for stage in (x for x in stages if WIDE <= x.shape[1] <= 64):
        _, sizes, axes = np.linalg.svd(np.float64(stage), full_matrices=False)
        if sizes[WIDE - 1] <= 1e-4 * sizes[0]:
            continue
        whitening = (axes.T / np.maximum(sizes, 1e-30))[:, sizes > 1e-4 * sizes[0]]
        for matrix in (y for x in matrices for y in (x, x.T) if y.shape[1] == stage.shape[1]):
            is_one_hot = np.abs(matrix).max(axis=1) > 0.99 * np.linalg.norm(matrix, axis=1)
            is_one_hot &= (np.abs(matrix) < 1e-3).any(axis=1)
            is_flat = (matrix == matrix[:, :1]).all(axis=1)  # as an unused input's variances are
            with np.errstate(invalid="ignore", over="ignore"):
                a, b = (x @ whitening for x in (stage, matrix[~is_one_hot & ~is_flat]))
                a, b = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (a, b))
                found |= (np.abs(a @ b.T) > 0.9999).any(axis=1)
    return found.sum()


def arrays_in(content):
    """Of each of NumPy's archives in these bytes, and of the archives that those hold."""
    arrays, ends = [], [each.start() + 22 for each in re.finditer(b"PK\x05\x06", content)]
    for end in ends:  # `zipfile` finds an archive's start from its end
        with zipfile.ZipFile(io.BytesIO(content[:end])) as archive:
            arrays += [np.load(io.BytesIO(archive.read(name))) for name in archive.namelist()]
    return arrays


def contents_of(keras_file):
    """Its unpacked bytes, and the arrays of the model's state."""
    with zipfile.ZipFile(io.BytesIO(keras_file)) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    with h5py.File(io.BytesIO(parts["model.weights.h5"])) as weights:
        return b"".join(parts.values()), arrays_in(weights["vars/state"][()].tobytes())


def files_of(model, x, folder, quantize):
    """Each kind's bytes and arrays."""
    predictor, options = Predictor(model, samples=8), {"sample_inputs": x}
    path = export.tflite(predictor, folder / "m", quantize=quantize, **options).path
    yield "tflite", path.read_bytes(), constants_of(path)
    path = export.saved_model(predictor, folder / "1", warmup=True, **options).path
    (graph,) = saved_model_pb2.SavedModel.FromString(
        (path / "saved_model.pb").read_bytes()
    ).meta_graphs
    functions = graph.graph_def.library.function
    nodes = [*graph.graph_def.node, *(node for each in functions for node in each.node_def)]
    arrays = [tf.make_ndarray(node.attr["value"].tensor) for node in nodes if node.op == "Const"]
    yield "SavedModel", b"".join(x.read_bytes() for x in path.rglob("*") if x.is_file()), arrays
    model.save(folder / "m.keras")
    yield ".keras", *contents_of((folder / "m.keras").read_bytes())
    yield "pickled predictor", (content := pickle.dumps(predictor)), arrays_in(content)


def assert_nothing_in(files, stages, values):
    """`values` are planted numbers, and the hashes of rows."""
    marks = [SECRET.encode(), *(each.tobytes() for each in values)]
    floats = [each for each in values if each.dtype == float]
    marks += [x for each in floats for x in (np.float32(each).tobytes(), f"{each:.6g}".encode())]
    for kind, content, arrays in files:
        assert arrays, kind
        assert not [each for each in marks if each in content], kind
        assert not rows_among(arrays, stages), kind


def random_table(random):
    """With extremes and medians that are recognisable, copies, and levels of up to 4 rows."""
    rows, columns = 2 * int(random.integers(45, 130)) + 1, int(random.integers(WIDE, 13))
    x = random.normal(size=(rows, columns)) * 10.0 ** random.integers(0, 4, columns)
    y = np.sin(x[:, 0] / x[:, 0].std()) + x[:, 1] / x[:, 1].std() + 0.2 * random.normal(size=rows)
    frame = pd.DataFrame(x).add_prefix("x").assign(skewed=random.lognormal(5, 1.5, rows))
    planted = frame.agg(["min", "median", "max"]).to_numpy().ravel()
    frame["email"] = [f"{n}{SECRET}" for n in range(rows)]
    frame["town"] = [*(f"{n // 4}{SECRET}" for n in range(11)), *random.choice([*"ab"], rows - 11)]
    frame["code"] = pd.Categorical([7_654_321, *random.choice([1, 2], rows - 1)])
    return frame, y, [*planted, np.float64(7_654_321)]


@pytest.mark.parametrize(
    ("seed", "make", "targets", "quantize"),
    [
        (0, BayesianRegressor, lambda y: y, None),
        (1, lambda **x: BayesianRegressor(likelihood=likelihoods.Gamma(), **x), np.exp, "float16"),
        (2, lambda **x: BayesianClassifier((60, 60), **x), lambda y: y > 0, "int8"),
        (3, lambda **x: BayesianRegressor(noise=0, **x), lambda y: y, None),
    ],
)
@pytest.mark.filterwarnings("ignore:`update` leaves out 4 row")
def test_no_file_of_an_estimator_holds_a_row_or_a_rare_level(
    seed, make, targets, quantize, tmp_path
):
    frame, y, planted = random_table(random := np.random.default_rng(seed))
    towns = ["new"] * 5 + [f"new{SECRET}"] * 4
    new = frame[-9:].assign(x0=frame["x0"].max() * random.uniform(2, 3, 9), town=towns)
    estimator = make(random_state=seed, steps=200, rank=256).fit(frame, targets(y))
    estimator.update(new, targets(y[-9:]))
    x = pd.concat([frame, new])
    files = list(files_of(estimator.model_, x, tmp_path, quantize))
    files.append(("pickle", *contents_of(estimator.__getstate__()["_model"][0])))
    files.append(("the rest of it", pickle.dumps(estimator), files[-1][-1]))
    stages = stages_of(estimator.model_, x)
    if getattr(estimator, "noise", None) == 0:  # then only its exports must not hold them
        assert rows_among(files[-1][-1], stages) == len(x) - 4
        files = [each for each in files if each[0].startswith(("tflite", "SavedModel"))]
    assert_nothing_in(files, stages, [*planted, *estimator.model_.state.history.held_out])


@pytest.mark.parametrize(("seed", "quantize"), [(8, None), (5, "int8")])
def test_no_file_of_a_keras_model_holds_a_row(seed, quantize, tmp_path):
    random = np.random.default_rng(seed)
    x = np.float32(random.normal(size=(random.integers(81, 200), width := WIDE + seed)))
    hidden = [keras.layers.Dense(20, "tanh"), DenseFlipout(int(random.integers(9, 20)), "tanh")]
    network = keras.Sequential([keras.Input((width,)), *hidden, DenseFlipout(1)])
    likelihood, y = likelihoods.Gaussian(), x[:, 0] + 0.1 * random.normal(size=len(x))
    if seed % 2:
        likelihood, y = likelihoods.Bernoulli(), np.sin(2 * x[:, 0]) > 0
    model = compiled(network, likelihood, alpha="auto")
    model.fit(x[3:], y[3:], epochs=2, verbose=0)
    model.refine(np.tile(x[3:], (12, 1)), np.tile(y[3:], 12), 256, num_examples=len(x))
    x[:3] *= 4
    model.update(x[:3], y[:3])
    files = list(files_of(model, x, tmp_path, quantize))
    path = export.tflite(
        Predictor(model), tmp_path / "i", quantize="full_int8", sample_inputs=np.tile(x, (3, 1))
    ).path
    files.append(("full_int8", path.read_bytes(), constants_of(path)))
    values = [*np.float64([*x.min(axis=0), *x.max(axis=0), *x[0]]), *identities([x])]
    assert_nothing_in(files, stages_of(model, x), values)


def test_a_student_holds_none_of_the_rows_that_taught_it(tmp_path):
    x, y = regression_data(150, WIDE + 2)
    x[:, 0] = 4321.125 * (np.arange(150) == 0)  # which a mean would give away
    (model := untrained(mlp(features=WIDE + 2))).refine(x[:100] / 100, y[:100] - 10)
    report = export.tflite(Predictor(model), tmp_path / "m", max_bytes=9_000, sample_inputs=x)
    assert "student" in report.choice
    content, arrays = report.path.read_bytes(), constants_of(report.path)
    values = np.float64([*x[:, 1:].min(axis=0), *x.max(axis=0), *x[0], *x[-1, 1:]])
    assert_nothing_in(
        [("student", content, arrays)], stages_in(content, {"features": x}, 150), values
    )
    stored = np.abs(np.concatenate([each.ravel() for each in arrays]))
    assert not np.isclose(stored[:, None], 4321.125 / np.array([1, 149, 150, 132]), 1e-3).any()


@pytest.mark.parametrize(("in_centers", "expected"), [(True, 60), (False, 3)])
def test_the_search_finds_rows_where_there_are_some(in_centers, expected, monkeypatch):
    (x, y), model = regression_data(60, WIDE), untrained(mlp(features=WIDE))
    if in_centers:
        monkeypatch.setattr(novelty, "group_means", lambda rows, _: rows)
        model.refine(x, y - 10)
    else:
        monkeypatch.setattr("tfsvi._refinement.fitting.update.on_grid", lambda rows, _: rows)
        model.refine(x[3:], y[3:] - 10)
        x[:3] *= 4
        model.update(x[:3], y[:3] - 10)
    assert rows_among(arrays_in(pickle.dumps(Predictor(model))), stages_of(model, x)) == expected


def linear(width):
    return untrained(keras.Sequential([keras.Input((width,)), DenseFlipout(1)]), 0.2)


def test_the_axes_of_novelty_do_not_give_a_row_that_is_alone_in_a_column():
    x, y = regression_data(400, 6)
    x[:, 0], x[:, 2] = np.arange(400) == 0, x[:, 1] + x[:, 2]
    (model := linear(6)).refine(x, y - 10)
    (distance,) = refinement_of(model).novelty.distances
    scaling, stretches = distance.scaling, np.linalg.norm(distance.axes, axis=0)
    axes = distance.axes / stretches / scaling.factors[:, None]
    variances = stretches**-4 / np.mean(stretches**-4) * 1.001 - 0.001
    covariance = axes * variances @ axes.T
    slopes, means = covariance / covariance.diagonal()[:, None], scaling.center
    assert slopes[1, 2] == pytest.approx(np.polyfit(x[:, 1], x[:, 2], 1)[0], abs=1e-4)
    # The other columns' regression on the first one would pass through its lone row.
    assert_same(means[1:] + slopes[0, 1:] * (1 - means[0]), x[:, 1:].mean(axis=0), atol=1e-4)


def test_a_patch_knows_rows_only_by_the_middles_of_their_cells():
    (x, y), model = regression_data(300, 2), linear(2)
    model.refine(x, np.sin(x[:, 0]) + y[:, 0] - 10)
    rows = np.array([[7.123, -3.456], [7.456, -3.123], [6.77, -3.02], [-5.31, 2.5]])
    before = model.predict(rows, verbose=0)
    model.update(rows, targets := before["mean"] + (stddev := before["variance"] ** 0.5))
    assert (abs(model.predict(rows, verbose=0)["mean"] - targets) < 0.1 * stddev).all()
    refinement, rows = refinement_of(model), tf.constant(rows)
    (patch,), (correction,) = refinement.patches, refinement.corrections
    views = refinement.novelty.distances[0](rows).coordinates, np.zeros((4, 1))
    places = np.hstack([*views, correction.features.coordinates(rows)]) / refinement.length
    distances = cdist(places, patch.points).min(axis=1)
    assert 0.02 < distances.min() <= distances.max() < 2 * CELL_RADIUS
    # The precision holds one weight for each point, and no trace of where its row lay.
    inverse = np.linalg.inv(patch.features(patch.points))
    weights = inverse.T @ (patch.precisions[0] - np.eye(len(inverse))) @ inverse
    assert_same(weights, np.diag(np.diag(weights)), atol=1e-6 * weights.max())


def test_a_loaded_model_finds_its_held_out_rows_again(tmp_path):
    (x, y), model = regression_data(200), eager(alpha="auto")
    model.fit(x, y, 200, verbose=0)
    model.save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    for rows in (slice(None), slice(150)):
        data = read_data(model._inspector, (x[rows], y[rows], None), Batching(None))
        found = loaded._trainer.steering.held_out_among(data)
        assert len(found) > 20
        assert set(found) <= set(model._trainer.steering.held_out)
    for each in (model, loaded):
        each.refine(x, y, 64)
    assert_same(loaded.predict(x, verbose=0), model.predict(x, verbose=0))


def test_no_heavy_row_and_no_lone_value_is_stored(tmp_path):
    random, is_first = np.random.default_rng(0), np.arange(200) == 0
    frame = pd.DataFrame(
        {
            "income": np.where(is_first, 1_234_567, random.lognormal(9, 1, 200).round()),
            "payout": np.where(is_first, 73_419.37, np.nan),
            "debt": 4321.125 * is_first,
            "died": pd.to_datetime(np.where(is_first, "2021-07-19", None)),
        }
    )
    estimator = BayesianRegressor(steps=9, rank=8, likelihood=likelihoods.Poisson())
    estimator.fit(frame, np.where(is_first, 8317, 3), sample_weight=1 + 999 * is_first)
    encoding = columns_of(estimator.model_.network).encoding
    report, (center, factor, limits) = export.tflite(estimator, tmp_path / "m"), encoding.scaling
    with np.errstate(invalid="ignore", divide="ignore"):
        limits = np.divide(limits, factor) + center
    fills = [each.fill for each in encoding.columns]
    stored = [*limits.ravel(), *fills, *np.exp(np.hstack(estimator.likelihood_.get_weights()))]
    stored += [*(np.array(center) * 1199 / 1000), *encoding.columns[0].knee]
    assert not np.isclose(np.c_[stored], [1_234_567, 73_419.37, 4321.125, 8317], 1e-3).any()
    assert "2021" not in str(report.description)


def test_a_few_sample_rows_give_no_range(tmp_path):
    x, _ = regression_data(4)
    report = export.tflite(Predictor(untrained(mlp())), tmp_path / "m", sample_inputs=x)
    assert [list(each) for each in report.description["inputs"][0]["values"]] == [["label"]] * 3


def test_a_column_that_loses_most_of_its_levels_says_so():
    frame, quick = (
        pd.DataFrame({"kind": [*"abcdefgh"] * 4}),
        BayesianRegressor(steps=1, refine=False),
    )
    with pytest.warns(UserWarning, match=r"X\['kind'\]` tells little"):
        quick.fit(frame, np.arange(32), sample_weight=100)


@needs_keras_3_16
@pytest.mark.parametrize("write", [export.tflite, export.saved_model])
def test_a_model_that_was_saved_with_rows_exports_once_it_is_refined_again(write, tmp_path):
    model = keras.saving.load_model(FIXTURES / "format_3.keras")
    for each in (model, [untrained(mlp()), model]):
        with pytest.raises(ValueError, match=r"holds training rows.*model.refine"):
            write(Predictor(each), tmp_path / "m")
    assert not list(tmp_path.iterdir())
    model.refine(*regression_data(), rank=32)
    assert write(Predictor(model), tmp_path / "m").size


@needs_keras_3_16
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_an_estimator_that_was_saved_with_rare_levels_is_not_exported(tmp_path):
    saved = pickle.loads((FIXTURES / "format_3_levels.pickle").read_bytes())
    assert_same(saved["regressor"].predict(pd.DataFrame(saved["rows"])), saved["means"])
    with pytest.raises(ValueError, match="Fit the estimator again"):
        export.tflite(saved["regressor"], tmp_path / "m")
    (ranges,) = export.tflite(saved["plain"], tmp_path / "m").description["inputs"][0]["values"]
    assert "max" not in ranges


@pytest.mark.parametrize("rows", [21, 201])
def test_an_online_predictor_holds_none_of_its_rows(rows, tmp_path):
    random = np.random.default_rng(0)
    x, y = np.float32(random.lognormal(size=(rows, WIDE))), random.normal(size=rows)
    x[:, 0] = np.where(np.arange(rows) == 3, x[:, 0], 0)  # which one row alone has
    model = untrained(mlp(features=WIDE, activation="tanh"))
    online = OnlinePredictor(Predictor(model), x, y)
    path, pickled = export.tflite(online, tmp_path / "m").path, pickle.dumps(online)
    files = (
        ("tflite", path.read_bytes(), constants_of(path)),
        ("pickle", pickled, arrays_in(pickled)),
    )
    planted = [np.float64(each) for each in (*x.ravel(), *y) if each]
    assert_nothing_in(files, stages_of(model, x), [*planted, np.float64(x[3, 0]) / rows])
