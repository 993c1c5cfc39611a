"""Ask for the labels of the digits on which posterior draws disagree, and refit."""

from pathlib import Path

import keras
import matplotlib.pyplot as plt
import numpy as np
import scipy.stats
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import tfsvi

FIRST, ROUNDS, ASKED = 20, 12, 10

keras.utils.set_random_seed(0)
random = np.random.default_rng(0)
pixels, digits = load_digits(return_X_y=True)
pool, x_test, labels, y_test = train_test_split(pixels / 16, digits, test_size=0.4, random_state=0)

network = keras.Sequential(
    [
        keras.Input((64,)),
        tfsvi.layers.DenseLocalReparameterization(32, activation="relu"),
        tfsvi.layers.DenseLocalReparameterization(10),
    ]
)
# With so few labels, alpha = 1 would leave the network at its prior.
model = tfsvi.BayesianModel(network, tfsvi.likelihoods.Categorical(), alpha=0.02)
model.compile(keras.optimizers.Adam(0.01))
start = [each.numpy() for each in model.variables]


def disagreement():
    """The mutual information between each pool row's label and the weights."""
    draws = model.draws(pool, samples=32, seed=random.integers(2**31)).numpy()
    entropy = scipy.stats.entropy
    return entropy(draws.mean(axis=0), axis=-1) - entropy(draws, axis=-1).mean(axis=0)


curves = {}
for name, interest in [
    ("where draws disagree", disagreement),
    ("at random", lambda: random.random(len(pool))),
]:
    for variable, value in zip(model.variables, start, strict=True):
        variable.assign(value)
    asked, curves[name] = list(range(FIRST)), []
    for _ in range(ROUNDS):
        # A fixed batch size and `steps_per_epoch` give one shape, so one compilation serves.
        model.fit(pool[asked], labels[asked], batch_size=32, steps_per_epoch=300, verbose=0)
        guesses = model.predict(x_test, verbose=0)["probabilities"].argmax(axis=1)
        curves[name].append(np.mean(guesses == y_test))
        asked += [row for row in np.argsort(-interest()) if row not in asked][:ASKED]
    print(f"Asking {name}: {curves[name][-1]:.1%} right with {len(asked) - ASKED} labels")

figure, axes = plt.subplots(figsize=(7, 4.5), layout="constrained")
for name, accuracies in curves.items():
    axes.plot(FIRST + ASKED * np.arange(ROUNDS), accuracies, marker="o", label=f"asking {name}")
axes.set(xlabel="labels", ylabel="accuracy on held-out digits")
axes.legend()
Path("output").mkdir(exist_ok=True)
figure.savefig("output/active_learning.png", dpi=120)
print("Plot: output/active_learning.png")
