"""Runs an exported TFLite file. Needs only ai-edge-litert, which brings NumPy.

Reads a JSON object of inputs by name, such as {"features": [[1, 2, 3]]}, and prints the outputs.
Where the file has labels for an input's values, they serve too: {"age": [59], "dose": [2]}.
"""

import argparse
import json
import os
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from numpy.typing import ArrayLike, NDArray

OPEN = -1  # the size of an axis that takes any
MOST_ROWS = 256  # in one run of a file with an open batch axis, which bounds its memory


class Model:
    """Takes any number of rows, even if the file's batch size is fixed. For one thread.

    `description` is what the file says about itself, and is empty if it says nothing.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._interpreter = Interpreter(os.fspath(path))
        self._run = self._interpreter.get_signature_runner("serving_default")
        self._inputs = self._run.get_input_details()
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
            answers.append(self._run(**{name: rows[batch] for name, rows in arrays.items()}))
        return {name: np.concatenate([a[name] for a in answers])[:count] for name in answers[0]}

    def positions(self) -> dict[str, list[str]]:
        """The names in the file's own order, for runtimes that count tensors instead."""

        def ordered(named: dict[str, Any], tensors: list[Any]) -> list[str]:
            names = {details["index"]: name for name, details in named.items()}
            return [names[details["index"]] for details in tensors]

        interpreter = self._interpreter
        return {
            "inputs": ordered(self._inputs, interpreter.get_input_details()),
            "outputs": ordered(self._run.get_output_details(), interpreter.get_output_details()),
        }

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
        return {
            name: np.stack([columns[label] for label in each], axis=-1)
            if len(self._about[name]["shape"]) > 1
            else columns[each[0]]
            for name, each in labels.items()
        }

    def _array(self, name: str, rows: ArrayLike) -> NDArray[Any]:
        dtype, sizes = np.dtype(self._inputs[name]["dtype"]), self._inputs[name]["shape_signature"]
        axes = ", ".join(["rows", *("any" if size == OPEN else str(size) for size in sizes[1:])])
        wanted = f"`inputs[{name!r}]` must be finite {dtype} of shape [{axes}]."
        about = self._about.get(name, {})
        try:
            if len(sizes) == 1 and "values" in about:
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


def encoded(values: Any, column: dict[str, Any]) -> Any:
    """Strings, or None for a missing one, as a category's codes or a date's days."""
    if not all(each is None or isinstance(each, str) for each in values):
        return values
    if "days_since" in column:
        since = np.array(values, "datetime64[s]") - np.datetime64(column["days_since"])
        return since / np.timedelta64(1, "D")
    if isinstance(column.get("levels", [0])[0], str):
        places = {level: place for place, level in enumerate(column["levels"])}
        return [places.get(each or "", -1) for each in values]
    return values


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
            outputs = model.predict(json.load(sys.stdin))
            print(json.dumps({name: rows.tolist() for name, rows in outputs.items()}))
    except json.JSONDecodeError as error:
        sys.exit(f"Expected JSON, but: {error}.")
    except (RuntimeError, ValueError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
