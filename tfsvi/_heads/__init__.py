"""A head is one output of a network with its likelihood: its targets, summaries and scores."""

import tensorflow as tf
from tensorflow_probability import distributions as tfd

from tfsvi._heads.base import Head
from tfsvi._heads.censored import CensoredHead
from tfsvi._heads.classification import BernoulliHead, CategoricalHead
from tfsvi._heads.point_masses import HurdleHead, PointMassHead
from tfsvi._heads.regression import RegressionHead
from tfsvi._utils.arguments import Shape
from tfsvi.likelihoods import Censored, Hurdle, Likelihood
from tfsvi.likelihoods._point_mass import PointMass

__all__ = ["BernoulliHead", "CategoricalHead", "CensoredHead", "Head", "RegressionHead", "attach"]


def attach(name: str, likelihood: Likelihood, output_shape: Shape, output_op: str) -> Head:
    """Builds the likelihood for an output, and checks that they suit each other."""
    width, kind = output_shape[-1] or 0, type(likelihood).__name__
    if width % (each := likelihood.outputs_per_target):
        raise ValueError(
            f"{kind} needs {each} outputs for each target, but `network` has {width}. Give its "
            f"last layer {'two' if each == 2 else each} units for each target."
        )
    if not likelihood.built:
        likelihood.build(output_shape)
    elif (built_for := likelihood.get_build_config()["input_shape"][-1]) != width:
        raise ValueError(
            f"`likelihood` belongs to a network with {built_for} outputs, but this one has "
            f"{width}. Give each model a likelihood of its own."
        )
    example = likelihood.distribution(tf.ones((2, 3, width)))
    family = kind if isinstance(example, PointMass) else type(example).__name__
    head = _head_class(likelihood, example)(name, likelihood, output_shape, family)
    head.require_suitable(example, output_op)
    return head


def _head_class(likelihood: Likelihood, distribution: tfd.Distribution) -> type[Head]:
    if isinstance(likelihood, Censored):
        return CensoredHead
    if isinstance(distribution, PointMass):
        return HurdleHead if isinstance(likelihood, Hurdle) else PointMassHead
    if isinstance(distribution, tfd.Categorical):
        return CategoricalHead
    if isinstance(distribution, tfd.Bernoulli):
        return BernoulliHead
    return RegressionHead
