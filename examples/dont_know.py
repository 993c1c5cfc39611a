"""A trained image classifier learns to say "I don't know", in integers on a microcontroller."""

import keras
import matplotlib.pyplot as plt
import numpy as np
from ai_edge_litert.interpreter import Interpreter
from sklearn.datasets import load_digits

import tfsvi

keras.utils.set_random_seed(0)
random, digits = np.random.default_rng(0), load_digits()
order = random.permutation(len(digits.target))
images, labels = digits.images[order, :, :, None] / 16, digits.target[order]
x, x_test = np.split(images[labels < 7], [896])
y, y_test = np.split(labels[labels < 7], [896])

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
plain.fit(x, y, batch_size=64, epochs=30, verbose=0)

# Its Bayesian copy needs no more training to learn what its data looks like.
model = tfsvi.BayesianModel(tfsvi.bayesianize(plain), tfsvi.likelihoods.Categorical())
print(model.refine(x, y))
names = {"classes": ["zero", "one", "two", "three", "four", "five", "six"]}
options = {"quantize": "full_int8", "sample_inputs": x, "labels": names}
report = tfsvi.export.tflite(tfsvi.Predictor(model, samples=32), "output/digits.tflite", **options)
print(report)
# Without the `micro` extra, the arena has not been measured.
tfsvi.export.c_array(report.path, "output/model.h", arena_bytes=report.arena_bytes or 48_000)
np.savetxt(
    "output/rows.txt", [x_test[0].ravel(), 1 - x_test[0].ravel()]
)  # for export/micro/main.cc

# From here on, only what a device has.
run = Interpreter("output/digits.tflite").get_signature_runner()
groups = {
    "0 to 6,\nas trained": x_test,
    "7 to 9": images[labels >= 7],
    "rotated": np.rot90(x_test, axes=(1, 2)),
    "inverted": 1 - x_test,
    "not divided\nby 16": 16 * x_test,
}
figure, rows = plt.subplots(len(groups), 8, figsize=(10, 7), layout="constrained")
declined, guesses = [], []
for row, (name, shown) in zip(rows, groups.items(), strict=True):
    answers = [run(image=image[None].astype("float32")) for image in shown]
    outputs = {key: np.concatenate([each[key] for each in answers]) for key in answers[0]}
    declined.append(outputs["novelty"] > 0.95)
    guesses.append(outputs["probabilities"].argmax(axis=1))
    print(f"{' '.join(name.split()):<20}{declined[-1].mean():>5.0%} declined")
    row[0].set_ylabel(name)
    for axes, image, declines, guess in zip(row, shown, declined[-1], guesses[-1], strict=False):
        axes.imshow(image, cmap="gray_r", vmin=0, vmax=1)
        axes.set_title("I don't know" if declines else guess, color="C3" if declines else "black")
        axes.set(xticks=[], yticks=[])
accuracy_when_answering = (guesses[0] == y_test)[~declined[0]].mean()
print(f"Of the familiar digits that it answers, {accuracy_when_answering:.1%} are right")
figure.savefig("output/dont_know.png", dpi=100)
print("Plot: output/dont_know.png\nC array: output/model.h")
