"""The whole path on real data: train, predict with uncertainty, export, and run the TFLite file.

The data is scikit-learn's diabetes table (Efron, Hastie, Johnstone and Tibshirani, 2004): ten
measurements of 442 patients, and how far their disease had progressed a year later.
"""

from pathlib import Path

import keras
import matplotlib.pyplot as plt
import numpy as np
from ai_edge_litert.interpreter import Interpreter
from sklearn.datasets import load_diabetes
from sklearn.model_selection import train_test_split

import tfsvi

OUTPUT = Path("output")
EPOCHS, BATCH_SIZE = 400, 32
Z_90 = 1.645  # a normal's central 90% lies within this many standard deviations

keras.utils.set_random_seed(0)
x, y = load_diabetes(return_X_y=True, scaled=False)
x_train, x_test, y_train, y_test = train_test_split(x, y, train_size=320, random_state=1)

scale = keras.layers.Normalization()
scale.adapt(x_train)
network = keras.Sequential(
    [
        keras.Input((10,), name="features"),
        scale,
        tfsvi.layers.DenseFlipout(16, activation="relu"),
        tfsvi.layers.DenseReparameterization(1),
    ]
)
steps = EPOCHS * len(x_train) // BATCH_SIZE
model = tfsvi.BayesianModel(network, tfsvi.likelihoods.Gaussian())
model.compile(optimizer=keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.003, steps)))
model.fit(x_train, y_train, epochs=EPOCHS, batch_size=BATCH_SIZE, verbose=0)

predictor = tfsvi.Predictor(model, samples=64)
outputs = {name: value[:, 0] for name, value in predictor.predict(x_test).items()}
mean, half_width = outputs["mean"], Z_90 * np.sqrt(outputs["variance"])
covered = np.abs(y_test - mean) <= half_width
print(f"\nHeld-out RMSE:  {np.sqrt(np.mean((y_test - mean) ** 2)):.1f}", end="")
print(f"  (guessing the mean: {np.sqrt(np.mean((y_test - y_train.mean()) ** 2)):.1f})")
print(f"90% intervals hold {covered.mean():.0%} of {len(y_test)} held-out patients\n")

print(tfsvi.export.saved_model(predictor, OUTPUT / "serving/diabetes/1", sample_inputs=x_test))
print(tfsvi.export.tflite(predictor, OUTPUT / "diabetes.tflite", sample_inputs=x_test))

run = Interpreter(str(OUTPUT / "diabetes.tflite")).get_signature_runner()
on_device = run(features=x_test[:1].astype("float32"))
print(f"\nFirst patient, from the TFLite file: {on_device['mean'].item():.0f}", end="")
print(f" ± {np.sqrt(on_device['variance'].item()):.0f}  (observed: {y_test[0]:.0f})")

order, rank = np.argsort(mean), np.arange(len(mean))
figure, axes = plt.subplots(figsize=(9, 4.5), layout="constrained")
for width, opacity, label in [
    (half_width, 0.2, "90% interval"),
    (Z_90 * np.sqrt(outputs["epistemic_variance"]), 0.5, "from the weights alone"),
]:
    low, high = (mean - width)[order], (mean + width)[order]
    axes.fill_between(rank, low, high, color="C0", alpha=opacity, linewidth=0, label=label)
axes.plot(rank, mean[order], color="C0", label="predicted mean")
axes.scatter(rank, y_test[order], s=12, color="black", label="observed")
axes.set(xlabel="Held-out patients, by predicted mean", ylabel="Progression after one year")
axes.legend(loc="upper left")
figure.savefig(OUTPUT / "diabetes.png", dpi=120)
print(f"Plot: {OUTPUT / 'diabetes.png'}")
