"""A last layer that learns from each outcome. `docs/method.md` has the equations."""

# `ensemble` gives a row's readings: the predictor's outputs, and two of the network's layers.
# `learner` takes those, a state and a target to the online outputs and the next state, by
#   features   the hidden layer as a few principal components
#   filters    Kalman filters on them
#   outcomes/  what a filter's shift means for a regression or a classifier
#   drift      control charts of the inputs and the errors
# `fitting` chooses a learner's constants on rows, which `replay` takes through it in order.
