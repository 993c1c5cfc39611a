"""The estimators on tables as people hold them."""

import datetime
import pickle

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from sklearn.base import clone

import tfsvi
from tests.helpers import assert_same, client, regression_data
from tfsvi import likelihoods
from tfsvi._tables.outlining import outline
from tfsvi.export import _litert
from tfsvi.sklearn import BayesianClassifier, BayesianRegressor

pytestmark = pytest.mark.slow


def messy(rows, seed):
    random, effects = np.random.default_rng(seed), np.random.default_rng(9).normal(size=300)
    shop, colour = random.integers(300, size=rows), random.integers(3, size=rows)
    days, income = random.uniform(0, 1000, rows), random.lognormal(10, 1.5, rows)
    size = np.where(random.random(rows) < 0.2, np.nan, random.normal(size=rows))
    frame = pd.DataFrame(
        {
            "shop": [f"shop {each}" for each in shop],
            "colour (größe/ß)": np.array(["red", "green", None])[colour],
            "floor": pd.Categorical(random.choice([10, 20, 70], rows)),
            "sold": pd.Timestamp("2023-01-01", tz="Europe/Rome") + pd.to_timedelta(days, "D"),
            "income": income,
            "size": size,
            "is new": pd.array(random.choice([True, False, None], rows), "boolean"),
            "constant": 1,
        }
    )
    mean = (
        0.5 * effects[shop] + 0.3 * colour + 0.2 * np.log(income) + np.nan_to_num(size / 3, nan=1)
    )
    mean += 0.5 * np.sin(2 * np.pi * days / 365.25) + 0.4 * (frame["floor"] == 20).to_numpy()
    return frame, np.exp(mean + random.normal(0, 0.2, rows)), mean


(FRAME, PRICES, _), (NEW, NEW_PRICES, TRUTH) = messy(4000, 0), messy(1000, 1)


@pytest.fixture(scope="module")
def regressor():
    return BayesianRegressor(random_state=0, likelihood=likelihoods.LogNormal()).fit(FRAME, PRICES)


def covered(estimator, x, y):
    low, high = estimator.predict_interval(x).T
    return np.mean((low <= y) & (y <= high))


def test_every_kind_of_column_is_learned_from(regressor):
    medians = regressor.predict_quantiles(NEW, [0.5])[:, 0]
    assert np.std(np.log(medians) - TRUTH) < 0.12  # the least of the columns adds 0.19
    assert 0.86 < covered(regressor, NEW, NEW_PRICES) < 0.94
    assert_same(pickle.loads(pickle.dumps(regressor)).predict(NEW), regressor.predict(NEW), 0, 0)
    assert repr(clone(regressor)).startswith("BayesianRegressor")


@pytest.mark.parametrize(
    "change", [{"shop": "new"}, {"colour (größe/ß)": "blue"}, {"floor": 5}, {"income": None}]
)
def test_what_fit_never_saw_raises_the_uncertainty(regressor, change):
    def relative(x):
        mean, stddev = regressor.predict(x, return_std=True, include_noise=False)
        return np.median(stddev / mean)

    assert relative(NEW.assign(**change)) > 3 * relative(NEW)
    assert covered(regressor, NEW.assign(**change), NEW_PRICES) > 0.8


@pytest.mark.parametrize(("columns", "refine"), [(3, False), (30, True)])
def test_the_interval_at_an_unseen_level_covers_what_the_levels_differ_by(columns, refine):
    random = np.random.default_rng(0)
    codes = random.integers(5, size=(2000, columns))
    x, y = pd.DataFrame(codes).astype("category"), codes[:, 0] + random.normal(0, 0.5, 2000)
    estimator = BayesianRegressor(random_state=0, steps=3000, refine=refine).fit(x[:1000], y[:1000])
    matters, does_not = x[1000:].copy(), x[1000:].copy()
    matters[0], does_not[1] = 9, 9
    assert covered(estimator, matters, y[1000:]) > 0.87
    widths = [np.ptp(estimator.predict_interval(each), axis=1) for each in (matters, does_not)]
    assert widths[1].mean() < 0.8 * widths[0].mean()


def test_a_typing_error_is_flagged_and_does_not_blow_up_the_mean(regressor):
    rows = NEW[:50].assign(size=100.0)  # where the truth grows by a factor of e for each 3
    assert regressor.predict(rows).max() < 30 * PRICES.max()
    assert regressor.novelty(rows).min() > 0.99
    assert_same(
        regressor.model_.predict(rows, verbose=0)["mean"][:, 0], regressor.predict(rows), 0.01
    )


def test_other_spellings_of_the_same_values_give_the_same_answers(regressor):
    other = NEW.astype({"shop": "category", "floor": int, "is new": object, "size": "Float64"})
    other["sold"] = NEW["sold"].dt.tz_convert("UTC").dt.strftime("%Y-%m-%dT%H:%M:%SZ")
    assert_same(regressor.predict(other), regressor.predict(NEW))


