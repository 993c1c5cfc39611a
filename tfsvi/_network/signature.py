"""The inputs that a network takes, and the way from users' data to them."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfsvi._compat import private_keras
from tfsvi._network import column_names
from tfsvi._network.graph import Graph
from tfsvi._tables.layer import Columns
from tfsvi._tables.raw import in_pandas
from tfsvi._utils import arguments
from tfsvi._utils.arguments import Array

_AUTOMATIC_NAME = re.compile(r"(input_layer|keras_tensor)(_\d+)?")
_SHAPE_REMEDY = "Pass a batch of rows of that shape; a single row is `x[None]`."
_ONE_TABLE = (
    "`network` must be a Functional model that calls one `Columns` layer once, and not inside "
    "another model. Adapt one to the whole table, and start with `columns(columns.inputs)`."
)


@dataclasses.dataclass(frozen=True)
class Signature:
    """`specs` are the inputs, each with a batch axis of None. `layout` nests their indices."""

    specs: tuple[tf.TensorSpec, ...]
    layout: Any = dataclasses.field(hash=False)
    # The names that `fit` saw, under each input's index and under "y".
    columns: dict[str, list[str]] = dataclasses.field(default_factory=dict, compare=False)
    table: Columns | None = dataclasses.field(default=None, compare=False)  # which reads them
    table_inputs: tuple[int, ...] = ()  # the index of each of its columns, or of their one matrix
    classes: Sequence[str] = dataclasses.field(default=(), compare=False)  # an estimator's

    @property
    def takes_columns(self) -> bool:
        """Whether it has a table, with an input for each column."""
        return bool(self.table) and self.specs[self.table_inputs[0]].shape.rank == 1

    @classmethod
    def declared_by(cls, network: keras.Layer) -> "Signature | None":
        """The signature of a Functional or a built Sequential model."""
        graph = private_keras.graph_of(network)
        if graph is None:
            if any(isinstance(each, Columns) for each in private_keras.all_layers(network)):
                raise ValueError(_ONE_TABLE)
            return None
        inputs = graph.input
        if isinstance(inputs, list | tuple) and len(inputs) == 1:
            inputs = inputs[0]
        shapes_and_types = [(each.shape, each.dtype) for each in keras.tree.flatten(inputs)]
        names = [each.name for each in keras.tree.flatten(inputs)]
        signature = cls._of(inputs, names, shapes_and_types)
        table, places = _table_in(graph)
        specs = list(signature.specs)
        if table and specs[places[0]].shape.rank == 1:  # Keras would refuse some columns' names
            for at, column in zip(places, table.encoding.columns, strict=True):
                specs[at] = tf.TensorSpec(specs[at].shape, specs[at].dtype, column.name)
        return cls(tuple(specs), signature.layout, table=table, table_inputs=places)

    @classmethod
    def guesses(cls, name: str, x: Any) -> list["Signature"]:
        """What a network that declares nothing might make of `x`, the most literal first."""
        parts: dict[str, tf.TensorSpec] | list[tf.TensorSpec] | tf.TensorSpec
        if isinstance(x, Mapping):
            parts = {key: _describe(f"{name}[{key!r}]", value) for key, value in x.items()}
        elif isinstance(x, list | tuple) and x and all(getattr(each, "shape", ()) for each in x):
            parts = [_describe(f"{name}[{index}]", value) for index, value in enumerate(x)]
        else:
            parts = _describe(name, x)
        given = [(spec.shape.as_list(), spec.dtype) for spec in keras.tree.flatten(parts)]
        floats = [(shape, tf.float32 if dtype != tf.string else dtype) for shape, dtype in given]
        columns = [(shape if len(shape) > 1 else [None, 1], dtype) for shape, dtype in floats]
        names = ["input_layer"] * len(given)
        return list(dict.fromkeys(cls._of(parts, names, each) for each in (given, floats, columns)))

    @classmethod
    def _of(cls, nest: Any, names: list[str], shapes_and_types: list[Any]) -> "Signature":
        layout = keras.tree.pack_sequence_as(nest, list(range(len(names))))
        automatic = ["inputs"] if len(names) == 1 else [f"inputs_{i}" for i in range(len(names))]
        names = [
            fallback if _AUTOMATIC_NAME.fullmatch(name) else name
            for name, fallback in zip(names, automatic, strict=True)
        ]
        if isinstance(layout, dict):
            for key, index in layout.items():
                if isinstance(index, int):
                    names[index] = str(key)
        specs = [
            tf.TensorSpec((None, *shape[1:]), dtype, name)
            for name, (shape, dtype) in zip(names, shapes_and_types, strict=True)
        ]
        return cls(tuple(specs), layout)

    def get_config(self) -> dict[str, Any]:
        inputs = [[spec.shape.as_list(), spec.dtype.name, spec.name] for spec in self.specs]
        return {"inputs": inputs, "layout": self.layout}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Signature":
        return cls(tuple(tf.TensorSpec(*each) for each in config["inputs"]), config["layout"])

    def pack(self, flat: Sequence[Any]) -> Any:
        """The inputs as the network's `call` wants them."""
        return keras.tree.map_structure(lambda index: flat[index], self.layout)

    def graph(self, network: keras.Layer, outputs: int = 1) -> Graph:
        """The network's calls on these inputs, the same however its models are nested."""
        return Graph.flattened(network, self.pack(self.specs), outputs).by_depth()

    def covers(self, other: "Signature") -> bool:
        """Whether data that looks like `other` can be given to this signature without loss."""
        return self.layout == other.layout and all(
            arguments.fitting_shape(tuple(theirs.shape), tuple(ours.shape)) is not None
            and (ours.dtype == theirs.dtype or (ours.dtype.is_floating and theirs.dtype.is_numeric))
            for ours, theirs in zip(self.specs, other.specs, strict=True)
        )

    def arrays(self, name: str, x: Any) -> list[Array]:
        """`x` as one checked array for each input."""
        parts = self.parts(name, x)
        return of_one_length(parts, [self.array(at, *part) for at, part in enumerate(parts)])

    def parts(self, name: str, x: Any) -> list[tuple[str, Any]]:
        """For each input, what to call it in a message, and its data with its columns in order."""
        return [
            (label, column_names.in_order(label, value, self.columns.get(str(index))))
            for index, (label, value) in enumerate(self._split(name, x))
        ]

    def array(self, index: int, name: str, value: Any) -> Array:
        """Checks the data of one input."""
        spec = self.specs[index]
        if not (self.table and index in self.table_inputs):
            array = _checked(name, value, spec)
        elif not self.takes_columns:
            array = self.table.encoding.matrix(name, value)
        else:
            column = self.table.encoding.columns[self.table_inputs.index(index)]
            array = self.table.encoding.require_no_holes(name, column.read(name, value))
        arguments.require_rows(name, array)
        return arguments.with_shape(name, array, tuple(spec.shape), _SHAPE_REMEDY)

    def with_columns_of(self, name: str, x: Any, y: Any) -> "Signature":
        """Adds the column names of any table for which none are known yet."""
        tables = {str(index): value for index, (_, value) in enumerate(self._split(name, x))}
        found = {key: column_names.names_of(table) for key, table in (tables | {"y": y}).items()}
        return dataclasses.replace(
            self, columns={key: names for key, names in found.items() if names} | self.columns
        )

    def tensors(self, name: str, x: Any) -> list[tf.Tensor]:
        """Like `arrays`. Tensors stay tensors, so that they can be symbolic or differentiated."""
        parts = self._split(name, x)
        if not all(tf.is_tensor(value) for _, value in parts):
            return [tf.constant(array) for array in self.arrays(name, x)]
        if not any(tf.is_symbolic_tensor(value) for _, value in parts) and tf.executing_eagerly():
            self.arrays(name, x)
        return [_tensor(*part, spec) for part, spec in zip(parts, self.specs, strict=True)]

    def example(self, rows: int) -> list[Array]:
        """Made-up inputs that any network accepts. An axis of unknown length gets 32."""
        random = np.random.default_rng(0)
        arrays: list[Array] = []
        for spec in self.specs:
            shape = (rows, *(size or 32 for size in spec.shape[1:]))
            if spec.dtype == tf.string:
                # A table's cell may be missing, but a text without words would leave no steps.
                arrays.append(np.full(shape, "" if self.table else "1", object))
            else:  # floats may be indices too, so they stay in the range of any table
                high = 1 if spec.dtype.is_floating else 2
                arrays.append(random.uniform(0, high, shape).astype(spec.dtype.as_numpy_dtype))
        return arrays

    def _split(self, name: str, x: Any) -> list[tuple[str, Any]]:
        names, x = [spec.name for spec in self.specs], in_pandas(x) if self.table else x
        keys = list(x) if isinstance(x, Mapping) else list(getattr(x, "columns", ()))
        by_column = bool(keys) and (not isinstance(self.layout, int) or self.takes_columns)
        if len(names) == 1 and isinstance(x, list | tuple) and len(x) == 1:
            wrapped = len(getattr(x[0], "shape", ())) == self.specs[0].shape.rank
            return [(name, x[0] if wrapped else x)]
        if len(names) == 1 and not isinstance(x, Mapping) and not (by_column and names[0] in keys):
            return [(name, x)]
        if set(names) <= set(by_name := {str(key): key for key in keys}):
            return [(f"{name}[{key!r}]", x[by_name[key]]) for key in names]
        has_one_each = isinstance(x, list | tuple) and len(x) == len(names)
        if has_one_each and not isinstance(self.layout, dict):
            return [(f"{name}[{index}]", value) for index, value in enumerate(x)]
        if not isinstance(self.layout, int) and _same_nesting(self.layout, x):
            return [(name, value) for value in keras.tree.flatten(x)]
        received = f"the keys {keys}" if keys else f"a {type(x).__name__}"
        raise ValueError(
            f"`{name}` must hold the network's inputs, {names}. Received {received}. Pass a dict "
            "with those keys and a batch of rows under each, or a DataFrame."
        )


