"""A curve with a gap in its data: where the uncertainty grows, and by how much."""

from pathlib import Path

import keras
import matplotlib.pyplot as plt
import numpy as np

import tfsvi

STEPS = 20_000

keras.utils.set_random_seed(0)
random = np.random.default_rng(0)
x = np.concatenate([random.uniform(-2, -0.7, 64), random.uniform(0.7, 2, 64)])
y = np.sin(2 * x) + random.normal(scale=0.1, size=len(x))

# Wide priors let the first layer bend the curve sharply, and so leave it free where no data is.
wide = tfsvi.priors.Normal(scale=3.0)
network = keras.Sequential(
    [
        keras.Input((1,)),
        tfsvi.layers.DenseLocalReparameterization(32, activation="tanh", prior=wide),
        tfsvi.layers.DenseLocalReparameterization(1),
    ]
)
warm_up = keras.optimizers.schedules.PolynomialDecay(0.0, STEPS // 3, 1.0)
model = tfsvi.BayesianModel(network, tfsvi.likelihoods.Gaussian(), alpha=warm_up)
model.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.01, STEPS)))
model.fit(x, y, batch_size=64, steps_per_epoch=STEPS, verbose=0)

grid = np.linspace(-4, 4, 400)
outputs = {name: value[:, 0] for name, value in model.predict(grid, verbose=0).items()}
figure, axes = plt.subplots(figsize=(9, 4.5), layout="constrained")
for name, opacity, label in [
    ("variance", 0.2, "± 2 standard deviations"),
    ("epistemic_variance", 0.4, "from the weights alone"),
]:
    low, high = outputs["mean"] + np.outer([-2, 2], np.sqrt(outputs[name]))
    axes.fill_between(grid, low, high, color="C0", alpha=opacity, linewidth=0, label=label)
axes.plot(grid, outputs["mean"], color="C0", label="predicted mean")
axes.plot(grid, np.sin(2 * grid), "--", color="grey", label="true curve")
axes.scatter(x, y, s=8, color="black", label="training data")
axes.set(xlabel="x", ylabel="y")
axes.legend()
Path("output").mkdir(exist_ok=True)
figure.savefig("output/gap.png", dpi=120)
print("Plot: output/gap.png")
