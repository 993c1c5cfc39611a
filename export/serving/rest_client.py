"""Asks TF Serving for predictions over REST, with the standard library alone.

Reads a JSON object of inputs by name, such as {"features": [[1, 2, 3]]}, and prints the outputs.
A table's model takes its cells as the estimator does, with null for a missing one.
"""

import argparse
import contextlib
import json
import math
import re
import sys
import urllib.error
import urllib.parse
import urllib.request
from datetime import datetime
from typing import Any

MISSING = "", "na", "n/a", "nan", "nat", "null", "none", "<na>"  # for a number or a date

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


def converted(cell: Any, about: dict[str, Any]) -> Any:
    """A table's cell in the type of the input that `about` describes. The server converts none."""
    cell = cell.decode() if isinstance(cell, bytes) else cell
    (column,), is_missing = about["values"], cell is None or str(cell) == "<NA>" or cell != cell
    is_whole = isinstance(cell, float) and cell.is_integer()
    text = "" if is_missing else str(int(cell) if is_whole else cell).strip()
    if about["dtype"] != "string":
        return _number(text, column.get("decimal") if isinstance(cell, str) else None)
    if "days_since" not in column:
        return text
    if text.lower() in MISSING:
        return ""
    with contextlib.suppress(KeyError, ValueError):
        text = datetime.strptime(text, column["date_format"]).isoformat()
    if (time := datetime.fromisoformat(text)).tzinfo and not column["time_zone"]:
        raise ValueError(f"{text!r} has a time zone, and the model's dates had none")
    return time.isoformat()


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


def _read_json() -> Any:
    """From bytes where there are any, since JSON is UTF-8 whatever the locale."""
    return json.load(getattr(sys.stdin, "buffer", sys.stdin))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, argument_default=argparse.SUPPRESS)
    parser.add_argument("--url", help="default: http://localhost:8501")
    parser.add_argument("--model", help="its name in models.config; default: model")
    parser.add_argument("--version", type=int, help="default: the latest")
    parser.add_argument("--batch-size", type=int, help="rows in a request; default: 256")
    parser.add_argument("--timeout", type=float, help="seconds for a request; default: 30")
    parser.add_argument("--describe", action="store_true", help="print the description, and stop")
    options = vars(parser.parse_args())
    try:
        if options.pop("describe", False):
            options.pop("batch_size", None)
            print(json.dumps(describe(**options)))
        else:
            print(json.dumps(predict(_read_json(), **options)))
    except json.JSONDecodeError as error:
        sys.exit(f"Expected JSON, but: {error}.")
    except (OSError, RuntimeError, ValueError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
