"""What an exported file says about itself. `docs/reference.md` has the format."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from _tfsvi_light import __version__
from _tfsvi_light.description import Description
from tfsvi._heads import CategoricalHead, Head
from tfsvi._network.column_names import range_of
from tfsvi._prediction.costs import Costs
from tfsvi._utils.anonymity import FEWEST_ROWS
from tfsvi._utils.arguments import Shape
from tfsvi.export._graph import ServingGraph, Specs

_MOST_VALUES = 256  # of an input, that each get a range unasked

Labels = dict[str, list[str]]


def checked_labels(graph: ServingGraph, given: Any) -> Labels:
    """The user's, on top of those that the data of `fit` had."""
    counts = {name: shape[-1] for name, (shape, _) in graph.inputs().items() if len(shape) == 2}
    memory = graph.ensemble.inspector.memory
    known = {name: memory.columns.get(str(at)) for at, name in enumerate(graph.all_rows)}
    for index, head in graph.heads.items():
        if costs := graph.ensemble.costs.get(index):
            counts[head.label("actions")] = len(costs["matrix"])
            known[head.label("actions")] = costs["actions"]
        if isinstance(head, CategoricalHead):
            counts[head.label("classes")] = head.classes
        if len(head.target_shape()) == len(head.output_shape):  # and so has an axis of targets
            counts[head.label("targets")] = head.target_shape()[-1]
        known[head.label("classes")] = list(memory.classes) or None
        known[head.label("targets")] = list(memory.target_names) or memory.columns.get("y")
    given = {} if given is None else given
    if not isinstance(given, Mapping) or given.keys() - counts:
        raise ValueError(
            f"`labels` must be a dict with some of the keys {list(counts)}. Received: "
            f"{list(given) if isinstance(given, Mapping) else type(given).__name__}."
        )
    for key, names in given.items():
        if np.shape(np.array(names, object)) != (counts[key],):
            raise ValueError(
                f"`labels[{key!r}]` must be a list of {counts[key]} names, in the network's order. "
                f"Received: {names!r:.80}."
            )
    found = {key: x for key, x in known.items() if x and len(x) == counts.get(key)} | dict(given)
    return {key: list(map(str, names)) for key, names in found.items()}


def describe(graph: ServingGraph, labels: Labels, inputs: Specs, outputs: Specs) -> Description:
    """`inputs` and `outputs` are the file's, in its order."""
    ensemble, calibration = graph.ensemble, graph.ensemble.calibration
    groups = ensemble.groups(graph.signature)
    column = groups.calibration.column if groups else ()
    about = {name: _input(graph, at, name, labels) for at, name in enumerate(graph.all_rows)}
    return {
        "version": __version__,
        "method": ensemble.method,
        "samples": ensemble.samples,
        "level": ensemble.level,
        "by": groups and groups.calibration.by,
        "by_place": [list(graph.all_rows)[column[0]], *column[1:]] if column else None,
        "groups": groups.labels if groups else [],
        "by_class": bool(calibration and calibration.by_class),
        "jointly": bool(calibration and calibration.jointly),
        "quantiles": list(ensemble.quantiles),
        "inputs": [_tensor(name, *spec) | about.get(name, {}) for name, spec in inputs.items()],
        "input_order": list(graph.all_rows),
        "outputs": [_tensor(name, *spec) for name, spec in outputs.items()],
        "heads": [_head(x, labels, ensemble.costs.get(at)) for at, x in graph.heads.items()],
    } | ({"online": graph.online.description} if graph.online else {})


def _tensor(name: str, shape: Shape, dtype: str) -> dict[str, Any]:
    return {"name": name, "dtype": dtype, "shape": list(shape)}


def _head(head: Head, labels: Labels, costs: Costs | None) -> dict[str, Any]:
    keys = "targets", "classes", "actions"
    names: dict[str, Any] = {x: labels[head.label(x)] for x in keys if head.label(x) in labels}
    if costs:  # each as the shortest number that gives its float32
        names["costs"] = costs["matrix"].astype(str).astype(float).tolist()
    return {"name": head.name, "likelihood": type(head.likelihood).__name__, **names}


def _input(graph: ServingGraph, index: int, name: str, labels: Labels) -> Description:
    """A table describes its own columns. Other values get the ranges of the sample rows."""
    rows, shape, table = graph.all_rows[name], graph.inputs()[name][0], graph.signature.table
    is_measured = graph.real_rows >= FEWEST_ROWS and rows.dtype.kind in "fiub"
    width, takes_missing = math.prod(rows.shape[1:]), False
    if table and index in graph.signature.table_inputs:
        columns, takes_missing = table.encoding.columns, not table.encoding.is_plain
        if graph.signature.takes_columns:
            columns = [columns[graph.signature.table_inputs.index(index)]]
        values = [column.described() for column in columns]
    elif len(shape) > 2 or None in shape[1:] or (width > _MOST_VALUES and name not in labels):
        return range_of(rows) if is_measured else {}
    else:
        values = [
            {"label": name if width == 1 else f"{name}[{at}]"}
            | (range_of(own) if is_measured else {})
            for at, own in enumerate(rows.reshape(len(rows), -1).T)
        ]
    for value, label in zip(values, labels.get(name, ()), strict=False):
        value["label"] = label
    return {"takes_missing": takes_missing, "values": values}
