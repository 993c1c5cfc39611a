"""Asks TF Serving for predictions over REST, with the standard library alone.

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
import urllib.error
import urllib.parse
import urllib.request
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any

MISSING = "", "na", "n/a", "nan", "nat", "null", "none", "<na>"  # for a number or a date
UNCALIBRATED = "Some rows' {by!r} is none of {groups!s:.200}, so the level may not hold for them."

Columns = dict[str, list[Any]]


def predict(
    inputs: Columns,
    *,
    url: str = "http://localhost:8501",
    model: str = "model",
    version: int | None = None,
    batch_size: int = 256,
    timeout: float = 30,
    description: Any = None,
) -> Columns:
    """Each output's rows. Sends at most `batch_size` rows at a time, as a batching server needs.

    For anything but lists of floats it first asks the server for the inputs' types, unless it is
    given what `describe` said.
    """
    if batch_size < 1:
        raise ValueError(f"`batch_size` must be at least 1. Received: {batch_size}.")
    address, count = _address(url, model, version), _count_rows(inputs)
    is_ready = all(isinstance(x[0], list) and _are_floats(x) for x in inputs.values())
    if not (description or is_ready):
        with contextlib.suppress(RuntimeError):  # a model may have none
            description = describe(url=url, model=model, version=version, timeout=timeout)
    abouts = {each["name"]: each for each in description["inputs"]} if description else {}
    inputs = {name: _typed(name, rows, abouts.get(name, {})) for name, rows in inputs.items()}
    _warn_of_other_groups(inputs, description)
    outputs: Columns = {}
    for start in range(0, count, batch_size):
        batch = {name: rows[start : start + batch_size] for name, rows in inputs.items()}
        for name, rows in _post(address, {"inputs": batch}, timeout)["outputs"].items():
            outputs.setdefault(name, []).extend(rows)
    return outputs


def describe(
    *,
    url: str = "http://localhost:8501",
    model: str = "model",
    version: int | None = None,
    timeout: float = 30,
) -> Any:
    """What the model says about itself: its labels, ranges, vocabularies and classes."""
    body = {"signature_name": "description", "inputs": {"rows": [0]}}
    return json.loads(_post(_address(url, model, version), body, timeout)["outputs"][0])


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
        return {name: [x[at] for at in range(count)] for name, x in answers.items()}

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


def _are_floats(value: Any) -> bool:
    return all(map(_are_floats, value)) if isinstance(value, list) else isinstance(value, float)


def _typed(name: str, rows: list[Any], about: dict[str, Any]) -> list[Any]:
    def floats(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(floats, value))
        return math.nan if value is None else float(value)

    try:
        if about.get("takes_missing") and len(about["shape"]) == 1:
            return [converted(cell, about) for cell in rows]
        return floats(rows) if about.get("dtype") == "float32" else rows
    except (TypeError, ValueError) as error:
        raise ValueError(f"`inputs[{name!r}]` has a value that cannot be read: {error}.") from None


def _address(url: str, model: str, version: int | None) -> str:
    address = f"{url.rstrip('/')}/v1/models/{urllib.parse.quote(model, safe='')}"
    return address + (":predict" if version is None else f"/versions/{version}:predict")


def _count_rows(inputs: Any) -> int:
    columns = inputs.values() if isinstance(inputs, dict) else []
    counts = {len(rows) if isinstance(rows, list) else 0 for rows in columns}
    if len(counts) != 1 or 0 in counts:
        raise ValueError(
            f"`inputs` must give each input's name a list of rows, all of one length. Received: "
            f'{inputs!r:.80}. One row is {{"features": [[1, 2, 3]]}}.'
        )
    return counts.pop()


def _post(address: str, body: Any, timeout: float) -> Any:
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(address, json.dumps(body).encode(), headers)
    try:
        with urllib.request.urlopen(request, timeout=timeout) as response:
            return json.load(response)
    except urllib.error.HTTPError as error:
        reason = error.read().decode(errors="replace").strip()
        raise RuntimeError(f"{address} answered {error.code}: {reason}") from None
    except OSError as error:
        raise ConnectionError(
            f"No answer from {address}: {error}. Start the server, or correct `url`."
        ) from None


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
    parser.add_argument("--url", default="http://localhost:8501", help="default: %(default)s")
    parser.add_argument("--model", default="model", help="its name; default: %(default)s")
    parser.add_argument("--version", type=int, help="default: the latest")
    parser.add_argument("--batch-size", type=int, default=256, help="rows in a request")
    parser.add_argument("--timeout", type=float, default=30, help="seconds for a request")
    parser.add_argument("--describe", action="store_true", help="print the description, and stop")
    parser.add_argument("--state", help="the file that keeps an online model's state")
    parser.add_argument("--users", help="a key of the JSON object that names each row's user")
    parser.add_argument("--peek", action="store_true", help="answer, and change no state")
    options, description = parser.parse_args(), None
    server = {name: getattr(options, name) for name in ("url", "model", "version", "timeout")}
    try:
        with contextlib.suppress(*[] if options.describe or options.state else [RuntimeError]):
            description = describe(**server)  # a model may have none
        ask = functools.partial(
            predict, **server, batch_size=options.batch_size, description=description
        )
        print(json.dumps(description if options.describe else _answer(ask, description, options)))
    except json.JSONDecodeError as error:
        sys.exit(f"Expected JSON, but: {error}.")
    except (OSError, RuntimeError, ValueError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
