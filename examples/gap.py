"""A curve with a gap in its data: what training alone misses, and what `refine` and `update` do."""

from pathlib import Path

import keras
import matplotlib.pyplot as plt
import numpy as np

import tfsvi
from tfsvi.layers import DenseFlipout


def curve(x):
    return np.sin(2 * x) + 0.5 * np.sin(5 * x)


random = np.random.default_rng(0)
x = np.concatenate([random.uniform(-2, -0.7, 100), random.uniform(0.7, 2, 100), [-0.3, 0, 0.3]])
y = curve(x) + random.normal(scale=0.1, size=len(x))
first, later = slice(200), slice(200, None)

keras.utils.set_random_seed(0)
layers = DenseFlipout(50, "relu"), DenseFlipout(50, "relu"), DenseFlipout(1)
network = keras.Sequential([keras.Input((1,)), *layers])
model = tfsvi.BayesianModel(network, tfsvi.likelihoods.Gaussian(), refine=False)  # not yet
model.compile(keras.optimizers.Adam(0.003))
model.fit(x[first], y[first], steps_per_epoch=1500, verbose=0)
predictors = {"Trained": tfsvi.Predictor(model)}
model.refine(x[first], y[first])
predictors["Refined"] = tfsvi.Predictor(model)
model.update(x[later], y[later])
predictors["Updated with three rows"] = tfsvi.Predictor(model)

grid = np.linspace(-2.6, 2.6, 400)
figure, panels = plt.subplots(3, figsize=(9, 9), sharex=True, sharey=True, layout="constrained")
for ax, (title, predictor) in zip(panels, predictors.items(), strict=True):
    tfsvi.plots.bands(predictor, grid, ax=ax)
    ax.plot(grid, curve(grid), "--", color="grey", label="true curve")
    ax.scatter(x[first], y[first], s=6, color="black", label="training data")
    ax.set(title=title, ylim=(-4, 4))
    ax.get_legend().remove()
    ax.label_outer()
panels[0].legend(loc="upper center", ncols=3)
panels[-1].scatter(x[later], y[later], color="C3", zorder=3)
Path("output").mkdir(exist_ok=True)
figure.savefig("output/gap.png", dpi=100)
print("Plot: output/gap.png")
