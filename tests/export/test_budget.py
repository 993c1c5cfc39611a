"""`max_bytes`."""

import re

import keras
import numpy as np
import pandas as pd
import pytest
import scipy.special
import scipy.stats
import tensorflow as tf

import tfsvi
from tests.export.files import IMAGES, answers, small
from tests.helpers import assert_same, classification_data, client, regression_data, untrained
from tfsvi import Predictor, export, likelihoods
from tfsvi.export import _micro
from tfsvi.export._budget import judge
from tfsvi.export._budget.made_up import RowMaker
from tfsvi.export._budget.teaching import Teacher
from tfsvi.export._graph import TFLiteGraph
from tfsvi.layers import Conv2DFlipout, DenseFlipout
from tfsvi.sklearn import BayesianRegressor

pytestmark = pytest.mark.slow

X, Y = regression_data(200)
BUDGET = 20_000


def wide(likelihood=None, outputs=1, seed=0):
    keras.utils.set_random_seed(seed)
    hidden = [DenseFlipout(64, "relu", init_stddev=0.05) for _ in range(2)]
    last = DenseFlipout(outputs, init_stddev=0.05)
    network = keras.Sequential([keras.Input((3,), name="features"), *hidden, last])
    if likelihood is None:
        return untrained(network)
    return tfsvi.BayesianModel(network, likelihood, alpha=1.0, refine=False)


def run(report, rows):
    return client("litert_client").Model(report.path).predict(rows)


def table(rows, seed):
    random = np.random.default_rng(seed)
    size, age = random.normal(size=(2, rows))
    town = random.choice(["Oslo", "Rome", "Lima"], rows)
    y = np.sin(2 * size) + 0.5 * age + (town == "Rome") + 0.2 * random.normal(size=rows)
    age[random.random(rows) < 0.1] = np.nan
    return pd.DataFrame({"size": 1000 + 50 * size, "age": age, "town": town}), y


@pytest.fixture(scope="module")
def distilled(tmp_path_factory):
    """A calibrated estimator on a raw table, and the report of its student."""
    (x, y), held_out = table(400, 0), table(200, 1)
    model = BayesianRegressor(steps=1500, random_state=0).fit(x, y).model_
    predictor = Predictor(model, quantiles=(0.1, 0.9)).calibrate(*held_out, 0.8)
    options = {"max_bytes": BUDGET, "batch_size": 1, "sample_inputs": x}
    path = tmp_path_factory.mktemp("budget") / "model.tflite"
    return predictor, export.tflite(predictor, path, calibration_data=held_out, **options)


def test_a_student_fills_its_budget_and_keeps_the_files_form(distilled, tmp_path):
    predictor, report = distilled
    whole = export.tflite(predictor, tmp_path / "m", batch_size=1, sample_inputs=table(400, 0)[0])
    assert 0.85 * BUDGET < report.size == report.path.stat().st_size <= BUDGET < whole.size / 3
    assert (report.inputs, report.outputs) == (whole.inputs, whole.outputs)

    def unordered(description):
        return description | {
            side: sorted(description[side], key=lambda each: each["name"])
            for side in ("inputs", "outputs")
        }

    ours, theirs = unordered(report.description), unordered(whole.description)
    assert {key for key in ours if ours[key] != theirs.get(key)} - {"quantize"} == {"reduced"}
    assert bool(report.arena_bytes) == _micro.is_installed(), report.obstacles
    text = " ".join(str(report).split())
    assert re.search(r"chose a student of .* log-likelihood lost, coverage .* novelty off by", text)


def test_a_student_is_faithful_on_new_rows_as_its_report_says(distilled):
    (predictor, report), (x, y) = distilled, table(1000, 2)
    ours, theirs = predictor.predict(x), run(report, dict(x))
    normals = [normal(each["mean"][:, 0], each["variance"][:, 0]) for each in (ours, theirs)]
    assert normals[1].logpdf(y).mean() > normals[0].logpdf(y).mean() - 0.05
    drawn = normals[0].rvs((200, len(y)), random_state=0)
    lost = np.mean(normals[0].logpdf(drawn) - normals[1].logpdf(drawn))
    assert report.average_errors["log_likelihood"] == pytest.approx(lost, rel=0.6)
    novelty = np.abs(ours["novelty"] - theirs["novelty"]).mean()
    assert report.average_errors["novelty"] == pytest.approx(novelty, rel=0.4)
    assert np.abs(ours["quantiles"] - theirs["quantiles"]).mean() < 0.05