def of_one_length(parts: list[tuple[str, Any]], arrays: list[Array]) -> list[Array]:
    for (label, _), array in zip(parts, arrays, strict=True):
        require_same_length(label, array, parts[0][0], arrays[0])
    return arrays


def require_same_length(name: str, array: Array, other_name: str, other: Array) -> None:
    if len(array) != len(other):
        raise ValueError(
            f"`{name}` has {len(array)} rows, but `{other_name}` has {len(other)}. Pass one row "
            "of each for every example."
        )


def _table_in(graph: keras.Model) -> tuple[Columns | None, tuple[int, ...]]:
    """Any `Columns` layer, and the indices of the inputs that it takes, in its columns' order."""
    if not (tables := [x for x in private_keras.all_layers(graph) if isinstance(x, Columns)]):
        return None, ()
    calls = [each for each in private_keras.calls_in_order(graph) if each.operation is tables[0]]
    places = {id(each): at for at, each in enumerate(graph.inputs)}
    if len(tables) == len(calls) == 1:
        taken = tables[0].in_order((calls[0].args or [calls[0].kwargs["inputs"]])[0])
        if all(id(each) in places for each in taken):
            return tables[0], tuple(places[id(each)] for each in taken)
    raise ValueError(_ONE_TABLE)


def _same_nesting(layout: Any, x: Any) -> bool:
    try:
        keras.tree.assert_same_structure(layout, x)
    except (TypeError, ValueError):
        return False
    return True


