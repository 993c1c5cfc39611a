"""The clients in `export/`. The two for TF Serving talk to mocks of its documented protocols."""

import contextlib
import http.server
import json
import re
import socket
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import grpc
import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from tensorflow_serving.apis import get_model_metadata_pb2, predict_pb2
from tensorflow_serving.apis import prediction_service_pb2_grpc as service

from tests import table_rows
from tests.export.files import on_columns
from tests.helpers import ROOT, assert_same, client, mlp, regression_data, untrained
from tests.session_loader import Served
from tfsvi import Predictor, export
from tfsvi.layers import DenseFlipout

pytestmark = pytest.mark.slow

SIZE = 'size <b>"(cm)"'
X, _ = regression_data(300)
INPUTS = {SIZE: X.tolist(), "kind": (np.arange(300) % 3).tolist()}
MAX_BATCH_SIZE = 256


@pytest.fixture(scope="module")
def predictor():
    size, kind = keras.Input((3,), name=SIZE), keras.Input((), dtype="int32", name="kind")
    joined = keras.ops.concatenate([size, keras.layers.Embedding(3, 2)(kind)], 1)
    return Predictor(untrained(keras.Model([size, kind], DenseFlipout(1)(joined))), samples=8)


@pytest.fixture(scope="module")
def served(predictor, tmp_path_factory):
    return Served(export.saved_model(predictor, tmp_path_factory.mktemp("version")).path)


def fits(value, dtype):
    """Whether the server's `json_tensor.cc` takes this JSON for an input of this type."""
    if isinstance(value, list):
        return all(fits(each, dtype) for each in value)
    if dtype == tf.float32 and type(value) is int:
        return abs(value) < 2**24
    return type(value) is {tf.float32: float, tf.int32: int, tf.string: str}[tf.as_dtype(dtype)]


@contextlib.contextmanager
def rest_server(served):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            inputs, key = request["inputs"], request.get("signature_name", "serving_default")
            specs = served.signatures[key].inputs
            if self.path not in ("/v1/models/model:predict", "/v1/models/model/versions/1:predict"):
                status, body = 404, {"error": "Servable not found"}
            elif max(map(len, inputs.values())) > MAX_BATCH_SIZE:
                status, body = 400, {"error": "Too many rows"}
            elif not all(fits(rows, specs[name].dtype) for name, rows in inputs.items()):
                status, body = 400, {"error": "JSON Value is not of expected type"}
            elif len(outputs := served.run(inputs, key)) == 1:  # which goes without its name
                status, body = 200, {"outputs": [*map(bytes.decode, *outputs.values())]}
            else:
                status, body = 200, {"outputs": outputs}
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body, default=np.ndarray.tolist).encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.fixture(scope="module")
def rest(served):
    with rest_server(served) as url:
        yield ["serving/rest_client", f"--url={url}"]


