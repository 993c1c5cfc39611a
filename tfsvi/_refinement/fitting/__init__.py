"""How `refine` and `update` find a refinement from rows."""
