"""Asks TF Serving for predictions over gRPC. Needs tensorflow-serving-api.

Reads a JSON object of inputs by name, such as {"features": [[1, 2, 3]]}, and prints the outputs.
A table's model takes its cells as the estimator does, with null for a missing one.
An online model also takes each row's outcome, as in "target": [4.5], and `--state` keeps its state.
"""

import argparse
import contextlib
import functools
import json
import math
import operator
import os
import re
import sqlite3
import struct
import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any

import grpc
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike, NDArray
from tensorflow_serving.apis import (
    get_model_metadata_pb2,
    model_pb2,
    predict_pb2,
    prediction_service_pb2_grpc,
)

SIGNATURE = "serving_default"
CHANNEL_OPTIONS = [("grpc.max_receive_message_length", -1)]  # replies of any size
MISSING = "", "na", "n/a", "nan", "nat", "null", "none", "<na>"  # for a number or a date
UNCALIBRATED = "Some rows' {by!r} is none of {groups!s:.200}, so the level may not hold for them."


class Client:
    """Asks the server once for the inputs' names and types, since gRPC converts nothing."""

    def __init__(
        self,
        channel: grpc.Channel,
        *,
        model: str = "model",
        version: int | None = None,
        batch_size: int = 256,
        timeout: float = 30,
    ) -> None:
        if batch_size < 1:
            raise ValueError(f"`batch_size` must be at least 1. Received: {batch_size}.")
        self._stub = prediction_service_pb2_grpc.PredictionServiceStub(channel)
        self._batch_size, self._timeout = batch_size, timeout
        self._spec = model_pb2.ModelSpec(name=model, signature_name=SIGNATURE)
        if version is not None:
            self._spec.version.value = version
        request = get_model_metadata_pb2.GetModelMetadataRequest(
            model_spec=self._spec, metadata_field=["signature_def"]
        )
        signatures = get_model_metadata_pb2.SignatureDefMap()
        metadata = self._stub.GetModelMetadata(request, timeout=timeout).metadata
        metadata["signature_def"].Unpack(signatures)
        self._inputs = dict(signatures.signature_def[SIGNATURE].inputs)
        self.description = self.describe() if "description" in signatures.signature_def else {}
        abouts = self.description.get("inputs", [])
        self._columns = {
            x["name"]: x for x in abouts if x.get("takes_missing") and len(x["shape"]) == 1
        }

    def predict(self, inputs: Mapping[str, ArrayLike]) -> dict[str, NDArray[Any]]:
        """Each output's rows. Sends at most `batch_size` at a time, as a batching server needs.

        Sends fewer if a message is too large for the channel, which by default receives 4 MB.
        """
        if not isinstance(inputs, Mapping) or inputs.keys() != self._inputs.keys():
            received = list(inputs) if isinstance(inputs, Mapping) else type(inputs).__name__
            raise ValueError(
                f"`inputs` must have the keys {sorted(self._inputs)}. Received: {received}."
            )
        arrays = {name: self._array(name, rows) for name, rows in inputs.items()}
        counts = {len(rows) for rows in arrays.values()}
        if len(counts) > 1:
            raise ValueError(f"`inputs` must all have as many rows. Received: {sorted(counts)}.")
        _warn_of_other_groups(arrays, self.description)
        answers, start, count = [], 0, counts.pop()
        size = self._batch_size
        while start < count:
            size = min(size, count - start)
            request = predict_pb2.PredictRequest(model_spec=self._spec)
            for name, rows in arrays.items():
                request.inputs[name].CopyFrom(tf.make_tensor_proto(rows[start : start + size]))
            try:
                answers.append(self._stub.Predict(request, timeout=self._timeout).outputs)
                start += size
            except grpc.RpcError as error:
                if error.code() != grpc.StatusCode.RESOURCE_EXHAUSTED or size == 1:
                    raise
                size //= 2
        return {
            name: np.concatenate([tf.make_ndarray(answer[name]) for answer in answers])
            for name in sorted(answers[0])
        }

    def describe(self) -> Any:
        """What the model says about itself: its labels, ranges, vocabularies and classes."""
        request = predict_pb2.PredictRequest(model_spec=self._spec)
        request.model_spec.signature_name = "description"
        request.inputs["rows"].CopyFrom(tf.make_tensor_proto([0], tf.int32))
        answer = self._stub.Predict(request, timeout=self._timeout).outputs["description"]
        return json.loads(tf.make_ndarray(answer)[0])

    def _array(self, name: str, rows: ArrayLike) -> NDArray[Any]:
        dtype = tf.as_dtype(self._inputs[name].dtype)
        shape = tf.TensorShape(self._inputs[name].tensor_shape)
        wanted = f"`inputs[{name!r}]` must be {dtype.name} of shape {shape}, rows first."
        try:
            if name in self._columns:
                rows = [converted(cell, self._columns[name]) for cell in np.array(rows, object)]
            array = np.asarray(rows, dtype.as_numpy_dtype)
        except (OverflowError, TypeError, ValueError) as error:
            raise ValueError(f"{wanted} Received values that are not: {error}.") from None
        if not array.size or not shape.is_compatible_with(array.shape):
            raise ValueError(f"{wanted} Received shape {array.shape}.")
        if dtype == tf.string and not all(isinstance(each, str | bytes) for each in array.flat):
            raise ValueError(f"{wanted} Received values that are not strings.")
        if dtype.is_integer and not np.array_equal(array, rows):
            raise ValueError(f"{wanted} Received values that are not whole numbers.")
        return array


