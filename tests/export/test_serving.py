"""A SavedModel against what TF Serving's documentation, source and protos ask of it."""

import os
import re
import shutil
import socket
import subprocess
import sys
import threading
import time

import grpc
import keras
import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from google.protobuf import wrappers_pb2 as wrappers
from tensorflow_serving.apis import prediction_log_pb2
from tensorflow_serving.config import model_server_config_pb2

import tfsvi
from tests.export.files import small
from tests.helpers import ROOT, assert_same, client, mlp, regression_data, untrained
from tests.session_loader import Served
from tfsvi import Predictor, export, likelihoods

pytestmark = pytest.mark.slow

CONFIG = ROOT / "export/serving"
WARMUP = "assets.extra/tf_serving_warmup_requests"
X, Y = regression_data(300)


@pytest.fixture(scope="module")
def predictor():
    return small()


def scan(base):
    """The server takes each child whose name is an integer for a version, and loads it at once."""
    return {
        name: sorted(str(path.relative_to(base / name)) for path in (base / name).rglob("*"))
        for name in os.listdir(base)
        if re.fullmatch(r"\s*-?\d+\s*", name)
    }


def test_a_scan_sees_a_new_version_whole_or_not_at_all(predictor, tmp_path):
    export.saved_model(predictor, tmp_path / "1")
    before, scans, children, done = scan(tmp_path), [], set(), threading.Event()

    def watch():
        while not done.wait(0.001):
            children.update(os.listdir(tmp_path))
            scans.append(scan(tmp_path))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        export.saved_model(predictor, tmp_path / "2", warmup=True)
    finally:
        done.set()
        watcher.join()
    after = scan(tmp_path)
    assert children - {"1", "2"}, "no scan ran while the version was being written"
    assert all(each in (before, after) for each in scans)
    assert WARMUP in after["2"]
    assert sorted(os.listdir(tmp_path)) == ["1", "2"]


def test_a_server_that_runs_as_another_user_can_read_a_version(predictor, tmp_path):
    umask = os.umask(0o022)
    try:
        export.saved_model(predictor, tmp_path / "model/1", warmup=True)
    finally:
        os.umask(umask)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.rglob("*")} == {0o755, 0o644}


