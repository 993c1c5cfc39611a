"""Online files, in the runtimes that need no other install, and behind each client."""

import contextlib
import functools
import json
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import tfsvi
from _tfsvi_light.description import as_text
from tests import closed_loop
from tests.export import streams
from tests.export.files import on_columns
from tests.export.test_clients import clients_of, grpc_server, rest_server
from tests.helpers import ROOT, assert_same, client, needs_micro
from tests.session_loader import Served
from tfsvi import export

pytestmark = pytest.mark.slow

CLIENTS = "litert_client", "serving/rest_client", "serving/grpc_client"
X, Y = streams.stream("regression", 1, 12)
ROWS = "[x[at] for at in range(count)]"  # which two of the clients make an array
NAMES = ["cat", "Dog", "None"]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    @functools.cache
    def exported(write, kind, **options):
        labels = {"classes": NAMES} if kind == "classifier" else None
        path = tmp_path_factory.mktemp(kind) / "1"
        return write(streams.online(kind), path, labels=labels, **options)

    return exported


@pytest.mark.parametrize("kind", streams.KINDS)
@pytest.mark.parametrize("runtime", ["litert", pytest.param("micro", marks=needs_micro), "session"])
def test_each_row_of_a_batch_follows_python_for_1000_steps(runtime, kind, exported):
    x, y = streams.batch_of_streams(kind, 3)
    steps, predictor = streams.steps_of(x, y), streams.online(kind)
    if runtime == "session":
        run = Served(exported(export.saved_model, kind).path).run
        found = closed_loop.closed_loop(run, predictor.state_size, steps)
    else:  # in another process, since Micro may abort its own
        arguments = streams.arguments_of(exported(export.tflite, kind, batch_size=3))
        command = [sys.executable, ROOT / "tests/closed_loop.py", runtime, *arguments]
        found = json.loads(subprocess.check_output(command, input=json.dumps(steps), text=True))
    streams.assert_closed_loop(predictor, x, y, *found)


@pytest.fixture(scope="module")
def commands(exported):
    served = Served(exported(export.saved_model, "regression").path)
    with rest_server(served) as url, grpc_server(served) as address:
        file = exported(export.tflite, "regression", batch_size=3).path
        options = file, f"--url={url}", f"--address={address}"
        yield {name: [name, option] for name, option in zip(CLIENTS, options, strict=True)}


def rows(part, **more):
    return {"features": X[part].tolist(), "target": Y[part, 0].tolist(), **more}


@pytest.mark.parametrize("name", CLIENTS)
def test_a_command_keeps_each_users_state_from_run_to_run(name, commands, ask, tmp_path):
    command, online = [*commands[name], f"--state={tmp_path / 'db'}"], streams.online("regression")
    users = np.array(list("abaacbaabcab"))
    first = ask(command, rows(slice(7), who=users[:7].tolist()), "--users=who")
    later = rows(slice(7, 12), who=users[7:].tolist())
    peeked = ask(command, later, "--users=who", "--peek")
    outputs = {key: np.r_[first[key], x] for key, x in ask(command, later, "--users=who").items()}
    for user in "abc":
        own = users == user
        expected = online.replay(X[own], Y[own])
        streams.assert_answers({key: x[own] for key, x in outputs.items()}, expected)
        state = online.replay(X[:7][own[:7]], Y[:7][own[:7]])["next_state"]
        expected = online.predict(X[7:][own[7:]], state)
        streams.assert_answers({key: np.array(x)[own[7:]] for key, x in peeked.items()}, expected)


@pytest.mark.parametrize("name", CLIENTS)
def test_a_command_starts_afresh_without_a_file_and_passes_on_a_given_state(name, commands, ask):
    online, features = streams.online("regression"), {"features": X.tolist()}
    streams.assert_answers(ask(commands[name], features), online.replay(X))
    state = online.replay(X, Y)["next_state"].repeat(12, axis=0)
    outputs = ask(commands[name], features | {"state": state.tolist(), "target": [[None]] * 12})
    assert_same(outputs, online.predict(X, state), 1e-4, 1e-4)


@pytest.mark.parametrize("name", CLIENTS)
def test_a_command_leaves_a_file_that_it_cannot_use(name, commands, ask, exported, tmp_path):
    keeper(exported, "classifier", tmp_path / "other").step({"features": X}, users="")
    (tmp_path / "notes").write_text("These notes are not a state.")
    for path, message in [("other", "another model's"), ("notes", "notes cannot hold the state")]:
        before = (tmp_path / path).read_bytes()
        with pytest.raises(SystemExit, match=message):
            ask(commands[name], rows(slice(2)), f"--state={tmp_path / path}")
        assert (tmp_path / path).read_bytes() == before
    with pytest.raises(SystemExit, match="--users must be a key"):
        ask(commands[name], rows(slice(2)), "--users=who")


def test_the_clients_keep_states_by_the_same_code():
    """So what follows tests it in one of them."""
    found = set()
    for name in CLIENTS:
        source = (ROOT / f"export/{name}.py").read_text()
        keeping = source[source.index("class Online:") :].split("\n\n\n")[:3]
        found.add(str(keeping).replace("np.array([x[at] for at in range(count)])", ROWS))
    assert len(found) == 1


def keeper(exported, kind, path=None, wrapper=lambda predict: predict, **head):
    module = client("litert_client")
    model = module.Model(exported(export.tflite, kind, batch_size=3).path)
    model.description["heads"][0].update(head)
    return module.Online(wrapper(model.predict), model.description, path)


