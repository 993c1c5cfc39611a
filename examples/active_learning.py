"""Ask for the labels of the digits that the model is least sure of, and take them in at once.

`update` needs no training, so each answer shapes the next question. An occasional `fit` lets the
hidden layer learn too.
"""

from pathlib import Path

import keras
import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import tfsvi

FIRST, ROUNDS, ASKED = 20, 8, 12
REFIT_EVERY = 4

random = np.random.default_rng(0)
pixels, digits = load_digits(return_X_y=True)
pool, x_test, labels, y_test = train_test_split(pixels / 16, digits, test_size=0.4, random_state=0)


def new_model():
    keras.utils.set_random_seed(0)
    network = keras.Sequential(
        [
            keras.Input((64,)),
            tfsvi.layers.DenseLocalReparameterization(32, activation="relu"),
            tfsvi.layers.DenseLocalReparameterization(10),
        ]
    )
    model = tfsvi.BayesianModel(network, tfsvi.likelihoods.Categorical())
    model.compile(keras.optimizers.Adam(0.01))
    return model


def doubt():
    """How close each pool row's two likeliest classes are."""
    probabilities = np.sort(model.predict(pool, verbose=0)["probabilities"])
    return probabilities[:, -2] - probabilities[:, -1]


curves = {}
for name, interest in [("where in doubt", doubt), ("at random", lambda: random.random(len(pool)))]:
    model, asked, curves[name] = new_model(), list(range(FIRST)), []
    for done in range(ROUNDS):
        if done % REFIT_EVERY:
            model.update(pool[asked[-ASKED:]], labels[asked[-ASKED:]])
        else:  # a fixed batch size and `steps_per_epoch` give one shape, so one compilation serves
            model.fit(pool[asked], labels[asked], batch_size=32, steps_per_epoch=300, verbose=0)
        guesses = model.predict(x_test, verbose=0)["probabilities"].argmax(axis=1)
        curves[name].append(np.mean(guesses == y_test))
        asked += [row for row in np.argsort(-interest()) if row not in asked][:ASKED]
    print(f"Asking {name}: {curves[name][-1]:.1%} right with {len(asked) - ASKED} labels")

figure, axes = plt.subplots(figsize=(7, 4.5), layout="constrained")
for name, accuracies in curves.items():
    axes.plot(FIRST + ASKED * np.arange(ROUNDS), accuracies, marker="o", label=f"asking {name}")
for refit in range(0, ROUNDS, REFIT_EVERY):
    axes.axvline(
        FIRST + ASKED * refit,
        color="grey",
        lw=0.5,
        label=None if refit else "fit; elsewhere update",
    )
axes.set(xlabel="labels", ylabel="accuracy on held-out digits")
axes.legend()
Path("output").mkdir(exist_ok=True)
figure.savefig("output/active_learning.png", dpi=120)
print("Plot: output/active_learning.png")
