"""The migration of estimators that formats 1 to 3 pickled: as arrays, and not as a model."""

import inspect
import math
from typing import Any

import keras
import numpy as np

from tfsvi import likelihoods, priors
from tfsvi._refinement.refinement import Refinement
from tfsvi._saving.migrations import require_known_format
from tfsvi._tables import kinds
from tfsvi._tables.blueprint import Blueprint
from tfsvi._tables.encoding import Encoding, Scaling
from tfsvi._tables.fitting import table_network
from tfsvi._tables.precise import PrecisePredictor
from tfsvi._tables.ramps import Ramps
from tfsvi._tables.target_shift import TargetShift
from tfsvi.layers import DenseLocalReparameterization
from tfsvi.layers._activations import sharp_silu
from tfsvi.likelihoods._standardized import Standardized
from tfsvi.model import BayesianModel

_LATER_ARGUMENTS: dict[str, Any] = {
    "refine": False,
    "rank": None,
    "noise": None,
    "likelihood": None,
}


def migrated_estimator(state: dict[str, Any], kind: type) -> dict[str, Any]:
    """An estimator's attributes, from what any format pickled."""
    require_known_format(version := state.pop("format_version"))
    if version > 3:
        return state
    taken = {x for each in kind.__mro__[:-1] for x in inspect.signature(each).parameters}
    state = {key: value for key, value in _LATER_ARGUMENTS.items() if key in taken} | state
    if (saved := state.pop("_posterior", None)) is None:
        return state
    state.setdefault("_labels", [])
    state.setdefault("_is_multilabel", False)
    names, facts = list(state.get("feature_names_in_", ())), dict(state.pop("_facts", {}))
    likelihood, shift = _likelihood(saved)
    model = _model(saved, likelihood, names)
    if isinstance(likelihood, Standardized) and saved.get("floor") is not None:
        likelihood.floor = shift.floor(saved["floor"])

    memory = model.state.memory
    is_encoded = any(saved.get(key) is not None for key in ("table", "x_limits", "ramps"))
    memory.encoder_holds_rows = is_encoded and "columns" in facts
    if "classes_" in state and not state["_is_multilabel"]:
        memory.classes = list(map(str, state["classes_"]))
    inputs = names if model.network.inputs[0].ndim == 2 else []
    memory.set_names(inputs, facts.get("targets", []))
    if content := saved.get("refinement"):
        model.refiner.adopt(Refinement.from_bytes(content), state["rank"])
    return state | {"_predictor": PrecisePredictor(model), "_shift": shift}


def _likelihood(saved: dict[str, Any]) -> tuple[likelihoods.Likelihood, TargetShift]:
    shape, df = (None, len(saved["weights"][-1][2])), saved.get("df", 7.0)
    if saved.get("blueprint"):
        (likelihood := Blueprint(*saved["blueprint"]).build()).build(shape)
        likelihood.set_weights(saved["likelihood_weights"])
        return likelihood, TargetShift()
    if saved["y_mean"] is None:
        return likelihoods.Categorical(), TargetShift()
    shift = TargetShift.of(saved["y_mean"], saved["y_scale"])
    mean, scale = shift(saved["y_mean"]), saved["y_scale"] / shift.scale
    if saved.get("noise"):
        likelihood = likelihoods.Gaussian(np.multiply(saved["noise"], scale))
    elif df < math.inf:
        likelihood = likelihoods.HeteroscedasticStudentT(df)
    else:
        likelihood = likelihoods.HeteroscedasticGaussian()
    likelihood.build(shape)
    likelihood.set_units(mean, scale)
    return likelihood, shift


def _model(
    saved: dict[str, Any], likelihood: likelihoods.Likelihood, names: list[str]
) -> BayesianModel:
    configs, by_name = saved.get("table") or ([], False)
    names = names or [f"x{at}" for at in range(len(saved["x_mean"]))]
    columns = [*map(kinds.from_config, configs)] or [*map(kinds.Number, names)]
    scaling = Scaling(saved["x_mean"], 1 / saved["x_scale"], saved.get("x_limits"))

    *hidden, outputs = (len(bias) for *_, bias in saved["weights"])
    is_steered, learns_prior = saved.get("held_out") is not None, saved.get("learns_prior")
    has_scales = likelihood.has_location_and_scale and likelihood.outputs_per_target == 2
    is_scale = np.arange(outputs) >= (outputs // 2 if has_scales else outputs)
    inner: priors.Prior = priors.Normal(scale=None if learns_prior else 0.7)
    outer: priors.Prior = priors.Normal(scale=np.where(is_scale, 0.06, 0.25))
    if is_steered:
        inner, outer = priors.FanIn(2.0), priors.FanIn(np.where(is_scale, 0.2, 2.0))
    elif saved["y_mean"] is None:
        outer = priors.Normal(scale=0.7 if learns_prior else 1.0)
    dense = [DenseLocalReparameterization(x, sharp_silu, prior=inner, seed=0) for x in hidden]
    dense.append(DenseLocalReparameterization(outputs, prior=outer, seed=0))
    ramps: list[keras.Layer] = [Ramps(len(saved["ramps"][1]))] if saved.get("ramps") else []

    network = table_network(Encoding(columns, scaling), [*ramps, *dense], by_name=by_name)
    for layer in ramps:
        layer.set_weights(saved["ramps"])
    for layer, (mean, stddev, bias) in zip(dense, saved["weights"], strict=True):
        layer.set_kernel_posterior(mean, stddev)
        assert layer.bias is not None
        layer.bias.assign(bias)
    return BayesianModel(network, likelihood, alpha="auto" if is_steered else 1.0, refine=False)