def normal(mean, variance):
    return scipy.stats.norm(mean, np.sqrt(variance))


def test_a_students_threshold_comes_from_its_own_outputs(distilled):
    x, y = table(200, 1)
    outputs = run(distilled[1], dict(x))
    assert np.sum((outputs["lower"][:, 0] <= y) & (y <= outputs["upper"][:, 0])) == 161  # ⌈201·0.8⌉


def test_a_students_doubt_grows_without_end_and_a_wild_row_gets_nan(distilled):
    sizes = 1000 + 50 * np.array([0, 10, -1e2, 1e4, 1e8, 1e30])
    outputs = run(distilled[1], {"size": sizes, "age": [0] * 6, "town": ["Oslo"] * 6})
    epistemic = outputs["epistemic_variance"][:5, 0]
    assert (epistemic[1:] > 10 * epistemic[:-1]).all()
    assert outputs["novelty"][0] < 0.9 < 0.99 < outputs["novelty"][1:5].min()
    assert all(np.isnan(each[5]).all() for each in outputs.values())
    unseen = run(distilled[1], {"size": [1000], "age": [0], "town": ["Atlantis"]})
    assert unseen["epistemic_variance"][0, 0] > 2 * epistemic[0]


def test_a_file_that_fits_is_the_whole_predictor(tmp_path):
    report = export.tflite(small(), tmp_path / "model", max_bytes=10**6)
    assert report.choice == "the whole predictor, in float32"
    assert report.average_errors["log_likelihood"] == pytest.approx(0, abs=1e-6)
    assert_same(answers(report.path, features=X), small().predict(X), rtol=1e-4)


def test_quantising_goes_no_further_than_it_must(tmp_path):
    predictor = Predictor(wide())
    size = export.tflite(predictor, tmp_path / "model", max_bytes=10**6).size
    report = export.tflite(predictor, tmp_path / "model", max_bytes=size - 1, sample_inputs=X)
    assert size - 9000 < report.size < size
    assert sorted(set(report.weights.values())) == ["float16", "float32"]
    assert report.description["quantize"] == "float16"


def test_draws_of_whole_kernels_become_fewer_in_the_form_that_was_asked_for(tmp_path):
    """Its outputs have positions, so no student can stand in."""
    hidden = [DenseFlipout(64, "relu"), DenseFlipout(64, "relu"), DenseFlipout(1)]
    predictor = Predictor(untrained(keras.Sequential([keras.Input((2, 3)), *hidden])), samples=32)
    options = {"quantize": "float16", "sample_inputs": X.reshape(-1, 2, 3)}
    report = export.tflite(predictor, tmp_path / "model", max_bytes=120_000, **options)
    assert (report.description["samples"], report.size <= 120_000) == (8, True)
    assert set(report.weights.values()) == {"float16"}


def test_if_nothing_fits_it_writes_nothing_and_gives_the_least_size(tmp_path):
    (path := tmp_path / "model").write_bytes(b"before")
    with pytest.raises(ValueError, match=r"least size.*max_bytes=100\b") as refusal:
        export.tflite(small(), path, max_bytes=100, sample_inputs=X)
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"before"]
    least = int(re.search(r"(\d+) bytes", str(refusal.value))[1])
    assert export.tflite(small(), path, max_bytes=least, sample_inputs=X).size == least


@pytest.mark.parametrize(
    ("calibrates", "options", "message"),
    [
        (False, {"max_bytes": 0}, "max_bytes"),
        (False, {"max_bytes": 3000, "sample_inputs": X[:31]}, "`sample_inputs` has 31"),
        (True, {"max_bytes": 3000, "sample_inputs": X}, "calibration_data"),
    ],
)
def test_what_it_lacks_is_named(calibrates, options, message, tmp_path):
    predictor = small().calibrate(X, Y) if calibrates else small()
    with pytest.raises(ValueError, match=message):
        export.tflite(predictor, tmp_path / "model", **options)


