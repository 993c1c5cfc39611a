"""The error of quantised files, on rows that neither training nor the export has seen.

Usage: python benchmarks/quantization.py [DATA_DIR]

DATA_DIR adds regression tables, each as NAME/data/{data,index_features,index_target}.txt.
"""

import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from posteriors import BUNDLED, score, split, trained, uci_tables

import tfsvi

SAMPLES, TEST_ROWS = 32, 1000


def error(content, predictor, x):
    """The 95th percentile of the relative error of the epistemic standard deviation."""
    actual = Interpreter(model_content=content).get_signature_runner()(inputs=x)
    expected = predictor.predict(x)
    if "mutual_information" in expected:
        name, floor = "mutual_information", 1e-4
    else:
        name, floor = "epistemic_variance", 1e-10 * expected["variance"]
    ratio = (actual[name] + floor) / (expected[name] + floor)
    return np.percentile(np.abs(np.sqrt(ratio) - 1), 95)


def exported(predictor, quantize, rows):
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        path = Path(folder, "model.tflite")
        report = tfsvi.export.tflite(predictor, path, quantize=quantize, sample_inputs=rows)
        return path.read_bytes(), report


def stock_int8(predictor):
    """What the converter's own weight quantisation makes of the same graph."""
    with tempfile.TemporaryDirectory() as folder:
        tfsvi.export.saved_model(predictor, folder)
        converter = tf.lite.TFLiteConverter.from_saved_model(folder)
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        return converter.convert()


def measure(name, table, hidden):
    (x, y), (x_test, y_test) = split(*table)
    x_test, y_test = x_test[:TEST_ROWS], y_test[:TEST_ROWS]
    far = x.mean(axis=0) + 3 * (x_test - x.mean(axis=0))
    model = trained(x, y, hidden)
    for method in ("local", "moments"):
        predictor = tfsvi.Predictor(model, samples=SAMPLES, method=method)
        (full, report), (half, _), (int8, _) = (
            exported(predictor, quantize, x) for quantize in (None, "float16", "int8")
        )
        cells = [
            name,
            "-".join(map(str, hidden)),
            score(predictor.predict(x_test), y_test),
            method,
            f"{error(half, predictor, x_test):.2%}",
            f"{error(int8, predictor, x_test):.1%}",
            f"{error(int8, predictor, far):.1%}",
            f"{error(exported(predictor, 'int8', None)[0], predictor, x_test):.1%}",
            f"{error(stock_int8(predictor), predictor, x_test):.1%}",
            f"{report.monte_carlo_errors['epistemic_stddev']:.0%}",
            " / ".join(f"{len(each) / 1000:,.0f}" for each in (full, half, int8)),
        ]
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    print(
        "| Table | Hidden | Fit | Method | float16 | int8 | int8, far rows | int8, no rows "
        "| Stock int8 | Sampling | kB |\n" + "|---" * 11 + "|"
    )
    for name, load in BUNDLED.items():
        measure(name, load(return_X_y=True), (50,) if name == "diabetes" else (128, 128))
    for folder in sys.argv[1:2]:
        tables = uci_tables(folder) or sys.exit(f"{folder} has no NAME/data/data.txt.")
        for name, table in tables.items():
            measure(name, table, (50,) if len(table[0]) < 700 else (128, 128))
