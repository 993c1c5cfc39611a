"""How far training has come: what a file holds, besides weights, for it to go on exactly."""

import contextlib
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras.callbacks import BackupAndRestore, CallbackList

from tfsvi._compat import private_keras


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


def seed_states(network: keras.Layer) -> list[keras.Variable]:
    """Of every `SeedGenerator`, such as a Dropout's. Keras saves none of them."""
    weights = set(map(id, network.weights))
    return list({id(each): each for each in network.variables if id(each) not in weights}.values())


def save_seeds(network: keras.Layer, store: Any) -> None:
    store["seeds"] = np.array([each.numpy() for each in seed_states(network)], np.int64)


def load_seeds(network: keras.Layer, store: Any) -> None:
    states, stored = seed_states(network), np.array(store["seeds"])
    if len(states) == len(stored):  # weights also fit a network with more or fewer Dropouts
        for state, value in zip(states, stored, strict=True):
            state.assign(value)