class Online:
    """Keeps an online model's state for each user, in an SQLite file or else in memory.

    `predict` is this client's, and `description` is the model's. Make one for each thread:
    several can share the file.
    """

    def __init__(self, predict: Callable[..., Any], description: Any, path: Any = None) -> None:
        if not description or "online" not in description:
            raise ValueError("This model has no state. Export a `tfsvi.OnlinePredictor`.")
        self._predict, self._about, self._path = predict, description["online"], path
        sizes = {x["name"]: x["shape"][-1] for x in description["outputs"] + description["inputs"]}
        self._layout = struct.Struct(f"<{sizes[self._about['state']]}f")
        self._targets, head = sizes[self._about["target"]], description["heads"][0]
        classes = sizes.get(f"{head['name']}_probabilities", sizes.get("probabilities", 0))
        self._classes = head.get("classes", list(map(str, range(classes))))
        place = ":memory:" if path is None else os.path.abspath(path)
        self._file = sqlite3.connect(place, timeout=60)  # seconds to wait for another writer
        self._file.execute("CREATE TABLE IF NOT EXISTS tfsvi (user TEXT PRIMARY KEY, state BLOB)")

    def step(self, inputs: Any, target: Any = None, users: Any = "", keep: bool = True) -> Any:
        """Answers each row, and then learns from it and from its `target`, which may be None.

        `users` is one name, or one for each row. A user's rows run in order, and those of different
        users together. With `keep=False`, or after an error, every state is as it was.
        """
        state, outcome = self._about["state"], self._about["target"]
        if not isinstance(inputs, Mapping) or inputs.keys() & {state, outcome}:
            raise ValueError(f"`inputs` must be a dict without the keys {state!r} and {outcome!r}.")
        columns = {name: _listed(rows) for name, rows in inputs.items()}
        count = max(map(len, columns.values()), default=0)
        users = list(map(_text, _listed(users) or [users] * count))
        columns[outcome] = [None] * count if target is None else _listed(target)
        if {len(each) for each in (users, *columns.values())} != {count or 1}:
            raise ValueError("`inputs`, `target` and `users` must be lists of as many rows.")
        columns[outcome] = list(map(self._outcomes, columns[outcome]))
        turns: Counter[Any] = Counter()
        batches, answers = defaultdict(list), defaultdict[str, dict](dict)
        for row, user in enumerate(users):
            turns[user] += 1
            batches[turns[user] if keep else 1].append(row)
        with self._file:  # one transaction
            self._file.execute("BEGIN IMMEDIATE" if keep else "BEGIN")
            for batch in batches.values():
                sent = {name: [rows[at] for at in batch] for name, rows in columns.items()}
                outputs = self._predict(sent | {state: [self.state(users[at]) for at in batch]})
                for at, values in zip(batch, outputs.pop("next_state"), strict=True):
                    saved = users[at], self._layout.pack(*self._checked(values, "The next state"))
                    if keep:
                        self._file.execute("REPLACE INTO tfsvi VALUES (?, ?)", saved)
                for name, rows in outputs.items():
                    answers[name].update(zip(batch, rows, strict=True))
        return {name: np.array([x[at] for at in range(count)]) for name, x in answers.items()}

    def state(self, user: Any = "") -> list[float]:
        """Zeros for a new user."""
        query = self._file.execute("SELECT state FROM tfsvi WHERE user = ?", [_text(user)])
        (saved,) = query.fetchone() or [bytes(self._layout.size)]
        values = self._layout.unpack(saved) if len(saved) == self._layout.size else []
        return self._checked(values, f"The state of user {user!r} in {self._path}")

    def reset(self, user: Any = "") -> None:
        with self._file:
            self._file.execute("DELETE FROM tfsvi WHERE user = ?", [_text(user)])

    def _checked(self, values: Any, subject: str) -> list[float]:
        """The model itself would take a wrong state, and silently start afresh."""
        fits = 4 * len(values) == self._layout.size and all(map(math.isfinite, values))
        if not fits or (any(values) and values[0] != self._about["mark"]):
            raise ValueError(f"{subject} is damaged or another model's. Reset it, or use that one.")
        return list(values)

    def _outcomes(self, row: Any) -> list[float]:
        cells = _listed(row) or [row] * (self._targets if row is None else 1)
        with contextlib.suppress(ValueError):
            values = list(map(self._outcome, cells))
            if len(values) == self._targets and not any(abs(each) > 3.4e38 for each in values):
                return values
        kind = f"of {self._classes!s:.200}" if self._classes else "as numbers"
        raise ValueError(f"`target` takes {self._targets} a row, {kind}. Received: {row!r:.80}.")

    def _outcome(self, cell: Any) -> float:
        """A class goes by its name, and also by its index unless some name is a number."""
        text, names = _text(cell), self._classes
        if text and text in names:
            return float(names.index(text))
        if not names or _key(text) == "nan":
            return _number(text, None)
        keys = list(map(_key, names))
        indices = [] if any(isinstance(each, float) for each in keys) else range(len(names))
        return float([*keys, *indices].index(_key(text)) % len(names))


