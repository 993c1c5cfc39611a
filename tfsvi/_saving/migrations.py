"""Every step from an old format to today's. No other code knows what an old file lacks.

Whatever tfsvi saves is a dict with a `format_version`, and is passed through `upgraded` when it is
read. To change what is saved, raise `FORMAT_VERSION` if that version has been released, and add a
step here that gives older files the new shape. Steps work on plain data, and import none of the
classes that they are for, so they stay true when those change.
"""

import collections
import importlib
import json
import math
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from tfsvi._saving import records

FORMAT_VERSION = 4

Saved: TypeAlias = dict[str, Any]
Step: TypeAlias = Callable[[Saved], None]

_STEPS: dict[str, dict[int, Step]] = collections.defaultdict(dict)

# Where pickles look for a class, and the module that has it now.
_MOVED_CLASSES = {
    "tfsvi._model.BayesianModel": "tfsvi.model",
}


def versioned(saved: Mapping[str, Any]) -> Saved:
    return {"format_version": FORMAT_VERSION, **saved}


def upgraded(kind: str, saved: Mapping[str, Any]) -> Saved:
    """A copy of `saved` in today's format, without its version.

    Before format 4 only configs had a version. Anything else counts as format 1, and so meets steps
    that it may not need. Those only fill in what is missing.
    """
    saved = dict(saved)
    version = int(saved.pop("format_version", 1))
    require_known_format(version)
    for target, step in sorted(_STEPS[kind].items()):
        if version < target:
            step(saved)
    return saved


def require_known_format(version: int) -> None:
    if version > FORMAT_VERSION:
        raise ValueError(
            f"The model was saved in format version {version}, and this tfsvi reads versions "
            f"up to {FORMAT_VERSION}. Upgrade tfsvi."
        )


def old_refinement(content: bytes) -> Any:
    """The refinement in these bytes if it is of format 3, which today's cannot express, or None."""
    if "terms" not in records.read(content):
        return None
    return importlib.import_module("tfsvi._saving.format_3.loading").from_bytes(content)


def add_old_class_names() -> None:
    """Lets `pickle` find each moved class under its old name."""
    for old_name, home in _MOVED_CLASSES.items():
        old_home, name = old_name.rsplit(".", 1)
        module = sys.modules.setdefault(old_home, types.ModuleType(old_home))
        setattr(module, name, getattr(importlib.import_module(home), name))


def _step(kind: str, *, to: int) -> Callable[[Step], Step]:
    return lambda step: _STEPS[kind].setdefault(to, step)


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
        *values, judges = weights.pop("steering").tolist()
        names = "log_base", "alpha", "held_out", "trained", "best_held_out", "trained_at_best"
        fields = zip((*names, "spread_at_best", "measurements"), values, strict=True)
        state["controller"] = {"class": "Controller", **dict(fields)}
        state["judges"] = int(judges)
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
    state = {"class": "ModelState", "memory": memory, "refinement": refinement}
    if refinement is not None:
        state["refined_weights"] = records.read(refinement.tobytes())["checksum"]
    return state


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
