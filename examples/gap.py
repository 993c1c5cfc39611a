"""A curve with a gap in its data, which shows what one posterior misses and a mixture mends.

A mean-field posterior settles on one way across the gap, and is nearly as sure of it as of the
data. Networks that are trained apart choose different ways, so their mixture is less sure.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import tfsvi


def curve(x):
    return np.sin(2 * x) + 0.5 * np.sin(5 * x)


random = np.random.default_rng(0)
x = np.concatenate([random.uniform(-2, -0.7, 100), random.uniform(0.7, 2, 100)])
y = curve(x) + random.normal(scale=0.1, size=len(x))

models = [
    tfsvi.sklearn.BayesianRegressor((50, 50), random_state=seed, steps=6000)
    .fit(x[:, None], y)
    .model_
    for seed in range(5)
]
predictors = {
    "One posterior": tfsvi.Predictor(models[0]),
    "A mixture of five": tfsvi.Predictor(models, samples=320),
}

grid = np.linspace(-2.6, 2.6, 400)
figure, panels = plt.subplots(2, figsize=(9, 8), sharex=True, sharey=True, layout="constrained")
for ax, (title, predictor) in zip(panels, predictors.items(), strict=True):
    tfsvi.plots.bands(predictor, grid, ax=ax)
    ax.plot(grid, curve(grid), "--", color="grey", label="true curve")
    ax.scatter(x, y, s=6, color="black", label="training data")
    ax.set(title=title, ylim=(-3, 3))
    ax.legend(loc="lower left")
Path("output").mkdir(exist_ok=True)
figure.savefig("output/gap.png", dpi=100)
print("Plot: output/gap.png")
