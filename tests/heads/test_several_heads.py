"""Models with several outputs, each with its own likelihood."""

import keras
import numpy as np
import pandas
import pytest
from scipy import special, stats

import tfsvi
from _tfsvi_light.command import main
from tests.helpers import assert_same, classification_data, compiled, eager, regression_data
from tfsvi._network.structure import apply_mean_kernel
from tfsvi.layers import DenseFlipout
from tfsvi.layers._sampling import sampling
from tfsvi.likelihoods import Categorical, Gaussian

X, Y = regression_data(8)
LABELS = classification_data(8)[1]
BOTH = {"kind": LABELS, "price": Y}


def two_outputs(stddev=0.1, *, as_dict=False):
    inputs = keras.Input((3,))
    hidden = DenseFlipout(4, "tanh", init_stddev=stddev)(inputs)
    sizes = {"price": 1, "kind": 3}
    outputs = {k: DenseFlipout(v, init_stddev=stddev, name=k)(hidden) for k, v in sizes.items()}
    return keras.Model(inputs, outputs if as_dict else list(outputs.values()))


def heads():
    return {"kind": Categorical(), "price": Gaussian(2.0, standardize=False)}


class TwoOutputs(keras.Model):
    def __init__(self):
        super().__init__()
        self.price, self.kind = (DenseFlipout(units, init_stddev=0.01) for units in (1, 3))

    def call(self, x):
        return {"price": self.price(x), "kind": self.kind(x)}


@pytest.mark.slow
def test_the_weighted_data_losses_add_up_and_the_kl_counts_once():
    metrics = {"weighted_metrics": {"price": ["mae"]}, "metrics": {"kind": ["accuracy"]}}
    model, weights = eager(two_outputs(1e-9), heads(), rate=0.0, **metrics), np.arange(8.0)
    prices, logits = model.network(X)
    logs = model.fit(X, BOTH, sample_weight={"price": weights}, verbose=0).history
    price = -np.mean(weights * stats.norm.logpdf(Y, prices, 2)[:, 0])
    kind = -special.log_softmax(logits, 1)[range(8), LABELS].mean()
    kl = float(tfsvi.kl_divergence(model.network))
    expected = {"price_data_loss": price, "kind_data_loss": kind, "loss": price + kind + kl / 8}
    expected["price_mae"] = np.average(np.abs(Y - prices)[:, 0], weights=weights)
    expected["kind_accuracy"] = np.mean(np.argmax(logits, 1) == LABELS)
    assert {name: logs[name][0] for name in expected} == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("make", "method"),
    [
        (lambda: two_outputs(0.01), "local"),
        (lambda: two_outputs(0.01, as_dict=True), "weights"),
        (lambda: two_outputs(0.01, as_dict=True), "moments"),
        (TwoOutputs, "local"),
    ],
)
@pytest.mark.slow
def test_outputs_carry_their_heads_names(make, method):
    model = tfsvi.BayesianModel(make(), heads())
    assert model(X).keys() == model.draws(X).keys() == {"price", "kind"}
    predictor = tfsvi.Predictor(model, method=method, quantiles=0.5)
    outputs = predictor.predict(X)
    with sampling(apply_mean_kernel):
        plain = model.network(X)
    prices, logits = (plain["price"], plain["kind"]) if isinstance(plain, dict) else plain
    assert_same(outputs["price_mean"], prices, atol=0.003)
    assert_same(outputs["price_quantiles"][..., 0], prices, atol=0.003)
    assert_same(outputs["kind_probabilities"], special.softmax(logits, 1), atol=0.003)
    alone = predictor["kind"].predict(X)
    assert_same(
        {f"kind_{k}": v for k, v in alone.items()},
        {k: v for k, v in outputs.items() if "kind" in k},
    )
    assert predictor.distribution(X)["price"].log_prob(Y).shape == (8,)


