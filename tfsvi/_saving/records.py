"""Nested records as bytes: an `.npz` of their arrays, with the rest in JSON. Reading runs no code.

A record is a dataclass or a named tuple. In between, it is a tree of plain data, which migrations
can edit: `{"class": name, field: value, ...}`, where a dict is `{"items": [[key, value], ...]}`.
"""

import dataclasses
import io
import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tfsvi._utils.arguments import Array


def to_bytes(record: Any) -> bytes:
    return write(tree(record))


def from_bytes(content: bytes, classes: Iterable[type]) -> Any:
    return from_tree(read(content), classes)


def from_tree(root: Any, classes: Iterable[type]) -> Any:
    """`classes` are those of the record and its parts."""
    by_name = {each.__name__: each for each in classes}

    def built(node: Any) -> Any:
        if isinstance(node, list):
            return list(map(built, node))
        if not isinstance(node, dict):
            return node
        if "class" not in node:
            return dict(built(node["items"]))
        return by_name[node.pop("class")](**{name: built(each) for name, each in node.items()})

    return built(root)


def tree(value: Any) -> Any:
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    if names := getattr(value, "_fields", [each.name for each in fields]):
        return {"class": type(value).__name__, **{x: tree(getattr(value, x)) for x in names}}
    if isinstance(value, Mapping):
        return {"items": tree(list(value.items()))}
    if isinstance(value, list | tuple):
        return list(map(tree, value))
    return value.item() if isinstance(value, np.generic) else value


def write(root: Any) -> bytes:
    arrays: list[Array] = []

    def reference(array: Array) -> dict[str, str]:
        arrays.append(array)
        return {"array": f"arr_{len(arrays) - 1}"}

    layout, file = json.dumps(root, default=reference), io.BytesIO()
    np.savez(file, *arrays, layout=layout)
    return file.getvalue()


def read(content: bytes) -> Any:
    arrays = np.load(io.BytesIO(content))

    def resolved(node: dict[str, Any]) -> Any:
        return arrays[node["array"]] if "array" in node else node

    return json.loads(str(arrays["layout"]), object_hook=resolved)


def as_array(content: bytes) -> Array:
    """The form in which Keras' files can hold bytes."""
    return np.frombuffer(content, np.uint8)
