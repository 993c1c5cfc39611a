"""Runs the contenders whose results are not cached, and prints the scoreboard.

From the repository's root: `python -m benchmarks.scoreboard --half tuning`.
To compare another tree, add `--checkout FOLDER --again --results output/other output/scoreboard`.
"""

import argparse
import json
import sys
import traceback
from pathlib import Path

from benchmarks.common.harness import print_table, write_json
from benchmarks.scoreboard import sets, tables

OURS = ["network", "estimator"]
PEERS = ["catboost", "gaussian_process", "ensemble"]


def parsed_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scoreboard", description=__doc__)
    add = parser.add_argument
    add("--half", nargs="+", choices=list(sets.HALVES), default=list(sets.HALVES))
    add("--families", nargs="+", choices=sets.FAMILIES, default=sets.FAMILIES)
    add("--sets", nargs="+", choices=list(sets.SETS), default=list(sets.SETS), metavar="NAME")
    add(
        "--contenders",
        nargs="*",
        choices=OURS + PEERS,
        default=OURS + PEERS,
        help="those to run; with none, it only prints",
    )
    add("--again", action="store_true", help="ignore the cached results of network and estimator")
    add(
        "--results",
        nargs="+",
        type=Path,
        default=[Path("output/scoreboard")],
        metavar="FOLDER",
        help="the first is written; the others are read for what it lacks",
    )
    add("--checkout", type=Path, help="the folder to import tfsvi from")
    add(
        "--sizes",
        choices=["none", "family", "all"],
        default="family",
        help="the sets whose models are exported; by default each family's first in each half",
    )
    add("--by-set", action="store_true", help="print a row for each set")
    arguments = parser.parse_args()
    if arguments.checkout and not (arguments.checkout / "tfsvi").is_dir():
        parser.error(f"--checkout: {arguments.checkout} has no folder named tfsvi")
    return arguments


def path_of(folder, contender, name):
    return folder / contender / f"{name.replace('/', '-')}.json"


def read(folders, contender):
    paths = [(name, path_of(each, contender, name)) for each in folders[::-1] for name in sets.SETS]
    return {name: json.loads(path.read_text()) for name, path in paths if path.exists()}


def is_first_of_family(name):
    half = next(half for half in sets.HALVES.values() if name in half)
    return name == next(other for other in half if half[other].family == half[name].family)


def run(name, arguments):
    """Runs what is missing on one set, and returns what failed."""
    missing = [
        contender
        for contender in arguments.contenders
        if (arguments.again and contender in OURS)
        or not any(path_of(folder, contender, name).exists() for folder in arguments.results)
    ]
    if not missing:
        return []
    # These wait until `--checkout` is on the path.
    import keras

    from benchmarks.scoreboard import contenders

    task, failures = sets.load(name), []
    exports = {"none": False, "family": is_first_of_family(name), "all": True}[arguments.sizes]
    for contender in (each for each in missing if contenders.applies(each, task)):
        keras.backend.clear_session()
        path_of(arguments.results[0], contender, name).unlink(missing_ok=True)
        try:
            for label, scores in contenders.RUNS[contender](task, exports):
                write_json(path_of(arguments.results[0], label, name), scores)
                shown = ", ".join(f"{key} {value:.4g}" for key, value in scores.items())
                print(f"{name}, {label}: {shown}", file=sys.stderr, flush=True)
        except Exception:  # one failure should not cost the rest of a long run
            traceback.print_exc()
            failures.append(f"{contender} on {name}")
    return failures


def main():
    arguments = parsed_arguments()
    if arguments.checkout:
        sys.path.insert(0, str(arguments.checkout.resolve()))
    halves = {
        half: [
            name
            for name, source in sets.HALVES[half].items()
            if source.family in arguments.families and name in arguments.sets
        ]
        for half in arguments.half
    }
    failures = [each for names in halves.values() for n in names for each in run(n, arguments)]
    results = {contender: read(arguments.results, contender) for contender in tables.RIVALS}
    table_of = tables.by_set if arguments.by_set else tables.by_family
    print(tables.LEGEND)
    for half, names in halves.items():
        for contender in results:
            if table := table_of(results, contender, names):
                print(f"\n## The {half} half: {contender}")
                print_table(table)
    if failures:
        raise SystemExit(f"Failed: {'; '.join(failures)}.")


if __name__ == "__main__":
    main()