@contextlib.contextmanager
def grpc_server(served):
    def find(spec, context):
        if spec.name != "model" or (spec.HasField("version") and spec.version.value != 1):
            context.abort(grpc.StatusCode.NOT_FOUND, "Servable not found")

    class Servicer(service.PredictionServiceServicer):
        def GetModelMetadata(self, request, context):
            find(request.model_spec, context)
            signatures = served.signatures
            response = get_model_metadata_pb2.GetModelMetadataResponse()
            (field,) = request.metadata_field
            response.metadata[field].Pack(
                get_model_metadata_pb2.SignatureDefMap(signature_def=signatures)
            )
            return response

        def Predict(self, request, context):
            find(request.model_spec, context)
            if max(x.tensor_shape.dim[0].size for x in request.inputs.values()) > MAX_BATCH_SIZE:
                context.abort(grpc.StatusCode.INVALID_ARGUMENT, "Too many rows")
            outputs = {name: tf.make_tensor_proto(v) for name, v in served.answer(request).items()}
            return predict_pb2.PredictResponse(outputs=outputs)

    server = grpc.server(ThreadPoolExecutor(1))
    service.add_PredictionServiceServicer_to_server(Servicer(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        server.stop(None).wait()


@pytest.fixture(scope="module")
def rpc(served):
    with grpc_server(served) as address:
        yield ["serving/grpc_client", f"--address={address}"]


@pytest.fixture(scope="module")
def litert(predictor, tmp_path_factory):
    return ["litert_client", export.tflite(predictor, tmp_path_factory.mktemp("any") / "m").path]


@pytest.fixture(scope="module")
def litert_fixed(predictor, tmp_path_factory):
    path = tmp_path_factory.mktemp("fixed") / "m"
    return ["litert_client", export.tflite(predictor, path, batch_size=7).path]


@pytest.mark.parametrize("name", ["rest", "rpc", "litert", "litert_fixed"])
@pytest.mark.parametrize("rows", [1, 300])
def test_a_client_prints_the_predictors_answers(name, rows, ask, predictor):
    inputs = {key: values[:rows] for key, values in INPUTS.items()}
    assert_same(ask(name, inputs), predictor.predict(inputs), 1e-4)


@pytest.mark.parametrize("name", ["rest", "rpc"])
def test_the_options_reach_the_server_and_its_refusals_reach_the_user(name, ask):
    assert ask(name, INPUTS, "--version=1") == ask(name, INPUTS)
    for option, message in [
        ("--version=2", "Servable not found"),
        ("--model=model/versions/1", "Servable not found"),
        ("--batch-size=257", "Too many rows"),
        ("--batch-size=0", "`batch_size` must be at least 1"),
    ]:
        with pytest.raises(SystemExit, match=message):
            ask(name, INPUTS, option)


@pytest.mark.parametrize("name", ["rest", "rpc", "litert"])
def test_a_client_reads_the_description(name, ask):
    description = ask(name, "", "--describe")
    assert {each["name"] for each in description["inputs"]} == {SIZE, "kind"}
    assert description["samples"] == 8


def test_the_litert_client_takes_values_by_their_labels(ask):
    by_label = {f"{SIZE}[{at}]": X[:, at].tolist() for at in (2, 0, 1)} | {"kind": INPUTS["kind"]}
    assert ask("litert", by_label) == ask("litert", INPUTS)
    with pytest.raises(SystemExit, match="as many rows"):
        ask("litert", by_label | {"kind": [0]})


@contextlib.contextmanager
def clients_of(estimator, folder):
    """For `ask`, the command by which each client reaches this estimator."""
    served = Served(export.saved_model(estimator, folder / "1").path)
    with rest_server(served) as url, grpc_server(served) as address:
        yield {
            "rest": ["serving/rest_client", f"--url={url}"],
            "rpc": ["serving/grpc_client", f"--address={address}"],
            "litert": ["litert_client", export.tflite(estimator, folder / "m.tflite").path],
        }


def test_the_estimator_and_every_client_give_the_shared_tables_answers(ask, tmp_path):
    regressor = table_rows.regressor()
    alone = [regressor.predict(pd.DataFrame([row]), return_std=True) for row in table_rows.SENT]
    table_rows.assert_expected(*zip(*alone, strict=True))
    with clients_of(regressor, tmp_path) as commands:
        for command in commands.values():
            outputs = ask(command, table_rows.COLUMNS)
            table_rows.assert_expected(outputs["mean"], np.sqrt(outputs["variance"]))
            for name, cell in (("at", "2023"), ("at", "soon"), ("income", "high")):
                with pytest.raises(SystemExit, match=rf"inputs\['{name}'\]"):
                    ask(command, {k: [v] for k, v in (table_rows.ROW | {name: cell}).items()})


def test_every_client_reads_text_as_fit_did_and_refuses_a_zone_that_it_lacked(ask, tmp_path):
    days = pd.DataFrame({"day": pd.date_range("2023-01-01", periods=300).strftime("%d/%m/%Y")})
    days["sum"] = [f"{n},5" if n % 2 else f"{n}.500" for n in np.arange(300) % 7 + 1]
    predictor = on_columns(days)
    expected = predictor.predict(days.iloc[[33, 33]].assign(sum="6.500"))["mean"]
    assert abs(expected - predictor.predict(days.iloc[[33]].assign(sum="6,5"))["mean"]).min() > 0.1
    with clients_of(predictor, tmp_path) as commands:
        for command in commands.values():
            outputs = ask(command, {"day": ["03/02/2023", "2023-02-03"], "sum": ["6.500", 6500.0]})
            assert_same(outputs["mean"], expected, atol=1e-4)
            with pytest.raises(SystemExit, match="has a time zone"):
                ask(command, {"day": ["2023-02-01T10:00Z"], "sum": [1]})
            with pytest.raises(SystemExit, match="could not convert"):
                ask(command, {"day": [None], "sum": ["12.5"]})


@pytest.mark.parametrize("by", ["town", "x[1]"])
def test_every_client_warns_of_a_group_that_was_not_calibrated(by, ask, tmp_path):
    if by == "town":
        x = pd.DataFrame({"town": ["Oslo", None, "Bonn"] * 40})
        predictor, x = on_columns(x), x[x["town"] != "Bonn"]
        known, other = {"town": [" oslo", None]}, {"town": ["Oslo", "Bonn"]}
    else:
        predictor, x = Predictor(untrained(mlp())), np.float32([[5, 0.1, 5], [5, 7, 5]] * 20)
        known, other = {"features": x.tolist()}, {"features": [[7, 5, 7]]}
    with clients_of(predictor.calibrate(x, np.arange(len(x)), by=by), tmp_path) as commands:
        for command in commands.values():
            ask(command, known)  # a warning is an error here
            with pytest.warns(UserWarning, match=re.escape(f"{by!r} is none of")):
                ask(command, other)


def test_the_rest_client_makes_floats_of_what_the_server_would_refuse(ask):
    sent, clean = ({SIZE: [row], "kind": [0]} for row in ([True, 2**24, 0], [1.0, 2.0**24, 0.0]))
    assert ask("rest", sent) == ask("rest", clean)
    assert np.isnan(ask("rest", {SIZE: [[None, 1, 2]], "kind": [0]})["mean"]).all()


def wide(served, width):
    """Stands in for a model that answers each row with its `kind`, `width` times in float32."""

    def answer(request):
        kinds = tf.make_ndarray(request.inputs["kind"]).astype("float32")
        return {"mean": np.repeat(kinds[:, None], width, axis=1)}

    return types.SimpleNamespace(signatures={"serving_default": served.signature}, answer=answer)


def test_a_default_channel_carries_answers_of_over_4_mb(served, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with grpc_server(wide(served, 10_000)) as address, grpc.insecure_channel(address) as channel:
        answer = (
            client("serving/grpc_client").Client(channel).predict(INPUTS | {"kind": range(300)})
        )
    np.testing.assert_array_equal(answer["mean"], np.indices((300, 10_000))[0])


def test_a_row_of_over_4_mb_needs_the_commands_channel(served, ask):
    row, width = {SIZE: [[1, 2, 3]], "kind": [2]}, 2**20 + 1
    with grpc_server(wide(served, width)) as address, grpc.insecure_channel(address) as channel:
        assert ask("rpc", row, f"--address={address}") == {"mean": [[2] * width]}
        with pytest.raises(grpc.RpcError, match="larger than max"):
            client("serving/grpc_client").Client(channel).predict(row)


def test_a_server_that_is_down_is_named(ask):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # ours, and not listening
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(SystemExit, match=f"No answer from http://{address}"):
            ask("rest", INPUTS, f"--url=http://{address}")
        with pytest.raises(SystemExit, match=f"{address}: UNAVAILABLE"):
            ask("rpc", INPUTS, f"--address={address}")


@pytest.mark.parametrize(
    ("names", "inputs", "message"),
    [
        ("rest rpc litert", "{", "Expected JSON"),
        ("rest rpc litert", [[1, 2, 3]], "`inputs` must"),
        ("rest rpc litert", {SIZE: [[1, 2, 3]], "kind": [0, 1]}, "`inputs` must"),
        ("rest rpc litert", {SIZE: [], "kind": []}, "`inputs"),
        ("rpc litert", {"size": [[1, 2, 3]]}, r"must have the keys.*Received: \['size'\]"),
        ("rpc litert", {SIZE: [1, 2, 3], "kind": [0]}, "Received shape .3"),
        ("rpc litert", {SIZE: [[1, 2]], "kind": [0]}, "Received shape .1, 2"),
        ("rpc litert", {SIZE: [["a", 2, 3]], "kind": [0]}, "float32.*values that are not"),
        ("rpc litert", {SIZE: [[1, 2, 3]], "kind": [0.5]}, "not whole numbers"),
        ("litert", {SIZE: [[1, None, 3]], "kind": [0]}, "finite.*Received nan"),
    ],
)
def test_bad_inputs_are_refused(names, inputs, message, ask):
    for name in names.split():
        with pytest.raises(SystemExit, match=message):
            ask(name, inputs)


def test_positions_name_the_tensors_that_a_runtime_counts(ask, litert, predictor):
    positions = ask("litert", "", "--positions")
    row = {SIZE: X[:1], "kind": np.array([2], "int32")}
    interpreter = Interpreter(str(litert[1]))
    interpreter.allocate_tensors()
    for name, details in zip(positions["inputs"], interpreter.get_input_details(), strict=True):
        interpreter.set_tensor(details["index"], row[name])
    interpreter.invoke()
    values = [interpreter.get_tensor(each["index"]) for each in interpreter.get_output_details()]
    assert_same(dict(zip(positions["outputs"], values, strict=True)), predictor.predict(row), 1e-4)


def test_no_client_imports_tfsvi():
    scripts = list((ROOT / "export").glob("**/*_client.py"))
    assert len(scripts) == 3
    for script in scripts:
        assert not re.search(r"^\s*(import|from) tfsvi", script.read_text(), re.MULTILINE)
