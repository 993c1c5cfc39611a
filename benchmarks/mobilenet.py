"""MobileNetV2 with a Bayesian head beside the plain network: one image, one thread, in LiteRT."""

import keras
import numpy as np
from fashion_mnist import SAMPLES, exported, plain_file
from tflite_latency import microseconds

import tfsvi

keras.utils.set_random_seed(0)
plain = keras.applications.MobileNetV2(weights=None)
images = np.random.default_rng(0).uniform(-1, 1, (7, 224, 224, 3)).astype("float32")
for layer in plain.layers:
    layer.momentum = 0.0
plain(images, training=True)  # with its initial statistics, the signal would fade to nothing

model = tfsvi.BayesianModel(tfsvi.bayesianize(plain), tfsvi.likelihoods.Categorical())
files = {"Plain": plain_file(plain, plain, images.shape[1:])}
for method in ("local", "moments"):
    files[f"`{method}`"] = exported(tfsvi.Predictor(model, samples=SAMPLES, method=method), images)
times = microseconds(files, images[:1])
print("| File | MB | Milliseconds | Against plain |\n|---|---|---|---|")
for name, time in times.items():
    megabytes, ratio = len(files[name]) / 1e6, time / times["Plain"]
    print(f"| {name} | {megabytes:.1f} | {time / 1e3:.2f} | {ratio:.3f}x |")
