"""Runs an exported TFLite file. Needs only ai-edge-litert, which brings NumPy.

Reads a JSON object of inputs by name, such as {"features": [[1, 2, 3]]}, and prints the outputs.
Where the file has labels for an input's values, they serve too: {"age": [59], "dose": [2]}.
A table's file takes its cells as the estimator does, with null for a missing one.
An online model also takes each row's outcome, as in "target": [4.5], and `--state` keeps its state.
"""

import argparse
import contextlib
import json
import math
import os
import re
import sqlite3
import struct
import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from datetime import datetime, timedelta
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from numpy.typing import ArrayLike, NDArray

OPEN = -1  # the size of an axis that takes any
MOST_ROWS = 256  # in one run of a file with an open batch axis, which bounds its memory
MISSING = "", "na", "n/a", "nan", "nat", "null", "none", "<na>"  # for a number or a date
UNCALIBRATED = "Some rows' {by!r} is none of {groups!s:.200}, so the level may not hold for them."


class Model:
    """Takes any number of rows, even if the file's batch size is fixed. For one thread.

    `description` is what the file says about itself, and is empty if it says nothing.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._interpreter = Interpreter(os.fspath(path))
        signature = self._interpreter.get_signature_runner("serving_default")
        self._inputs, self._outputs = signature.get_input_details(), signature.get_output_details()
        self.description = description_in(path)
        self._about = {each["name"]: each for each in self.description.get("inputs", [])}
        self._online = [self.description.get("online", {}).get(x) for x in ("state", "target")]

    def predict(self, inputs: Mapping[str, ArrayLike]) -> dict[str, NDArray[Any]]:
        if not isinstance(inputs, Mapping) or inputs.keys() != self._inputs.keys():
            inputs = self._from_labels(inputs)
        arrays = {name: self._array(name, rows) for name, rows in inputs.items()}
        counts = {len(rows) for rows in arrays.values()}
        if len(counts) > 1:
            raise ValueError(f"`inputs` must all have as many rows. Received: {sorted(counts)}.")
        count = counts.pop()
        self._warn_of_other_groups(arrays)
        fixed = next(iter(self._inputs.values()))["shape_signature"][0]
        size = min(count, MOST_ROWS) if fixed == OPEN else fixed
        answers = []
        for start in range(0, count, size):
            # The last row fills a short batch, which is safe: rows do not affect one another.
            batch = np.minimum(np.arange(start, start + size), count - 1)
            answers.append(self._run({name: rows[batch] for name, rows in arrays.items()}))
        return {name: np.concatenate([a[name] for a in answers])[:count] for name in answers[0]}

    def positions(self) -> dict[str, list[str]]:
        """The names in the file's own order, for runtimes that count tensors instead."""

        def ordered(named: dict[str, Any], tensors: list[Any]) -> list[str]:
            names = {details["index"]: name for name, details in named.items()}
            return [names[details["index"]] for details in tensors]

        interpreter = self._interpreter
        return {
            "inputs": ordered(self._inputs, interpreter.get_input_details()),
            "outputs": ordered(self._outputs, interpreter.get_output_details()),
        }

    def _run(self, batch: dict[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        """Not by LiteRT's signature runner, which takes no input that is named `self`."""
        interpreter = self._interpreter
        for name, rows in batch.items():
            interpreter.resize_tensor_input(self._inputs[name]["index"], rows.shape)
        interpreter.allocate_tensors()
        for name, rows in batch.items():
            interpreter.set_tensor(self._inputs[name]["index"], rows)
        interpreter.invoke()
        return {name: interpreter.get_tensor(x["index"]) for name, x in self._outputs.items()}

    def _warn_of_other_groups(self, arrays: dict[str, NDArray[Any]]) -> None:
        """After `calibrate(by=)`, the file silently gives them the widest of its thresholds."""
        if self.description.get("by_place"):
            name, *place = self.description["by_place"]
            column = self._about[name]["values"][0] if arrays[name].ndim == 1 else {}
            groups = set(map(_key, encoded(self.description["groups"], column)))
            if not groups >= set(map(_key, arrays[name][(slice(None), *place)])):
                warnings.warn(UNCALIBRATED.format_map(self.description), stacklevel=3)

    def _from_labels(self, columns: Any) -> dict[str, Any]:
        labels = {
            name: [name] if name in self._online else [x["label"] for x in each.get("values", [])]
            for name, each in self._about.items()
        }
        wanted = [label for each in labels.values() for label in each]
        if not (wanted and isinstance(columns, Mapping) and sorted(wanted) == sorted(columns)):
            received = list(columns) if isinstance(columns, Mapping) else type(columns).__name__
            others = f", or {wanted}" if wanted and set(wanted) != set(self._inputs) else ""
            raise ValueError(
                f"`inputs` must have the keys {sorted(self._inputs)}{others}. Received: {received}."
            )
        if len({np.shape(x) for name, x in columns.items() if name not in self._online}) > 1:
            raise ValueError("`inputs` must all be lists of as many rows.")
        return {name: self._joined(self._about[name], columns) for name in labels}

    def _joined(self, about: dict[str, Any], columns: Any) -> Any:
        if about["name"] in self._online:
            return columns[about["name"]]
        if len(about["shape"]) == 1:
            return columns[about["values"][0]["label"]]
        return np.transpose([encoded(columns[each["label"]], each) for each in about["values"]])

    def _array(self, name: str, rows: ArrayLike) -> NDArray[Any]:
        dtype, sizes = np.dtype(self._inputs[name]["dtype"]), self._inputs[name]["shape_signature"]
        axes = ", ".join(["rows", *("any" if size == OPEN else str(size) for size in sizes[1:])])
        wanted = f"`inputs[{name!r}]` must be finite {dtype} of shape [{axes}]."
        about = self._about.get(name, {})
        try:
            if len(sizes) == 1 and about.get("takes_missing"):
                rows = encoded(rows, *about["values"])
            with np.errstate(over="ignore", invalid="ignore"):
                array = np.asarray(rows, dtype)
        except (OverflowError, TypeError, ValueError) as error:
            raise ValueError(f"{wanted} Received values that are not: {error}.") from None
        fits = array.ndim == len(sizes) and np.all((sizes == OPEN)[1:] | (sizes == array.shape)[1:])
        if not array.size or not fits:
            raise ValueError(f"{wanted} Received shape {list(array.shape)}.")
        if dtype.kind == "f":
            takes_missing = about.get("takes_missing") or name in self._online
            is_wrong = np.isinf(array) if takes_missing else ~np.isfinite(array)
            if is_wrong.any():
                raise ValueError(f"{wanted} Received {array[is_wrong][0]}.")
        if dtype.kind in "iu" and not np.array_equal(array, rows):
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


def description_in(path: str | os.PathLike[str]) -> dict[str, Any]:
    with open(path, "rb") as file:
        model = schema.Model.GetRootAs(file.read())
    for entry in map(model.Metadata, range(model.MetadataLength())):
        if entry.Name() == b"tfsvi":
            return json.loads(model.Buffers(entry.Buffer()).DataAsNumpy().tobytes())
    return {}


def encoded(cells: Any, column: dict[str, Any]) -> list[float]:
    """A table's cells as the file takes them: numbers, a category's codes or a date's days."""
    texts = list(map(_text, cells))
    if "days_since" in column:
        return [math.nan if x.lower() in MISSING else _days(x, column) for x in texts]
    if isinstance(column.get("levels", [0])[0], str):
        pairs = reversed(list(enumerate(column["levels"])))
        codes = {form: code for code, level in pairs for form in (level, _folded(level))}
        return [codes.get(x, codes.get(_folded(x), -1)) for x in texts]
    marks = (column.get("decimal") if isinstance(each, str) else None for each in cells)
    return list(map(_number, texts, marks))


def _number(text: str, mark: str | None) -> float:
    """`mark` is the decimal one of text, if `fit` had such."""
    if text.lower() in (known := dict.fromkeys(MISSING, math.nan) | {"true": 1.0, "false": 0.0}):
        return known[text.lower()]
    if mark:
        text = re.sub(rf"(?<=\d)(?<!\b0)[^\de{mark}](?=\d{{3}}\b)", "", text)
    return float(text.translate(str.maketrans(",.", ".,")) if mark == "," else text)


def _text(cell: Any) -> str:
    cell = cell.decode() if isinstance(cell, bytes) else cell
    if cell is None or str(cell) == "<NA>" or cell != cell:
        return ""
    is_whole = isinstance(cell, float) and cell.is_integer()
    return " ".join(str(int(cell) if is_whole else cell).split())


def _folded(text: str) -> str:
    """Without its case and a number's padding. The space keeps it apart from any level."""
    return " " + re.sub(r"^0*([0-9]+?)(\.0*)?$", r"\1", text.lower())


def _days(text: str, column: dict[str, Any]) -> float:
    with contextlib.suppress(KeyError, ValueError):
        text = datetime.strptime(text, column["date_format"]).isoformat()
    if (time := datetime.fromisoformat(text)).tzinfo:
        if not column["time_zone"]:
            raise ValueError(f"{text!r} has a time zone, and the model's dates had none")
        time = time.astimezone(ZoneInfo(column["time_zone"])).replace(tzinfo=None)
    return (time - datetime.fromisoformat(column["days_since"])) / timedelta(days=1)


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
    parser.add_argument("model", help="a file from tfsvi.export.tflite")
    parser.add_argument(
        "--positions", action="store_true", help="print the inputs and outputs in order, and stop"
    )
    parser.add_argument("--describe", action="store_true", help="print the description, and stop")
    parser.add_argument("--state", help="the file that keeps an online model's state")
    parser.add_argument("--users", help="a key of the JSON object that names each row's user")
    parser.add_argument("--peek", action="store_true", help="answer, and change no state")
    options = parser.parse_args()
    try:
        model = Model(options.model)
        if options.positions:
            print(json.dumps(model.positions()))
        elif options.describe:
            print(json.dumps(model.description))
        else:
            outputs = _answer(model.predict, model.description, options)
            print(json.dumps({name: rows.tolist() for name, rows in outputs.items()}))
    except json.JSONDecodeError as error:
        sys.exit(f"Expected JSON, but: {error}.")
    except (RuntimeError, ValueError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
