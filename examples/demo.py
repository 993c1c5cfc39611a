"""The whole path on real data: train, predict, export, and run the TFLite file.

The data is scikit-learn's diabetes table (Efron, Hastie, Johnstone and Tibshirani, 2004): ten
measurements of 442 patients, and how far their disease had progressed a year later.
"""

import os
import sys
from pathlib import Path

if __name__ == "__main__":  # TensorFlow's C++ logs go to a file. Python's errors stay on the screen
    Path("output").mkdir(exist_ok=True)
    sys.stderr = os.fdopen(os.dup(2), "w", buffering=1)
    os.dup2(os.open("output/tensorflow.log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644), 2)

import keras
import matplotlib.pyplot as plt
import numpy as np
from ai_edge_litert.interpreter import Interpreter
from sklearn.datasets import load_diabetes
from sklearn.model_selection import train_test_split

import tfsvi

OUTPUT = Path("output")
EPOCHS, BATCH_SIZE = 400, 32

keras.utils.set_random_seed(0)
x, y = load_diabetes(return_X_y=True, scaled=False)
x_train, x_test, y_train, y_test = train_test_split(x, y, train_size=320, random_state=1)

network = keras.Sequential(
    [
        keras.Input((10,), name="features"),  # in their own units
        tfsvi.layers.DenseFlipout(16, activation="relu"),
        tfsvi.layers.DenseReparameterization(1),
    ]
)
steps = EPOCHS * len(x_train) // BATCH_SIZE
model = tfsvi.BayesianModel(network, tfsvi.likelihoods.Gaussian())
model.compile(optimizer=keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.003, steps)))
print(f"Training on {len(x_train)} patients for {EPOCHS} epochs...", flush=True)
model.fit(x_train, y_train, epochs=EPOCHS, batch_size=BATCH_SIZE, verbose=0)

predictor = tfsvi.Predictor(model, samples=64)
scores = tfsvi.metrics.evaluate(predictor, x_test, y_test, level=0.9)
print(f"\nOn held-out patients, where guessing the mean has an RMSE of {y_test.std():.0f}:")
print(scores, end="\n\n")

print(tfsvi.export.saved_model(predictor, OUTPUT / "serving/diabetes/1", sample_inputs=x_test))
print(tfsvi.export.tflite(predictor, OUTPUT / "diabetes.tflite", sample_inputs=x_test))

run = Interpreter(str(OUTPUT / "diabetes.tflite")).get_signature_runner()
on_device = run(features=x_test[:1].astype("float32"))
print(f"\nFirst patient, from the TFLite file: {on_device['mean'].item():.0f}", end="")
print(f" ± {np.sqrt(on_device['variance'].item()):.0f}  (observed: {y_test[0]:.0f})")
in_wrong_units = x_test[:1] * np.where(np.arange(10) == 4, 0.026, 1)  # cholesterol in mmol/l
mistaken = run(features=in_wrong_units.astype("float32"))
print(f"Novelty: {on_device['novelty'].item():.2f}, ", end="")
print(f"or {mistaken['novelty'].item():.2f} with the cholesterol in the wrong units")

figure, (left, right) = plt.subplots(1, 2, figsize=(12, 4.5), layout="constrained")
tfsvi.plots.bands(predictor, x_test, y_test, ax=left)
left.set(xlabel="Held-out patients, by predicted mean", ylabel="Progression after one year")
typical = np.tile(np.median(x_train, axis=0), (200, 1))
typical[:, 2] = np.linspace(10, 80, 200)
tfsvi.plots.bands(predictor, typical, along=typical[:, 2], ax=right)
right.scatter(x_train[:, 2], y_train, s=4, color="grey")
right.set(
    xlabel="Body mass index of an otherwise typical patient; grey is training data", ylabel=""
)
figure.savefig(OUTPUT / "diabetes.png", dpi=120)
print(f"Plot: {OUTPUT / 'diabetes.png'}")