@pytest.mark.slow
def test_several_heads_are_steered_saved_calibrated_and_exported(tmp_path, capsys):
    (x, y), labels = regression_data(600), classification_data(600)[1]
    table = pandas.DataFrame({"price": np.exp(y[:, 0] / 10), "kind": labels})
    likelihoods = {"price": tfsvi.likelihoods.Gamma(), "kind": Categorical()}
    model = compiled(two_outputs(), likelihoods, alpha="auto", rate=0.03)
    history = model.fit(x[:400], table[:400], epochs=40, validation_split=0.2, verbose=0).history
    assert history["val_loss"][-1] == pytest.approx(
        history["val_kind_data_loss"][-1] + history["val_price_data_loss"][-1], abs=1e-5
    )
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_same(loaded.predict(x, verbose=0), model.predict(x, verbose=0), 0, 0)
    predictor = tfsvi.Predictor(loaded).calibrate(x[400:], table[400:], jointly=True)
    outputs, prices = predictor.predict(x[400:]), table[["price"]][400:].to_numpy()
    holds = ((outputs["price_lower"] <= prices) & (prices <= outputs["price_upper"]))[:, 0]
    assert 0.9 <= np.mean(holds & outputs["kind_prediction_set"][range(200), labels[400:]]) < 0.93
    assert tfsvi.metrics.evaluate(predictor["kind"], x, labels)["accuracy"] > 0.8
    assert tfsvi.metrics.diagnose(loaded, x, table["price"], head="price").skill > 0.3
    report = tfsvi.export.tflite(predictor, tmp_path / "model.tflite")
    assert report.outputs.keys() == outputs.keys()

    np.save(tmp_path / "x.npy", x)
    np.savez(tmp_path / "y.npz", **table)
    model_file, file, *data = (
        str(tmp_path / each) for each in ("model.keras", "model.tflite", "x.npy", "y.npz")
    )
    options = ["--by-class", "--quantiles", "0.5", "--calibration-data", *data]
    assert main(["export", model_file, file, *options]) == 0
    assert {"price_quantiles", "kind_prediction_set"} <= set(capsys.readouterr().out.split())


def test_mistakes_with_heads_are_refused():
    model = eager(two_outputs(), heads())
    for message, call in {
        r"outputs have the names \['price', 'kind'\]": lambda: eager(
            two_outputs(), {"a": Gaussian(), "b": Categorical()}
        ),
        "one object under several keys": lambda: eager(
            two_outputs(), dict.fromkeys("ab", Gaussian())
        ),
        "words of letters": lambda: eager(two_outputs(), {"a b": Gaussian()}),
        "`y` must be by the names": lambda: model.fit(X, Y),
        "`sample_weight` must be by the names": lambda: model.fit(X, BOTH, sample_weight={"a": Y}),
        r"`y\['kind'\]` has": lambda: model.fit(X, {**BOTH, "kind": Y}),
        "`class_weight` needs a model with one head": lambda: model.fit(
            X, BOTH, class_weight={0: 2}
        ),
        r"Pass `predictor\['price'\]`": lambda: tfsvi.metrics.evaluate(model, X, BOTH),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(KeyError, match="named heads"):
        tfsvi.Predictor(model)["size"]


@pytest.mark.slow
def test_a_head_is_refined_with_the_others_or_as_a_model_of_its_own():
    x, y = regression_data(64)
    model = eager(two_outputs(as_dict=True), {"price": Gaussian(), "kind": Categorical()})
    model.fit(x, {"price": y, "kind": x.argmax(axis=1)}, verbose=0)
    model.refine(x, {"price": y, "kind": x.argmax(axis=1)})
    network = keras.Model(model.network.input, model.network.output["price"])
    alone = tfsvi.BayesianModel(network, model.likelihood["price"])
    alone.refine(x, y)
    for each in (tfsvi.Predictor(model)["price"], alone):
        assert tfsvi.metrics.evaluate(each, x, y)["rmse"] < 0.7  # the noise is 0.5
