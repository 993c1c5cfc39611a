"""How well each score tells strange images from familiar ones, on Fashion-MNIST, on one core.

Each of five pairs of classes is left out in turn. Trained networks are kept, so a run that is
stopped goes on where it was.
"""

import argparse
import collections
import time
from pathlib import Path

import keras
import numpy as np
import scipy.stats
from fashion_data import splits
from fashion_mnist import DROPOUT, SAMPLES, baseline, exported, fit, plain_network
from sklearn.covariance import EmpiricalCovariance
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize
from strange_images import strange_images
from tflite_latency import microseconds

import tfsvi

PAIRS = [(0, 5), (1, 6), (2, 9), (3, 8), (4, 7)]
EPOCHS, MORE_EPOCHS, MEMBERS, NEIGHBOURS = 6, 2, 5, 10
MOST_IMAGES = 2000  # of each strange kind
RANKS = [16, 64, None]


def kept(file, train):
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        train().save(file)
    return keras.saving.load_model(file)


def networks(pair, x, y, folder, count):
    """The plain networks, and the first of them with a Bayesian last layer."""

    def plain(seed):
        keras.utils.set_random_seed(seed)
        return fit(plain_network(), x, y, 0.003, EPOCHS, loss="sparse_categorical_crossentropy")

    def converted():
        network = tfsvi.bayesianize(members[0], verbose=False)
        model = tfsvi.BayesianModel(network, tfsvi.likelihoods.Categorical(), refine=False)
        return fit(model, x, y, 0.001, MORE_EPOCHS)

    folder /= f"without_{pair[0]}_{pair[1]}"
    members = [kept(folder / f"{s}.keras", lambda s=s: plain(s)) for s in range(count)]
    return members, kept(folder / "converted.keras", converted)


def outputs_of(network, x):
    return np.concatenate([network(part) for part in np.array_split(x, len(x) // 500 + 1)])


def peers(members, x, y):
    """Functions from images to scores. Distances are in the last hidden layer, as is usual."""
    *trunk, _, head = members[0].layers
    trunk = keras.Sequential(trunk)
    hidden = outputs_of(trunk, x)
    means = np.stack([hidden[y == label].mean(axis=0) for label in np.unique(y)])
    covariance = EmpiricalCovariance(assume_centered=True).fit(hidden - means[y])
    neighbours = NearestNeighbors(n_neighbors=NEIGHBOURS).fit(normalize(hidden))
    masks = (np.random.default_rng(0).random((SAMPLES, 1, 64)) > DROPOUT) / (1 - DROPOUT)

    def information(draws):
        entropy = scipy.stats.entropy
        return entropy(np.mean(draws, axis=0), axis=-1) - entropy(draws, axis=-1).mean(axis=0)

    def mahalanobis(images):
        features = outputs_of(trunk, images)
        return np.min([covariance.mahalanobis(features - mean) for mean in means], axis=0)

    return {
        "Maximum softmax": lambda z: -outputs_of(members[0], z).max(axis=1),
        "MC dropout": lambda z: information(head(outputs_of(trunk, z) * masks).numpy()),
        "Ensemble of five": lambda z: information([outputs_of(each, z) for each in members]),
        "Mahalanobis": mahalanobis,
        "Nearest neighbours": lambda z: neighbours.kneighbors(normalize(outputs_of(trunk, z)))[0][
            :, -1
        ],
    }


def detection(score, known, strange):
    familiar = score(known)
    found = [tfsvi.metrics.detection(lambda s: s, familiar, score(x)) for x in strange.values()]
    return [[each[name] for each in found] for name in ("auroc", "false_alarms")]


def measure(pair, options, tables):
    (x, y, _), validation, test = splits(pair)
    known, labels, unseen = validation if options.validation else test
    strange = strange_images(known[:MOST_IMAGES], unseen)
    members, model = networks(pair, x, y, options.results, 1 if options.alone else MEMBERS)
    predictors = {"Unrefined": tfsvi.Predictor(model, samples=SAMPLES)}
    seconds = {"Unrefined": 0}
    for rank in RANKS:
        name, start = f"`rank={rank}`", time.process_time()
        model.refine(x, y, rank, verbose=0)
        seconds[name] = time.process_time() - start
        predictors[name] = tfsvi.Predictor(model, samples=SAMPLES)
    files = {name: exported(each, x[:16]) for name, each in predictors.items()}
    files["Plain"] = baseline(members[0], x[:1], dropout=False)[1]
    times = microseconds(files, known[:1])

    others = {} if options.alone else peers(members, x, y)
    found = {name: detection(score, known, strange) for name, score in others.items()}
    for name, predictor in predictors.items():
        output = "mutual_information" if name == "Unrefined" else "novelty"
        found[name] = detection(lambda z: predictor.predict(z)[output], known, strange)  # noqa: B023
        scores = tfsvi.metrics.evaluate(predictor, known, labels)
        flagged = np.mean(predictor.predict(known).get("novelty", 0) > 0.95)
        tables["Costs"][name].append(
            {
                "Accuracy, %": 100 * scores["accuracy"],
                "Log-likelihood": scores["log_likelihood"],
                "Flagged, %": 100 * flagged,
                "kB": len(files[name]) / 1e3,
                "Against the plain time": times[name] / times["Plain"],
                "Seconds": seconds[name],
            }
        )
    for name, rows in found.items():
        for title, row in zip(["AUROC", "False alarms at 95% recall"], rows, strict=True):
            tables[title][name].append(dict(zip(strange, row, strict=True)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default="output/novelty", help="for the networks")
    parser.add_argument("--validation", action="store_true", help="on which choices are made")
    parser.add_argument(
        "--alone", action="store_true", help="without the peers, which take longest"
    )
    options, tables = (
        parser.parse_args(),
        collections.defaultdict(lambda: collections.defaultdict(list)),
    )
    for pair in PAIRS:
        measure(pair, options, tables)
    for title, rows in tables.items():
        columns = list(rows["Unrefined"][0])
        print(f"\n| {title} | {' | '.join(columns)} |\n{'|---' * (1 + len(columns))}|")
        for name, pairs in rows.items():
            means = [np.mean([each[column] for each in pairs]) for column in columns]
            print(f"| {name} | {' | '.join(f'{each:.3f}' for each in means)} |")


if __name__ == "__main__":
    main()
