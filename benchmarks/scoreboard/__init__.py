"""The scoreboard: tfsvi with every default, beside its peers, on public data of ten families."""
