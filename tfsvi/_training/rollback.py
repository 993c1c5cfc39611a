"""Undoes the preparations of a fit that is refused."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from tfsvi._compat import private_keras
from tfsvi._training.trainer import Trainer


@contextlib.contextmanager
def undone_if_no_step(trainer: Trainer) -> Iterator[None]:
    """If the block fails before a step, puts back what the model had learned of its rows."""
    objective, steering = trainer.objective, trainer.steering
    memory, likelihoods = objective.inspector.memory, objective.inspector.likelihoods.values()
    layers = [layer for each in likelihoods for layer in private_keras.all_layers(each)]
    stores = []
    for layer in layers:
        layer.save_own_variables(store := dict[str, Any]())
        stores.append({name: np.array(value) for name, value in store.items()})
    step, rows, columns = int(objective.step.numpy()), objective.num_examples, memory.columns
    progress = steering.progress
    try:
        yield
    except Exception:
        if objective.step.numpy() == step:
            for layer, store in zip(layers, stores, strict=True):
                layer.load_own_variables(store)
            memory.columns, steering.progress = columns, progress
            objective.set_num_examples(rows)
        raise
