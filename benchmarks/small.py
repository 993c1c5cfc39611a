"""Measures docs/how-small.md. Each part prints the tables of one section."""

import math
import runpy
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import scipy.stats
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from ai_edge_litert.tools import flatbuffer_utils
from keras import layers
from sklearn.metrics import roc_auc_score

import tfsvi
from benchmarks.common import data as datasets
from benchmarks.common import files, harness, models
from benchmarks.common.harness import print_table
from benchmarks.common.models import SAMPLES
from tfsvi.sklearn import BayesianClassifier, BayesianRegressor

FLAGGED, CALIBRATION_ROWS = 0.95, 2000


def defaults():
    """The file of 8-50-1 with every default, and with other ranks of the refinement."""
    (x, y), test = datasets.friedman(), datasets.friedman(5000, seed=1)
    unrefined, model = models.dense((8, 50, 1), refine=False), models.dense((8, 50, 1))
    contents, scores = {}, {"Plain network": ""}

    def add(name, model):
        contents[name] = files.exported(model, x)
        scores[name] = f"{tfsvi.metrics.evaluate(model, *test)['log_likelihood']:.2f}"

    for name, each in {"`refine=False`": unrefined, "Every default": model}.items():
        keras.utils.set_random_seed(0)
        each.fit(x, y, epochs=100, verbose=0)
        add(name, each)
    for rank in (16, 64, 1280):
        model.refine(x, y, rank, verbose=0)
        add(f"`rank={rank}`", model)
    contents["Plain network"] = files.at_the_means(model)
    times = files.microseconds(contents, x[:1])
    print_table(
        {
            "File": name,
            "kB": f"{len(contents[name]) / 1e3:.0f}",
            "µs": f"{times[name]:.1f}",
            "Over plain": f"{times[name] / times['Plain network']:.1f}x",
            "Log-likelihood": scores[name],
        }
        for name in sorted(contents, key=lambda name: len(contents[name]))
    )


def budget(max_bytes=20_000, tuning=False, data=None):
    """Estimators' files within a budget, beside their whole ones, on rows that neither has seen.

    It takes the scoreboard's tables of random rows, gaps and classes: the reporting half, or with
    `--tuning` the other. `--data` is the folder of the UCI sets, which then take their place.
    """
    print_table(_budget_row(each, max_bytes) for each in _budget_tasks(tuning, data))


def _budget_tasks(tuning, folder):
    from benchmarks.scoreboard import sets  # which needs the `scoreboard` extra

    for name in ("boston", "concrete", "energy", "yacht") if folder else ():
        (x, y), (x_test, y_test) = next(datasets.uci_splits(name, folder))
        frame, test = (pd.DataFrame(each).add_prefix("x") for each in (x, x_test))
        yield sets.Task(name, "random", None, y, None, y_test, 0, frame, test)
    for name, source in {} if folder else sets.HALVES["tuning" if tuning else "reporting"].items():
        if source.family in ("random", "gaps", "classes"):
            yield sets.load(name)


def _budget_row(task, max_bytes):
    estimator = (BayesianClassifier if task.classes else BayesianRegressor)(random_state=0)
    estimator.fit(task.frame, task.y.ravel())
    client = runpy.run_path(Path(__file__).parents[1] / "export/litert_client.py")["Model"]
    row, contents, found = {"Table": task.name.split("/")[-1], "Rows": task.family}, {}, []
    with tempfile.TemporaryDirectory() as folder:
        path, options = Path(folder, "m.tflite"), {"batch_size": 1, "sample_inputs": task.frame}
        for name, limit in {"whole": None, "small": max_bytes}.items():
            try:
                report, seconds = harness.timed(
                    tfsvi.export.tflite, estimator, path, max_bytes=limit, **options
                )
            except ValueError as refusal:
                return row | {"Choice": str(refusal).split(",")[0]}
            contents[name] = path.read_bytes()
            found.append(client(path).predict(dict(task.frame_test)))
    times = files.microseconds(contents | {"plain": _plain_pass(estimator.model_, report)})
    y, df = task.y_test.ravel(), getattr(estimator.model_.likelihood, "df", math.inf)

    def log_likelihood(outputs):
        if task.classes:
            return np.log(outputs["probabilities"][np.arange(len(y)), y]).mean()
        scale = np.sqrt(outputs["variance"][:, 0] * (1 - 2 / df))
        return scipy.stats.t.logpdf(y, df, outputs["mean"][:, 0], scale).mean()

    def coverage(outputs):
        low, high = outputs["quantiles"][:, 0].T
        return np.mean((low <= y) & (y <= high))

    return row | {
        "Choice": report.choice.removeprefix("a student of ").replace(" units", ""),
        "kB": " / ".join(f"{len(each) / 1e3:,.1f}" for each in contents.values()),
        "Lost": f"{log_likelihood(found[0]) - log_likelihood(found[1]):.3f}",
        "Foreseen": f"{report.average_errors['log_likelihood']:.3f}",
        "Coverage": "" if task.classes else " / ".join(f"{coverage(x):.0%}" for x in found),
        "Flagged": " / ".join(f"{np.mean(x['novelty'] > FLAGGED):.0%}" for x in found),
        "Novelty": f"{np.abs(found[0]['novelty'] - found[1]['novelty']).mean():.2f}",
        "Time over plain": " / ".join(f"{times[x] / times['plain']:.1f}x" for x in contents),
        "Seconds": f"{seconds:.0f}",
    }


