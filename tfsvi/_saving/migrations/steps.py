"""The steps from each format to the next, for each kind of thing that is saved.

A step edits plain data in place. It imports none of the classes that it is for, so that it stays
true when those change.
"""

import collections
import json
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from tfsvi._saving import records

Saved: TypeAlias = dict[str, Any]
Step: TypeAlias = Callable[[Saved], None]

STEPS: dict[str, dict[int, Step]] = collections.defaultdict(dict)  # by kind and by version


def _step(kind: str, *, to: int) -> Callable[[Step], Step]:
    return lambda step: STEPS[kind].setdefault(to, step)


# "config" is what `BayesianModel.get_config` gives, and "compile" its `get_compile_config`.


@_step("config", to=2)
def _add_vocabularies(config: Saved) -> None:
    config.setdefault("vocabularies", "[]")


@_step("config", to=4)
def _refine_only_on_request(config: Saved) -> None:
    config.setdefault("refine", False)


@_step("compile", to=4)
def _assume_a_built_optimizer(config: Saved) -> None:
    config.setdefault("is_optimizer_built", True)


# "weights" is a model's own entry in a `.keras` file, a weights file or a backup.


@_step("weights", to=2)
def _add_progress(weights: Saved) -> None:
    weights.setdefault("position", np.zeros(2, int))
    weights.setdefault("seeds", np.zeros((0, 2), int))
    weights.setdefault("alpha_offset", np.array(0))


@_step("weights", to=4)
def _gather_state(weights: Saved) -> None:
    def text(name: str) -> Any:
        return json.loads(weights.pop(name).tobytes()) if name in weights else {}

    epoch, batches = weights.pop("position").tolist()
    state = _state_of_format_3(text("columns"), text("facts"), weights.pop("refinement", None))
    state["position"] = {"class": "Position", "epoch": epoch, "batches": batches}
    if "steering" in weights:
        *values, checksum = weights.pop("steering").tolist()
        names = "log_base", "alpha", "held_out", "trained", "best_held_out", "trained_at_best"
        fields = zip((*names, "spread_at_best", "measurements"), values, strict=True)
        state["controller"] = {"class": "Controller", **dict(fields)}
        state["monitored_rows"] = int(checksum)
    if "held_out" in weights:
        state["history"] = {"class": "History", "held_out": np.sort(weights.pop("held_out"))}
    if "refinement_rank" in weights:
        state["rank"] = int(weights.pop("refinement_rank")) or None
        state["expects_refinement"] = True
    weights["state"] = records.as_array(records.write(state))


def _state_of_format_3(columns: Any, facts: Any, refinement: Any) -> Saved:
    """The fields of a `ModelState` that models and predictors both had."""
    memory = {
        "class": "Memory",
        "columns": records.tree(columns),
        "classes": facts.get("classes", []),
        "target_names": facts.get("targets", []),
        "encoder_holds_rows": "columns" in facts,
    }
    state = {"class": "ModelState", "format_version": 4, "memory": memory, "refinement": refinement}
    if refinement is not None:
        state["refined_weights"] = records.read(refinement.tobytes())["checksum"]
    return state


# "state" is a `ModelState`, in any kind of file, as the tree that `records.read` gives. It is new
# in format 4. The step for a field that format 5 adds would be:
#
#     @_step("state", to=5)
#     def _add_patience(state: Saved) -> None:
#         state["patience"] = 0


# "likelihood" is the entry of one that standardises its targets.


@_step("likelihood", to=2)
def _keep_the_units(weights: Saved) -> None:
    weights.setdefault("measured_rows", np.array(math.inf))


# "predictor" is the state of a pickled one.


@_step("predictor", to=4)
def _unpack_ensemble(predictor: Saved) -> None:
    """The `Ensemble` was pickled whole. In format 2 it had one level and one threshold."""
    old = vars(predictor.pop("ensemble"))
    predictor |= {name: old[name] for name in ("samples", "seed")}
    predictor["method"] = "auto" if old["method"] == "local" else old["method"]  # the old default
    predictor |= {"quantiles": old.get("quantiles", ()), "only": old.get("only")}
    predictor["snapshots"] = [_unpacked_snapshot(dict(vars(each))) for each in old["snapshots"]]
    predictor["calibration"] = old["calibration"]._asdict() if old.get("calibration") else None
    if old.get("level"):
        predictor["calibration"] = {"level": old["level"], "thresholds": {0: old["threshold"]}}


def _unpacked_snapshot(snapshot: Saved) -> Saved:
    refinement = snapshot.pop("refinement", None)
    content = records.as_array(refinement.to_bytes()) if refinement else None
    state = _state_of_format_3(snapshot.pop("columns"), snapshot.pop("facts", {}), content)
    return snapshot | {"state": records.as_array(records.write(state))}
