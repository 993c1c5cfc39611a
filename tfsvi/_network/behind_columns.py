"""The part of a network that trains: all that lies behind its `Columns` layer.

A table is then encoded once and not in every step, XLA meets no strings, and a training row can
have features that its own target did not go into.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfsvi._compat import private_keras
from tfsvi._data.streams import is_stream
from tfsvi._network.memory import memory_of, share_memory
from tfsvi._network.signature import Signature, of_one_length
from tfsvi._tables.layer import Columns
from tfsvi._tables.new_levels import with_new_levels
from tfsvi._utils import arguments
from tfsvi._utils.arguments import Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class FeatureSignature(Signature):
    """Takes the data of `whole`, and gives the table's features and the other inputs.

    It also takes those themselves, as `pack` nests them.
    """

    whole: Signature = dataclasses.field(compare=False)
    encoder: Columns = dataclasses.field(compare=False)
    sources: tuple[int | None, ...]  # each input's index in `whole`; None for the features

    def arrays(self, name: str, x: Any) -> list[Array]:
        if self._is_packed(x):
            return super().arrays(name, x)
        whole, encoding = self.named_whole, self.encoder.encoding
        parts = whole.parts(name, x)
        label, first = parts[whole.table_inputs[0]]
        if whole.takes_columns:
            numbers = encoding.numbers_by_column(name, self.table_columns(parts))
        else:
            numbers = encoding.numbers(label, first)
        arguments.require_rows(label, numbers)
        features = arguments.rows(label, encoding.training_features(numbers), "float32")
        arrays = [features if at is None else whole.array(at, *parts[at]) for at in self.sources]
        labelled = [(label, first) if at is None else parts[at] for at in self.sources]
        return of_one_length(labelled, arrays)

    def table_columns(self, parts: list[tuple[str, Any]]) -> list[Any]:
        """The values of each of the table's columns, from the `parts` of `named_whole`."""
        own = [parts[at] for at in self.whole.table_inputs]
        if not self.whole.takes_columns:
            return list(self.encoder.encoding.matrix(*own[0]).T)
        return of_one_length(own, [x.numpy() if tf.is_tensor(x) else x for _, x in own])

    def tensors(self, name: str, x: Any) -> list[tf.Tensor]:
        if self._is_packed(x):
            return super().tensors(name, x)
        flat = self.named_whole.tensors(name, x)
        columns = [flat[at] for at in self.whole.table_inputs]
        features = self.encoder(columns if self.whole.takes_columns else columns[0])
        return [features if at is None else flat[at] for at in self.sources]

    def with_columns_of(self, name: str, x: Any, y: Any) -> Signature:
        if self._is_packed(x):
            return self
        return dataclasses.replace(
            self, columns=self.named_whole.with_columns_of(name, x, y).columns
        )

    @property
    def named_whole(self) -> Signature:
        """With the names of columns that this one has learned since."""
        return dataclasses.replace(self.whole, columns=self.columns)

    def _is_packed(self, x: Any) -> bool:
        return isinstance(x, Mapping) and x.keys() == self.layout.keys()


@contextlib.contextmanager
def learning_levels(signature: Signature | None, x: Any) -> Iterator[Array]:
    """Teaches any table the new levels that rows of `x` share, and forgets them on a failure.

    It gives which rows `update` can learn from, or one True for all.
    """
    if not isinstance(signature, FeatureSignature) or is_stream(x):
        yield np.ones(1, bool)
        return
    encoder, before = signature.encoder, signature.encoder.encoding
    columns = signature.table_columns(signature.named_whole.parts("x", x))
    encoder.encoding, is_usable = with_new_levels(before, columns)
    try:
        yield is_usable
    except BaseException:
        encoder.encoding = before
        raise


def packed_features(columns: Columns, features: Array) -> dict[str, Array]:
    """What `fit` and `refine` take in place of a table whose features are known."""
    return {columns.output.name: features}


def behind_columns(network: keras.Layer) -> tuple[keras.Layer, Signature | None]:
    """A model of the same layers, and its signature. A network without a table stays as it is."""
    whole, graph = Signature.declared_by(network), private_keras.graph_of(network)
    if not (whole and whole.table and graph):
        return network, whole
    used = set[int]()
    for call in private_keras.calls_in_order(graph):
        if call.operation is whole.table:
            (features,) = call.outputs
        else:
            used.update(map(id, keras.tree.flatten((call.args, call.kwargs))))
    places = {x.name: at for at, x in enumerate(graph.inputs) if id(x) in used}
    inputs = {features.name: features} | {name: graph.inputs[at] for name, at in places.items()}
    body = keras.Model(inputs, graph.output)
    share_memory(body, memory_of(network))
    own = Signature.declared_by(body)
    assert own
    sources = tuple(map(places.get, sorted(inputs)))
    return body, FeatureSignature(
        own.specs, own.layout, whole=whole, encoder=whole.table, sources=sources
    )
