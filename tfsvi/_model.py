"""Where pickles of format 1 look for the model's class."""

from tfsvi.model import BayesianModel as BayesianModel
