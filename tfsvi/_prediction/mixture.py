"""The models behind a predictor, and whether they can be mixed."""

from typing import Any

from tfsvi._network.inspector import Inspector


def inspect_members(model: Any) -> list[Inspector]:
    models = model if isinstance(model, list | tuple) and model else [model]
    for each in models:
        if not (hasattr(each, "network") and hasattr(each, "likelihood")):
            remedy = "Wrap the network in `tfsvi.BayesianModel`, or pass an estimator's `model_`."
            raise TypeError(
                f"`model` must have a `network` and a `likelihood`, or be a list of such. "
                f"Received: {type(each)}. {remedy}"
            )
    return [Inspector(each.network, each.likelihood) for each in models]


def require_alike(members: list[Inspector]) -> None:
    first, *others = map(_description, members)
    for index, other in enumerate(others, start=1):
        for aspect, value in other.items():
            if value and value != first[aspect]:
                raise ValueError(
                    f"`model[{index}]` has the {aspect} {value}, but `model[0]` has "
                    f"{first[aspect]}. Mix models with the same inputs, targets and kind of noise."
                )


def _description(member: Inspector) -> dict[str, Any]:
    signature, likelihood = member.signature, member.likelihood
    assert signature is not None  # a snapshot has been taken
    shape = member.survey(signature).output_shape
    return {
        "inputs": signature.get_config()["inputs"],
        "columns": member.columns,
        "likelihood": likelihood._kind(),
        "output shape": (*shape[:-1], (shape[-1] or 0) // likelihood._outputs_per_target),
    }
