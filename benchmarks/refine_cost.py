"""What `refine` costs on the UCI sets, and what each `rank` buys. DATA_DIR is as for `uci.py`."""

import argparse
import timeit
from pathlib import Path

import numpy as np
from gaps import held_out, scores_of
from tflite_latency import exported, microseconds
from uci import FOLDERS, table

import tfsvi
from tfsvi.sklearn import BayesianRegressor

RANKS = [16, 64, 256, 1024, 4096]


def times(data):
    print("| Set | Rows | Training, s | `refine`, s | Ratio | Flagged |\n" + "|---" * 6 + "|")
    for name in FOLDERS:
        x, y = table(data, name)
        train, test = np.split(np.random.default_rng(0).permutation(len(x)), [len(x) * 2 // 3])
        rows, estimator = (x[train], y[train]), BayesianRegressor(random_state=0, refine=False)
        # The second of each, once it has compiled.
        fit = timeit.repeat(lambda: estimator.fit(*rows), number=1, repeat=2)[1]  # noqa: B023
        model = estimator.model_
        refine = timeit.repeat(lambda: model.refine(*rows, verbose=0), number=1, repeat=2)[1]  # noqa: B023
        flagged = np.mean(model.predict(x[test], verbose=0)["novelty"] > 0.95)
        cells = f"{len(train):,} | {fit:.1f} | {refine:.1f} | {refine / fit:.2f} | {flagged:.1%}"
        print(f"| {name} | {cells} |", flush=True)


def ranks(x, y):
    """On the gap split of each input, and on as many random ones."""
    random, found, files = np.random.default_rng(0), {}, {}
    for column in range(x.shape[1]):
        for kind, along in {"random": random.random(len(x)), "gap": x[:, column]}.items():
            train, test = held_out("gap", along)
            model = (
                BayesianRegressor(random_state=column, refine=False).fit(x[train], y[train]).model_
            )
            for rank in ["Unrefined", *RANKS]:
                if rank in RANKS:
                    model.refine(x[train], y[train], rank, verbose=0)
                scores = scores_of(tfsvi.Predictor(model).distribution(x[test]), y[test])
                found.setdefault(rank, {}).setdefault(kind, []).append([*scores.values()])
                files[rank] = files.get(rank) or exported(model, x, "local")
    print("\n| `rank` | Random | Gap | kB | µs |\n" + "|---" * 5 + "|")
    for rank, time in microseconds(files, np.float32(x[:1])).items():
        cells = [
            "{:.2f} / {:.0f}".format(*np.mean(each, 0) * [1, 100]) for each in found[rank].values()
        ]
        print(f"| {rank} | {' | '.join(cells)} | {len(files[rank]) / 1e3:,.0f} | {time:.0f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", metavar="DATA_DIR", type=Path)
    data = parser.parse_args().data
    times(data)
    ranks(*table(data, "concrete"))