def test_a_mixture_that_starts_with_variational_layers_runs_in_integers(tmp_path):
    models = [wide(likelihoods.Categorical(), 3, seed) for seed in (0, 1)]
    predictor, (x, _) = Predictor(models, costs=1 - np.eye(3)), classification_data(300)
    options = {"max_bytes": 18_000, "quantize": "full_int8", "sample_inputs": 3 * x}
    report = export.tflite(predictor, tmp_path / "model", **options)
    assert (report.size <= 18_000, report.ops["CONV_2D"]) == (True, 2)
    ours, theirs = predictor.predict(2 * X), run(report, {"features": 2 * X})
    assert theirs.keys() == {*ours, "clipped"}
    assert (
        scipy.stats.entropy(ours["probabilities"], theirs["probabilities"], axis=1).mean() < 0.003
    )
    assert np.median(theirs["mutual_information"] / ours["mutual_information"]) == pytest.approx(
        1, abs=0.15
    )


def test_an_image_keeps_its_trunk_at_the_means(tmp_path):
    keras.utils.set_random_seed(0)
    trunk = [Conv2DFlipout(4, 3, activation="relu"), keras.layers.GlobalMaxPooling2D()]
    layers = [keras.Input((8, 8, 1), name="features"), *trunk, DenseFlipout(2)]
    predictor = Predictor(untrained(keras.Sequential(layers), 0.1), samples=16)
    report = export.tflite(predictor, tmp_path / "m", max_bytes=9_000, sample_inputs=IMAGES[:300])
    assert ("student" in report.choice, report.ops["CONV_2D"]) == (True, 1)
    ours, theirs = predictor.predict(IMAGES[300:]), answers(report.path, features=IMAGES[300:])
    assert np.abs(ours["mean"] - theirs["mean"]).mean() < 0.1 * ours["mean"].std(axis=0).mean()


def test_a_student_learns_the_chance_of_a_zero_which_moments_leave_open():
    keras.utils.set_random_seed(0)
    network = keras.Sequential([keras.Input((3,), name="features"), DenseFlipout(2, seed=0)])
    likelihood = likelihoods.Hurdle(likelihoods.Gamma())
    model = tfsvi.BayesianModel(network, likelihood, alpha=1.0, refine=False)
    graph = TFLiteGraph((predictor := Predictor(model)).ensemble, X)
    maker = RowMaker(graph, {"features": X})
    teacher = Teacher(graph, maker, maker.real)
    outputs, _ = teacher.design.answers(weights := teacher.taught(8), tf.constant(X))
    theirs = teacher.design.member(0, outputs[0]).distribution().prob(0.0).numpy().mean(axis=0)
    ours = predictor.distribution(X).prob(np.zeros((len(X), 1))).numpy()
    assert np.abs(ours - theirs[:, 0]).mean() < 0.3 * ours.std()

    def mean_at(x):
        outputs, _ = teacher.design.answers(weights, tf.constant(x))
        return teacher.design.member(0, outputs[0]).expectations().numpy().mean()

    assert mean_at(1e4 * X[:1]) < 2 * mean_at(20 * X[:1])  # whatever the variance does


def test_the_judge_gives_the_divergence_and_the_coverage_of_normal_distributions():
    graph = TFLiteGraph(small().ensemble, X)
    full, variance = graph.expected, graph.expected["variance"]
    other = full | {"mean": full["mean"] + 0.3 * np.sqrt(variance), "variance": 1.21 * variance}
    divergence = np.log(1.1) + (1 + 0.3**2) / (2 * 1.21) - 0.5
    assert_same(judge.losses(graph.heads.values(), full, other), np.full(64, divergence), rtol=1e-2)
    reach = 1.1 * scipy.special.ndtri(0.95)
    coverage = scipy.special.ndtr(0.3 + reach) - scipy.special.ndtr(0.3 - reach) - 0.9
    found = judge.costs(graph, other)
    assert_same([found["log_likelihood"], found["coverage"]], [divergence, coverage], rtol=1e-3)
