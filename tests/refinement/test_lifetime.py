"""When a model is refined, and how long that lasts."""

import json
import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfsvi
from tests.helpers import FIXTURES, assert_same, compiled, needs_keras_3_16, refinement_of
from tests.refinement.models import (
    X_NEW,
    Y_NEW,
    X,
    Y,
    batches,
    coverage,
    outputs,
    small,
    trained,
    untraced,
)
from tfsvi._refinement.fitting import refiner

pytestmark = pytest.mark.slow


def test_a_fit_ends_unsure_away_from_its_rows_and_so_do_its_checkpoints(random, tmp_path):
    x, far = random.uniform(-2, 2, (400, 1)), random.uniform(3.5, 5, (200, 1))
    y, model = np.cos(2 * x) + 0.1 * random.normal(size=x.shape), small(1)
    callbacks = [
        keras.callbacks.ModelCheckpoint(tmp_path / "last.keras"),
        keras.callbacks.ModelCheckpoint(tmp_path / "{epoch}.weights.h5", save_weights_only=True),
    ]
    model.fit(x, y, epochs=6, steps_per_epoch=150, callbacks=callbacks, verbose=0)
    assert coverage(model, far, np.cos(2 * far)) > 0.85
    expected, loaded = (
        model.predict(far, verbose=0),
        keras.saving.load_model(tmp_path / "last.keras"),
    )
    assert_same(loaded.predict(far, verbose=0), expected)
    for epoch in (1, 5):
        loaded.load_weights(tmp_path / f"{epoch}.weights.h5")
        assert loaded.predict(far, verbose=0)["novelty"].min() > 0.95
    assert len(list(tmp_path.iterdir())) == 7


def test_a_loop_of_fits_solves_once_and_on_the_rows_as_they_were(random, monkeypatch):
    calls, solve = [], refiner.refine
    monkeypatch.setattr(refiner, "refine", lambda *parts: calls.append(1) or solve(*parts))
    x, model = np.float32(random.normal(size=(100, 2))), small(2, eagerly=True)
    for _ in range(3):
        model.fit(x, x[:, 0], 100, verbose=0)
    kept, x[:] = x.copy(), 50
    assert np.median(model.predict(kept, verbose=0)["novelty"]) < 0.6
    tfsvi.Predictor(pickle.loads(pickle.dumps(model)))
    assert len(calls) == 1


def test_an_interrupted_fit_leaves_the_model_refined(random):
    def stop(*_):
        raise KeyboardInterrupt

    x, model = random.normal(size=(100, 2)), small(2, eagerly=True)
    with pytest.raises(KeyboardInterrupt):
        model.fit(
            x, x[:, 0], 100, verbose=0, callbacks=[keras.callbacks.LambdaCallback(None, stop)]
        )
    assert "novelty" in model.predict(x, verbose=0)


def test_without_the_defaults_nothing_is_steered_or_refined_also_after_loading(random, tmp_path):
    x, model = random.normal(size=(100, 2)), small(2, eagerly=True, alpha=1.0, refine=False)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.fit(x, x[:, 0], 100, verbose=0).history["alpha"] == [1]
    assert "novelty" not in loaded.predict(x, verbose=0)
    with pytest.raises(ValueError, match=r"`refine` must be one of \[True, False\]"):
        small(2, refine="no")


def test_a_generator_and_a_data_set_end_refined(random):
    x = np.float32(random.normal(size=(320, 2)))
    batches = tf.data.Dataset.from_tensor_slices((x, x[:, :1])).batch(160)
    endless = {"steps_per_epoch": 2, "num_examples": 320}
    for data, options in [(batches, {}), (batches.repeat().as_numpy_iterator(), endless)]:
        model = small(2, eagerly=True)
        model.fit(data, epochs=2, verbose=0, **options)
        assert model.predict(x + 9, verbose=0)["novelty"].min() > 0.95


def test_a_later_fit_refines_again_on_its_own_rows(model):
    model.refine(X, Y, rank=64)
    assert model.predict(X + 5, verbose=0)["novelty"].mean() > 0.95
    model.fit(X + 5, Y, 96, verbose=0)
    assert model.predict(X + 5, verbose=0)["novelty"].mean() < 0.6
    assert refinement_of(model).rank == 64


def test_a_stale_refinement_is_never_used_silently(model):
    with pytest.raises(ValueError, match="this one is not"):
        trained().update(X, Y)
    model.train_on_batch(X, Y, num_examples=96)
    with pytest.warns(UserWarning, match="weights have changed since it was refined"):
        assert "novelty" not in outputs(model)
    with pytest.raises(ValueError, match="weights have changed since"):
        model.update(X, Y)


def test_a_predictor_keeps_the_refinement_that_it_was_made_with(model):
    predictor, before = untraced(model), outputs(model)
    model.update(2 * X_NEW[:20], Y_NEW[:20])
    assert_same(predictor.predict(2 * X_NEW[:20]), before)
    assert outputs(model)["novelty"].max() < 0.9 < before["novelty"].max()


def test_weights_files_carry_the_refinement_or_its_absence(model, tmp_path):
    other, expected = trained(), outputs(model)
    model.save_weights(tmp_path / "refined.weights.h5")
    other.save_weights(tmp_path / "plain.weights.h5")
    other.load_weights(tmp_path / "refined.weights.h5")
    model.load_weights(tmp_path / "plain.weights.h5")
    assert_same(outputs(other), expected, 0, 0)
    assert "novelty" not in outputs(model)


def test_a_fit_that_resumes_from_a_backup_ends_refined(model, tmp_path):
    def stop(epoch, logs):
        if epoch == 1:
            raise KeyboardInterrupt

    def fit(model, *callbacks):
        backup = keras.callbacks.BackupAndRestore(tmp_path / "backup")
        model.fit(X, Y, 96, epochs=2, verbose=0, callbacks=[backup, *callbacks])

    with pytest.raises(KeyboardInterrupt):
        fit(model, keras.callbacks.LambdaCallback(on_epoch_begin=stop))
    fit(resumed := trained())
    assert "novelty" in outputs(resumed)


@needs_keras_3_16
def test_format_version_3_opens_whole():
    expected = json.loads((FIXTURES / "format_3.json").read_text())
    model = keras.saving.load_model(FIXTURES / "format_3.keras")
    assert_same(outputs(model), {k: np.array(v) for k, v in expected["saved"].items()}, 1e-3, 1e-3)
    model.update(X_NEW[:5], Y_NEW[:5])
    assert_same(
        outputs(model), {k: np.array(v) for k, v in expected["updated"].items()}, 1e-3, 1e-3
    )


def test_two_replicas_refine_as_one_device(model):
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    with strategy.scope():
        mirrored = compiled()
        mirrored.fit(X, Y, verbose=0)
        mirrored.set_weights(model.get_weights())
        mirrored.refine(batches())
    for each in (model, mirrored):
        each.update(X_NEW[:5], Y_NEW[:5])
    assert_same(outputs(mirrored), outputs(model), rtol=2e-3, atol=2e-3)
    mirrored.fit(X, Y, verbose=0)
    assert "novelty" in outputs(mirrored)
