"""Conversion of other networks to tfsvi's layers."""