def _plain_pass(model, report):
    """The file of an estimator's network at its means, which takes the same raw columns."""
    columns, *rest = (x for x in model.network.layers if not isinstance(x, layers.InputLayer))
    specs = [tf.TensorSpec(*report.inputs[x]) for x in report.description["input_order"]]
    kernels = {x: x.kernel_posterior.mean().numpy() for x in rest if hasattr(x, "kernel_posterior")}

    def predict(*inputs):
        x = columns.call(list(inputs) if len(inputs) > 1 else inputs[0])
        for each in rest:
            x = each.activation(x @ kernels[each] + each.bias) if each in kernels else each(x)
        return x

    return files.converted(model.network, predict, specs)


def images(pairs=5):
    """What `rank` does to an image classifier's file and to its `novelty`.

    It averages over the pairs of classes that are left out. The trained networks are kept in
    output/networks.
    """
    rows = [row for pair in datasets.PAIRS_OF_CLASSES[:pairs] for row in _image_ranks(pair)]
    styles = {
        "kB": "{:.0f}",
        "Time over plain": "{:.2f}x",
        "Accuracy": "{:.2%}",
        "Flagged": "{:.1%}",
    }

    def cell(column, value):
        return "" if math.isnan(value) else styles.get(column, "{:.3f}").format(value)

    print_table(
        {"File": name} | {column: cell(column, value) for column, value in means.items()}
        for name, means in pd.DataFrame(rows).groupby("File", sort=False).mean().iterrows()
    )


def _image_ranks(left_out):
    train, _, test = datasets.fashion_mnist(left_out)
    (plain,), model = models.image_classifiers(train, left_out)
    strange = datasets.strange_images(test)

    def scores(name, output):
        predictor = tfsvi.Predictor(model, samples=SAMPLES)
        contents[name] = files.exported(model, train.x[:16])
        found = tfsvi.metrics.evaluate(predictor, test.x, test.y)
        familiar = predictor.predict(test.x)[output]
        row = {
            "Accuracy": found["accuracy"],
            "Log-likelihood": found["log_likelihood"],
            "Flagged": np.mean(familiar > FLAGGED) if output == "novelty" else math.nan,
        }
        for kind in ("unseen classes", "digits"):
            row[f"AUROC, {kind}"] = _auroc(familiar, predictor.predict(strange[kind])[output])
        return row

    contents = {"Plain": files.converted(plain)}
    rows = {"`refine=False`": scores("`refine=False`", "mutual_information")}
    for name, rank in {"`rank=16`": 16, "`rank=64`": 64, "The default rank": None}.items():
        model.refine(train.x, train.y, rank, verbose=0)
        rows[name] = scores(name, "novelty")
    times = files.microseconds(contents, test.x[:1])
    for name, row in rows.items():
        ratio = times[name] / times["Plain"]
        yield {"File": name, "kB": len(contents[name]) / 1e3, "Time over plain": ratio, **row}


def _auroc(familiar, strange):
    is_strange = np.arange(len(familiar) + len(strange)) >= len(familiar)
    return roc_auc_score(is_strange, np.concatenate([familiar, strange]))


def methods(networks=files.DENSE_NETWORKS):
    """The size of a dense network's file by each method and quantisation."""
    table = {}
    for network in networks:
        contents, _, fit = files.by_method(network)
        cells = {name: f"{len(content) / 1e3:,.0f}" for name, content in contents.items()}
        for name, cell in (cells | {"Fit on held-out rows": fit}).items():
            table.setdefault(name, {"kB": name})[network] = cell
    print_table(table.values())


