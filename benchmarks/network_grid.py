"""The cells of `any_network.py`: a network, some rows, and the length of a short fit."""

import functools
from typing import NamedTuple

import fashion_data
import keras
import numpy as np
from statsmodels.datasets import co2
from uci import FOLDERS, table

import tfsvi

LONGER = 15
HIDDEN = ("16", "50", "128-128", "256-256-256")
TEST_ROWS, WEEKS = 1900, 26
DROPOUT = 0.1


class Cell(NamedTuple):
    data: str
    rows: int
    layers: str
    batch_size: int
    steps: int
    seeds: int

    def __str__(self):
        return f"{self.data}, {self.rows:,} rows, {self.layers}"

    def split(self, seed, folder):
        """Training and test rows. Inputs and real targets are standardised."""
        (x, y), test = _rows(self.data, folder)
        order = np.random.default_rng(seed).permutation(len(x))
        x_test, y_test = test or (x[order[-TEST_ROWS:]], y[order[-TEST_ROWS:]])
        x, y = x[order[: self.rows]], y[order[: self.rows]]
        axis = 0 if self.data in FOLDERS else None
        mean, spread = x.mean(axis), np.maximum(x.std(axis), 1e-6)
        x, x_test = (np.float32((each - mean) / spread) for each in (x, x_test))
        if y.dtype.kind != "f":
            return x, np.int32(y), x_test, np.int32(y_test)
        y, y_test = (np.float32((each[:, None] - y.mean()) / y.std()) for each in (y, y_test))
        return x, y, x_test, y_test

    def network(self, x, y, kind):
        """`kind` is "bayesian", "plain" or "dropout"."""
        dense, conv, wrap = keras.layers.Dense, keras.layers.Conv2D, lambda layer: layer
        if kind == "bayesian":
            dense, conv = tfsvi.layers.DenseFlipout, tfsvi.layers.Conv2DFlipout
            wrap = tfsvi.layers.Variational
        if self.layers == "GRU":
            hidden = [wrap(keras.layers.GRU(32))]
        elif self.layers == "convolutional":
            hidden = [conv(filters, 3, strides=2, activation="relu") for filters in (8, 16)]
            hidden += [keras.layers.Flatten(), dense(32, "relu")]
        else:
            hidden = [dense(int(units), "relu") for units in self.layers.split("-")]
        network = keras.Sequential([keras.Input(x.shape[1:])])
        for layer in hidden:
            network.add(layer)
            if kind == "dropout" and layer.weights:
                network.add(keras.layers.Dropout(DROPOUT))
        network.add(dense(1 if y.ndim == 2 else 10))
        return network


CELLS = [
    *(
        Cell(data, rows, layers, *run)
        for data in ("protein", "naval", "pooled images")
        for rows, *run in [(100, 32, 800, 3), (1000, 32, 1600, 2), (10_000, 128, 2400, 1)]
        for layers in HIDDEN
    ),
    Cell("images", 2000, "convolutional", 32, 1000, 1),
    Cell("CO2", 1000, "GRU", 32, 500, 1),
]


@functools.cache
def _rows(name, folder):
    """The rows to draw from, and the test rows if those are set apart."""
    if name in FOLDERS:
        return table(folder, name), None
    if name == "CO2":  # next week's change, from those of half a year; the test rows come later
        changes = np.diff(co2.load().data["co2"].to_numpy())
        windows = np.lib.stride_tricks.sliding_window_view(changes, WEEKS + 1)
        windows = windows[np.isfinite(windows).all(axis=1)]
        return [(each[:, :-1, None], each[:, -1]) for each in np.split(windows, [1000])]
    (x, y, _), _, (x_test, y_test, _) = fashion_data.splits(held_out=())
    parts = (x[:40_000], y[:40_000]), (x_test[:TEST_ROWS], y_test[:TEST_ROWS])
    if name == "images":
        return parts
    return [(x.reshape(-1, 7, 4, 7, 4).mean(axis=(2, 4)).reshape(-1, 49), y) for x, y in parts]
