"""A trained image classifier gains uncertainty, and says "I don't know" to digits it never saw."""

from pathlib import Path

import keras
import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits

import tfsvi

keras.utils.set_random_seed(0)
digits = load_digits()
order = np.random.default_rng(0).permutation(len(digits.target))
images, labels = digits.images[order, :, :, None] / 16, digits.target[order]
x, y, unknown = images[labels < 7], labels[labels < 7], images[labels >= 7]
(x, x_held, x_test), (y, _, y_test) = np.split(x, [768, 1000]), np.split(y, [768, 1000])

# The network that you already have.
plain = keras.Sequential(
    [
        keras.Input((8, 8, 1), name="image"),
        keras.layers.Conv2D(16, 3, activation="relu"),
        keras.layers.Conv2D(16, 3, strides=2, activation="relu"),
        keras.layers.Flatten(),
        keras.layers.Dense(7, activation="softmax"),
    ]
)
plain.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy")
plain.fit(x, y, batch_size=64, epochs=15, verbose=0)

# Its Bayesian copy. A short fit lets each weight find how uncertain it can afford to be.
network = tfsvi.bayesianize(plain, layers="all")
model = tfsvi.BayesianModel(network, tfsvi.likelihoods.Categorical(), alpha=0.1)
model.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.02, 600)))
model.fit(x, y, batch_size=64, steps_per_epoch=600, verbose=0)
predictor = tfsvi.Predictor(model, samples=32)

# Refuse what is more doubtful than 90% of familiar images that training has not seen.
threshold = np.quantile(predictor.predict(x_held)["mutual_information"], 0.9)
known, novel = predictor.predict(x_test), predictor.predict(unknown)
answered = known["mutual_information"] <= threshold
refused_known = 1 - answered.mean()
refused_unknown = (novel["mutual_information"] > threshold).mean()
accuracy_when_answering = (known["probabilities"].argmax(axis=1) == y_test)[answered].mean()
print(f"Digits 0-6: {refused_known:.0%} refused, {accuracy_when_answering:.1%} of the rest right")
print(f"Digits 7-9: {refused_unknown:.0%} refused")

figure, rows = plt.subplots(2, 8, figsize=(10, 3.4), layout="constrained")
groups = [("trained on\n0 to 6", x_test, known), ("never saw\n7 to 9", unknown, novel)]
for row, (name, shown, outputs) in zip(rows, groups, strict=True):
    row[0].set_ylabel(name)
    for index, axes in enumerate(row):
        refuses = outputs["mutual_information"][index] > threshold
        answer = "I don't know" if refuses else outputs["probabilities"][index].argmax()
        axes.imshow(shown[index], cmap="gray_r")
        axes.set_title(answer, color="C3" if refuses else "black", fontsize=11)
        axes.set(xticks=[], yticks=[])
Path("output").mkdir(exist_ok=True)
figure.savefig("output/dont_know.png", dpi=120)
print("Plot: output/dont_know.png")
