"""A file that is trained on one winter's weather, and learns the rest of the year by itself."""

from pathlib import Path

import keras
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from ai_edge_litert.interpreter import Interpreter

import tfsvi

keras.utils.set_random_seed(0)
Path("output").mkdir(exist_ok=True)

# The temperature in three hours, from the weather now.
table = pd.read_csv(Path(__file__).with_name("weather.csv"), index_col="time", parse_dates=True)
table = table.asfreq("3h")
hour, wind = 2 * np.pi * table.index.hour / 24, np.radians(table.pop("wind_direction"))
table = table.assign(
    rise=table["temperature"].diff(),
    morning=np.sin(hour),
    night=np.cos(hour),
    east_wind=table["wind_speed"] * np.sin(wind),
    north_wind=table["wind_speed"] * np.cos(wind),
    later=table["temperature"].shift(-1),
).dropna()
x, y = table.drop(columns="later").astype("float32"), table[["later"]].astype("float32")
winter, march, rest = slice("2013-02"), slice("2013-03", "2013-03"), slice("2013-04", None)

layers = [tfsvi.layers.DenseFlipout(32, "relu"), tfsvi.layers.DenseFlipout(1)]
network = keras.Sequential([keras.Input((x.shape[1],), name="weather"), *layers])
model = tfsvi.BayesianModel(network, tfsvi.likelihoods.Gaussian())
model.compile(keras.optimizers.Adam(0.01))
model.fit(x[winter], y[winter], epochs=100, verbose=0)

predictor = tfsvi.Predictor(model)
frozen = predictor.calibrate(x[march], y[march], level=0.9).predict(x[rest])
online = tfsvi.OnlinePredictor(predictor, x[march], y[march], level=0.9)
print(tfsvi.export.tflite(online, "output/weather.tflite", batch_size=1, sample_inputs=x[march]))

# From here on it takes only the file. A target changes nothing but the next state.
run = Interpreter("output/weather.tflite").get_signature_runner()
state, steps = np.zeros((1, online.state_size), "float32"), []
for row, outcome in zip(x[rest].to_numpy(), y[rest].to_numpy(), strict=True):
    steps.append(run(weather=row[None], state=state, target=outcome[None]))
    state = steps[-1]["next_state"]
learning = {name: np.concatenate([step[name] for step in steps]) for name in steps[0]}

figure, (top, middle, bottom) = plt.subplots(3, sharex=True, figsize=(8, 6), layout="constrained")
truth = y[rest]
for label, outputs in {"as shipped": frozen, "learning": learning}.items():
    is_held = truth.ge(outputs["lower"]) & truth.le(outputs["upper"])
    errors = (truth - outputs["mean"]).abs()
    width = np.mean(outputs["upper"] - outputs["lower"])
    print(
        f"{label}: holds {is_held.mean().item():.0%} in a band {width:.1f} degrees wide, "
        f"with a mean error of {errors.mean().item():.2f}"
    )
    top.plot(100 * is_held.rolling(240).mean(), label=label)
    middle.plot(errors.rolling(240).mean())
top.axhline(90, color="black", linestyle=":", linewidth=1)
top.set(ylabel="coverage, %", title="The temperature in three hours: averages of the last 30 days")
top.legend(frameon=False)
middle.set(ylabel="error, °C", ylim=0)
bottom.plot(truth.index, learning["drift"], color="C1")
bottom.set(ylabel="drift")
figure.savefig("output/keep_learning.png", dpi=90)
print("Plot: output/keep_learning.png")
