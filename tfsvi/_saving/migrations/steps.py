"""The steps from each format to the next, for each kind of thing that is saved.

A step edits plain data in place. It imports none of the classes that it is for, so that it stays
true when those change.
"""

import json
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from tfsvi._saving import records

Saved: TypeAlias = dict[str, Any]
Step: TypeAlias = Callable[[Saved], None]


def _defaults(**values: Any) -> Step:
    """A step that fills in those that are missing."""
    return lambda saved: saved.update(values | saved)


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


# For each kind, by the version that a step leads to.
STEPS: dict[str, dict[int, Step]] = {
    # What `BayesianModel.get_config` gives, and its `get_compile_config`.
    "config": {2: _defaults(vocabularies="[]"), 4: _defaults(refine=False)},
    "compile": {4: _defaults(is_optimizer_built=True)},
    # A model's own entry in a `.keras` file, a weights file or a backup.
    "weights": {
        2: _defaults(
            position=np.zeros(2, int), seeds=np.zeros((0, 2), int), alpha_offset=np.array(0)
        ),
        4: _gather_state,
    },
    # A `ModelState`, in any kind of file, as the tree that `records.read` gives. It is new in
    # format 4. A field that format 5 adds would need `5: _defaults(patience=0)`.
    "state": {},
    "likelihood": {2: _defaults(measured_rows=np.array(math.inf))},  # one that standardises
    "predictor": {4: _unpack_ensemble},  # the state of a pickled one
}
