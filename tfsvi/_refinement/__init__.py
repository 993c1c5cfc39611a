"""What `refine` adds to a trained network, and how that predicts. `docs/method.md` has why."""