def _listed(rows: Any) -> list[Any]:
    """Empty for a single value."""
    is_single = isinstance(rows, str | bytes | Mapping) or not hasattr(rows, "__len__")
    return [] if is_single else list(rows.values if hasattr(rows, "columns") else rows)


def _key(cell: Any) -> float | str:
    """The same however a value is written."""
    with contextlib.suppress(ValueError):
        number = _number(_text(cell), None)
        return number if number.is_integer() else f"{number:.6g}"
    return _text(cell).lower()


def converted(cell: Any, about: dict[str, Any]) -> Any:
    """A table's cell in the type of the input that `about` describes. The server converts none."""
    (column,), text = about["values"], _text(cell)
    if about["dtype"] != "string":
        return _number(text, column.get("decimal") if isinstance(cell, str | bytes) else None)
    if "days_since" not in column:
        return text
    if text.lower() in MISSING:
        return ""
    with contextlib.suppress(KeyError, ValueError):
        text = datetime.strptime(text, column["date_format"]).isoformat()
    if (time := datetime.fromisoformat(text)).tzinfo and not column["time_zone"]:
        raise ValueError(f"{text!r} has a time zone, and the model's dates had none")
    return time.isoformat()


def _text(cell: Any) -> str:
    cell = cell.decode() if isinstance(cell, bytes) else cell
    if cell is None or str(cell) == "<NA>" or cell != cell:
        return ""
    is_whole = isinstance(cell, float) and cell.is_integer()
    return " ".join(str(int(cell) if is_whole else cell).split())


def _number(text: str, mark: str | None) -> float:
    """`mark` is the decimal one of text, if `fit` had such."""
    if text.lower() in (known := dict.fromkeys(MISSING, math.nan) | {"true": 1.0, "false": 0.0}):
        return known[text.lower()]
    if mark:
        text = re.sub(rf"(?<=\d)(?<!\b0)[^\de{mark}](?=\d{{3}}\b)", "", text)
    return float(text.translate(str.maketrans(",.", ".,")) if mark == "," else text)


def _warn_of_other_groups(inputs: Any, description: Any) -> None:
    """After `calibrate(by=)`, the model silently gives them the widest of its thresholds."""
    if description and description.get("by_place"):
        name, *place = description["by_place"]
        values = {_key(functools.reduce(operator.getitem, place, row)) for row in inputs[name]}
        if not values <= set(map(_key, description["groups"])):
            warnings.warn(UNCALIBRATED.format_map(description), stacklevel=3)


def _answer(predict: Callable[..., Any], description: Any, options: argparse.Namespace) -> Any:
    # From bytes where there are any, since JSON is UTF-8 whatever the locale.
    inputs = json.load(getattr(sys.stdin, "buffer", sys.stdin))
    names = (description or {}).get("online", {})
    keys = inputs if isinstance(inputs, dict) else {}
    if options.state is None and not options.users and (not names or names["state"] in keys):
        return predict(inputs)
    if options.users and options.users not in keys:
        raise ValueError(f"--users must be a key of the JSON object. Received: {options.users!r}.")
    try:
        online = Online(predict, description, options.state)
        target, users = keys.pop(names["target"], None), keys.pop(options.users, "")
        return online.step(inputs, target, users, keep=not options.peek)
    except sqlite3.Error as error:
        raise ValueError(f"{options.state} cannot hold the state: {error}.") from None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--address", default="localhost:8500", help="default: %(default)s")
    parser.add_argument("--model", default="model", help="its name; default: %(default)s")
    parser.add_argument("--version", type=int, help="default: the latest")
    parser.add_argument("--batch-size", type=int, default=256, help="rows in a request")
    parser.add_argument("--timeout", type=float, default=30, help="seconds for a request")
    parser.add_argument("--describe", action="store_true", help="print the description, and stop")
    parser.add_argument("--state", help="the file that keeps an online model's state")
    parser.add_argument("--users", help="a key of the JSON object that names each row's user")
    parser.add_argument("--peek", action="store_true", help="answer, and change no state")
    options = parser.parse_args()
    server = {x: getattr(options, x) for x in ("model", "version", "batch_size", "timeout")}
    try:
        with grpc.insecure_channel(options.address, CHANNEL_OPTIONS) as channel:
            client = Client(channel, **server)
            if options.describe:
                answer = client.describe()
            else:
                answer = _answer(client.predict, client.description, options)
    except grpc.RpcError as error:
        sys.exit(f"{options.address}: {error.code().name}: {error.details()}")
    except json.JSONDecodeError as error:
        sys.exit(f"Expected JSON, but: {error}.")
    except ValueError as error:
        sys.exit(str(error))
    print(json.dumps(answer, default=np.ndarray.tolist))


if __name__ == "__main__":
    main()
