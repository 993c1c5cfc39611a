"""What cannot be exported, and what an export must not overwrite."""

import tracemalloc

import keras
import pytest
import tensorflow as tf
from keras import layers

from tests.export.files import contents, ending_in_one_output, small
from tests.helpers import mlp, untrained
from tests.prediction.test_weights import masked_sequence
from tfsvi import Predictor, export
from tfsvi.layers import DenseFlipout

pytestmark = pytest.mark.slow

EXPORTS = [export.saved_model, export.tflite]


@pytest.mark.parametrize("write", EXPORTS)
def test_a_model_past_2_gb_is_refused_before_its_kernels_are_drawn(write, tmp_path):
    model = untrained(keras.Sequential([keras.Input((1024,)), DenseFlipout(1024)]))
    predictor = Predictor(model, samples=512, method="weights")
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=r"2\.0 GB of float32 constants.*fewer samples"):
            write(predictor, tmp_path / "model")
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()
    assert not contents(tmp_path)


class AlwaysNoisy(keras.layers.Layer):
    def call(self, inputs):
        return inputs + tf.random.normal(tf.shape(inputs))


def test_what_cannot_be_exported_is_refused(tmp_path):
    noisy = untrained(keras.Sequential([keras.Input((3,)), AlwaysNoisy(), mlp()]))
    with pytest.raises(ValueError, match="random numbers of its own"):
        export.saved_model(Predictor(noisy), tmp_path / "model")
    with pytest.raises(TypeError, match=r"Pass `tfsvi.Predictor\(model\)`"):
        export.tflite(noisy, tmp_path / "model")
    with pytest.raises(ValueError, match="built-in ops cannot run"):
        export.tflite(Predictor(untrained(masked_sequence()[0])), tmp_path / "model")
    assert not contents(tmp_path)


@pytest.mark.parametrize(
    ("dtype", "make", "names"),
    [
        (None, lambda: layers.Dense(3, dtype="float64", name="wide"), ["wide"]),
        ("float64", lambda: layers.Lambda(keras.ops.tanh, autocast=False), ["features"]),
    ],
)
def test_float64_is_named_when_it_stops_the_conversion(dtype, make, names, tmp_path):
    with pytest.raises(ValueError, match="computes in float64") as caught:
        export.tflite(ending_in_one_output((3,), make(), dtype=dtype), tmp_path / "model")
    assert str(names) in str(caught.value)


def test_an_op_that_tflite_lacks_is_named(tmp_path):
    predictor = ending_in_one_output((3,), layers.Lambda(keras.ops.erfinv))
    with pytest.raises(ValueError, match=r"or export a SavedModel.\nErfinv$"):
        export.tflite(predictor, tmp_path / "model")


def test_a_float64_input_is_not_blamed_for_another_layer(tmp_path):
    predictor = ending_in_one_output((4, 3), layers.LSTM(2), dtype="float64")
    with pytest.raises(ValueError, match="A recurrent layer needs `batch_size`"):
        export.tflite(predictor, tmp_path / "model")


@pytest.mark.parametrize("name", ["model.keras", "model.weights.H5", "x.npy"])
def test_a_file_of_another_format_is_not_overwritten(name, tmp_path):
    predictor, path = ending_in_one_output((3,)), tmp_path / name
    path.write_bytes(b"weeks of training")
    (tmp_path / "link").symlink_to(path)
    for each in (path, tmp_path / "link"):
        with pytest.raises(FileExistsError, match=r"would overwrite.*such as \S+\.tflite"):
            export.tflite(predictor, each)
    assert path.read_bytes() == b"weeks of training"


def test_an_earlier_export_is_replaced_whatever_its_name(tmp_path):
    export.tflite(ending_in_one_output((3,)), tmp_path / "model.pb")
    report = export.tflite(ending_in_one_output((9,)), tmp_path / "model.pb")
    assert report.size == report.path.stat().st_size


@pytest.mark.parametrize("write", EXPORTS)
def test_a_folder_of_other_files_is_never_replaced(write, tmp_path):
    (tmp_path / "notes.txt").write_text("keep")
    with pytest.raises(OSError, match="`path`"):
        write(small(), tmp_path)
    assert contents(tmp_path) == {tmp_path / "notes.txt": b"keep"}
