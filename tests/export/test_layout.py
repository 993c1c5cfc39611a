"""Dense files suit the GPU delegate's OpenCL and Metal backends, and a CPU answers as before.

`tests/runtimes/test_gpu.py` runs the same files through LiteRT's GPU accelerator.
"""

import numpy as np
import pytest
import tensorflow as tf

from tests.export.files import DENSE_FILES, answers, dense_file
from tfsvi.export._converter import make_portable
from tfsvi.export._flatbuffer import Flatbuffer
from tfsvi.export._obstacles import find_obstacles

pytestmark = pytest.mark.slow

RANDOM = np.random.default_rng(0)
NOISE, KERNEL = np.float32(RANDOM.normal(size=(5, 1, 3))), np.float32(RANDOM.normal(size=(3, 3)))


def beyond_opengl(obstacles):
    return [each for each in obstacles["gpu_delegate"] if "OpenGL" not in each]


@pytest.mark.parametrize("name", DENSE_FILES)
def test_default_dense_files_have_no_obstacle(name, tmp_path):
    report, rows = dense_file(name, tmp_path, batch_size=1)
    assert beyond_opengl(report.obstacles) == report.obstacles["tflite_micro"] == []
    outputs = answers(report.path, features=np.float32(np.inf * rows[:1]))
    assert all(np.isnan(x).all() for x in outputs.values() if x.dtype != bool)


@pytest.mark.parametrize("name", ["regression", "calibrated_classifier"])
def test_an_open_batch_is_the_only_obstacle(name, tmp_path):
    report, _ = dense_file(name, tmp_path)
    assert beyond_opengl(report.obstacles) == ["an input's shape is open (see `batch_size`)"]


def with_every_rule(x):
    draws = tf.einsum("dbi,io->dbo", x + tf.exp(x[:, :1]) * NOISE, KERNEL)
    left, right = tf.split(tf.concat([draws, tf.nn.relu(x + NOISE)], 2), 2, axis=-1)
    by_row = tf.transpose(tf.where(left < x, right, 0.5), [1, 2, 0])
    return {
        "mean": tf.reduce_mean(left, 0),
        "last_mean": tf.reduce_mean(by_row, -1),
        "peak": tf.reduce_max(by_row, 1, keepdims=True),
        "outer": tf.reduce_sum(by_row[:, :, :1] + by_row[:, :1], 1),
        "indexed": by_row[:, -1, 1::2],
        "first": right[1],
        "zeros": tf.zeros_like(tf.sqrt(left)),  # of some NaN
    }


@pytest.mark.parametrize("batch_size", [1, 4, None])
def test_the_rewrite_changes_no_answer_and_clears_the_misreadings(batch_size):
    traced = tf.function(with_every_rule, input_signature=[tf.TensorSpec((batch_size, 3))])
    module = tf.Module()
    converter = tf.lite.TFLiteConverter.from_concrete_functions
    file = Flatbuffer(content := converter([traced.get_concrete_function()], module).convert())
    assert "would misread the axes of ADD" in str(find_obstacles(file))
    make_portable(file)
    assert beyond_opengl(find_obstacles(file))[0 if batch_size else 1 :] == []
    x = np.float32(RANDOM.normal(size=(batch_size or 7, 3)))
    expected, found = answers(content, x=x), answers(file.content(), x=x)
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, rtol=1e-6, atol=1e-6, strict=True)
