"""`max_bytes`: the most faithful TFLite file within a budget.

`search` makes the candidates, `squeezing` quantises each until it fits, and `judge` picks one. The
last candidate is a `student`, which `teaching` distils from the predictor on `made_up` rows.
"""
