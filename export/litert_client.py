"""Runs an exported TFLite file. Needs only ai-edge-litert, which brings NumPy.

Reads a JSON object of inputs by name, such as {"features": [[1, 2, 3]]}, and prints the outputs.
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
    """Takes any number of rows, even if the file's batch size is fixed. For one thread."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._interpreter = Interpreter(os.fspath(path))
        self._run = self._interpreter.get_signature_runner("serving_default")
        self._inputs = self._run.get_input_details()
        self._codes = codes_in(path)

    def predict(self, inputs: Mapping[str, ArrayLike]) -> dict[str, NDArray[Any]]:
        if not isinstance(inputs, Mapping) or inputs.keys() != self._inputs.keys():
            received = list(inputs) if isinstance(inputs, Mapping) else type(inputs).__name__
            raise ValueError(
                f"`inputs` must have the keys {sorted(self._inputs)}. Received: {received}."
            )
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

    def _array(self, name: str, rows: ArrayLike) -> NDArray[Any]:
        dtype, sizes = np.dtype(self._inputs[name]["dtype"]), self._inputs[name]["shape_signature"]
        axes = ", ".join(["rows", *("any" if size == OPEN else str(size) for size in sizes[1:])])
        wanted = f"`inputs[{name!r}]` must be finite {dtype} of shape [{axes}]."
        try:
            if self._codes and name in self._codes:
                rows = encoded(rows, self._codes[name])
            with np.errstate(over="ignore", invalid="ignore"):
                array = np.asarray(rows, dtype)
        except (OverflowError, TypeError, ValueError) as error:
            raise ValueError(f"{wanted} Received values that are not: {error}.") from None
        fits = array.ndim == len(sizes) and np.all((sizes == OPEN)[1:] | (sizes == array.shape)[1:])
        if not array.size or not fits:
            raise ValueError(f"{wanted} Received shape {list(array.shape)}.")
        if dtype.kind == "f":
            is_wrong = ~np.isfinite(array) if self._codes is None else np.isinf(array)
            if is_wrong.any():
                raise ValueError(f"{wanted} Received {array[is_wrong][0]}.")
        if dtype.kind in "iu" and not np.array_equal(array, rows):
            raise ValueError(f"{wanted} Received values that are not whole numbers.")
        return array


def codes_in(path: str | os.PathLike[str]) -> dict[str, Any] | None:
    """How the file of a raw table takes its text and dates. Only such a file takes NaN."""
    with open(path, "rb") as file:
        model = schema.Model.GetRootAs(file.read())
    for entry in map(model.Metadata, range(model.MetadataLength())):
        if entry.Name() == b"tfsvi_codes":
            return json.loads(model.Buffers(entry.Buffer()).DataAsNumpy().tobytes())
    return None


def encoded(values: Any, code: dict[str, Any]) -> Any:
    """Strings, or None for a missing one, as a category's codes or a date's days."""
    if not all(each is None or isinstance(each, str) for each in values):
        return values
    if "levels" in code:
        places = {level: place for place, level in enumerate(code["levels"])}
        return [places.get(each or "", -1) for each in values]
    return (np.array(values, "datetime64[s]") - np.datetime64(code["days_since"])) / np.timedelta64(
        1, "D"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a file from tfsvi.export.tflite")
    parser.add_argument(
        "--positions", action="store_true", help="print the inputs and outputs in order, and stop"
    )
    options = parser.parse_args()
    try:
        model = Model(options.model)
        if options.positions:
            print(json.dumps(model.positions()))
        else:
            outputs = model.predict(json.load(sys.stdin))
            print(json.dumps({name: rows.tolist() for name, rows in outputs.items()}))
    except json.JSONDecodeError as error:
        sys.exit(f"Expected JSON, but: {error}.")
    except (RuntimeError, ValueError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