def test_the_model_and_its_files_take_raw_columns(regressor, tmp_path):
    rows = NEW[:20].copy()
    rows.loc[0, "shop"], rows.loc[1, "sold"] = "new", pd.NaT
    expected = np.c_[regressor.predict(rows), regressor.predict_interval(rows)]

    def check(outputs):
        assert_same(np.c_[outputs["mean"], outputs["quantiles"][:, 0]], expected, rtol=0.01)

    regressor.model_.save(tmp_path / "model.keras")
    predictor = tfsvi.Predictor(
        keras.saving.load_model(tmp_path / "model.keras"), quantiles=(0.05, 0.95)
    )
    check(predictor.predict(rows[rows.columns[::-1]]))
    check(pickle.loads(pickle.dumps(predictor)).predict(rows))

    tfsvi.export.saved_model(predictor, tmp_path / "1", sample_inputs=rows)
    text = {name: rows[name].fillna("").tolist() for name in ("shop", "colour (größe/ß)")}
    text["sold"] = rows["sold"].dt.strftime("%Y-%m-%d %H:%M:%S").fillna("").tolist()
    numbers = {name: rows[name].astype("float32").to_numpy() for name in rows if name not in text}
    check(served(tmp_path / "1", text | numbers))
    wrong = served(tmp_path / "1", text | numbers | {"sold": ["2023-04-31", *text["sold"][1:]]})
    assert np.isnan(wrong["mean"]).ravel().tolist() == [True] + [False] * 19

    report = tfsvi.export.tflite(predictor, tmp_path / "model.tflite", sample_inputs=rows)
    content = report.path.read_bytes()
    codes = {each["name"]: each["values"][0] for each in report.description["inputs"]}
    for name in ("shop", "colour (größe/ß)"):
        numbers[name] = np.int32(pd.Index(codes[name]["levels"]).get_indexer(text[name]))
    since = rows["sold"].dt.tz_localize(None) - pd.Timestamp(codes["sold"]["days_since"])
    numbers["sold"] = np.float32(since / pd.Timedelta(days=1))
    check(_litert.run(content, numbers, None))
    check(client("litert_client").Model(tmp_path / "model.tflite").predict(numbers | text))
    assert tfsvi.metrics.diagnose(regressor.model_, NEW, NEW_PRICES).skill > 0.5


def served(folder, rows):
    """By the signature's own names, as TF Serving does it."""
    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        graph = tf.compat.v1.saved_model.load(session, ["serve"], str(folder))
        signature = graph.signature_def["serving_default"]
        feed = {tensor.name: rows[name] for name, tensor in signature.inputs.items()}
        return session.run({name: x.name for name, x in signature.outputs.items()}, feed)


def test_bad_tables_are_refused(regressor):
    for message, x in {
        "must hold dates": NEW.assign(sold="soon"),
        r"X\['income'\]` must hold numbers": NEW.assign(income="high"),
        "not a finite": NEW.assign(income=np.inf),
        "must be a DataFrame": NEW.to_numpy(),
        "feature names": NEW.drop(columns="shop"),
    }.items():
        with pytest.raises(ValueError, match=message):
            regressor.predict(x)
    with pytest.raises(TypeError, match="a column of its own"):
        BayesianRegressor().fit(FRAME.assign(shop=[[1]] * 4000), PRICES)
    for options in ({"likelihood": "gamma"}, {"likelihood": "auto", "noise": 1}):
        with pytest.raises(ValueError, match="`likelihood`"):
            BayesianRegressor(**options).fit(FRAME, PRICES)


X = regression_data(3000)[0]
RATES, RANDOM = np.exp(X[:, 0] / 2), np.random.default_rng(1)
RARE, WAITS = RANDOM.poisson(0.105 * RATES), RANDOM.exponential(RATES)


@pytest.mark.parametrize(
    ("y", "choice"),
    [
        (RARE, likelihoods.NegativeBinomial),
        (WAITS, likelihoods.Gamma),
        (
            X[:, 0] + RANDOM.choice([-3, 3], 3000) + RANDOM.normal(0, 0.3, 3000),
            likelihoods.GaussianMixture,
        ),
        (X[:, 0] + RANDOM.normal(size=3000), likelihoods.HeteroscedasticStudentT),
    ],
)
def test_auto_chooses_the_likelihood_of_the_data(y, choice):
    regressor = BayesianRegressor(random_state=0, likelihood="auto", steps=4000).fit(X, y)
    assert type(regressor.likelihood_) is choice
    assert abs(regressor.predict(X).mean() - y.mean()) < 0.02 * y.std()
    assert covered(regressor, X, y) > 0.88
    assert regressor.predict_interval(X).min() >= min(2 * y.min(), 0)


@pytest.mark.parametrize("y", [RARE, WAITS])
def test_the_default_keeps_the_mean_of_rare_counts_and_of_waiting_times(y):
    assert BayesianRegressor(random_state=0).fit(X, y).predict(X).mean() == pytest.approx(
        y.mean(), rel=0.05
    )


def automatic(y):
    return BayesianRegressor(random_state=0, likelihood="auto", steps=2000).fit(X[:900], y[:900])


