"""A bandit that runs from its TFLite file: it reads digits, and hears only "right" or "wrong".

For each image the device takes one column of `draws` at random, and answers with that function's
best arm (Thompson sampling). Now and then a server fits the log so far, and sends a new file.
"""

import itertools

import keras
import matplotlib.pyplot as plt
import numpy as np
from ai_edge_litert.interpreter import Interpreter
from sklearn.datasets import load_digits

import tfsvi

ARMS, SAMPLES = 10, 16
NEW_FILES = [150, 250, 400, 650, 1000]  # the rounds at which one arrives

keras.utils.set_random_seed(0)
random, (pixels, digits) = np.random.default_rng(0), load_digits(return_X_y=True)
order = random.permutation(len(digits))
images, digits = np.float32(pixels[order] / 16), digits[order]

# A logit for each arm. The log has a reward only for the arm that was played: the rest is masked.
dense = tfsvi.layers.DenseLocalReparameterization
network = keras.Sequential([keras.Input((64,), name="image"), dense(32, "tanh"), dense(ARMS)])
model, first_weights = (
    tfsvi.BayesianModel(network, tfsvi.likelihoods.Bernoulli()),
    network.get_weights(),
)
model.compile(keras.optimizers.Adam(0.01))
rewards = np.ma.array(np.zeros((len(images), ARMS)), mask=True)
explored = np.ones(len(images), bool)
for now in range(NEW_FILES[0]):
    rewards[now, now % ARMS] = now % ARMS == digits[now]

for start, stop in itertools.pairwise([*NEW_FILES, len(images)]):
    # The server starts afresh, since units that the first few rows left idle would stay so.
    network.set_weights(first_weights)
    model.fit(images[:start], rewards[:start], batch_size=64, steps_per_epoch=300, verbose=0)
    predictor = tfsvi.Predictor(model, samples=SAMPLES, seed=start, output_draws=True)
    report = tfsvi.export.tflite(predictor, "output/bandit.tflite")

    # The device has only the file.
    run = Interpreter("output/bandit.tflite").get_signature_runner()
    for now in range(start, stop):
        draws = run(image=images[now : now + 1])["draws"][0]  # [samples, arms]
        arm = draws[random.integers(SAMPLES)].argmax()
        rewards[now, arm] = arm == digits[now]
        explored[now] = arm != draws.mean(axis=0).argmax()
    right, tried = rewards[start:stop].mean(), explored[start:stop].mean()
    print(f"Rounds {start:>4} to {stop:>4}: {right:.0%} right, {tried:.0%} spent on exploring")
print(f"The file has {report.size / 1000:.0f} kB, and takes {report.latency * 1e6:.0f} us a round")

edges = [0, *NEW_FILES, len(images)]
figure, axes = plt.subplots(figsize=(7.5, 3.8), layout="constrained")
curves = {"answered right": rewards.sum(axis=1).data, "not the arm that seemed best": explored}
for name, values in curves.items():
    shares = [part.mean() for part in np.split(values, NEW_FILES)]
    axes.stairs(shares, edges, baseline=None, linewidth=2, label=name)
axes.set(xlabel="round (each step is a new file)", ylabel="share of rounds", ylim=(0, 1.02))
axes.legend(loc="center right")
figure.savefig("output/bandit.png", dpi=100)
print("Plot: output/bandit.png")
