"""Nested dataclasses of arrays as bytes: an `.npz`, with the rest in JSON. Reading runs no code."""

import dataclasses
import io
import json
from collections.abc import Iterable
from typing import Any

import numpy as np

from tfsvi._utils.arguments import Array


def to_bytes(record: Any) -> bytes:
    arrays: list[Array] = []

    def encoded(value: Any) -> Any:
        if dataclasses.is_dataclass(value):
            own = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
            return {"class": type(value).__name__, **own}
        if isinstance(value, np.generic):
            return value.item()
        arrays.append(value)
        return {"array": f"arr_{len(arrays) - 1}"}

    layout = json.dumps(record, default=encoded)
    np.savez(file := io.BytesIO(), *arrays, layout=layout)
    return file.getvalue()


def field_names(content: bytes) -> list[str]:
    """Of the outermost record."""
    return list(json.loads(str(np.load(io.BytesIO(content))["layout"])))


def from_bytes(content: bytes, classes: Iterable[type]) -> Any:
    arrays, by_name = np.load(io.BytesIO(content)), {each.__name__: each for each in classes}

    def decoded(entry: dict[str, Any]) -> Any:
        return arrays[entry["array"]] if "array" in entry else by_name[entry.pop("class")](**entry)

    return json.loads(str(arrays["layout"]), object_hook=decoded)