def quantisation(data=None, tables=(*datasets.BUNDLED, *datasets.UCI), method="auto"):
    """The error of quantised files, on rows that neither training nor the export has seen.

    The UCI sets run only with `--data`, which is their folder.
    """
    names = [name for name in tables if data or name in datasets.BUNDLED]
    print_table(_quantisation_row(name, *datasets.table(name, data), method) for name in names)


def _quantisation_row(name, x, y, method):
    hidden = (50,) if name in ("diabetes", "boston", "yacht") else (128, 128)
    (x, y), (x_test, y_test) = datasets.split(x, y)
    x_test, y_test = x_test[:1000], y_test[:1000]
    far = x.mean(axis=0) + 3 * (x_test - x.mean(axis=0))
    model = models.on_table(x, y, hidden)
    predictor = tfsvi.Predictor(model, samples=SAMPLES, method=method)

    def error(content, rows=x_test):
        """The 95th percentile of the relative error of the epistemic standard deviation."""
        actual = Interpreter(model_content=content).get_signature_runner()(inputs=rows)
        expected = predictor.predict(rows)
        if "mutual_information" in expected:
            output, floor = "mutual_information", 1e-4
        else:
            output, floor = "epistemic_variance", 1e-10 * expected["variance"]
        ratio = (actual[output] + floor) / (expected[output] + floor)
        return np.percentile(np.abs(np.sqrt(ratio) - 1), 95)

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.tflite")

        def exported(quantize, rows):
            with warnings.catch_warnings(action="ignore"):  # of an export without rows
                tfsvi.export.tflite(predictor, path, quantize=quantize, sample_inputs=rows)
            return path.read_bytes()

        report = tfsvi.export.tflite(predictor, path, sample_inputs=x)
        half, int8, blind = exported("float16", x), exported("int8", x), exported("int8", None)
        tfsvi.export.saved_model(predictor, Path(folder, "saved"))
        converter = tf.lite.TFLiteConverter.from_saved_model(f"{folder}/saved")
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        stock = converter.convert()
    return {
        "Table": name,
        "Hidden": "-".join(map(str, hidden)),
        "Fit": models.goodness_of_fit(model, x_test, y_test),
        "Method": f"`{report.method}`",
        "float16": f"{error(half):.2%}",
        "int8": f"{error(int8):.1%}",
        "int8, far rows": f"{error(int8, far):.1%}",
        "int8, no rows": f"{error(blind):.1%}",
        "Stock int8": f"{error(stock):.1%}",
        "Sampling": f"{report.monte_carlo_errors['epistemic_stddev']:.0%}",
        "kB": " / ".join(f"{size / 1e3:,.0f}" for size in (report.size, len(half), len(int8))),
    }


class _Images:
    """A task for an integer file: a model, and its rows to train, calibrate and test on."""

    def __init__(self, validation):
        train, held_out, test = datasets.fashion_mnist()
        _, self.model = models.image_classifiers(train, datasets.DRESS_AND_SNEAKER)
        if validation:
            test = datasets.Images(*(each[-6000:] for each in held_out))
        self.train, self.test = (train.x, train.y), (test.x, test.y)
        self.held_out = held_out.x[:CALIBRATION_ROWS], held_out.y[:CALIBRATION_ROWS]
        self.strange = datasets.strange_images(test)

    @staticmethod
    def scores(outputs, y):
        rows, probabilities = np.arange(len(y)), outputs["probabilities"]
        return {
            "Accuracy": f"{np.mean(probabilities.argmax(axis=1) == y):.2%}",
            "Log-likelihood": f"{np.log(probabilities[rows, y]).mean():.4f}",
            "Conformal coverage": f"{outputs['prediction_set'][rows, y].mean():.1%}",
        }


