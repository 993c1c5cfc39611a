"""Asks TF Serving for predictions over REST, with the standard library alone.

Reads a JSON object of inputs by name, such as {"features": [[1, 2, 3]]}, and prints the outputs.
"""

import argparse
import json
import sys
import urllib.error
import urllib.parse
import urllib.request
from typing import Any

Columns = dict[str, list[Any]]


def predict(
    inputs: Columns,
    *,
    url: str = "http://localhost:8501",
    model: str = "model",
    version: int | None = None,
    batch_size: int = 256,
    timeout: float = 30,
) -> Columns:
    """Each output's rows. Sends at most `batch_size` rows at a time, as a batching server needs."""
    if batch_size < 1:
        raise ValueError(f"`batch_size` must be at least 1. Received: {batch_size}.")
    address = _address(url, model, version)
    outputs: Columns = {}
    for start in range(0, _count_rows(inputs), batch_size):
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
            print(json.dumps(predict(json.load(sys.stdin), **options)))
    except json.JSONDecodeError as error:
        sys.exit(f"Expected JSON, but: {error}.")
    except (OSError, RuntimeError, ValueError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