def test_users_share_requests_and_their_states_are_saved_exactly(exported, tmp_path):
    replies = []

    def recording(predict):
        return lambda inputs: dict(replies.append(predict(inputs)) or replies[-1])

    users = [7, 8, 9] * 3 + [7] * 3
    keeper(exported, "regression", tmp_path / "db", recording).step({"features": X}, Y, users)
    assert [len(each["mean"]) for each in replies] == [3, 3, 3, 1, 1, 1]
    reopened = keeper(exported, "regression", tmp_path / "db")
    assert reopened.state(7) == replies[-1]["next_state"][0].tolist()
    reopened.reset(7)
    assert not any(reopened.state(7))
    assert reopened.state("9") == replies[2]["next_state"][2].tolist()


@pytest.mark.parametrize("error", [ConnectionError, KeyboardInterrupt, "another model"])
def test_a_failure_in_the_middle_of_a_series_changes_no_state(error, exported, tmp_path):
    def failing(predict):
        def answer(inputs):
            outputs = predict(inputs)
            if np.array_equal(inputs["features"][0], X[5]):
                if not isinstance(error, str):
                    raise error
                outputs["next_state"][:, 0] += 1  # as when a server loads a new version
            return outputs

        return answer

    online = keeper(exported, "regression", tmp_path / "db", failing)
    online.step({"features": X[:2]}, Y[:2])
    before = online.state()
    with pytest.raises(ValueError if isinstance(error, str) else error):
        online.step({"features": X}, Y)
    assert before == online.state() == keeper(exported, "regression", tmp_path / "db").state()


def test_two_writers_of_one_file_lose_no_step(exported, tmp_path):
    def write(path, times):
        online = keeper(exported, "regression", path)
        for _ in range(times):
            online.step({"features": X[:1]}, [12])
        return online.state()

    alone = write(None, 40)
    with ThreadPoolExecutor(2) as pool:
        assert alone in list(pool.map(write, [tmp_path / "db"] * 2, [20, 20]))


@pytest.mark.parametrize("damage", ["short", "nan", "mark"])
def test_a_damaged_state_is_refused(damage, exported, tmp_path):
    online = keeper(exported, "regression", tmp_path / "db")
    online.step({"features": X}, Y)
    state = np.float32(online.state())
    state = {"short": state[:-1], "nan": np.r_[state[:-1], np.nan], "mark": state + 1}[damage]
    with contextlib.closing(sqlite3.connect(tmp_path / "db")) as file, file:
        file.execute("UPDATE tfsvi SET state = ?", [state.astype("<f4").tobytes()])
    with pytest.raises(ValueError, match="damaged or another model's"):
        online.step({"features": X}, Y)


@pytest.mark.parametrize(
    ("classes", "target", "indices"),
    [
        (NAMES, ["cat", " dog", "None", None, "", 1, 2.0], [0, 1, 2, np.nan, np.nan, 1, 2]),
        (["1", "2", "10"], pd.Series([1, 2, 10, None], [9, 8, 7, 6]), [0, 1, 2, np.nan]),
        (["False", "True", "true"], [True, "true", 0, [False]], [1, 2, 0, 0]),
    ],
)
def test_a_class_goes_by_its_name_before_its_index(classes, target, indices, exported):
    online, x = keeper(exported, "classifier", classes=classes), X[: len(indices)]
    expected = streams.online("classifier").replay(x, indices)
    streams.assert_answers(online.step({"features": pd.DataFrame(x)}, target), expected)
    assert_same(np.array([online.state()]), expected["next_state"], 1e-4, 1e-4)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("regression", {"target": [1, "much"]}, "as numbers. Received: 'much'"),
        ("regression", {"target": [1, 1e39]}, "as numbers"),
        ("regression", {"target": [[1, 2], [3, 4]]}, "takes 1 a row"),
        ("regression", {"target": [1]}, "as many rows"),
        ("regression", {"users": ["a"]}, "as many rows"),
        ("classifier", {"target": ["cat", "fox"]}, "'Dog'.*Received: 'fox'"),
        ("classifier", {"target": [0, 3]}, "Received: 3"),
        ("classifier", {"target": [0, 0.5]}, "Received: 0.5"),
    ],
)
def test_a_wrong_target_is_refused(kind, options, message, exported):
    online = keeper(exported, kind)
    with pytest.raises(ValueError, match=message):
        online.step({"features": X[:2]}, **options)
    assert not any(online.state())


def test_every_client_learns_from_a_table_with_a_column_named_state(ask, tmp_path):
    frame = pd.DataFrame({"state": ["Ohio", "Utah", None] * 20, "age": np.arange(60) % 7})
    online = tfsvi.OnlinePredictor(on_columns(frame), frame, y := np.arange(60) / 5)
    inputs = {name: frame[name][:9].tolist() for name in frame}
    with clients_of(online, tmp_path) as commands:
        name = ask(commands["litert"], "", "--describe")["online"]["target"]
        for command in commands.values():
            outputs = ask(command, inputs | {name: y[:9].tolist()})
            streams.assert_answers(outputs, online.replay(frame[:9], y[:9]))


def test_the_litert_client_learns_from_values_by_their_labels(exported):
    columns = {f"features[{at}]": X[:, at] for at in range(3)}
    expected = keeper(exported, "regression").step({"features": X}, Y)
    assert_same(keeper(exported, "regression").step(columns, Y), expected, 0, 0)


def test_the_header_and_the_description_have_the_mark(exported, tmp_path):
    report, online = (
        exported(export.tflite, "regression", batch_size=3),
        streams.online("regression"),
    )
    mark = online.predict(X)["next_state"][0, 0]
    header = export.c_array(report.path, tmp_path / "model.h", arena_bytes=1).read_text()
    assert f"MODEL_STATE_SIZE {online.state_size}\n#define MODEL_STATE_MARK {mark:.1f}f" in header
    assert f"mark {mark:.0f}" in as_text(report.description)
