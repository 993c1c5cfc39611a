"""`quantize="full_int8"` beside float32, for an image classifier and a Conv1D regression.

Needs the `micro` extra and `ethos-u-vela`. Trained networks are kept in `--results`.
"""

import argparse
import math
import re
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import scipy.stats
from ai_edge_litert.interpreter import Interpreter
from fashion_data import splits
from fashion_mnist import SAMPLES, fit, plain_network
from keras import layers
from novelty import kept
from sklearn.metrics import roc_auc_score
from strange_images import strange_images

import tfsvi
from tfsvi.export._flatbuffer import Flatbuffer

RANK, LEVEL, HELD_OUT, MOST_STRANGE, WINDOW = 64, 0.9, 2000, 2000, 128


def images(options):
    (x, y, _), validation, test = splits()

    def trained():
        keras.utils.set_random_seed(0)
        plain = fit(plain_network(), x, y, 0.003, 6, loss="sparse_categorical_crossentropy")
        network = tfsvi.bayesianize(plain, verbose=False)
        return fit(tfsvi.BayesianModel(network, tfsvi.likelihoods.Categorical()), x, y, 0.001, 2)

    held_out = [each[:HELD_OUT] for each in validation[:2]]
    known, labels, unseen = [each[-6000:] for each in validation] if options.validation else test
    strange = strange_images(known[:MOST_STRANGE], unseen)
    return kept(options.results / "images.keras", trained), (x, y), held_out, known, labels, strange


def vibrations(count, seed):
    """Simulated windows of a shaft on two axes, and the wear that sets its third harmonic."""
    random, time = np.random.default_rng(seed), np.arange(WINDOW)[:, None]
    wear, speed, size = (
        random.uniform(*ends, (count, 1, 1)) for ends in [(0, 1), (0.2, 0.5), (1, 2)]
    )
    angle = speed * time + random.uniform(0, 2 * np.pi, (count, 1, 1)) + [0, np.pi / 2]
    x = size * (np.sin(angle) + 0.6 * wear * np.sin(3 * angle)) + random.normal(0, 0.1, angle.shape)
    return np.float32(x), np.float32(wear[:, 0] + random.normal(0, 0.02, (count, 1)))


def windows(options):
    x, y = vibrations(10_000, 0)

    def trained():
        keras.utils.set_random_seed(0)
        network = keras.Sequential(
            [
                keras.Input((WINDOW, 2), name="window"),
                *(layers.Conv1D(n, 7, strides=2, activation="relu") for n in (32, 48, 64)),
                layers.GlobalAveragePooling1D(),
                layers.Dense(32, "relu"),
                tfsvi.layers.DenseFlipout(1),
            ]
        )
        return fit(tfsvi.BayesianModel(network, tfsvi.likelihoods.Gaussian()), x, y, 0.003, 20)

    known, targets = vibrations(4000, 2 if options.validation else 3)
    some, random = known[:MOST_STRANGE], np.random.default_rng(0)
    strange = {
        "noise": np.float32(random.normal(size=some.shape)),
        "one dead axis": some * np.float32([1, 0]),
        "offset": some + 1,
        "half again as loud": 1.5 * some,
        "ten times as loud": 10 * some,
        "a knock": some + np.float32(8 * (np.arange(WINDOW)[:, None] == 60)),
    }
    model = kept(options.results / "windows.keras", trained)
    return model, (x, y), vibrations(HELD_OUT, 1), known, targets, strange


def answers(path, x):
    run = Interpreter(str(path), num_threads=1).get_signature_runner()
    (name,) = run.get_input_details()
    rows = [run(**{name: row[None]}) for row in x]
    return {key: np.concatenate([each[key] for each in rows]) for key in rows[0]}


