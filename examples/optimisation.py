"""Bayesian optimisation: tune a support vector machine on the diabetes table in 20 trials."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import scipy.stats
from sklearn.datasets import load_diabetes
from sklearn.model_selection import cross_val_score
from sklearn.svm import SVR

from tfsvi.sklearn import BayesianRegressor

FIRST, TRIALS = 5, 20
LOW, HIGH = np.array([-1, -3]), np.array([4, 3])  # of log10(C) and log10(gamma)

random = np.random.default_rng(0)
patients, progress = load_diabetes(return_X_y=True)


def error_of(setting):
    """The costly function. It gives the same answer every time, so its noise is 0."""
    machine = SVR(C=10 ** setting[0], gamma=10 ** setting[1])
    return -cross_val_score(
        machine, patients, progress, scoring="neg_root_mean_squared_error"
    ).mean()


x = random.uniform(LOW, HIGH, (FIRST, 2))
y = np.array([error_of(each) for each in x])
surrogate = BayesianRegressor(random_state=0, noise=0).fit(x, y)
for _ in range(FIRST, TRIALS):
    candidates = random.uniform(LOW, HIGH, (1000, 2))
    mean, stddev = surrogate.predict(candidates, return_std=True, include_noise=False)
    z = (y.min() - mean) / stddev
    expected_improvement = stddev * (z * scipy.stats.norm.cdf(z) + scipy.stats.norm.pdf(z))
    x = np.vstack([x, candidates[expected_improvement.argmax()]])
    y = np.append(y, error_of(x[-1]))
    surrogate.update(x[-1:], y[-1:])  # solves the exact process again, with no training
best = x[y.argmin()]
print(f"RMSE {y[:FIRST].min():.2f} after {FIRST} random trials, and {y.min():.2f} after {TRIALS}")
print(f"at C = {10 ** best[0]:.3g} and gamma = {10 ** best[1]:.3g}")

grid = np.meshgrid(*np.linspace(LOW, HIGH, 60).T)
moments = surrogate.predict(np.reshape(grid, (2, -1)).T, return_std=True)
figure, panels = plt.subplots(1, 2, figsize=(11, 4.5), layout="constrained")
for ax, values, title in zip(panels, moments, ["Predicted RMSE", "Its deviation"], strict=True):
    figure.colorbar(ax.contourf(*grid, values.reshape(60, 60), 14, cmap="Blues"))
    ax.scatter(*x.T, color="C1", s=18, label="trials")
    ax.scatter(*best, color="C3", marker="*", s=160, label="best")
    ax.set(title=title, xlabel="log10 C", ylabel="log10 gamma")
panels[0].legend(loc="lower left")
Path("output").mkdir(exist_ok=True)
figure.savefig("output/optimisation.png", dpi=100)
print("Plot: output/optimisation.png")
