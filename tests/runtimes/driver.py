"""Runs in a runtime's own environment: `driver.py RUNTIME MODEL [OPTIONS] < requests.json`.

Each request is an object of inputs by name. Prints the list of their outputs.
"""

import importlib.util
import json
import platform
import runpy
import sys
from pathlib import Path

EXPORT = Path(__file__).parents[2] / "export"


def litert(path, requests, machine):
    assert platform.machine() == machine
    model = runpy.run_path(EXPORT / "litert_client.py")["Model"](path)
    return [model.predict(inputs) for inputs in requests]


def tflite_runtime(path, requests):
    import numpy as np
    from tflite_runtime.interpreter import Interpreter

    run = Interpreter(path).get_signature_runner("serving_default")
    return [run(features=np.array(inputs["features"], "float32")) for inputs in requests]


def micro(path, requests, arena, *names):
    import numpy as np
    from tflite_micro.python.tflite_micro.runtime import Interpreter

    interpreter = Interpreter.from_file(path, arena_size=int(arena))
    answers = [{name: [] for name in names} for _ in requests]
    for inputs, outputs in zip(requests, answers, strict=True):
        for row in inputs["features"]:
            interpreter.set_input(np.array([row], interpreter.get_input_details(0)["dtype"]), 0)
            interpreter.invoke()
            for index, name in enumerate(names):
                outputs[name] += interpreter.get_output(index).tolist()
    return answers


if __name__ == "__main__":
    assert not any(map(importlib.util.find_spec, ["tensorflow", "tfsvi"]))
    runtime, path, *options = sys.argv[1:]
    answers = globals()[runtime](path, json.load(sys.stdin), *options)
    print(json.dumps(answers, default=lambda array: array.tolist()))
