"""Tomorrow's hourly load from the last two days, with bands. The series is simulated."""

from pathlib import Path

import keras
import matplotlib.pyplot as plt
import numpy as np
import scipy.signal

import tfsvi

PAST, AHEAD, STEPS = 48, 24, 800

keras.utils.set_random_seed(0)
random = np.random.default_rng(0)
hours = np.arange(24 * 500)
daily = np.sin(2 * np.pi * hours / 24) + 0.4 * np.sin(4 * np.pi * hours / 24)
weather = scipy.signal.lfilter([1], [1, -0.95], random.normal(scale=0.12, size=len(hours)))
load = 10 + daily + weather + random.normal(scale=0.05, size=len(hours))


def windows(series):
    both = np.lib.stride_tricks.sliding_window_view(series, PAST + AHEAD)
    return both[:, :PAST], both[:, PAST:]


(x, y), held_out, later = map(windows, np.split(load, [24 * 300, 24 * 400]))
held_out, (x_test, y_test) = ([each[::13] for each in part] for part in (held_out, later))

network = keras.Sequential(
    [
        keras.Input((PAST,), name="history"),
        tfsvi.layers.DenseLocalReparameterization(32, "relu"),
        tfsvi.layers.DenseLocalReparameterization(AHEAD),
    ]
)
model = tfsvi.BayesianModel(network, tfsvi.likelihoods.CorrelatedGaussian())
model.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.03, STEPS)))
# Windows overlap, and the likelihood sums over a window's hours: count each hour once.
model.fit(x, y, batch_size=64, steps_per_epoch=STEPS, num_examples=len(x) // AHEAD, verbose=0)

predictor = tfsvi.Predictor(model)
scores = tfsvi.metrics.evaluate(predictor, x_test, y_test)
naive_rmse = np.sqrt(np.mean((x_test[:, -AHEAD:] - y_test) ** 2))
print(f"RMSE {scores['rmse'].mean():.2f}, against {naive_rmse:.2f} for repeating yesterday")
print(f"The 90% bands hold {scores['coverage'].mean():.0%} of the later hours")

# An hour that is too high is followed by another, so a day's total needs whole paths.
totals = np.sum(predictor.distribution(x_test).sample(500, seed=(0, 0)), axis=-1)
low, high = np.quantile(totals, [0.05, 0.95], axis=0)
totals_held = np.mean((low <= y_test.sum(axis=1)) & (y_test.sum(axis=1) <= high))
print(f"The 90% intervals of a day's total hold {totals_held:.0%}")
outputs = predictor.calibrate(*held_out, jointly=True).predict(x_test)
days_held = np.mean(((outputs["lower"] <= y_test) & (y_test <= outputs["upper"])).all(axis=1))
print(f"The joint bands hold {days_held:.0%} of whole days")

before, after = np.arange(-PAST, 0), np.arange(AHEAD)
figure, axes = plt.subplots(figsize=(9, 4.5), layout="constrained")
half_width = 1.645 * np.sqrt(outputs["variance"][0])
for low, high, label in [
    (outputs["lower"][0], outputs["upper"][0], "90% of whole days"),
    (outputs["mean"][0] - half_width, outputs["mean"][0] + half_width, "90% of hours"),
]:
    axes.fill_between(
        after, low, high, color="C0", alpha=0.15 if "days" in label else 0.3, lw=0, label=label
    )
axes.plot(after, outputs["mean"][0], color="C0", label="forecast")
axes.plot(before, x_test[0], color="black", label="history")
axes.plot(after, y_test[0], ".", color="black", label="what happened")
axes.set(xlabel="hours from now", ylabel="load")
axes.legend(loc="upper center", ncols=5, bbox_to_anchor=(0.5, 1.1), frameon=False)
Path("output").mkdir(exist_ok=True)
figure.savefig("output/forecast.png", dpi=120)
print("Plot: output/forecast.png")