def _describe(name: str, value: Any) -> tf.TensorSpec:
    if not (tf.is_tensor(value) or isinstance(value, tf.TensorSpec)):
        value = np.asarray(value) if _is_text(value) else arguments.numeric(name, value)
        arguments.require_rows(name, value)
    dtype = tf.as_dtype(value.dtype)
    narrowed = tf.float32 if dtype.is_floating else tf.int32 if dtype.is_integer else dtype
    return tf.TensorSpec((None, *value.shape[1:]), narrowed)


def _is_text(value: Any) -> bool:
    try:
        array = np.asarray(value)
    except ValueError:
        return False
    return array.dtype.kind in "OSU" and all(isinstance(each, str | bytes) for each in array.flat)


def _checked(name: str, value: Any, spec: tf.TensorSpec) -> Array:
    if spec.dtype != tf.string:
        return arguments.rows(name, value, spec.dtype.as_numpy_dtype)
    if not _is_text(value):
        raise ValueError(
            f"`{name}` must hold a string in every row. Received a {type(value).__name__} with "
            "other values. Convert them, and fill missing ones."
        )
    return np.asarray(value).astype(object)


def _tensor(name: str, value: tf.Tensor, spec: tf.TensorSpec) -> tf.Tensor:
    is_ready = isinstance(value, tf.Tensor) and value.dtype == spec.dtype  # an idle cast takes time
    tensor = value if is_ready else tf.cast(tf.convert_to_tensor(value), spec.dtype)
    if tensor.shape.rank is not None:
        shape = arguments.require_shape(name, tuple(tensor.shape), tuple(spec.shape), _SHAPE_REMEDY)
        if len(shape) != tensor.shape.rank:
            tensor = tensor[..., None] if len(shape) > tensor.shape.rank else tensor[..., 0]
    return tensor if tensor.shape.is_subtype_of(spec.shape) else tf.ensure_shape(tensor, spec.shape)
