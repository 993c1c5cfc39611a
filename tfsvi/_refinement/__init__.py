"""What `refine` adds to a trained network, and how that predicts. `docs/method.md` has why.

What is stored: a `Refinement` holds a `Correction` for each head, any `Patch` that `update` has
left, and one `Novelty`, which measures a row in each of the `VIEWS`.

How it predicts: `MeanPass` reads a batch with every kernel at its mean, `RefinedBatch` applies the
refinement to that, and `Refined` moves and scales a prediction method's draws to match.

How it is found: `fitting/`.
"""