def scores(path, x, y, strange):
    outputs = answers(path, x)
    if "mean" in outputs:
        mean, stddev = outputs["mean"], np.sqrt(outputs["variance"])
        found = {
            "RMSE": np.sqrt(np.mean((mean - y) ** 2)),
            "Log-likelihood": scipy.stats.norm.logpdf(y, mean, stddev).mean(),
            "Coverage of 1.64 sd, %": 100 * np.mean(np.abs(y - mean) < 1.645 * stddev),
            "Conformal coverage, %": 100
            * np.mean((outputs["lower"] <= y) & (y <= outputs["upper"])),
        }
    else:
        rows = np.arange(len(y))
        found = {
            "Accuracy, %": 100 * np.mean(outputs["probabilities"].argmax(axis=1) == y),
            "Log-likelihood": np.log(outputs["probabilities"][rows, y]).mean(),
            "Conformal coverage, %": 100 * outputs["prediction_set"][rows, y].mean(),
        }
    found["Familiar rows flagged, %"] = 100 * np.mean(outputs["novelty"] > 0.95)
    for kind, rows in strange.items():
        novelty = np.concatenate([outputs["novelty"], answers(path, rows)["novelty"]])
        found[f"AUROC, {kind}"] = roc_auc_score(np.arange(len(novelty)) >= len(x), novelty)
    return found


def multiplications(path):
    """Those of the convolutions and dense layers, by the type of their kernels."""
    file, counts = Flatbuffer(path.read_bytes()), {"integer": 0, "float": 0}
    for op in file.graph.operators:
        if file.name_of(op) in ("CONV_2D", "FULLY_CONNECTED"):
            kernel, output = (file.graph.tensors[i] for i in (op.inputs[1], op.outputs[0]))
            kind = "float" if file.floats(op.inputs[1]) is not None else "integer"
            counts[kind] += math.prod(output.shape) * math.prod(kernel.shape[1:])
    return counts


def on_the_npu(path):
    """What Vela took of the integer multiplications, as a share, and its count of NPU calls."""
    options = ["--accelerator-config", "ethos-u55-128", "--output-dir", path.parent, path]
    subprocess.run([sys.executable, "-m", "ethosu.vela", *options], check=True, capture_output=True)
    compiled = path.with_name(re.sub(r"\.tflite$", "_vela.tflite", path.name))
    total = multiplications(path)["integer"]
    calls = Flatbuffer(compiled.read_bytes()).count_ops().get("CUSTOM", 0)
    return 1 - multiplications(compiled)["integer"] / total, calls


def measure(task, options):
    model, training, held_out, x, y, strange = task(options)
    model.refine(*training, options.rank, verbose=0)
    predictor, columns = tfsvi.Predictor(model, samples=SAMPLES).calibrate(*held_out, LEVEL), {}
    for quantize in (None, "full_int8"):
        report = tfsvi.export.tflite(
            predictor,
            options.results / f"{task.__name__}_{quantize}.tflite",
            quantize=quantize,
            batch_size=1,
            sample_inputs=training[0],
            calibration_data=tuple(held_out),
        )
        print(report)
        share, calls = on_the_npu(report.path) if quantize else (0, 0)
        columns[quantize] = scores(report.path, x, y, strange) | {
            "kB": report.size / 1e3,
            "Arena, kB": (report.arena_bytes or math.nan) / 1e3,
            **{
                f"{k.capitalize()} multiplications": n
                for k, n in multiplications(report.path).items()
            },
            "Of the integer ones on the NPU, %": 100 * share,
            "Calls of the NPU": calls,
        }
    print(f"\n| {task.__name__} | float32 | `full_int8` |\n|---|---|---|")
    for name, value in columns[None].items():
        print(f"| {name} | {value:.6g} | {columns['full_int8'][name]:.6g} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default="output/integer_export")
    parser.add_argument("--rank", type=int, default=RANK)
    parser.add_argument("--validation", action="store_true", help="on which choices are made")
    options = parser.parse_args()
    for task in (images, windows):
        measure(task, options)


if __name__ == "__main__":
    main()
