"""Bayesian optimisation of exact functions, beside a Gaussian process that is tuned at each step.

Both start from the same rows, and take the best expected improvement among the same kind of
candidates. The estimator is fitted again at every fifth step, and updated at the others.
"""

import argparse
import time

import numpy as np
import scipy.stats
from gaussian_process import GaussianProcess
from sklearn.metrics import r2_score

from tfsvi.sklearn import BayesianRegressor

REFIT_EVERY, CANDIDATES = 5, 1024
HARTMANN_WEIGHTS = np.array([1, 1.2, 3, 3.2])
HARTMANN_SCALES = np.array(
    [
        [10, 3, 17, 3.5, 1.7, 8],
        [0.05, 10, 17, 0.1, 8, 14],
        [3, 3.5, 1.7, 10, 17, 8],
        [17, 8, 0.05, 10, 0.1, 14],
    ]
)
HARTMANN_CENTERS = 1e-4 * np.array(
    [
        [1312, 1696, 5569, 124, 8283, 5886],
        [2329, 4135, 8307, 3736, 1004, 9991],
        [2348, 1451, 3522, 2883, 3047, 6650],
        [4047, 8828, 8732, 5743, 1091, 381],
    ]
)


def branin(x):
    a, b = 15 * x[:, 0] - 5, 15 * x[:, 1]
    valley = b - 5.1 * a**2 / (4 * np.pi**2) + 5 * a / np.pi - 6
    return valley**2 + 10 * (1 - 1 / (8 * np.pi)) * np.cos(a) + 10


def hartmann(x):
    distances = np.sum(HARTMANN_SCALES * (x[:, None] - HARTMANN_CENTERS) ** 2, axis=-1)
    return -np.exp(-distances) @ HARTMANN_WEIGHTS


# On the unit cube: the function, its inputs, its minimum, the first rows, and the rows in all.
PROBLEMS = {
    "Branin": (branin, 2, 0.397887, 5, 30),
    "Hartmann-6": (hartmann, 6, -3.32237, 10, 60),
}


class Estimator:
    def __init__(self, seed):
        self.regressor, self.steps = BayesianRegressor(random_state=seed, noise=0), 0

    def predict(self, x, y, candidates):
        if self.steps % REFIT_EVERY:
            self.regressor.update(x[-1:], y[-1:])
        else:
            self.regressor.fit(x, y)
        self.steps += 1
        return self.regressor.predict(candidates, return_std=True, include_noise=False)


class Process:
    def __init__(self, seed):
        pass

    def predict(self, x, y, candidates):
        return GaussianProcess(x, y, noise=1e-4 * y.std(), restarts=2).predict(candidates)[:2]


def candidates_around(best, random):
    """Half from anywhere, and half at many distances from the best row."""
    shape = CANDIDATES // 2, len(best)
    near = best + np.geomspace(0.002, 0.3, shape[0])[:, None] * random.normal(size=shape)
    return np.concatenate([random.random(shape), near.clip(0, 1)])


def run(surrogate, problem, seed):
    """The last regret, R² over the domain, and each step's seconds."""
    function, inputs, minimum, first, total = problem
    random = np.random.default_rng(seed)
    x, seconds = scipy.stats.qmc.LatinHypercube(inputs, seed=random).random(first), []
    while len(x) < total:
        y = function(x)
        candidates, start = candidates_around(x[y.argmin()], random), time.process_time()
        mean, stddev = surrogate.predict(x, y, candidates)
        seconds.append(time.process_time() - start)
        z = (y.min() - mean) / stddev
        improvement = stddev * (z * scipy.stats.norm.cdf(z) + scipy.stats.norm.pdf(z))
        x = np.vstack([x, candidates[improvement.argmax()]])
    anywhere = random.random((2000, inputs))
    fit = r2_score(function(anywhere), surrogate.predict(x, function(x), anywhere)[0])
    return function(x).min() - minimum, fit, seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=0, help="choices are made from 100 on")
    seeds = parser.parse_args().first_seed + np.arange(10)
    print("| Function | Surrogate | Median regret | Quartiles | Median R² | Update | Refit |")
    print("|---" * 7 + "|")
    for name, problem in PROBLEMS.items():
        for label, kind in {"tfsvi": Estimator, "Gaussian process": Process}.items():
            regrets, fits, seconds = zip(*(run(kind(s), problem, s) for s in seeds), strict=True)
            low, median, high = np.quantile(regrets, [0.25, 0.5, 0.75])
            refits = (np.arange(len(seconds[0])) % REFIT_EVERY == 0) | (kind is Process)
            times = [np.array(seconds)[:, which] for which in (~refits, refits)]
            cells = [f"{median:.2g}", f"{low:.2g} to {high:.2g}", f"{np.median(fits):.2f}"]
            cells += [f"{1000 * np.median(each):,.0f} ms" if each.size else "" for each in times]
            print(f"| {name} | {label} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
