"""How far training has come: what a file holds, besides weights, for it to go on exactly."""

import contextlib
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras.callbacks import BackupAndRestore, CallbackList

from tfsvi._compat import private_keras
from tfsvi._training.objective import Objective


class Position(NamedTuple):
    epoch: int = 0
    batches: int = 0  # of that epoch, which are done


def find_backup(callbacks: CallbackList) -> bool:
    """Whether `BackupAndRestore` is about to load weights, and with them a `Position`.

    It notes the epoch in a second file, which a kill can leave stale or half written. That file
    is dropped, since the weights are replaced atomically and hold their own position.
    """
    found = False
    for callback in callbacks.callbacks:
        if isinstance(callback, BackupAndRestore):
            weights, epoch_note = private_keras.backup_files(callback)
            found |= tf.io.gfile.exists(weights)
            with contextlib.suppress(tf.errors.NotFoundError):
                tf.io.gfile.remove(epoch_note)
    return found


def save_counters(objective: Objective, store: Any) -> None:
    """The variables that count steps, for alpha's schedule and for each `SeedGenerator`."""
    seeds = [each.numpy() for each in seed_states(objective.inspector.network)]
    store["step"], store["alpha_offset"] = objective.step, objective.alpha_offset.numpy()
    store["seeds"] = np.array(seeds, np.int64)


def load_counters(objective: Objective, entries: dict[str, Any]) -> None:
    objective.step.assign(entries["step"])
    objective.alpha_offset.assign(entries["alpha_offset"])
    states = seed_states(objective.inspector.network)
    if len(states) == len(entries["seeds"]):  # weights also fit a network with other Dropouts
        for state, value in zip(states, entries["seeds"], strict=True):
            state.assign(value)


def seed_states(network: keras.Layer) -> list[keras.Variable]:
    """Of every `SeedGenerator`, such as a Dropout's. Keras saves none of them."""
    weights = set(map(id, network.weights))
    return list({id(each): each for each in network.variables if id(each) not in weights}.values())
