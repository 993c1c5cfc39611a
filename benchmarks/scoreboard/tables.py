"""The rows of the tables, from `results[contender][set]`, which is a dict of scores."""

import numpy as np

from benchmarks.scoreboard.sets import FAMILIES, SETS

# Each contender with a table, and the others over whose loss it is given.
RIVALS = {
    "network": ["unrefined"],
    "unrefined": [],
    "estimator": [],
    "catboost": [],
    "gaussian_process": [],
    "ensemble": [],
}
LEGEND = """\
The loss is the pinball loss or the log loss. A ratio is a geometric mean over the sets, and below 1
is better. The peer is CatBoost on tables and windows, and otherwise the ensemble. A lead is in mean
log-likelihood, over the sets that both have. The worst set is that with the highest ratio to the
peer. Files are float32 with `batch_size=1`, and seconds are the mean CPU time of a fit."""


def by_family(results, contender, names):
    """One row for each family, with a blank wherever results are missing."""
    rows = []
    for family in FAMILIES:
        wanted = [name for name in names if SETS[name].family == family]
        own = {name: results[contender][name] for name in wanted if name in results[contender]}
        if own:
            heading = {"Family": family, "Sets": f"{len(own)} of {len(wanted)}"}
            rows.append(heading | _cells(results, contender, own))
    return _without_empty_columns(rows)


def by_set(results, contender, names):
    own = results[contender]
    rows = [
        {"Set": name, "Family": SETS[name].family} | _cells(results, contender, {name: own[name]})
        for name in names
        if name in own
    ]
    return _without_empty_columns([row | {"Worst set": ""} for row in rows])


def _cells(results, contender, own):
    def ratios(others):
        return {name: own[name]["loss"] / others[name]["loss"] for name in own if name in others}

    def leads(others):
        pairs = [(own[name], others[name]) for name in own if name in others]
        key = "log_likelihood"
        return [ours[key] - theirs[key] for ours, theirs in pairs if key in ours]

    def scores(key):
        return [each[key] for each in own.values() if key in each]

    without_tables = {
        name: each
        for name, each in results["ensemble"].items()
        if SETS[name].family in ("images", "text", "embeddings")
    }
    over_peer = ratios(results["catboost"] | without_tables)
    worst = max(over_peer, key=over_peer.get, default=None)
    return {
        "Loss over peer": _geometric_mean(over_peer),
        **{f"Over {rival}": _geometric_mean(ratios(results[rival])) for rival in RIVALS[contender]},
        "Log-likelihood": _mean(scores("log_likelihood"), ".3f"),
        "Lead on ensemble": _mean(leads(results["ensemble"]), "+.3f"),
        "Lead on GP": _mean(leads(results["gaussian_process"]), "+.3f"),
        "Coverage": _mean(scores("coverage"), ".1%"),
        "Calibration error": _mean(scores("calibration_error"), ".3f"),
        "Worst set": f"{worst.split('/')[1]}, {over_peer[worst]:.2f}" if worst else "",
        "File, kB": _mean([size / 1000 for size in scores("bytes")], ",.0f"),
        "Seconds": _mean(scores("seconds"), ".1f"),
    }


def _mean(values, style):
    return format(np.mean(values), style) if values else ""


def _geometric_mean(ratios):
    return f"{np.exp(np.mean(np.log(list(ratios.values())))):.3f}" if ratios else ""


def _without_empty_columns(rows):
    filled = {column for row in rows for column, cell in row.items() if cell}
    return [{column: cell for column, cell in row.items() if column in filled} for row in rows]
