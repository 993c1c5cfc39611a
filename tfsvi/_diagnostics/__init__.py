"""How good a model is, and what is wrong with it. `findings.py` lists what can be."""
