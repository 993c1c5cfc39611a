"""Undoes the preparations of a fit that is refused."""

import contextlib
from collections.abc import Iterator

from tfsvi._compat import private_keras
from tfsvi._training.trainer import Trainer
from tfsvi._utils.named_weights import own_entries


@contextlib.contextmanager
def undone_if_no_step(trainer: Trainer) -> Iterator[None]:
    """If the block fails before a step, puts back what the model had learned of its rows."""
    objective, inspector = trainer.objective, trainer.inspector
    step, rows, state = int(objective.step.numpy()), objective.num_examples, trainer.state.copy()
    parts = (x for each in inspector.likelihoods.values() for x in private_keras.all_layers(each))
    target_units = {part: own_entries(part) for part in parts}
    try:
        yield
    except Exception:
        if objective.step.numpy() == step:
            for part, entries in target_units.items():
                part.load_own_variables(entries)
            objective.set_num_examples(rows)
            trainer.state.assign(state)
            trainer.steering.set_alpha()
        raise