class _Vibrations:
    """The same for a regression."""

    def __init__(self, validation):
        self.train = datasets.vibrations(10_000, seed=0)
        self.held_out = datasets.vibrations(CALIBRATION_ROWS, seed=1)
        self.test = datasets.vibrations(4000, seed=2 if validation else 3)
        self.strange = datasets.strange_vibrations(self.test[0])
        self.model = models.kept("vibrations", self._trained)

    def _trained(self):
        keras.utils.set_random_seed(0)
        network = keras.Sequential(
            [
                keras.Input((datasets.WINDOW, 2), name="window"),
                *(layers.Conv1D(n, 7, strides=2, activation="relu") for n in (32, 48, 64)),
                layers.GlobalAveragePooling1D(),
                layers.Dense(32, "relu"),
                tfsvi.layers.DenseFlipout(1),
            ]
        )
        model = tfsvi.BayesianModel(network, tfsvi.likelihoods.Gaussian())
        return models.fit_with_decay(model, *self.train, rate=0.003, epochs=20)

    @staticmethod
    def scores(outputs, y):
        mean, stddev = outputs["mean"], np.sqrt(outputs["variance"])
        is_covered = (outputs["lower"] <= y) & (y <= outputs["upper"])
        is_near = np.abs(y - mean) < 1.645 * stddev
        return {
            "RMSE": f"{np.sqrt(np.mean((mean - y) ** 2)):.5f}",
            "Log-likelihood": f"{scipy.stats.norm.logpdf(y, mean, stddev).mean():.4f}",
            "Coverage of 1.64 standard deviations": f"{is_near.mean():.1%}",
            "Conformal coverage": f"{is_covered.mean():.1%}",
        }


INTEGER_TASKS = {"images": _Images, "vibrations": _Vibrations}


def integers(tasks=tuple(INTEGER_TASKS), rank=64, validation=False):
    """Files with `quantize="full_int8"` beside float32 ones, and what an Ethos-U runs of them.

    It needs the `benchmarks` extra. `--validation` scores the rows on which choices are made. The
    trained networks are kept in output/networks.
    """
    for name in tasks:
        task = INTEGER_TASKS[name](validation)
        task.model.refine(*task.train, rank, verbose=0)
        predictor = tfsvi.Predictor(task.model, samples=SAMPLES).calibrate(*task.held_out, 0.9)
        full, integer = (_integer_column(task, predictor, each) for each in (None, "full_int8"))
        print_table({name: key, "float32": full[key], "`full_int8`": integer[key]} for key in full)


def _integer_column(task, predictor, quantize):
    with tempfile.TemporaryDirectory() as folder:
        report = tfsvi.export.tflite(
            predictor,
            Path(folder, "model.tflite"),
            quantize=quantize,
            batch_size=1,
            sample_inputs=task.train[0],
            calibration_data=task.held_out,
        )
        content = report.path.read_bytes()
        calls, multiplications = _on_the_npu(report.path) if quantize else ("", "")
    x, y = task.test
    outputs = files.answers(content, x)
    column = {
        "kB": f"{report.size / 1e3:.1f}",
        "Arena, kB": f"{report.arena_bytes / 1e3:.1f}" if report.arena_bytes else "",
        "Calls of the NPU": calls,
        "Multiplications on the NPU / the CPU": multiplications,
        **task.scores(outputs, y),
        "Familiar rows flagged": f"{np.mean(outputs['novelty'] > FLAGGED):.1%}",
    }
    for kind, rows in task.strange.items():
        auroc = _auroc(outputs["novelty"], files.answers(content, rows)["novelty"])
        column[f"AUROC, {kind}"] = f"{auroc:.3f}"
    return column


def _on_the_npu(path):
    """Compiles a file with Vela, which replaces each stretch that the NPU runs by a custom op."""
    options = ["--accelerator-config", "ethos-u55-128", "--output-dir", path.parent, path]
    subprocess.run([sys.executable, "-m", "ethosu.vela", *options], check=True, capture_output=True)
    _, total = _count_work(path)
    calls, left = _count_work(path.with_stem(f"{path.stem}_vela"))
    return calls, f"{total - left:,} / {left:,}"


def _count_work(path):
    """A file's custom ops, and the multiplications of its convolutions and dense layers."""
    model, kinds = flatbuffer_utils.read_model(str(path)), schema.BuiltinOperator
    graph, custom, multiplications = model.subgraphs[0], 0, 0
    for op in graph.operators:
        code = model.operatorCodes[op.opcodeIndex]
        kind = flatbuffer_utils.get_builtin_code_from_operator_code(code)
        if kind == kinds.CUSTOM:
            custom += 1
        elif kind in (kinds.CONV_2D, kinds.FULLY_CONNECTED):
            kernel, output = graph.tensors[op.inputs[1]], graph.tensors[op.outputs[0]]
            multiplications += math.prod(output.shape) * math.prod(kernel.shape[1:])
    return custom, multiplications


PARTS = [defaults, budget, images, methods, quantisation, integers]

if __name__ == "__main__":
    harness.run_part(__doc__, PARTS)
