"""The one-call recipe behind `tfsvi.sklearn`."""