def test_auto_finds_the_mean_of_amounts_that_are_mostly_zero():
    regressor = automatic(y := WAITS * (np.random.default_rng(2).random(3000) < 0.2))
    assert type(regressor.likelihood_) is likelihoods.Hurdle
    assert regressor.predict(X[:900]).mean() == pytest.approx(y[:900].mean(), rel=0.05)
    assert not regressor.predict_quantiles(X[:100], [0.5]).any()


def test_auto_keeps_fractions_from_passing_one_whichever_likelihood_wins():
    random = np.random.default_rng(2)
    regressor = automatic(np.round(random.beta(10 * RATES / (1 + RATES), 10 / (1 + RATES)), 2))
    assert type(regressor.likelihood_) is likelihoods.Beta

    noise = random.normal(0, np.where(X[:, 1] > 0, 0.1, 0.003))
    regressor = pickle.loads(
        pickle.dumps(automatic(y := np.clip(0.9 + 0.03 * X[:, 0] + noise, 0, 1)))
    )
    assert type(regressor.likelihood_) is not likelihoods.Beta
    assert regressor.predict_interval(X[:100]).max() == 1
    predictor = tfsvi.Predictor(regressor.model_).calibrate(X[900:1200], y[900:1200])
    assert predictor.predict(X[:100])["upper"].max() == 1
    assert regressor.update(X[:1], [1.1]).predict_interval(X[:100]).max() > 1


def test_the_default_keeps_amounts_with_zeros_from_going_below_zero(tmp_path):
    y = np.maximum(X[:800, 0] + np.random.default_rng(0).normal(size=800), 0)
    regressor = BayesianRegressor(random_state=0, steps=2000).fit(X[:800], y)
    intervals = regressor.predict_interval(X[:100])
    assert intervals.min() == 0
    regressor.model_.save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    outputs = tfsvi.Predictor(model, quantiles=(0.05, 0.95)).calibrate(X[:800], y).predict(X[:100])
    assert_same(outputs["quantiles"][:, 0], intervals, atol=0.01)
    assert outputs["lower"].min() == 0
    assert regressor.update(X[:1].repeat(50, 0), np.full(50, -3)).predict_interval(X[:1]).min() < 0


def test_a_censored_regressor():
    bounds = np.c_[np.minimum(WAITS, 1), np.where(WAITS > 1, np.inf, WAITS)]
    likelihood = likelihoods.Censored(likelihoods.Gamma())
    regressor = BayesianRegressor(random_state=0, likelihood=likelihood, steps=4000).fit(X, bounds)
    assert np.median(np.abs(regressor.predict(X) / RATES - 1)) < 0.06
    assert not likelihood.built


def test_a_weight_counts_as_that_many_rows():
    x, y = np.zeros((400, 1)), np.r_[RARE[:200] * 0, RARE[:200] + 4]
    regressor = BayesianRegressor(random_state=0, likelihood=likelihoods.Poisson(), steps=3000)
    weights = np.repeat([1.5, 0.5], 200)
    found = regressor.fit(x, y, sample_weight=weights).predict(x[:1])
    assert found.item() == pytest.approx(np.average(y, weights=weights), rel=0.03)


def test_an_id_column_neither_leaks_weighted_targets_nor_widens_new_rows():
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"a": X[:2000, 0], "id": [f"row {at}" for at in range(2000)]})
    frame["noise"] = random.integers(500, size=2000).astype(str).astype(object) + "x"
    y, fresh = X[:2000, 0] + random.normal(size=(2, 2000))
    weights = random.choice([0.5, 3], 1000, p=[0.8, 0.2])
    regressor = BayesianRegressor(random_state=0, steps=4000).fit(frame[:1000], y[:1000], weights)
    for rows in (slice(1000), slice(1000, None)):
        assert 0.84 < covered(regressor, frame[rows], fresh[rows]) < 0.95


def test_what_would_be_misread_is_told():
    frame, quick = pd.DataFrame(X[:200, :2]), BayesianRegressor(steps=10, refine=False)
    with pytest.raises(ValueError, match="is masked"):
        quick.fit(frame, np.ma.masked_greater(X[:200, 0], 1))
    with pytest.raises(ValueError, match="same order"):
        quick.fit(frame, X[:200, 0]).predict(frame[[1, 0]])
    with pytest.raises(ValueError, match=r"must hold numbers.*but has '\?'"):
        outline(pd.DataFrame({"a": [*X[:200, 0], "?"]}))
    columns = {
        "postcode": ["01234", "90210"],
        "wait": pd.Series([datetime.timedelta(1), None], dtype=object),
        "day": pd.to_datetime(["2024-01-01T00:00+01:00", None]),
    }
    kinds = [each.kind for each in outline(pd.DataFrame(columns))]
    assert kinds == ["category", "number", "date"]


def test_several_labels_for_a_row():
    y = np.c_[X > 0, X[:, 0] > 1].astype(int)
    classifier = BayesianClassifier(random_state=0, steps=3000).fit(X[:1000], y[:1000])
    assert classifier.update(X[1000:1100], y[1000:1100]).score(X[2000:], y[2000:]) > 0.9
    found = classifier.model_.predict(X[:9], verbose=0)["probabilities"][..., 1]
    assert_same(found, classifier.predict_proba(X[:9]), atol=1e-3)
