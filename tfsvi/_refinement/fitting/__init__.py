"""How a refinement is found from rows. Start at `refine.py` or `update.py`.

Each stored part has a module that fits it: `regression`, `classification` and `exact` for the
corrections, `novelty`, and `update` for the patches.
"""
