"""Asks TF Serving for predictions over gRPC. Needs tensorflow-serving-api.

Reads a JSON object of inputs by name, such as {"features": [[1, 2, 3]]}, and prints the outputs.
A table's model takes its cells as the estimator does, with null for a missing one.
"""

import argparse
import contextlib
import json
import math
import re
import sys
from collections.abc import Mapping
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
        abouts = self.describe()["inputs"] if "description" in signatures.signature_def else []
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


def _read_json() -> Any:
    """From bytes where there are any, since JSON is UTF-8 whatever the locale."""
    return json.load(getattr(sys.stdin, "buffer", sys.stdin))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, argument_default=argparse.SUPPRESS)
    parser.add_argument("--address", default="localhost:8500", help="default: localhost:8500")
    parser.add_argument("--model", help="its name in models.config; default: model")
    parser.add_argument("--version", type=int, help="default: the latest")
    parser.add_argument("--batch-size", type=int, help="rows in a request; default: 256")
    parser.add_argument("--timeout", type=float, help="seconds for a request; default: 30")
    parser.add_argument("--describe", action="store_true", help="print the description, and stop")
    options = vars(parser.parse_args())
    address, describes = options.pop("address"), options.pop("describe", False)
    try:
        with grpc.insecure_channel(address, CHANNEL_OPTIONS) as channel:
            client = Client(channel, **options)
            answer = client.describe() if describes else client.predict(_read_json())
    except grpc.RpcError as error:
        sys.exit(f"{address}: {error.code().name}: {error.details()}")
    except json.JSONDecodeError as error:
        sys.exit(f"Expected JSON, but: {error}.")
    except ValueError as error:
        sys.exit(str(error))
    print(json.dumps(answer, default=np.ndarray.tolist))


if __name__ == "__main__":
    main()
