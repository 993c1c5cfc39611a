"""The tutorial as one script: from a raw table of penguins to a TFLite file for a phone.

`docs/tutorial.md` explains each step, and `examples/README.md` credits the data.
"""

import os
import sys
from pathlib import Path

if __name__ == "__main__":  # TensorFlow's C++ logs go to a file. Python's errors stay on the screen
    os.chdir(Path(__file__).parents[1])
    Path("output").mkdir(exist_ok=True)
    sys.stderr = os.fdopen(os.dup(2), "w", buffering=1)
    os.dup2(os.open("output/tensorflow.log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644), 2)

import keras
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from ai_edge_litert.interpreter import Interpreter

import tfsvi

keras.utils.set_random_seed(0)
Path("output").mkdir(exist_ok=True)

table = pd.read_csv("examples/penguins.csv", parse_dates=["egg_date"])
table = table.dropna(subset="body_mass_g").sample(frac=1, random_state=0)
grams = table.pop("body_mass_g").to_numpy()
x, x_calibration, x_test = table[:182], table[182:262], table[262:]
y, y_calibration, y_test = grams[:182], grams[182:262], grams[262:]

print(f"Training on {len(x)} penguins...\n", flush=True)
columns = tfsvi.layers.Columns()
columns.adapt(x, y)
hidden = tfsvi.layers.DenseFlipout(16, activation="relu")(columns(columns.inputs))
network = keras.Model(columns.inputs, tfsvi.layers.DenseFlipout(1)(hidden))

model = tfsvi.BayesianModel(network, tfsvi.likelihoods.Gaussian())
model.compile(keras.optimizers.Adam(0.003))
model.fit(x, y, epochs=200, verbose=0)

predictor = tfsvi.Predictor(model)
print("On the test penguins:")
scores = tfsvi.metrics.evaluate(predictor, x_test, y_test, level=0.9)
print(scores)
print()
print(tfsvi.metrics.diagnose(model, x_test, y_test))

_, (left, right) = plt.subplots(1, 2, figsize=(11, 4.2), layout="constrained")
tfsvi.plots.bands(predictor, x_test, y_test, ax=left)
tfsvi.plots.calibration(predictor, x_test, y_test, ax=right)
left.set(xlabel="Test penguins, by predicted mass", ylabel="Body mass, g")
plt.savefig("output/penguins_check.png", dpi=90)

in_centimetres = x_test.assign(flipper_length_mm=x_test["flipper_length_mm"] / 10)
new_species = x_test.assign(species="Emperor")
print("\nThe same birds; with flippers in centimetres; and as an unknown species:")
for rows in (x_test, in_centimetres, new_species):
    outputs = predictor.predict(rows)
    flagged, stddev = np.mean(outputs["novelty"] > 0.95), np.sqrt(outputs["variance"]).mean()
    print(f"{flagged:.0%} flagged, standard deviation {stddev:.0f} g")

_, (left, right) = plt.subplots(1, 2, figsize=(11, 4.2), layout="constrained")
lengths = np.linspace(130, 260, 200)
one_bird = x_test.iloc[[0] * len(lengths)].assign(flipper_length_mm=lengths)
tfsvi.plots.bands(predictor, one_bird, along=lengths, ax=left)
alike = x["species"] == one_bird["species"].iloc[0]
left.scatter(x["flipper_length_mm"][alike], y[alike], s=5, color="black", label="its species")
left.set(xlabel="Flipper length, mm", ylabel="Body mass, g")
left.legend(loc="upper left")
right.plot(lengths, predictor.predict(one_bird)["novelty"])
right.axhline(0.95, color="grey", linestyle="--", label="flagged above this")
right.set(xlabel="Flipper length, mm", ylabel="Novelty", ylim=(0, 1.03))
right.legend()
plt.savefig("output/penguins_novelty.png", dpi=90)

print("\nAfter calibrating:")
calibrated = predictor.calibrate(x_calibration, y_calibration, level=0.9)
print(tfsvi.metrics.evaluate(calibrated, x_test, y_test))

report = tfsvi.export.tflite(calibrated, "output/penguins.tflite", batch_size=1, sample_inputs=x)
print()
print(report)

about = {each["name"]: each["values"][0] for each in report.description["inputs"]}
days = pd.Timestamp("2009-11-20") - pd.Timestamp(about["egg_date"]["days_since"])
run = Interpreter("output/penguins.tflite").get_signature_runner()
answer = run(
    species=np.int32([about["species"]["levels"].index("Gentoo")]),
    island=np.int32([about["island"]["levels"].index("Biscoe")]),
    sex=np.int32([about["sex"]["levels"].index("female")]),
    egg_date=np.float32([days.days]),
    bill_length_mm=np.float32([46.0]),
    bill_depth_mm=np.float32([14.2]),
    flipper_length_mm=np.float32([214]),
)
print("\nA female Gentoo, from the TFLite file:")
print({name: round(answer[name].item(), 2) for name in ("mean", "lower", "upper", "novelty")})
print("\nThe pictures and the TFLite file are in output/")
