"""What the data has told about a network's inputs and targets."""

import dataclasses
from collections.abc import Sequence

import keras

from tfsvi._network.signature import Signature
from tfsvi.layers._base import variational_layers
from tfsvi.layers._inputs import InputUnits


@dataclasses.dataclass
class Memory:
    """All models of one network share it, so that a second one also orders a table's columns.

    Nothing may be set on the user's network, so its variational layers carry it.
    """

    signature: Signature | None = None  # the last one, for a network that declares none
    # The names that `fit` saw, under each input's index and under "y".
    columns: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    classes: Sequence[str] = ()  # these two are names that an estimator saw
    target_names: Sequence[str] = ()
    encoder_holds_rows: bool = False  # as that of an estimator of 0.2.0 can
    # Of plain first layers, which cannot keep their own, by their places in `affine_weights`.
    plain_units: dict[int, InputUnits] = dataclasses.field(default_factory=dict)

    def set_names(self, inputs: Sequence[str], targets: Sequence[str]) -> None:
        """Those of an estimator's one matrix of inputs, if it has one, and of its targets."""
        tables = {"0": list(inputs), "y": list(targets)}
        self.columns = {key: names for key, names in tables.items() if len(names) > 1}
        self.target_names = list(targets)


def memory_of(network: keras.Layer) -> Memory:
    """The one that its layers carry, or else a new one."""
    carried = (layer.memories.get(network) for layer in variational_layers(network))
    memory = next(filter(None, carried), Memory())
    share_memory(network, memory)
    return memory


def share_memory(network: keras.Layer, memory: Memory) -> None:
    """Leaves it with the layers, which a subclassed network may have made only in `build`."""
    for layer in variational_layers(network):
        layer.memories[network] = memory
