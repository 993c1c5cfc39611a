"""All that a model knows beside its variables, and the one form in which that is saved."""

import dataclasses
from typing import Any

from tfsvi._network.memory import Memory
from tfsvi._refinement.interface import AnyRefinement
from tfsvi._refinement.refinement import Refinement
from tfsvi._saving import migrations, records
from tfsvi._training.progress import Position
from tfsvi._training.steering.controller import Controller
from tfsvi._training.steering.history import History
from tfsvi._utils.arguments import Array
from tfsvi.layers._inputs import InputUnits

KEY = "state"  # of its entry in a file


@dataclasses.dataclass
class ModelState:
    """A `BayesianModel` owns one, and its trainer, its steering and its refiner write to it.

    `.keras` files, weights files, backups and pickles all hold it as `to_array` gives it. To save
    something more, add a field here, and to `migrations/steps.py` a step of the kind "state" that
    gives old files its value. A field may hold numbers, text, arrays, lists, dicts, and the
    records in `_RECORDS`.
    """

    memory: Memory = dataclasses.field(default_factory=Memory)
    position: Position = dataclasses.field(default_factory=Position)  # in the last fit

    # What `alpha="auto"` has learned.
    controller: Controller | None = None  # until a fit has been steered
    history: History = dataclasses.field(default_factory=History)
    monitored_rows: int = 0  # a checksum of those that the controller's losses are of
    error_variance: float = 0.0  # of the trained rows, if a head has `SquaredError`

    # What refining has left. `Refiner.current` says whether it still holds.
    refinement: AnyRefinement | None = None
    refined_weights: int = 0  # a checksum of the weights that it is for
    rank: int | None = None  # as the user gave it
    expects_refinement: bool = False  # so that predicting without one is worth a warning

    def copy(self) -> "ModelState":
        return dataclasses.replace(self, memory=dataclasses.replace(self.memory))

    def assign(self, other: "ModelState") -> None:
        """Takes its values in place, since the model's parts share this object and its memory."""
        memory = dataclasses.replace(other.memory, signature=self.memory.signature)
        _assign_fields(self.memory, memory)
        _assign_fields(self, dataclasses.replace(other, memory=self.memory))

    def to_array(self) -> Array:
        """Leaves out the rows' identities, and the signature, which a config holds."""
        memory = dataclasses.replace(self.memory, signature=None)
        history = self.history.without_identities()
        tree = records.tree(
            dataclasses.replace(self, memory=memory, history=history, refinement=None)
        )
        if self.refinement:  # which has a format of its own
            tree["refinement"] = records.as_array(self.refinement.to_bytes())
        return records.as_array(records.write(migrations.versioned(tree)))

    @staticmethod
    def from_array(array: Array) -> "ModelState":
        tree = migrations.upgraded("state", records.read(array.tobytes()))
        state = records.from_tree(tree, _RECORDS)
        if state.refinement is not None:
            state.refinement = Refinement.from_bytes(state.refinement.tobytes())
        return state


_RECORDS = ModelState, Memory, InputUnits, Position, Controller, History


def _assign_fields(target: Any, source: Any) -> None:
    for field in dataclasses.fields(source):
        setattr(target, field.name, getattr(source, field.name))
