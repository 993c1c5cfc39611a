"""Runs an exported TFLite file. Needs only ai-edge-litert, which brings NumPy.

Reads a JSON object of inputs by name, such as {"features": [[1, 2, 3]]}, and prints the outputs.
Where the file has labels for an input's values, they serve too: {"age": [59], "dose": [2]}.
A table's file takes its cells as the estimator does, with null for a missing one.
"""

import argparse
import contextlib
import json
import math
import os
import re
import sys
from collections.abc import Mapping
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

    def predict(self, inputs: Mapping[str, ArrayLike]) -> dict[str, NDArray[Any]]:
        if not isinstance(inputs, Mapping) or inputs.keys() != self._inputs.keys():
            inputs = self._from_labels(inputs)
        arrays = {name: self._array(name, rows) for name, rows in inputs.items()}
        counts = {len(rows) for rows in arrays.values()}
        if len(counts) > 1:
            raise ValueError(f"`inputs` must all have as many rows. Received: {sorted(counts)}.")
        count = counts.pop()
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

    def _from_labels(self, columns: Any) -> dict[str, Any]:
        labels = {
            name: [x["label"] for x in each.get("values", [])] for name, each in self._about.items()
        }
        wanted = [label for each in labels.values() for label in each]
        if not (wanted and isinstance(columns, Mapping) and sorted(wanted) == sorted(columns)):
            received = list(columns) if isinstance(columns, Mapping) else type(columns).__name__
            others = f", or {wanted}" if wanted and set(wanted) != set(self._inputs) else ""
            raise ValueError(
                f"`inputs` must have the keys {sorted(self._inputs)}{others}. Received: {received}."
            )
        if len({np.shape(each) for each in columns.values()}) > 1:
            raise ValueError("`inputs` must all be lists of as many rows.")
        return {name: self._joined(self._about[name], columns) for name in labels}

    def _joined(self, about: dict[str, Any], columns: Any) -> Any:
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
            is_wrong = np.isinf(array) if about.get("takes_missing") else ~np.isfinite(array)
            if is_wrong.any():
                raise ValueError(f"{wanted} Received {array[is_wrong][0]}.")
        if dtype.kind in "iu" and not np.array_equal(array, rows):
            raise ValueError(f"{wanted} Received values that are not whole numbers.")
        return array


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


def _read_json() -> Any:
    """From bytes where there are any, since JSON is UTF-8 whatever the locale."""
    return json.load(getattr(sys.stdin, "buffer", sys.stdin))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a file from tfsvi.export.tflite")
    parser.add_argument(
        "--positions", action="store_true", help="print the inputs and outputs in order, and stop"
    )
    parser.add_argument("--describe", action="store_true", help="print the description, and stop")
    options = parser.parse_args()
    try:
        model = Model(options.model)
        if options.positions:
            print(json.dumps(model.positions()))
        elif options.describe:
            print(json.dumps(model.description))
        else:
            outputs = model.predict(_read_json())
            print(json.dumps({name: rows.tolist() for name, rows in outputs.items()}))
    except json.JSONDecodeError as error:
        sys.exit(f"Expected JSON, but: {error}.")
    except (RuntimeError, ValueError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
