"""Two workers train on a data set that shuffles, while the chief alone saves checkpoints."""

import keras
import tensorflow as tf

if __name__ == "__main__":
    STRATEGY = tf.distribute.MultiWorkerMirroredStrategy()

import pytest

from tests.helpers import compiled, regression_data
from tests.processes import require_success, two_workers
from tfsvi.layers import DenseFlipout

X, Y = regression_data(64)
RAW = 1000 * X + 5000


def job():
    with STRATEGY.scope():
        network = keras.Sequential([keras.Input((3,)), keras.layers.Dense(4), DenseFlipout(1)])
        model = compiled(network, alpha="auto", refine=True, rate=0.1)
    model.state.rank = 8
    data = tf.data.Dataset.from_tensor_slices((RAW, Y)).shuffle(64, seed=0).batch(16)
    saving = keras.callbacks.ModelCheckpoint("epoch{epoch}.keras")
    model.fit(data, epochs=6, callbacks=[saving], verbose=0)


@pytest.mark.slow
def test_refining_the_chiefs_checkpoints_keeps_the_workers_in_step(tmp_path):
    with two_workers(__file__, tmp_path) as workers:
        require_success(*workers)
    first, last = (keras.saving.load_model(tmp_path / f"0/epoch{n}.keras") for n in (1, 6))
    assert first.refiner.current()
    assert (last.predict(RAW, verbose=0)["mean"] - Y).std() < 0.5 * Y.std()


if __name__ == "__main__":
    job()
