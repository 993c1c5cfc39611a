"""Whether a fit has learned what its rows have to teach."""
