import gc
import os

# Workers run side by side, so a pool of threads in each would only fight over the cores.
os.environ.update(OPENBLAS_NUM_THREADS="1", TF_NUM_INTRAOP_THREADS="1", TF_NUM_INTEROP_THREADS="1")

import keras
import pytest
import tensorflow as tf

# For `MirroredStrategy`. Devices can be split only before TensorFlow's first operation.
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)


@pytest.fixture(autouse=True)
def _seeded():
    keras.utils.set_random_seed(0)


@pytest.fixture(autouse=True)
def _autograph_raises_where_it_would_warn(monkeypatch):
    monkeypatch.setenv("AUTOGRAPH_STRICT_CONVERSION", "1")


def pytest_collection_finish():
    """TensorFlow's import leaves millions of objects, which every full collection would visit."""
    gc.freeze()
