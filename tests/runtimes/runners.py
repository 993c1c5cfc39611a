"""A function for each runtime, which answers a list of requests from a TFLite file.

Each takes `exported`, which gives the report of a file for the batch size that the runtime wants.
"""

import json
import platform
from pathlib import Path

import numpy as np
from environments import arm_python_with, in_browser, python_3_11, python_with, run

DRIVER = Path(__file__).with_name("driver.py")
LITERT = "ai-edge-litert>=2.4,<3"


def ask(command, requests):
    return json.loads(run(command, json.dumps(requests)))


def litert(exported, requests):
    python = python_with("litert", LITERT)
    return ask([*python, DRIVER, "litert", exported(None).path, platform.machine()], requests)


def litert_on_arm(exported, requests):
    python = arm_python_with("arm", LITERT)
    return ask([*python, DRIVER, "litert", exported(None).path, "aarch64"], requests)


def tflite_runtime(exported, requests):
    requirements = "tflite-runtime==2.14.0", "numpy<2"
    python = python_with("tflite-runtime", *requirements, python=python_3_11())
    return ask([*python, DRIVER, "tflite_runtime", exported(None).path], requests)


def micro(exported, requests):
    python, report = python_with("micro", "tflite-micro"), exported(1)
    outputs = [each["name"] for each in report.description["outputs"]]
    return ask([*python, DRIVER, "micro", report.path, str(report.arena_bytes), *outputs], requests)


def litert_js(exported, requests):
    """All the answers, for each of three batch sizes in turn."""
    files = [exported(batch_size).path for batch_size in (None, 1, 5)]
    results = in_browser(files[0].parent, *(["predict", path, requests] for path in files))
    answers = [outputs for result in results for outputs in result]
    for outputs in answers:  # its rows are always lists
        for scalar in outputs.keys() & {"entropy", "mutual_information", "novelty"}:
            outputs[scalar] = np.squeeze(outputs[scalar], axis=1)
    return answers


def assert_only_these_rows_are_nan(outputs, rows):
    for name, values in outputs.items():
        is_nan = np.isnan(np.array(values, float)).reshape(len(values), -1)
        assert is_nan[rows].all(), name
        assert not np.delete(is_nan, rows, axis=0).any(), name
