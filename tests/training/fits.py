"""What the tests of training share."""

import keras
import pytest
import tensorflow as tf


def start_a_long_fit(model, x, y):
    """Runs two epochs of a fit that would be long enough for XLA."""

    def stop(epoch, logs):
        model.stop_training = epoch == 1

    stopper = keras.callbacks.LambdaCallback(on_epoch_end=stop)
    model.fit(x, y, epochs=10**4, callbacks=[stopper], verbose=0)


@pytest.fixture(autouse=True)
def _without_grappler():
    """Optimising a graph takes a third of a short fit. Tests of the graphs ask for `grappler`."""
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    yield
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": False})


@pytest.fixture
def grappler(_without_grappler):
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": False})


@pytest.fixture(scope="session")
def reusable(tmp_path_factory):
    """Turns a new model into a function that gives it as new again, but with its traces kept."""

    def wrap(model):
        path, alpha = tmp_path_factory.mktemp("new") / "model.weights.h5", model.alpha
        model.optimizer.build(model.trainable_weights)
        model.save_weights(path)

        def as_new():
            model.alpha = alpha
            model.load_weights(path)
            return model

        return as_new

    return wrap
