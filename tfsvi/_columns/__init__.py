"""A table's raw columns, and the features that a network gets from them."""
