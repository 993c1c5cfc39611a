"""Runs an online file on its own `next_state`: `closed_loop.py RUNTIME MODEL [OPTIONS] < steps`.

A step is an object of inputs by name. Prints the list of their outputs, and the last state. It
imports only the runtime, so that it can run in that one's environment.
"""

import json
import sys

import numpy as np


def litert(path, *_):
    from ai_edge_litert.interpreter import Interpreter

    run = Interpreter(str(path)).get_signature_runner()
    return (lambda inputs: run(**inputs)), run.get_input_details()["state"]["shape"][1]


def micro(path, arena, inputs, outputs):
    """`inputs` and `outputs` are the names in the file's order, with commas between."""
    from tflite_micro.python.tflite_micro.runtime import Interpreter

    interpreter, inputs = Interpreter.from_file(path, arena_size=int(arena)), inputs.split(",")

    def run(values):
        for at, name in enumerate(inputs):
            interpreter.set_input(values[name], at)
        interpreter.invoke()
        return {x: np.array(interpreter.get_output(at)) for at, x in enumerate(outputs.split(","))}

    return run, interpreter.get_input_details(inputs.index("state"))["shape"][1]


def session_loader(path, *_):
    from session_loader import Served

    served = Served(path)
    return served.run, served.signature.inputs["state"].tensor_shape.dim[1].size


def closed_loop(run, size, steps):
    state, answers = np.zeros([len(steps[0]["target"]), size], "float32"), []
    for step in steps:
        answers.append(run({name: np.float32(x) for name, x in step.items()} | {"state": state}))
        state = answers[-1].pop("next_state")
    return answers, state


if __name__ == "__main__":
    runtime, *arguments = sys.argv[1:]
    found = closed_loop(*globals()[runtime](*arguments), json.load(sys.stdin))
    print(json.dumps(found, default=np.ndarray.tolist))