def test_the_folder_of_versions_is_refused_and_the_next_one_named(predictor, tmp_path):
    for name in ("9", "10"):
        (tmp_path / name).mkdir()
    (tmp_path / "saved_model.pb").touch()
    with pytest.raises(FileExistsError, match=re.escape(f"folder, {tmp_path / '11'}.")):
        export.saved_model(predictor, tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["10", "9", "saved_model.pb"]


def test_the_warmup_requests_are_small_and_fit_the_signature(tmp_path):
    size, word = keras.Input((3,), name="size (cm)"), keras.Input((), dtype="string", name="word")
    code = keras.layers.StringLookup(vocabulary=["a", "b"], output_mode="one_hot")(word)
    joined = keras.ops.concatenate([size, keras.ops.cast(code, "float32")], 1)
    network = keras.Model([size, word], tfsvi.layers.DenseFlipout(1)(joined))
    predictor = Predictor(untrained(network))
    rows = {"size (cm)": X[:2].astype(float), "word": np.array(["b", "a"])}
    export.saved_model(predictor, tmp_path, sample_inputs=rows, warmup=True)
    records = tf.data.TFRecordDataset(str(tmp_path / WARMUP)).as_numpy_iterator()
    for record, count in zip(records, [1, 2], strict=True):
        request = prediction_log_pb2.PredictionLog.FromString(record).predict_log.request
        stored = {name: tf.make_ndarray(each) for name, each in request.inputs.items()}
        assert stored["word"].tolist() == [b"1"] * count  # made up
        assert not np.isin(stored["size (cm)"], X).any()
        assert_same(Served(tmp_path).answer(request), predictor.predict(stored))


def test_a_warmup_that_would_stop_the_server_from_loading_is_refused(tmp_path):
    class Parse(keras.layers.Layer):
        def call(self, words):
            return tf.strings.to_number(tf.strings.substr(words, 2, 9))

    word = keras.Input((1,), dtype="string")
    predictor = Predictor(untrained(keras.Model(word, tfsvi.layers.DenseFlipout(1)(Parse()(word)))))
    with pytest.raises(ValueError, match="made-up row, which the network refuses"):
        export.saved_model(predictor, tmp_path / "1", sample_inputs=[["x=1.5"]], warmup=True)
    assert not os.listdir(tmp_path)


def test_only_warmup_needs_the_extra(predictor, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow_serving.apis", None)
    with pytest.raises(ImportError, match="`serving` extra"):
        export.saved_model(predictor, tmp_path / "1", warmup=True)
    with pytest.raises(TypeError, match="`warmup` must be True or False"):
        export.saved_model(predictor, tmp_path / "1", warmup=X)
    assert not os.listdir(tmp_path)
    export.saved_model(predictor, tmp_path / "1", sample_inputs=X)
    assert not (tmp_path / "1" / WARMUP).exists()


@pytest.mark.parametrize(
    ("likelihood", "width", "y"),
    [
        (likelihoods.Gaussian(0.5, standardize=False), 1, Y),
        (likelihoods.Categorical(), 3, X.argmax(axis=1)),
    ],
)
def test_merged_requests_split_back_into_their_own_answers(likelihood, width, y, tmp_path):
    """In the C++ session, which has no Python and so no tfsvi."""
    model = tfsvi.BayesianModel(mlp(width), likelihood)
    predictor = Predictor(model, samples=8).calibrate(X, y)
    export.saved_model(predictor, tmp_path)
    served = Served(tmp_path)
    assert served.signature.method_name == "tensorflow/serving/predict"
    for info in [*served.signature.inputs.values(), *served.signature.outputs.values()]:
        assert info.tensor_shape.dim[0].size == -1
    merged = served.run({"features": X[:8]})
    assert_same(merged, predictor.predict(X[:8]))
    for part in (slice(0, 1), slice(1, 8)):
        split = {name: rows[part] for name, rows in merged.items()}
        assert_same(split, served.run({"features": X[part]}))
    assert b"_Xla" not in (tmp_path / "saved_model.pb").read_bytes()


def batching_parameters():
    """The first fields of a session_bundle_config.proto message, which the API package lacks."""
    file = descriptor_pb2.FileDescriptorProto(
        name="batching.proto", dependency=[wrappers.DESCRIPTOR.name]
    )
    message = file.message_type.add(name="BatchingParameters")
    names = ["max_batch_size", "batch_timeout_micros", "max_enqueued_batches", "num_batch_threads"]
    for number, name in enumerate(names, start=1):
        message.field.add(name=name, number=number, type_name=".google.protobuf.Int64Value")
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(wrappers.DESCRIPTOR.serialized_pb)
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("BatchingParameters"))()


def test_the_configuration_parses_and_agrees_with_the_compose_file_and_the_clients():
    models = model_server_config_pb2.ModelServerConfig()
    text_format.Parse((CONFIG / "models.config").read_text(), models)
    (model,) = models.model_config_list.config
    batching = text_format.Parse((CONFIG / "batching.config").read_text(), batching_parameters())
    compose = (CONFIG / "compose.yaml").read_text()
    assert f"target: {model.base_path}\n" in compose
    assert "platform: linux/amd64" in compose
    assert sorted(re.findall(r"=/config/(\S+)", compose)) == ["batching.config", "models.config"]
    for call in (
        client("serving/rest_client").predict,
        client("serving/grpc_client").Client.__init__,
    ):
        assert call.__kwdefaults__["model"] == model.name
        assert call.__kwdefaults__["batch_size"] == batching.max_batch_size.value


def eventually(ask, server):
    deadline = time.monotonic() + 60
    while True:
        try:
            return ask()
        except (ConnectionError, RuntimeError):
            if server.poll() is not None or time.monotonic() > deadline:
                raise
            time.sleep(0.2)


@pytest.mark.skipif(
    not shutil.which("tensorflow_model_server"), reason="tensorflow_model_server is not on the PATH"
)
def test_the_real_server_warms_up_answers_and_takes_the_next_version(predictor, tmp_path):
    export.saved_model(predictor, tmp_path / "model/1", warmup=True)
    config = shutil.copytree(CONFIG, tmp_path / "config") / "models.config"
    config.write_text(config.read_text().replace("/models/model", str(tmp_path / "model")))
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        port, rest_port = a.getsockname()[1], b.getsockname()[1]
    flags = " ".join(re.findall(r"- (--\S+)", (CONFIG / "compose.yaml").read_text()))
    flags = flags.replace("=8500", "={0}").replace("=8501", "={1}").replace("=/config", "={2}")
    flags = [flag.format(port, rest_port, config.parent) for flag in flags.split()]
    rest, url = client("serving/rest_client").predict, f"http://127.0.0.1:{rest_port}"
    inputs = {"features": X.tolist()}  # more rows than `max_batch_size`
    with (tmp_path / "log").open("w") as log:
        server = subprocess.Popen(["tensorflow_model_server", *flags], stderr=log)
    try:
        assert_same(eventually(lambda: rest(inputs, url=url), server), predictor.predict(X), 1e-4)
        assert "warmup records read: 2" in (tmp_path / "log").read_text()
        newer = Predictor(untrained(mlp(), stddev=2.0), samples=8)
        export.saved_model(newer, tmp_path / "model/2", warmup=True)
        answer = eventually(lambda: rest(inputs, url=url, version=2), server)
        assert_same(answer, newer.predict(X), 1e-4)
        with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
            answer = client("serving/grpc_client").Client(channel, version=2).predict(inputs)
        assert_same(answer, newer.predict(X), 1e-4)
    finally:
        server.kill()
        server.wait()
