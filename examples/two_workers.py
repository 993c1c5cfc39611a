"""Trains one model with two worker processes, which this script starts on this machine.

On a real cluster, run it on each machine with that machine's `TF_CONFIG`, and it starts nothing.
"""

import json
import os
import socket
import subprocess
import sys


def work():
    import keras
    import numpy as np
    import tensorflow as tf

    strategy = tf.distribute.MultiWorkerMirroredStrategy()  # before any other TensorFlow operation

    import tfsvi

    # Every worker has all the rows, and computes on its share of each batch.
    random = np.random.default_rng(0)
    x = random.uniform(-2, 2, size=(2048, 1))
    y = np.sin(2 * x) + random.normal(scale=0.1, size=x.shape)

    keras.utils.set_random_seed(0)
    with strategy.scope():
        network = keras.Sequential(
            [
                keras.Input((1,)),
                tfsvi.layers.DenseFlipout(32, activation="tanh"),
                tfsvi.layers.DenseFlipout(1),
            ]
        )
        model = tfsvi.BayesianModel(network, tfsvi.likelihoods.Gaussian())
        model.compile(keras.optimizers.Adam(0.02))

    is_chief = strategy.extended.should_checkpoint
    backup = keras.callbacks.BackupAndRestore("output/backup")  # a restarted job goes on from it
    model.fit(x, y, batch_size=128, epochs=30, callbacks=[backup], verbose=2 if is_chief else 0)

    if is_chief:
        model.save("output/two_workers.keras")
        print("Noise found:", model.likelihood.stddev, "(the truth is 0.1)")


def launch():
    with (
        socket.create_server(("127.0.0.1", 0)) as one,
        socket.create_server(("127.0.0.1", 0)) as two,
    ):
        cluster = {"worker": [f"127.0.0.1:{each.getsockname()[1]}" for each in (one, two)]}
    workers = []
    try:
        for index in range(2):
            config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
            environment = {**os.environ, "TF_CONFIG": config}
            workers.append(subprocess.Popen([sys.executable, __file__], env=environment))
        for worker in workers:
            if worker.wait():
                sys.exit("A worker failed. Run this again to resume from the backup.")
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()


if __name__ == "__main__":
    work() if "TF_CONFIG" in os.environ else launch()
