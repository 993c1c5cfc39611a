"""Measures `OnlinePredictor`, beyond what `benchmarks.scoreboard.online` does."""

import tempfile
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

import tfsvi
from benchmarks.common import files, harness
from benchmarks.common.harness import print_table
from benchmarks.scoreboard import contenders, sets

TABLES = "AER/CPS1988", "modeldata/deliveries", "modeldata/credit_data", "modeldata/hpc_data"
REFERENCE_ROWS = 500


def _fitted(name):
    """The task, its predictor, and the online one. The test rows after the first are fresh."""
    task = sets.load(name)
    predictor = tfsvi.Predictor(contenders.fitted_network(task))
    reference = task.x_test[:REFERENCE_ROWS], task.y_test[:REFERENCE_ROWS]
    return task, predictor, tfsvi.OnlinePredictor(predictor, *reference)


def _exported(predictor):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.tflite")
        return tfsvi.export.tflite(predictor, path, batch_size=1).path.read_bytes()


def drift(tables=TABLES, streams=300, steps=500):
    """False alarms on streams of a table's fresh rows, and the delay after a shift."""

    def row(name):
        (task, predictor, online), random = _fitted(name), np.random.default_rng(0)
        x, y = task.x_test[REFERENCE_ROWS:], task.y_test[REFERENCE_ROWS:]

        def alarms(x, y, steps, state=None):
            found = []
            for rows in random.integers(len(x), size=(steps, streams)):
                outputs = online.predict(x[rows], state, None if y is None else y[rows])
                state = outputs["next_state"]
                found.append(outputs["drift"] > 0.5)
            return np.array(found), state

        def delay(x, y):
            found = np.r_[alarms(x, y, 100, state)[0], np.ones((1, streams), bool)].argmax(axis=0)
            return f"{np.median(found):.0f} ({np.mean(found <= 50):.0%})"

        quiet, state = alarms(x, y, steps)
        column = max(range(x.shape[1]), key=lambda at: len(np.unique(x[:, at])))
        shifted = x + x[:, column].std() * (np.arange(x.shape[1]) == column)
        cells = {"Table": name.split("/")[1], "False alarms in 10,000": f"{1e4 * quiet.mean():.2f}"}
        cells["One input, without labels"] = delay(shifted, None)
        if task.classes:
            return cells | {"The target": ""}
        return cells | {"The target": delay(x, y + np.sqrt(predictor.predict(x)["variance"]))}

    print_table(map(row, tables))


def step(tables=TABLES):
    """A step that predicts and learns in LiteRT, beside the predictor's own file."""

    def row(name):
        task, predictor, online = _fitted(name)
        contents = {"frozen": _exported(predictor), "online": _exported(online)}
        state = online.replay(task.x_test[:50], task.y_test[:50])["next_state"]
        given = {"state": state, "target": np.float32(task.y_test[:1]).reshape(1, 1)}
        times = files.microseconds(contents, task.x_test[:1], **given)
        return {
            "Table": name.split("/")[1],
            "µs": f"{times['frozen']:.1f} to {times['online']:.1f}",
            "Ratio": f"{times['online'] / times['frozen']:.2f}x",
            "File, kB": " to ".join(f"{len(each) / 1000:.0f}" for each in contents.values()),
            "State, bytes": f"{state.nbytes:,}",
        }

    print_table(map(row, tables))


def endurance(steps=1_000_000):
    """A file in LiteRT whose targets drift, and of which one in 1,000 is absurd."""
    (task, predictor, online), random = _fitted(TABLES[1]), np.random.default_rng(0)
    run = Interpreter(model_content=_exported(online)).get_signature_runner()
    order = random.integers(REFERENCE_ROWS, len(task.y_test), steps)
    y = task.y_test[order] + np.sin(np.arange(steps) / 2000, dtype="float32")[:, None]
    told = np.where(random.random(y.shape) < 1e-3, np.float32(1e30), y)
    state, found = np.zeros((1, online.state_size), "float32"), np.empty((steps, 3))
    for at, row in enumerate(order):
        outputs = run(features=task.x_test[row, None], state=state, target=told[at, None])
        state = outputs["next_state"]
        found[at] = [outputs[name].item() for name in ("mean", "lower", "upper")]
    unmoved = np.std((predictor.predict(task.x_test)["mean"] - task.y_test)[order])
    print_table(
        {
            "Steps": label,
            "Coverage": f"{np.mean((lower <= own) & (own <= upper)):.1%}",
            "RMSE, over that without drift": f"{np.sqrt(np.mean((mean - own) ** 2)) / unmoved:.3f}",
        }
        for label, part in {"The first tenth": 0, "The last tenth": 9}.items()
        for (mean, lower, upper, own) in [np.array_split(np.c_[found, y], 10)[part].T]
    )


if __name__ == "__main__":
    harness.run_part(__doc__, [drift, step, endurance])
