"""The way from the arguments of `fit` to blocks of checked batches."""
